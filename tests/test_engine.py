"""The round loop against stock PyTorch, and the run folder."""

import gc
import json
import subprocess
import sys
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import torch
from support import Awkward, awkward_clients, model_bytes, normed, owned, standardised
from torch import nn

import fedco
from fedco.engine.worker import batch_bounds
from fedco.events import Listener


def convolutional(classes):
    body = nn.Conv2d(3, 5, 3, padding=1, bias=False), nn.MaxPool2d(2), nn.BatchNorm2d(5), nn.ReLU()
    return nn.Sequential(*body, nn.Flatten(), nn.Linear(45, classes))


def fesa_by_hand(model, server, x):
    inputs, norm = model[:2](x), server[2]
    gaps = inputs.mean((0, 2, 3)) - norm.running_mean, inputs.var((0, 2, 3), correction=0) - norm.running_var
    return 0.5 * sum(gap.norm() for gap in gaps)


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize(("method", "optimizer"), [("fedavg", "sgd"), ("fedavg", "adamw"), ("fesa", "sgd")])
def test_rounds_match_a_plain_pytorch_loop(train, method, optimizer, fast):
    torch.manual_seed(0)
    server, clients = convolutional(3), owned([np.arange(9) % 3, np.arange(21) % 2], shape=(6, 6, 3))
    settings = {"lr": 0.02, "weight_decay": 0.1, "epochs": 3, "precision": "fp32", "fesa": {"weight": 0.5}}
    result = train(**clients, **settings, model=server, method=method, optimizer=optimizer, engine={"fast": fast})
    data = clients["data"]
    x, y = standardised(result, data["x_train"]), torch.from_numpy(data["y_train"])
    for line in result.metrics:
        states, loss_sum = [], 0
        for client in (0, 1):
            model, rows = deepcopy(server), data["client_train"] == client
            kind, more = (torch.optim.SGD, {"momentum": 0.9}) if optimizer == "sgd" else (torch.optim.AdamW, {})
            stepper = kind(model.parameters(), lr=0.02, weight_decay=0.1, **more)
            for _ in range(3):
                stepper.zero_grad()
                loss = nn.functional.cross_entropy(model(x[rows]), y[rows])
                loss = loss + fesa_by_hand(model, server, x[rows]) if method == "fesa" else loss
                loss.backward()
                stepper.step()
                loss_sum += loss.item() * rows.sum()
            states.append(model.state_dict())
        first, second = states
        server.load_state_dict({k: (9 * first[k] + 21 * second[k]) / 30 for k in first})
        assert line["train_samples"] == 90
        assert line["train_loss"] == pytest.approx(loss_sum / 90, rel=1e-4)
    torch.testing.assert_close(result.state_dict(), dict(server.state_dict()), rtol=1e-3, atol=1e-4)


def test_batches_cover_the_rows_and_none_is_a_lone_leftover():
    assert [batch_bounds(n, 64) for n in (1, 3, 64, 65, 66)] == [[0, 1], [0, 3], [0, 64], [0, 65], [0, 64, 66]]
    assert batch_bounds(3, 1) == [0, 1, 2, 3]


def test_a_run_with_no_options_learns_and_its_model_opens_in_a_new_process(tmp_path):
    result = fedco.run(out=tmp_path, rounds=3, progress=False)
    assert result.test_accuracy > 0.6
    assert (tmp_path / "report.html").stat().st_size > 1000
    program = """
import json, sys, torch
from safetensors.torch import load_file
from fedco.data.sources import load
from fedco.events import Listener
from fedco.models.small import cnn
test, scale = load("sample", Listener()).test, json.load(open("summary.json"))["normalize"]
model = cnn(10, (1, 28, 28)).eval()
model.load_state_dict(load_file("model.safetensors"))
x = (torch.tensor(test.x).permute(0, 3, 1, 2) / 255 - scale["mean"][0]) / scale["std"][0]
assert "fedco.accel" not in sys.modules
print((model(x).argmax(1).numpy() == test.y).mean())
"""
    assert float(subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path)) == result.test_accuracy


def test_the_recorded_configuration_repeats_the_run(train, vectors, tmp_path):
    np.savez(tmp_path / "data.npz", **vectors)
    first = train(data=tmp_path / "data.npz", method="fedco-printed", per_round=3, seed=5, lasa={"temperature": 2})
    again = fedco.run(first.folder / "config.toml", out=tmp_path / "again", progress=False, report=False)
    assert model_bytes(again) == model_bytes(first)
    assert again.config == first.config
    everyone = train(data=tmp_path / "data.npz").folder / "config.toml"
    assert train(config=everyone, clients=12).metrics[0]["train_samples"] == 240
    assert "form" not in first.config["lasa"]
    assert model_bytes(train(config=first.folder / "config.toml", seed=6)) != model_bytes(first)


def test_the_recorded_precision_is_the_one_in_use(train, monkeypatch):
    monkeypatch.setattr("fedco.accel.HAS_BF16", False)
    asked = train(**awkward_clients(), model=convolutional, precision="bf16")
    assert asked.config["precision"] == "fp32"
    assert model_bytes(asked) == model_bytes(train(**awkward_clients(), model=convolutional, precision="fp32"))


def test_validation_rows_are_not_trained_on(train, vectors):
    result = train(data=vectors, validation=0.25, eval_every=2, rounds=3, clients=3, batch_size=8)
    assert [line["train_samples"] for line in result.metrics] == [180] * 3
    assert ["validation_accuracy" in line for line in result.metrics] == [False, True, True]
    assert result.summary["validation_accuracy"] > 0.8


def test_accuracy_by_class_and_by_client(train, vectors):
    vectors |= {"client_train": np.arange(240) % 3, "client_test": np.arange(80) // 40}
    for partition in ("natural", "dirichlet"):
        result = train(data=vectors, model=normed, partition=partition, clients=3, rounds=1)
        model = normed(4).eval()
        model.load_state_dict(result.state_dict())
        right = model(standardised(result, vectors["x_test"])).argmax(1).numpy() == vectors["y_test"]
        by_class = [right[label::4].mean() for label in range(4)]
        assert result.summary["class_accuracy"] == by_class
        mixed = pytest.approx([np.average(by_class, weights=counts) for counts in result.clients()["counts"]])
        owners = [right[:40].mean(), right[40:].mean(), None]
        assert result.summary["client_accuracy"] == (owners if partition == "natural" else mixed)


def test_a_run_leaves_the_callers_process_as_it_was(train):
    model = Awkward(4)
    before, threads, state = deepcopy(model.state_dict()), torch.get_num_threads(), torch.get_rng_state()
    with torch.no_grad():
        train(**awkward_clients(), model=model)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.get_num_threads() == threads
    assert torch.equal(torch.get_rng_state(), state)


def test_a_used_folder_is_refused_and_untouched(train, vectors, tmp_path):
    folder = train(data=vectors).folder
    files = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(fedco.UserError, match="fedco resume"):
        train(data=vectors, out=folder, seed=1)
    assert {path: path.read_bytes() for path in folder.iterdir()} == files
    (tmp_path / "config.toml").write_text("rounds = 1")
    with pytest.raises(fedco.UserError, match="would overwrite"):
        train(data=vectors, out=tmp_path)
    with pytest.raises(fedco.UserError, match="would overwrite"):
        fedco.resume(tmp_path, data=vectors, workers=1, progress=False)
    assert (tmp_path / "config.toml").read_text() == "rounds = 1"


def test_runs_are_numbered_and_a_mistake_leaves_no_folder(train, vectors, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(fedco.UserError):
        train(data=vectors, out=None, model="cnn")
    assert not list(tmp_path.iterdir())
    assert [str(train(data=vectors, out=None).folder) for _ in range(2)] == ["runs/001", "runs/002"]


def test_the_folder_holds_the_promised_files_and_keys(train):
    result = train(**awkward_clients(), model=Awkward)
    names = {"config.toml", "clients.json", "metrics.jsonl", "summary.json", "model.safetensors"}
    assert {path.name for path in result.folder.glob("[!.]*")} == names | {"checkpoint.safetensors"}
    summary = json.loads((result.folder / "summary.json").read_text())
    pixels = awkward_clients()["data"]["x_train"].reshape(-1, 3) / 255
    assert summary["normalize"] == {"mean": pytest.approx(pixels.mean(0)), "std": pytest.approx(pixels.std(0))}
    assert (summary["format"], summary["classes"]) == (1, ["0", "1", "2", "3"])
    assert summary["versions"]["torch"] in torch.__version__


def resident_megabytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 2**20


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_is_flat_over_rounds_and_over_runs(train, vectors):
    class Gauge(Listener):
        def round(self, metrics, rounds):
            if metrics["round"] in (30, 300):
                sizes.append(resident_megabytes())

    def wide(classes):  # 0.5 MB, so that one copy lost in each round or ten in each run would show
        return nn.Sequential(nn.Linear(6, 10_000), nn.ReLU(), nn.Linear(10_000, classes))

    sizes, common = [], {"data": vectors, "model": wide, "clients": 20, "per_round": 1, "eval_every": 0, "lr": 1e-4}
    train(**common, rounds=300, progress=Gauge())
    assert sizes[1] - sizes[0] < 25
    for _ in range(20):
        train(**common)
        sizes.append(resident_megabytes())
    assert sizes[-1] - sizes[4] < 25
