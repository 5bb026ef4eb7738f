"""The paper's experiments, their published figures, and the expected time."""

import json
import time

import numpy as np
import pytest
from study_support import Notes, blobs
from typer.testing import CliRunner

import fedco
from fedco.cli.main import app
from fedco.events import Listener
from fedco.methods import Part
from fedco.study import forecast, paper, running
from fedco.study.grid import Request
from fedco.study.reproduction import Reproduction
from fedco.study.results import Entry
from fedco.study.tables import tables

QUICK = {"model": "mlp", "augment": "none", "workers": 1, "device": "cpu", "progress": False, "report": False}
MORE_TESTS = blobs() | {"x_test": blobs()["x_train"], "y_test": blobs()["y_train"]}


@pytest.fixture
def as_cifar(monkeypatch):
    """Tiny data that passes for CIFAR-10, under a protocol that takes no time."""
    monkeypatch.setitem(paper.SIZES, (120, 60, (5,), 3), "cifar10")
    monkeypatch.setitem(paper.FULL, "cifar10", paper.COMMON | {"model": "mlp", "rounds": 1, "epochs": 1})
    return blobs()


def test_without_a_name_the_experiments_are_listed():
    listed = [line.split()[0] for line in CliRunner().invoke(app, ["reproduce"]).stdout.splitlines()[:8]]
    assert listed == ["main", "ablation", "lambda", "aggregators", "epochs", "clients", "heatmaps", "cost"]
    wrong = CliRunner().invoke(app, ["reproduce", "ablaton"])
    assert wrong.exit_code == 2 and "Did you mean 'ablation'" in wrong.output


@pytest.mark.parametrize(
    ("name", "small", "full"),
    [
        ("main", 20, 40),
        ("ablation", 8, 8),
        ("lambda", 10, 10),
        ("aggregators", 6, 12),
        ("epochs", 6, 6),
        ("clients", 6, 6),
        ("cost", 9, 9),
    ],
)
def test_every_experiment_is_a_sound_comparison(name, small, full):
    rng = np.random.default_rng(0)
    images = rng.integers(0, 255, (400, 8, 8, 3), np.uint8), np.arange(400) % 10
    for scale, cells in (("small", small), ("full", full)):
        chosen = Reproduction.of(name, scale, None, Listener())
        layers = [chosen.settings, {"data": images * 2, "model": "cnn"}]
        with running.prepared(Request(chosen.experiment.methods, layers), None, Listener()) as grid:
            plan = grid.plan
        assert len(plan.cells) == cells * len(plan.seeds)
        assert {method for found in chosen.experiment.published for method in found.values} <= plan.methods.keys()


def test_published_figures_stand_beside_ours_and_survive_a_resume(as_cifar, tmp_path):
    fedco.reproduce(
        "main", scale="full", data=as_cifar, methods="fedavg,fedco", alpha=[0.05, 0.5, 1], out=tmp_path, **QUICK
    )
    accuracy = tables(fedco.resume(tmp_path, data=as_cifar, progress=False, report=False))[0]
    column = accuracy.headings.index("Published %")
    assert [row[column] for row in accuracy.rows] == ["66.32", "73.64", "", "", "", "93.78"]


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"rounds": 2},
        {"fedlc": {"tau": 1}},
        {"per_round": 5},
        {"validation": 0.1},
        {"scale": "small", "rounds": 1},
        {"data": MORE_TESTS},
    ],
)
def test_a_published_figure_needs_the_papers_settings(as_cifar, tmp_path, change):
    settings = QUICK | {"scale": "full", "data": as_cifar, "epochs": 1} | change
    (cell,) = fedco.reproduce("main", methods="fedlc", alpha=0.05, out=tmp_path, **settings).cells
    assert cell.published == ({} if change else {"accuracy": 72.72})


def test_a_dry_run_measures_and_writes_nothing(tmp_path):
    class Slow(Part):
        def penalty(self, batch, client):
            time.sleep(0.05)

    heard = Notes()
    settings = QUICK | {"data": blobs(), "batch_size": 12, "rounds": 100, "epochs": 10, "eval_every": 0}
    fedco.reproduce("ablation", methods=[Slow], dry_run=True, out=tmp_path / "out", **settings | {"progress": heard})
    # 100 rounds of 10 epochs of 10 batches sleep for 500 seconds. The rest is the work of a tiny model.
    amount, unit = heard.lines[-1].split()[3:5]
    assert unit == "minutes" and 8 <= int(amount) <= 16
    assert not (tmp_path / "out").exists()


def test_the_expected_time_counts_epochs_sampling_and_evaluations():
    resolved = {"epochs": 3, "per_round": 2, "clients": 10, "eval_every": 5}
    cell = Entry(method="a", seed=0, point={}, folder="a", resolved=resolved)
    # A round is a fifth of 3 × 10 + 5 seconds, and 20 rounds have four evaluations.
    assert forecast.seconds(cell, 20, forecast.Pace(epoch=10, round=5, evaluation=100)) == 20 * 7 + 400


def test_heatmaps_split_among_a_hundred_clients(tmp_path):
    page = fedco.reproduce("heatmaps", data="sample", out=tmp_path, progress=False)
    assert page.is_file() and len(json.loads((tmp_path / "partition.json").read_text())["counts"]) == 100
