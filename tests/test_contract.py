"""What every method promises, checked on clients and a model that are as awkward as users' are."""

import random
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import METHODS, Awkward, awkward_clients, model_bytes, standardised, untimed

import fedco
from fedco.engine.sums import Sum
from fedco.engine.worker import Worker
from fedco.events import Listener
from fedco.executors.board import Board
from fedco.methods import registry

MIXTURES = ["fedprox+aca", "scaffold+fedadam+moon+lasa", "fedbn+fednova+fesa"]
pytestmark = [pytest.mark.parametrize("method", [*METHODS, *MIXTURES]), pytest.mark.usefixtures("unguarded")]
QUIET = {"progress": False, "report": False}


def start(classes=4):
    torch.manual_seed(3)
    return Awkward(classes)


def settings(method):
    fixed = {"rounds": 4, "epochs": 2, "per_round": 3, "augment": "crop-flip", "workers": 1, "engine": {"threads": 1}}
    return {**awkward_clients(), **fixed, "model": Awkward, "method": method}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return cache(lambda method: fedco.run(**settings(method), out=tmp_path_factory.mktemp("unbroken"), **QUIET))


def test_awkward_clients_and_tensors(method, train):
    before, after = start().state_dict(), train(**settings(method) | {"model": start}).state_dict()
    assert {name: value.dtype for name, value in after.items()} == {name: value.dtype for name, value in before.items()}
    for name in ("frozen.weight", "frozen.bias", "unused.weight", "mask", "serial", "small", "floor"):
        assert torch.equal(after[name], before[name]), name
    assert torch.equal(after["first.weight"], after["second.weight"])
    assert not torch.equal(after["first.weight"], before["first.weight"])
    assert all(value.isfinite().all() for name, value in after.items() if name != "floor")
    assert all((value > 0).all() for name, value in after.items() if name.endswith("running_var"))
    assert after["body.1.num_batches_tracked"] > 0


def test_the_saved_model_has_the_logged_accuracy(method, unbroken):
    result, data = unbroken(method), awkward_clients()["data"]
    model = Awkward(4).eval()
    model.load_state_dict(load_file(result.folder / "model.safetensors"))
    right = model(standardised(result, data["x_test"])).argmax(1).numpy() == data["y_test"]
    assert result.test_accuracy == result.metrics[-1]["test_accuracy"] == right.mean()


def test_the_recorded_configuration_repeats_the_run(method, train):
    first = train(**settings(method) | {"momentum": 0.5, "rounds": 2})
    again = train(config=first.folder / "config.toml", data=awkward_clients()["data"], model=Awkward, epochs=2)
    assert model_bytes(again) == model_bytes(first)


class Scattered:
    """Stands in for the local executor: three workers with their own copies take the items in a shuffled order."""

    def __init__(self, *machine):
        self.boards, self.rng = [Board(), Board()], random.Random(0)

    def start(self, worker, note):
        job = self.boards[0].get(self.boards[0].put(worker.job))
        self.workers = [worker, Worker(job, note), Worker(job, note)]
        for other in self.workers:
            other.store = worker.store

    def exchange(self, request, items, advance):
        copy = self.boards[1].get(self.boards[1].put(request))
        total, parts = Sum(), {worker: Sum() for worker in self.workers}
        for item in self.rng.sample(items, len(items)):
            worker = self.rng.choice(self.workers)
            advance(sum(worker.serve(copy, item, parts[worker])))
        for part in parts.values():
            total.merge(part)
        return total

    def close(self):
        for board in self.boards:
            board.close()


def test_workers_and_their_order_change_no_byte(method, unbroken, train, monkeypatch):
    expected = unbroken(method)
    monkeypatch.setattr("fedco.runner.LocalExecutor", Scattered)
    result = train(**settings(method))
    assert model_bytes(result) == model_bytes(expected)
    assert untimed(result) == untimed(expected)


class Breaker(Listener):
    """Interrupts round 3 once it has trained on `samples`, by when clients have stored their state."""

    def __init__(self, samples):
        self.left, self.armed = samples, False

    def round(self, metrics, rounds):
        self.armed = metrics["round"] == 2

    def advance(self, amount):
        self.left -= amount * self.armed
        if self.left <= 0:
            raise KeyboardInterrupt


def test_resume_gives_the_unbroken_bytes(method, unbroken, tmp_path):
    expected = unbroken(method)
    with pytest.raises(KeyboardInterrupt):
        fedco.run(**settings(method), out=tmp_path, progress=Breaker(expected.metrics[2]["train_samples"]))
    assert len(fedco.Result.read(tmp_path).metrics) == 2
    result = fedco.resume(tmp_path, data=awkward_clients()["data"], model=Awkward, **QUIET)
    assert model_bytes(result) == model_bytes(expected)
    assert untimed(result) == untimed(expected)


def test_test_labels_and_evaluations_decide_nothing(method, unbroken, train):
    changed = settings(method) | {"eval_every": 0}
    changed["data"]["y_test"] = np.random.default_rng(0).permutation(changed["data"]["y_test"])
    assert model_bytes(train(**changed)) == model_bytes(unbroken(method))


class Saturated(torch.nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.inner = Awkward(classes)

    def forward(self, x):
        return self.inner(x) + torch.tensor([100.0, -100.0, -100.0, 100.0])


def test_logits_of_a_hundred_stay_finite(method, train):
    result = train(**settings(method) | {"model": Saturated, "rounds": 2, "per_round": 4})
    assert all(np.isfinite(line["train_loss"]) for line in result.metrics)
    assert all(value.isfinite().all() for name, value in result.state_dict().items() if "floor" not in name)


class Narrowing(torch.nn.Sequential):
    """Its first layer's input has variance 0.01, to which the running variance falls from 1 in one step."""

    def __init__(self, classes):
        super().__init__(torch.nn.Flatten(), torch.nn.BatchNorm1d(108, momentum=1.0), torch.nn.Linear(108, classes))

    def forward(self, x):
        return super().forward(x / 10)


def test_a_falling_variance_stays_positive(method, train):
    result = train(**settings(method) | {"model": Narrowing, "per_round": 4, "augment": "none"})
    variance = result.state_dict()["1.running_var"]
    assert variance.min() > 0
    assert variance.max() < 0.1


def test_divergence_names_the_round_and_keeps_the_checkpoint(method, train, tmp_path):
    with pytest.raises(fedco.Diverged, match=r"in round 1 on client \d"):
        train(**settings(method) | {"lr": 1e30, "weight_decay": 1, "out": tmp_path / "run"})
    assert load_file(tmp_path / "run/checkpoint.safetensors")["weights/parameters"].isfinite().all()
    assert not (tmp_path / "run/model.safetensors").exists()


def test_parts_are_described(method):
    for choice in registry.choices(method):
        assert choice.kind.__doc__ and choice.kind.source
        assert all(field.description for field in choice.kind.model_fields.values())
