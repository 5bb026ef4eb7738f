"""Differential privacy: the accounting, the noise, the sensitivity, and what is released."""

import json
import re
from math import sqrt

import numpy as np
import pytest
import torch
from opacus.accountants import RDPAccountant
from scipy import stats
from support import Awkward, Heard, awkward_clients, make_vectors, model_bytes, normed, standardised
from torch import nn

import fedco
from fedco.config import Config
from fedco.engine import incoming
from fedco.engine.folder import RunFolder
from fedco.methods import Part
from fedco.protect import budget, chance, scaling
from fedco.protect.clipping import Clipping
from fedco.protect.records import RowGradients

QUIET = {"progress": False, "report": False}


def clients(count, rows, shape=(2, 2, 1), tested=False):
    """Images, whose scale is constant, of two classes."""
    rng, total = np.random.default_rng(0), count * rows
    data = {"client_train": np.arange(total) // rows} | ({"client_test": np.arange(200) % count} if tested else {})
    for split, size in ("train", total), ("test", 200):
        data[f"y_{split}"] = y = rng.integers(2, size=size)
        data[f"x_{split}"] = (rng.integers(120, size=(size, *shape)) + 100 * y.reshape(-1, 1, 1, 1)).astype(np.uint8)
    return {"data": data, "partition": "natural", "model": "linear"}


def zero(classes, width=4):
    model = nn.Sequential(nn.Flatten(), nn.Linear(width, classes, bias=False))
    nn.init.zeros_(model[1].weight)
    return model


@pytest.mark.parametrize(
    "settings",
    [
        clients(200, 2, tested=True) | {"per_round": 20, "dp_epsilon": 3},
        {"data": make_vectors(2000), "clients": 2, "model": "linear", "dp_unit": "record", "dp_epsilon": 2},
    ],
)
def test_the_reported_epsilon_agrees_with_opacus(settings, train):
    result = train(**settings, rounds=5, report=True)
    found, second = result.summary["privacy"], RDPAccountant()
    second.history = [(found["noise"], found["rate"], found["steps"]), *((noise, 1, 1) for noise in found["others"])]
    assert len(found["others"]) == 1 and found["steps"] == (5 if found["unit"] == "client" else 5 * 16)
    assert found["epsilon"] == pytest.approx(second.get_epsilon(found["delta"]), rel=0.01)
    assert 0.99 * settings["dp_epsilon"] < found["epsilon"] <= settings["dp_epsilon"]
    assert np.diff([line["epsilon"] for line in result.metrics]).min() > 0
    assert "ε spent" in (result.folder / "report.html").read_text()


class Still(Part):
    """Makes every gradient zero, so that the model moves by the noise alone."""

    per_record = True

    def objective(self, batch, client):
        return 0 * batch.logits.mean()


def test_the_noise_has_the_stated_deviation(train):
    same = clients(8, 16, (100, 100, 1)) | {"model": lambda classes: zero(classes, 10_000), "method": [Still]}
    same |= {"rounds": 1, "lr": 1, "momentum": 0, "dp_epsilon": 2, "protect": {"clip": 0.5}}
    result = train(**same, per_round=4)
    expected = result.summary["privacy"]["noise"] * 0.5 / sqrt(0.97) / 4
    assert float(result.state_dict()["1.weight"].std()) == pytest.approx(expected, rel=0.03)
    # Each of 8 clients takes 4 steps, whose noise is divided by the batch of 4.
    result = train(**same, dp_unit="record", batch_size=4)
    expected = result.summary["privacy"]["noise"] * 0.5 / 4 * sqrt(4) / sqrt(8)
    assert float(result.state_dict()["1.weight"].std()) == pytest.approx(expected, rel=0.03)


def test_chance_is_normal_and_poisson():
    assert stats.kstest(chance.normal([50_000]), "norm").pvalue > 1e-6
    counts = [len(chance.poisson(100, 0.3)) for _ in range(4000)]
    assert np.mean(counts) == pytest.approx(30, abs=0.5) and np.var(counts) == pytest.approx(21, rel=0.15)


def test_an_extreme_client_moves_no_sum_by_more_than_twice_its_bound(train, monkeypatch):
    seen, released = [], Clipping.released

    def watch(clipping, sums, clips, noise):
        seen.append((sums, clipping.bounds(clips), clipping.deviations(clips, noise), noise))
        return released(clipping, sums, clips, noise)

    monkeypatch.setattr(Clipping, "released", watch)
    usual = awkward_clients()
    extreme = {key: value.copy() for key, value in usual["data"].items()}
    extreme["x_train"][extreme["client_train"] == 2] = 255 * (np.arange(65) % 2).reshape(-1, 1, 1, 1)
    extreme["y_train"][extreme["client_train"] == 2] = 3
    for data in usual["data"], extreme:
        train(
            **usual | {"data": data},
            model=Awkward,
            method="fedco",
            dp_epsilon=1,
            rounds=1,
            epochs=9,
            protect={"clip": 0.01},
        )
    (first, bounds, deviations, noise), (second, *_) = seen
    assert bounds.keys() == first.keys() == {"parameters", "statistics", "weight", "within"}
    for key, bound in bounds.items():
        assert (first[key] - second[key]).norm() <= 2 * bound, key
    assert (first["parameters"] - second["parameters"]).norm() > bounds["parameters"] / 2
    # Together they are one Gaussian release with the accounted multiplier.
    assert sum((bounds[key] / deviations[key]) ** 2 for key in bounds) == pytest.approx(noise**-2)


@pytest.mark.parametrize("value", [1e3, 1e30, float("inf")])
def test_an_extreme_record_moves_a_steps_sum_by_no_more_than_twice_the_clip(value):
    torch.manual_seed(0)
    model, x, y = nn.Sequential(nn.Linear(6, 9), nn.ReLU(), nn.Linear(9, 3)), torch.randn(8, 6), torch.arange(8) % 3
    expected = torch.zeros(93)
    for row in range(8):
        own = torch.autograd.grad(nn.functional.cross_entropy(model(x[row]), y[row]), [*model.parameters()])
        own = torch.cat([piece.flatten() for piece in own])
        expected += own * min(1, 0.7 / own.norm())
    gradients = RowGradients(model, x)

    def total():
        return torch.cat(
            [one.flatten() for one in gradients.clipped_sum(lambda: nn.functional.cross_entropy(model(x), y), 8, 0.7)]
        )

    torch.testing.assert_close(total(), expected, atol=1e-4, rtol=0)
    x[0] = value
    assert (total() - expected).norm() <= 2 * 0.7


@pytest.mark.parametrize("unit", ["client", "record"])
def test_the_scale_is_a_noisy_estimate_of_bounded_sensitivity(unit, monkeypatch):
    rng, config = np.random.default_rng(0), Config(dp_epsilon=4, dp_delta=1e-5, dp_unit=unit)
    noise = scaling.noisy(np.zeros((9, 5000)), config).std()
    assert noise == pytest.approx(3 * budget.scale_noise(config), rel=0.03)
    monkeypatch.setattr(chance, "uniform", rng.random)  # so that the estimate below is the same each time
    columns = [rng.normal(54, 9, 2000), rng.normal(-0.003, 0.001, 2000), np.full(2000, np.nan)]
    parts = np.split(np.arange(2000), 4 if unit == "record" else 1000)
    total = sum(scaling.histograms([column[rows] for column in columns], config) for rows in parts)
    first, second, _ = scaling.estimate(total, len(parts), config)
    assert first == pytest.approx([54, 11], rel=0.35) and second == pytest.approx([-0.003, 0.001], rel=0.5)
    monkeypatch.setattr(chance, "normal", torch.zeros)
    own, other = [column[:5] for column in columns], [column[:5].copy() for column in columns]
    for column in other:
        column[: 1 if unit == "record" else 5] = 1e38
    gap = scaling.histograms(own, config) - scaling.histograms(other, config)
    assert 0 < np.linalg.norm(gap) <= 2 * sqrt(3)


@pytest.mark.parametrize("unit", ["client", "record"])
def test_two_runs_with_one_seed_differ_and_release_nothing_else(unit, train):
    settings = clients(40, 10, tested=True) | {"dp_epsilon": 20, "dp_unit": unit, "rounds": 4, "lr": 1}
    first, second = train(**settings, report=True), train(**settings)
    assert model_bytes(first) != model_bytes(second) and first.test_accuracy > 0.8
    public = {"round", "seconds", "bytes_down", "bytes_up", "epsilon"} | (
        {"train_samples"} if unit == "record" else set()
    )
    assert [line.keys() for line in first.metrics] == [public] * 3 + [public | {"test_accuracy", "eval_seconds"}]
    assert not first.summary.keys() & {"class_accuracy", "client_accuracy", "confusion", "sites", "auc"}
    assert first.summary["normalize"] == {"mean": [0.5], "std": [0.25]} and "counts" not in first.clients()
    assert (first.folder / "report.html").exists()


def test_a_tables_gaps_are_filled_from_the_private_scale(train, tmp_path):
    rng = np.random.default_rng(0)
    ages, ill = rng.integers(30, 80, 1500), rng.integers(2, size=1500)
    rows = [
        f"{'' if i % 9 == 0 else age},{'ab'[sick] if i else 'c'},{sick}"
        for i, (age, sick) in enumerate(zip(ages, ill, strict=True))
    ]
    (tmp_path / "t.csv").write_text("\n".join(["age,kind,label", *rows]))
    result = train(data=tmp_path / "t.csv", clients=2, dp_epsilon=8, dp_unit="record", table={"keep": "kind"})
    age, kind = result.summary["columns"]
    [scale] = json.loads((result.folder / "privacy.json").read_text())["scale"]
    assert (age["mean"], age["std"], kind["mean"]) == ([scale[0], 0], [scale[1], 1], [0, 0])
    assert scale[0] == pytest.approx(55, abs=8) and result.config["model"] == "linear"


@pytest.mark.parametrize("stop", ["commit", "finish"])
def test_a_round_that_is_cut_off_has_been_paid_for(stop, tmp_path, monkeypatch):
    settings, real = clients(10, 10, tested=True), getattr(RunFolder, stop)

    def cut(folder, *values):
        if stop == "finish" or values[0].round == 2:
            raise KeyboardInterrupt
        real(folder, *values)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RunFolder, stop, cut)
        fedco.run(**settings, dp_epsilon=5, rounds=4, workers=1, out=tmp_path, **QUIET)
    ledger = budget.Ledger.read(tmp_path)
    assert ledger.rounds == (2 if stop == "commit" else 4)
    if stop == "finish":
        monkeypatch.setattr(incoming, "accuracies", None)  # the test is not released a second time
    result = fedco.resume(tmp_path, data=settings["data"], **QUIET)
    assert len(result.metrics) == (3 if stop == "commit" else 4) and result.summary["privacy"]["steps"] == 4
    assert result.summary["privacy"]["epsilon"] <= 5
    with pytest.raises(fedco.UserError, match="began with rounds = 4"):
        fedco.resume(tmp_path, data=settings["data"], rounds=9, **QUIET)
    (tmp_path / "summary.json").unlink()
    config, before = (tmp_path / "config.toml").read_text(), budget.Ledger.read(tmp_path)
    (tmp_path / "config.toml").write_text(re.sub(r"dp_.*\n", "", config))
    with pytest.raises(fedco.UserError, match="began with dp_"):
        fedco.resume(tmp_path, data=settings["data"], **QUIET)
    (tmp_path / "config.toml").write_text(config)
    (tmp_path / "checkpoint.safetensors").rename(tmp_path / "away")
    with pytest.raises(fedco.UserError, match="has lost its"):
        fedco.resume(tmp_path, data=settings["data"], **QUIET)
    (tmp_path / "away").rename(tmp_path / "checkpoint.safetensors")
    assert budget.Ledger.read(tmp_path) == before
    (tmp_path / "privacy.json").unlink()
    with pytest.raises(fedco.UserError, match="nobody knows"):
        fedco.resume(tmp_path, data=settings["data"], **QUIET)


def test_noise_leaves_variances_positive_and_frozen_tensors_alone(train):
    def start(classes):
        torch.manual_seed(3)
        return Awkward(classes)

    before, after = start(4).state_dict(), train(**awkward_clients(), model=start, dp_epsilon=30).state_dict()
    assert all((value > 0).all() for name, value in after.items() if name.endswith("running_var"))
    for name in "frozen.weight", "mask", "serial", "floor", "norm.num_batches_tracked":
        assert torch.equal(after[name], before[name]), name


@pytest.mark.parametrize("method", ["fedavg", "scaffold+fedprox+fednova", "moon+fedntd+fedexp"])
def test_for_records_batchnorm_becomes_groupnorm_and_the_model_loads(method, train):
    heard, settings = Heard(), awkward_clients()
    result = train(**settings, model=Awkward, method=method, dp_epsilon=30, dp_unit="record", progress=heard)
    assert any("GroupNorm" in note for note in heard.notes) and "norm.running_var" not in result.state_dict()
    model, data = fedco.load(result.folder, model=Awkward).module, settings["data"]
    assert (
        model(standardised(result, data["x_test"])).argmax(1).numpy() == data["y_test"]
    ).mean() == result.test_accuracy


class Mixing(nn.Linear):
    def __init__(self, classes):
        super().__init__(6, classes)

    def forward(self, x):
        return super().forward(x - x.mean(0))


class Folding(nn.Sequential):
    def __init__(self, classes):
        super().__init__(nn.Linear(2, classes))

    def forward(self, x):
        return super().forward(x.reshape(-1, 2)).view(len(x), 3, -1).mean(1)


class Unsaid(Part):
    def penalty(self, batch, client):
        return batch.logits.mean()


RECORDS = {"dp_epsilon": 8, "dp_unit": "record"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        *((RECORDS | {"method": name}, f"{name} does not go with") for name in ("lasa", "aca", "fedlc", "polish")),
        (RECORDS | {"method": [Unsaid]}, "unsaid does not go with --dp-unit record"),
        (RECORDS | {"model": Mixing}, "no row affects another"),
        (RECORDS | {"model": Folding}, "as its first dimension"),
        (clients(9, 9) | {"dp_epsilon": 1, "validation": 0.1}, "validation rows are private"),
        ({"robust": "median", "compress": "top-k"}, "zeros in the middle"),
        (RECORDS | {"dp_delta": 0.01}, "given away"),
        ({"dp_epsilon": 200, "method": "fedproc"}, "neither clipped nor accounted for"),
        ({"dp_epsilon": 200, "method": "fedco-plus"}, "neither clipped nor accounted for"),
        ({"dp_epsilon": 0.2}, "too few clients to learn the inputs' scale"),
        ({"dp_epsilon": 1, "robust": "median"}, "further than the noise allows"),
        ({"dp_epsilon": 1, "compress": "int8"}, "carried over"),
        ({"dp_unit": "record"}, "no privacy without --dp-epsilon"),
        ({"secure_sum": True, "robust": "median"}, "single updates"),
        ({"secure_sum": True, "compress": "top-k"}, "cannot shrink"),
        ({"secure_sum": True, "per_round": 2}, "needs 3 sites"),
        ({"secure_sum": True, "alone": True}, "reports on each client"),
        ({"robust": "multi-krum", "clients": 4}, "needs 5 clients"),
        ({"robust": "median", "method": "local"}, "no federation"),
        ({"tolerate": 1}, "without --robust"),
        ({"faulty": "11:noise"}, "only 10"),
        ({"faulty": "2:flip"}, "COUNT:KIND"),
    ],
)
def test_what_does_not_combine_is_refused_before_training(settings, message, train, tmp_path):
    with pytest.raises(fedco.UserError, match=message):
        train(**{"data": make_vectors(2000), "model": normed, **settings})
    assert not list(tmp_path.iterdir())


def test_a_wild_update_is_clipped_in_every_group():
    clipping = Clipping(torch.arange(3), torch.arange(3, 6), weighs=True)
    changes = {
        "parameters": torch.full((9,), 1e9).double(),
        "statistics": torch.tensor([1e9] * 4 + [-5.0] * 2).double(),
    }
    message, bounds = clipping.message(changes, torch.ones(6), 1, torch.tensor([0.5, 2])), clipping.bounds([0.5, 2])
    assert {key: float(value.norm()) for key, value in message.items()} == pytest.approx(bounds)


@pytest.mark.parametrize("unit", ["client", "record"])
def test_sampling_is_by_chance_and_follows_no_seed(unit, train):
    seen = []

    class Watch(Part):
        per_record = True

        def penalty(self, batch, client):
            seen.extend((client.round, client.index, row) for row in batch.rows.tolist())

    settings = clients(40, 1) | {"per_round": 10} if unit == "client" else clients(1, 40) | {"batch_size": 10}
    runs = []
    for _ in range(2):
        train(**settings, method=[Watch], dp_epsilon=5, dp_unit=unit, rounds=20)
        runs.append(sorted(seen))
        seen.clear()
    counts = np.bincount([round for round, *_ in runs[0]], minlength=21)[1:]
    assert runs[0] != runs[1] and counts.std() > 1
    assert counts.mean() == pytest.approx(10 if unit == "client" else 40, rel=0.35)
