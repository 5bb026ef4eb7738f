"""Corrections and server steps through the whole engine, on a model of one weight whose gradient is given."""

from math import sqrt

import numpy as np
import pytest
import torch
from pytest import approx
from safetensors.torch import load_file
from support import Heard, model_bytes, normed, owned
from torch import nn

import fedco
from fedco.methods import Part


class Point(nn.Module):
    """One weight, which starts at zero and is every logit."""

    def __init__(self, classes):
        super().__init__()
        self.weight, self.classes = nn.Parameter(torch.zeros(())), classes
        self.register_buffer("counter", torch.tensor(0))

    def forward(self, x):
        self.counter = self.counter + 1000 * self.training
        return self.weight.expand(len(x), self.classes)


class Slope(Part):
    """Client i has the constant gradient slopes[i]."""

    slopes: list[float]

    def objective(self, batch, client):
        return self.slopes[client.index] * batch.logits.mean()


@pytest.fixture
def walk(train):
    def walk(method, sizes, slopes, **settings):
        usual = {"lr": 1, "momentum": 0, "weight_decay": 0, "batch_size": 1000, "rounds": 1, "model": Point}
        clients = owned([np.arange(size) % 2 for size in sizes])
        return train(**clients, **usual | settings, method=[method, Slope(slopes=slopes)])

    return walk


def weight(result):
    return result.state_dict()["weight"].item()


def own_state(result, client, key):
    files = list((result.folder / "client-state" / str(client)).glob("*"))
    assert len(files) <= 1
    return load_file(files[0])[key] if files else torch.zeros(1)


# Clients of 2 and 6 samples move by +5 and +1 in each round, so d = Σ pΔ = 2.
@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ("fedavg", 2 + 2),
        ("fedavgm", 2 + (0.9 * 2 + 2)),
        ("fedadam", 0.01 * (0.2 / (sqrt(0.04) + 1e-3) + 0.38 / (sqrt(0.99 * 0.04 + 0.04) + 1e-3))),
        ("fedyogi", 0.01 * (0.2 / (sqrt(0.04) + 1e-3) + 0.38 / (sqrt(0.04 + 0.04) + 1e-3))),
        ("fedadagrad", 0.01 * (2 / (sqrt(4) + 1e-3) + 2 / (sqrt(8) + 1e-3))),
        ("local", 1 + 1),
    ],
)
def test_two_server_steps(walk, method, expected):
    assert weight(walk(method, [2, 6], [-5, -1], rounds=2)) == approx(expected, rel=1e-5)


def test_central_is_one_client_with_all_rows(walk):
    result = walk("central", [2, 6], [-5, -1], batch_size=2)
    assert weight(result) == approx(4 * 5)
    assert result.summary["bytes_up"] == result.summary["bytes_down"] == 0


def test_local_clients_never_hear_of_each_other(walk):
    result = walk("local", [2, 6], [-5, -1], rounds=3)
    assert [own_state(result, client, "kept.weight").item() for client in (0, 1)] == approx([15, 3])


def test_fedexp_extrapolates_and_delivers_the_mean_of_two_models(walk):
    # Δ = +3 and −1: Σ pΔ = 1 and Σ p‖Δ‖² = 5, whatever the counter, which moves by 1000, does.
    length = 5 / (2 * (1 + 2 * 1e-3))
    assert weight(walk("fedexp", [2, 2], [-3, 1])) == approx(length)
    assert weight(walk("fedexp", [2, 2], [-3, 1], rounds=3)) == approx((2 + 3) / 2 * length)
    assert weight(walk("fedexp", [2, 2], [-1, -1])) == approx(1)


def test_fednova(walk):
    # One step and three steps at ρ = ½ have a = 1 and 1 + 1.5 + 1.75. Per step they move by 5 and 1.
    result = walk("fednova", [2, 6], [-5, -1], batch_size=2, momentum=0.5)
    assert weight(result) == approx((0.25 * 1 + 0.75 * 4.25) * (0.25 * 5 + 0.75 * 1))


def test_fednova_with_equal_steps_is_fedavg(train, vectors):
    common = {"data": vectors, "model": normed, "partition": "iid", "clients": 4, "batch_size": 16}
    torch.testing.assert_close(
        train(**common, method="fednova").state_dict(), train(**common, method="fedavg").state_dict()
    )


def test_fedprox_adds_mu_times_the_distance(walk):
    # Three steps from x = 0: y = 1, then 1 + (1 − ½), then 1.5 + (1 − ¾). The second round starts from there.
    assert weight(walk("fedprox", [2], [-1], epochs=3, rounds=2, fedprox={"mu": 0.5})) == approx(2 * 1.75)


def test_fedprox_is_fedavg_only_at_mu_zero(train, vectors):
    common = {"data": vectors, "clients": 4, "batch_size": 16}
    fedavg = model_bytes(train(**common, method="fedavg"))
    assert model_bytes(train(**common, method="fedprox", fedprox={"mu": 0})) == fedavg
    assert model_bytes(train(**common, method="fedprox")) != fedavg


def variate(result):
    return load_file(result.folder / "checkpoint.safetensors")["shared/scaffold.c"].item()


@pytest.mark.parametrize("rounds", [1, 3])
def test_scaffold_variates_equal_a_constant_gradient(walk, rounds):
    result = walk("scaffold", [8, 800], [0.3, 0.3], momentum=0.9, lr=0.01, batch_size=8, rounds=rounds)
    assert [own_state(result, client, "scaffold.c").item() for client in (0, 1)] == approx([0.3, 0.3], rel=1e-4)
    assert variate(result) == approx(0.3, rel=1e-4)


def test_scaffold_starts_as_fedavg_and_then_follows_the_mean_gradient(walk):
    common = {"sizes": [2, 6], "slopes": [-5, -1], "batch_size": 2}
    assert model_bytes(walk("scaffold", **common)) == model_bytes(walk("fedavg", **common))
    # In round 2 both clients step by the mean slope of 2, once and three times.
    assert weight(walk("scaffold", **common, rounds=2)) == approx((0.25 * 5 + 0.75 * 3) + (0.25 * 2 + 0.75 * 6))


@pytest.mark.parametrize("rounds", [1, 2, 5])
def test_scaffold_keeps_the_mean_of_all_clients_when_some_rest(walk, rounds):
    sizes = [2, 4, 6, 8]
    result = walk("scaffold", sizes, [1, -2, 3, 7], per_round=2, rounds=rounds, momentum=0.9, batch_size=2, lr=0.01)
    own = [own_state(result, client, "scaffold.c").item() for client in range(4)]
    assert any(own)
    assert variate(result) == approx(np.average(own, weights=sizes), abs=1e-4)


class Marker(Part):
    """Records the running mean that each client starts with, and leaves 0 or 10 in its place."""

    def objective(self, batch, client):
        if "marker.seen" not in client.memo:
            client.memo["marker.seen"] = client.models.layout.view(client.models.weights(), "1.running_mean").clone()
        client.state["marker.seen"] = client.memo["marker.seen"]
        client.models.replica.network.model[1].running_mean.data.fill_(10 * client.index)
        return batch.logits.sum() * 0


def resting(classes):
    model = normed(classes)
    model[1].momentum = 0.0
    return model


@pytest.mark.parametrize(("method", "seen"), [("fedavg", [5, 5]), ("fedavgm", [5, 5]), ("fedbn", [0, 10])])
def test_running_means_of_0_and_10(train, method, seen):
    result = train(**owned([[0, 1], [0, 1]]), model=resting, method=[method, Marker])
    assert result.state_dict()["1.running_mean"].tolist() == [5] * 8
    assert [own_state(result, client, "marker.seen")[0].item() for client in (0, 1)] == seen


def test_fedbn_keeps_batchnorm_alone_and_tests_each_clients_own_model(train, vectors):
    result = train(data=vectors, model=normed, method="fedbn", clients=3)
    kept = load_file(next((result.folder / "client-state/0").iterdir()))
    names = ["weight", "bias", "running_mean", "running_var", "num_batches_tracked"]
    assert kept.keys() == {f"kept.1.{name}" for name in names}
    model = normed(4).eval()
    model.load_state_dict(result.state_dict() | {key.removeprefix("kept."): value for key, value in kept.items()})
    mean, std = (torch.tensor(result.summary["normalize"][key]) for key in ("mean", "std"))
    right = model((torch.from_numpy(vectors["x_test"]) - mean) / std).argmax(1).numpy() == vectors["y_test"]
    by_class = [right[vectors["y_test"] == label].mean() for label in range(4)]
    assert result.summary["own_accuracy"][0] == approx(np.average(by_class, weights=result.clients()["counts"][0]))


def test_weights_that_are_all_zero_fall_back_to_sizes(train):
    balanced, heard = owned([[0, 1] * 2, [0, 1] * 6]), Heard()
    result = train(**balanced, method="aca", aca={"form": "printed"}, progress=heard)
    assert model_bytes(result) == model_bytes(train(**balanced, method="fedavg"))
    assert result.metrics[0]["weights"] == {"0": 0.25, "1": 0.75}
    assert sum("weighted by size" in note for note in heard.notes) == 2


def test_a_part_that_needs_batchnorm(train, vectors):
    heard = Heard()
    assert train(data=vectors, method="fedco", progress=heard).summary["parts"] == ["aca", "lasa"]
    assert sum("without fesa" in note for note in heard.notes) == 1
    for method in ("fesa", "lasa+fesa+aca", "fedbn"):
        with pytest.raises(fedco.UserError, match="needs BatchNorm"):
            train(data=vectors, method=method)


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("lasa+fedlc", "fedlc and lasa both set the objective"),
        ("fedavg+fedadam", "fedadam and fedavg both set the server step"),
        ("fedco+aca", "aca twice"),
        ("central+local", "two baselines"),
    ],
)
def test_parts_that_clash_are_refused_by_name(train, vectors, method, message):
    with pytest.raises(fedco.UserError, match=message):
        train(data=vectors, method=method)


def test_the_order_of_parts_changes_nothing(train, vectors):
    common = {"data": vectors, "model": normed, "clients": 3}
    assert model_bytes(train(**common, method="fedco")) == model_bytes(train(**common, method="ACA + fesa+fedavg+lasa"))
