"""Robust rules against simulated faults, and compression."""

import numpy as np
import pytest
import torch
from support import METHODS, Awkward, awkward_clients, make_vectors, model_bytes, normed, owned
from torch import nn

import fedco
from fedco.methods import Part
from fedco.protect import compress, robust

RULES = ["median", "trimmed-mean", "multi-krum"]
VECTORS = {"data": make_vectors(600), "partition": "iid", "model": normed, "rounds": 4, "batch_size": 16, "lr": 0.05}


def test_the_rules_by_hand():
    stack, weights = {"x": torch.tensor([[0.0], [1], [2], [4], [100]])}, torch.tensor([1.0, 1, 1, 2, 1]).double()
    found = {rule: robust.combine(rule, 1, stack, weights, ()) for rule in RULES}
    assert [float(found[rule].values["x"]) for rule in RULES] == pytest.approx([2, 7 / 3, (1 + 2 + 8) / 5])
    assert found["multi-krum"].discarded.tolist() == [0, 0, 0, 0, 1]
    assert found["trimmed-mean"].discarded.tolist() == [1, 0, 0, 0, 1]


@pytest.mark.parametrize("seed", range(5))
def test_krum_and_the_trimmed_mean_follow_their_definitions(seed):
    x = np.random.default_rng(seed).normal(size=(9, 30)).astype(np.float32)
    distances = np.sort(np.square(x[:, None] - x).sum(2), axis=1)
    kept = np.argsort(distances[:, 1 : 9 - 2 - 2 + 1].sum(1))[:7]
    expected = {"median": np.median(x, 0), "trimmed-mean": np.sort(x, 0)[2:-2].mean(0), "multi-krum": x[kept].mean(0)}
    for rule in RULES:
        found = robust.combine(rule, 2, {"x": torch.from_numpy(x)}, torch.ones(9).double(), ())
        np.testing.assert_allclose(found.values["x"], expected[rule], atol=1e-6)


def test_a_lie_in_a_small_tensor_does_not_hide_behind_a_large_one():
    torch.manual_seed(0)
    stacks = {"parameters": 100 * torch.randn(7, 5000), "statistics": torch.randn(7, 4) / 100}
    stacks["statistics"][3] += 1
    assert robust.combine("multi-krum", 1, stacks, torch.ones(7).double(), ()).discarded.argmax() == 3


@pytest.mark.parametrize("rule", RULES)
def test_flipped_signs_ruin_an_undefended_run_and_not_a_robust_one(rule, train):
    clean, ruined = (train(**VECTORS, method="fedavg", faulty=faulty) for faulty in ("none", "2:sign-flip"))
    defended = train(**VECTORS, method="fedavg", faulty="2:sign-flip", robust=rule, report=True)
    assert clean.test_accuracy > 0.9 and ruined.test_accuracy < 0.6 and defended.test_accuracy > 0.8
    assert defended.state_dict()["1.running_var"].min() > 0
    for line in defended.metrics:
        assert (
            sorted(sorted(map(int, line["left_out"]), key=lambda one: line["left_out"][str(one)])[-2:])
            == defended.summary["faulty"]
        )
    assert "Who was left out" in (defended.folder / "report.html").read_text()


@pytest.mark.parametrize("fault", ["noise", "label-flip"])
def test_krum_leaves_out_the_other_faults(fault, train):
    result = train(**VECTORS, method="fedavg", faulty=f"2:{fault}", robust="multi-krum")
    assert result.metrics[0]["left_out"] == dict.fromkeys(map(str, result.summary["faulty"]), 1)


def test_a_million_times_the_weight_gains_no_more_than_the_bound(train):
    same = {**VECTORS, "method": "aca", "aca": {"balance": 0, "agreement": 0}, "faulty": "1:inflated-weight"}
    plain, bounded = train(**same), train(**same, robust="multi-krum", tolerate=0)
    liar = str(plain.summary["faulty"][0])
    assert plain.metrics[0]["weights"][liar] > 0.9999
    assert bounded.metrics[0]["weights"][liar] == pytest.approx(robust.BOUND / (9 + robust.BOUND), abs=1e-5)


def test_with_nobody_to_drop_krum_is_the_plain_mean(train, unguarded):
    for method in "scaffold+fedexp", "fedproc+fednova", "pooledbn+discriminant":
        plain, krum = (
            train(**VECTORS, method=method, **more) for more in ({}, {"robust": "multi-krum", "tolerate": 0})
        )
        for name, value in plain.state_dict().items():
            torch.testing.assert_close(krum.state_dict()[name], value, atol=2e-3, rtol=1e-3)


def test_feature_statistics_are_covered(train, unguarded):
    same = {**VECTORS, "method": "fedproc+pooledbn+discriminant", "faulty": "2:sign-flip", "robust": "multi-krum"}
    assert train(**same).test_accuracy > 0.9


class Broken(Part):
    clients: int

    def rescale(self, client):
        return float("nan") if client.index < self.clients else 1.0


def test_a_client_that_sends_no_number_is_left_out(train):
    result = train(**VECTORS, method=[Broken(clients=2)], robust="median")
    assert result.test_accuracy > 0.8 and result.metrics[0]["left_out"]["0"] == 1
    with pytest.raises(fedco.Diverged, match="3 clients sent"):
        train(**VECTORS, method=[Broken(clients=3)], robust="median")


@pytest.mark.parametrize("method", [name for name in METHODS if name not in ("central", "local")])
def test_every_method_takes_a_rule_with_compression(method, train, monkeypatch):
    monkeypatch.setattr(compress, "LEAST", 100)
    rule = RULES[len(method) % 3]
    more = {
        "robust": rule,
        "tolerate": int(rule != "multi-krum"),
        "compress": "top-k" if rule == "multi-krum" else "int8",
    }
    after = train(**awkward_clients(), model=Awkward, method=method, **more).state_dict()
    assert all(value.isfinite().all() for name, value in after.items() if name != "floor")
    assert all((value > 0).all() for name, value in after.items() if name.endswith("running_var"))
    assert after["serial"] == 2**60 + 1 and after["floor"] == -torch.inf


@pytest.mark.parametrize("seed", range(3))
def test_packing_keeps_the_largest_numbers_to_half_a_step(seed):
    value = torch.randn(30, 100, generator=torch.Generator().manual_seed(seed))
    value[:3] = 0
    assert (compress.packed(value, 1).unpacked() - value).abs().max() <= value.abs().max() / 254 * 1.001
    sent, least = compress.packed(value, 0.1).unpacked(), value.abs().flatten().topk(300).values[-1]
    assert torch.equal(sent != 0, value.abs() >= least)


class Drift(nn.Module):
    """Whatever the rows, each step moves the vector by the same amounts."""

    def __init__(self, classes):
        super().__init__()
        self.vector = nn.Parameter(torch.zeros(2000))

    def forward(self, x):
        return x[:, :2] + 0 * self.vector[0]


class Slope(Part):
    def correction(self, client):
        return -torch.linspace(1, 2, 2000)


def test_what_is_left_out_is_sent_later(train):
    steps = {"model": Drift, "method": [Slope], "lr": 0.01, "momentum": 0, "weight_decay": 0, "rounds": 60}
    result = train(**owned([[0, 1]]), **steps, compress="top-k")
    # Without the carry, all but the largest 22% would stay at zero.
    torch.testing.assert_close(result.state_dict()["vector"], 0.6 * torch.linspace(1, 2, 2000), atol=0.11, rtol=0)


def test_uploads_shrink_and_a_resumed_run_has_the_same_bytes(train):
    same = {"data": make_vectors(), "method": "fedavg", "rounds": 3}
    plain, int8, top = (train(**same, compress=kind) for kind in ("none", "int8", "top-k"))
    assert 3.8 < plain.summary["bytes_up"] / int8.summary["bytes_up"] < 4
    assert plain.summary["bytes_up"] / top.summary["bytes_up"] > 10
    begun = train(**same | {"rounds": 1}, compress="top-k")
    resumed = fedco.resume(begun.folder, data=same["data"], rounds=3, progress=False, report=False)
    assert model_bytes(resumed) == model_bytes(top)


def test_attackers_that_honest_outliers_shield_are_pulled_in():
    torch.manual_seed(0)
    stacks = {"parameters": torch.randn(10, 100), "steps": 1 + torch.randn(10, 1) / 1e6}
    stacks["parameters"][:2] *= 1000
    stacks["steps"][8:] = 5
    verdict = robust.combine("multi-krum", 2, stacks, torch.ones(10).double(), ())
    assert verdict.discarded[8:].all() and verdict.values["parameters"].norm() < 10 * robust.REACH


@pytest.mark.parametrize("rule", RULES)
def test_fednova_with_equal_steps_is_fedavg_under_a_rule_too(rule, train):
    same = owned([np.arange(size) % 3 for size in (900, 20, 20, 20, 20)]) | {"batch_size": 1000, "robust": rule}
    nova, plain = (train(**same, model="linear", method=name).state_dict() for name in ("fednova", "fedavg"))
    torch.testing.assert_close(nova, plain)


@pytest.mark.parametrize("rule", RULES)
def test_a_class_that_few_clients_hold_keeps_its_statistics(rule, train, unguarded):
    few = owned([[label] * 30 for label in (0, 1, 2, 3) * 3])
    assert train(**few, model=normed, method="discriminant", robust=rule).summary["class_accuracy"].count(0) == 0
