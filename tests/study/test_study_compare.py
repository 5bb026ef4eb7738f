"""`fedco.compare` in one process: its cells, its folder, and tuning."""

import json
from typing import ClassVar

import numpy as np
import pytest
import torch
from pydantic import Field
from study_support import TINY, Notes, blobs, read_csv, weights, written
from torch import nn
from typer.testing import CliRunner

import fedco
from fedco.cli.main import app
from fedco.engine.folder import RunFolder
from fedco.methods import Part
from fedco.methods.fedprox import FedProx
from fedco.study import tuning
from fedco.study.results import PLAN


@pytest.fixture
def compare(tmp_path):
    np.savez(tmp_path / "data.npz", **blobs())
    usual = TINY | {"data": tmp_path / "data.npz", "out": tmp_path / "out", "methods": "fedavg", "seeds": 1}
    return lambda **settings: fedco.compare(**usual | settings)


class Spy(Part):
    seen: ClassVar[list] = []

    def send(self, client):
        start = client.start.parameters.sum().item() if client.round == 1 else None
        self.seen.append((client.round, client.index, client.counts.tolist(), start))
        return {}


class Fails(Part):
    """In round 2, while `broken` is set."""

    broken: ClassVar[list] = []

    def send(self, client):
        if self.broken and client.round == 2:
            raise self.broken[0]
        return {}


class Explodes(Part):
    def penalty(self, batch, client):
        return batch.logits.sum() * float("nan")


def test_a_seed_gives_every_method_the_same_split_start_and_clients(compare):
    Spy.seen.clear()
    compare(methods=[[Spy], ["lasa", "fedavgm", Spy]], seeds=2, clients=6, per_round=2, rounds=3)
    first, second, third, fourth = (Spy.seen[start : start + 6] for start in range(0, 24, 6))
    assert first == second != third == fourth


def test_a_cell_repeats_from_its_own_configuration(compare, tmp_path):
    comparison = compare(methods="fedco,scaffold", seed=4, sweep={"lasa.temperature": [2]}, per_round=2)
    for cell in comparison.cells:
        alone = fedco.run(cell.folder / "config.toml", out=tmp_path / cell.method, progress=False, report=False)
        assert weights(alone) == weights(cell)
    assert comparison.cells[0].result.config["lasa"]["temperature"] == 2
    assert [cell.seed for cell in comparison.cells] == [4, 4]


def test_equal_computations_run_once(compare):
    heard = Notes()
    comparison = compare(methods="fedavg,fedco,aca+lasa,fedavg+lasa+aca", aca={"balance": [0, 1]}, progress=heard)
    # The model has no BatchNorm, so that fedco is lasa+aca. FedAvg runs once, and those three once for each value.
    assert (len(comparison.cells), len(written(comparison))) == (8, 3)
    assert heard.done == heard.total == 3 * 2
    assert len({weights(cell) for cell in comparison.cells}) == 3


def test_objects_are_compared_under_names_that_tell_them_apart(compare):
    data = blobs()
    sets = [
        torch.utils.data.TensorDataset(*(torch.tensor(data[f"{k}_{part}"]) for k in "xy")) for part in ("train", "test")
    ]
    objects = {
        "data": sets,
        "model": lambda classes: nn.Linear(5, classes),
        "methods": [FedProx(mu=0), FedProx(mu=9), "fedavg"],
    }
    comparison = compare(**objects, batch_size=8)
    assert (comparison.methods, comparison.baseline) == (["fedprox(mu=0)", "fedprox(mu=9)", "fedavg"], "fedavg")
    off, on, plain = map(weights, comparison.cells)
    assert off == plain != on
    with pytest.raises(fedco.UserError, match="Pass it again"):
        fedco.resume(comparison.folder, progress=False)


def test_a_comparison_grows_and_keeps_what_it_has(compare):
    before = written(compare(alpha=0.5))
    grown = compare(methods="fedlc", seeds=2, alpha="0.50,2")
    assert [(cell.seed, cell.point["alpha"], cell.method) for cell in grown.cells] == [
        (seed, alpha, method) for seed in (0, 1) for alpha in (0.5, 2) for method in ("fedavg", "fedlc")
    ]
    assert len(after := written(grown)) == 8 and before.items() <= after.items()
    again = fedco.compare(out=grown.folder, baseline="fedlc", target=0.3, progress=False, report=False)
    assert (written(again), again.baseline, again.target) == (after, "fedlc", 0.3)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"lr": 0.5}, r"lr = 0\.01, and now has 0\.5"),
        ({"methods": "fedlc", "rounds": 3}, "rounds = 2, and now has 3"),
        ({"fedprox": {"mu": 1}}, r"fedprox\.mu = 0\.001, and now has 1"),
        ({"alpha": [1, 2]}, r"alpha = 0\.5"),
        ({"data": blobs(1)}, "not the data"),
        ({"tune": 2}, "--tune 0"),
    ],
)
def test_a_change_is_refused_with_its_cause(compare, change, cause):
    plan = compare(methods="fedprox").folder / PLAN
    before = plan.read_bytes()
    with pytest.raises(fedco.UserError, match=cause):
        compare(**{"methods": "fedprox"} | change)
    assert plan.read_bytes() == before


def test_a_setting_newer_than_the_folder_counts_once_it_is_set(compare):
    path = compare().folder / PLAN
    plan = json.loads(path.read_text())
    del plan["cells"][0]["resolved"]["momentum"]
    path.write_text(json.dumps(plan))
    with pytest.raises(fedco.UserError, match="momentum = unset"):
        compare(momentum=0)
    assert len(written(compare())) == 1


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        ({"methods": "fedavg,fedprx"}, "Did you mean 'fedprox'"),
        ({"methods": "fedavg,fedbn"}, "needs BatchNorm"),
        ({"methods": "fedavg,lasa+fedlc"}, "both set the objective"),
        ({"methods": ""}, "Name the methods"),
        ({"alpha": [0.5, -1]}, "alpha cannot be -1"),
        ({"clients": [3, 5000]}, "5,?000"),
        ({"sweep": {"alpah": [1]}}, "Did you mean 'alpha'"),
        ({"sweep": {"alpha": []}}, "needs numbers or names"),
        ({"sweep": {"fesa.weight": [1]}}, "none of the methods"),
        ({"seed": "0,1"}, "--seeds"),
        ({"seeds": 0}, "seeds cannot be 0"),
        ({"target": 80}, "target cannot be 80"),
        ({"baseline": "moon"}, "baseline"),
        ({"tune": 2, "seed": tuning.SEED}, "kept for tuning"),
    ],
)
def test_a_mistake_leaves_nothing_behind(compare, tmp_path, mistake, cause):
    with pytest.raises(fedco.UserError, match=cause):
        compare(**mistake)
    assert not (tmp_path / "out").exists()


def test_a_folder_in_other_use_is_refused(compare, tmp_path):
    (tmp_path / "results.csv").write_text("mine")
    with pytest.raises(fedco.UserError, match=r"already holds results\.csv"):
        compare(out=tmp_path)
    with RunFolder(compare().folder).locked(), pytest.raises(fedco.UserError, match="Another process"):
        compare()


def test_a_broken_cell_costs_no_other_and_goes_on_later(compare, monkeypatch):
    methods = [Explodes, Fails, "fedavg"]
    monkeypatch.setattr(Fails, "broken", [KeyError("gone")])
    exploded, failed, plain = compare(methods=methods).cells
    assert (exploded.status, failed.status, plain.status) == ("diverged", "failed", "finished")
    assert "round 1" in exploded.error and "gone" in failed.error
    Fails.broken.clear()
    heard = Notes()
    exploded, mended, plain = compare(methods=methods, progress=heard).cells
    assert (exploded.status, mended.error, weights(mended)) == ("diverged", None, weights(plain))
    assert heard.done == heard.total == 1  # the failed cell's second round, and nothing else


def test_the_command_sweeps_prints_and_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fedco.report.write", lambda folder, pdf: (folder / "report.html").touch())
    np.savez("data.npz", **blobs())
    (tmp_path / "a.toml").write_text('data = "data.npz"\nmethod = "moon"\nrounds = 1\nclients = 3\nalpha = 7')
    flags = "--methods fedlc,fedrs --seeds 1 --alpha 0.5,1 --sweep optimizer=sgd,adamw --validation 0.2 --workers 1"
    done = CliRunner().invoke(app, ["compare", "a.toml", *flags.split()])
    assert done.exit_code == 0, done.output
    assert "vs fedlc" in done.stdout and "Validation %" in done.stdout
    rows = read_csv(tmp_path / "runs/001/results.csv")
    assert [(row["alpha"], row["optimizer"]) for row in rows[::2]] == [
        *[("0.5", "sgd"), ("0.5", "adamw"), ("1.0", "sgd"), ("1.0", "adamw")]
    ]
    assert all(0 < float(row["validation_accuracy"]) <= 1 for row in rows)
    assert [str(path) for path in tmp_path.rglob("report.html")] == [str(tmp_path / "runs/001/report.html")]
    assert CliRunner().invoke(app, ["resume", "runs/001"]).stdout == done.stdout
    assert CliRunner().invoke(app, ["resume", "runs/001", "--rounds", "2"]).exit_code == 2


class Knobs(Part):
    scale: float = Field(2.0, gt=0)
    share: float = Field(0.5, ge=0, le=1)
    decay: float = Field(0.99, ge=0, lt=1)
    steps: int = Field(4, ge=1)
    unscaled: float = 0.0
    switch: bool = True

    def rescale(self, client):
        return 1.0


@pytest.mark.parametrize(
    ("name", "default", "edges"),
    [
        ("scale", 2.0, (0.2, 2, 20)),
        ("share", 0.5, (0, 0.5, 1)),
        ("decay", 0.99, (0.9, 0.99, 0.999)),
        ("steps", 4, (0, 4, 40)),
    ],
)
def test_candidates_begin_at_the_default_and_cover_both_halves_of_the_range(name, default, edges):
    first, *others = tuning.candidates(Knobs, name, default, 3)
    lower, upper = sorted(others)
    assert first == default and type(upper) is type(default)
    assert edges[0] < lower < edges[1] < upper < edges[2]


def test_tuning_gives_each_method_its_budget_and_uses_the_winner(compare):
    request = {"methods": ["fedavg", Knobs], "tune": 3, "knobs": {"share": 0.1}, "sweep": {"knobs.decay": [0.5]}}
    comparison = compare(**request)
    plain, knobs = comparison.trials[:3], comparison.trials[3:]
    assert plain[0].tuned == {"lr": 0.01}
    assert knobs[0].tuned == {"lr": 0.01, "knobs.scale": 2, "knobs.steps": 4}
    assert [trial.tuned["lr"] for trial in plain] == [trial.tuned["lr"] for trial in knobs]
    assert {(t.result.config["seed"], t.result.config["validation"]) for t in comparison.trials} == {(tuning.SEED, 0.1)}
    for cell, trials in zip(comparison.cells, (plain, knobs), strict=True):
        # Two short rounds leave the model far from trained, so the largest rate wins.
        assert cell.result.config["lr"] == cell.tuned["lr"] == max(trial.tuned["lr"] for trial in trials)
        assert cell.result.config["validation"] == 0
    assert sum(int(row["chosen"]) for row in read_csv(comparison.folder / "trials.csv")) == 2
    before, grown = written(comparison), compare(**request, seeds=2)
    assert before.items() <= written(grown).items() and len(written(grown)) == len(before) + 2
    assert grown.cells[3].tuned == comparison.cells[1].tuned


def test_tuning_does_not_depend_on_the_test_labels(compare, tmp_path):
    data = blobs()
    wrong = data | {"y_test": (data["y_test"] + 1) % 3}
    first, second = (compare(data=d, tune=3, out=tmp_path / str(n)).cells[0] for n, d in enumerate((data, wrong)))
    assert first.tuned == second.tuned != {"lr": 0.01}
    assert first.summary["test_accuracy"] > second.summary["test_accuracy"]


def test_a_dataset_is_read_once_for_all_cells(compare):
    class Noisy(torch.utils.data.Dataset):
        reads = 0

        def __len__(self):
            return 200

        def __getitem__(self, index):
            Noisy.reads += 1
            return torch.randn(3) + index % 2, index % 2

    comparison = compare(data=Noisy(), methods="fedavg,fedprox", seeds=2)
    assert [cell.status for cell in comparison.cells] == ["finished"] * 4
    assert Noisy.reads < 2 * 200
