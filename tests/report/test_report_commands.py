import csv

import pytest
from made_up import figures, make_run, split_of, words
from support import Heard
from typer.testing import CliRunner

import fedco
from fedco.cli.main import app


def test_a_run_ends_with_its_page(train, vectors):
    result = train(data=vectors, method="aca", clients=3, report=True)
    page = result.folder / "report.html"
    assert f"{result.test_accuracy:.2%} after round 2 of 2" in words(page.read_text())
    assert len(figures(page)) == 13 and not (result.folder / "figures").exists()


def test_a_failure_to_draw_does_not_cost_the_result(train, vectors, monkeypatch):
    monkeypatch.setattr("matplotlib.figure.Figure.add_axes", lambda *_: 1 / 0)
    heard = Heard()
    result = train(data=vectors, method="fedavg", clients=2, report=True, progress=heard)
    assert result.summary["rounds"] == 2 and not (result.folder / "report.html").exists()
    assert "ZeroDivisionError" in heard.notes[-1] and f"fedco report {result.folder}" in heard.notes[-1]


def test_a_comparison_ends_with_its_page_and_pdfs(vectors, tmp_path):
    small = {"data": vectors, "clients": 2, "rounds": 1, "epochs": 1, "workers": 1, "device": "cpu"}
    fedco.compare(methods=["fedavg", "aca"], seeds=1, out=tmp_path / "c", progress=False, **small)
    drawn = figures(tmp_path / "c" / "report.html").keys()
    assert drawn >= {"last-round", "differences", "accuracy", "weights", "split-1-heatmap"}
    assert {path.stem for path in (tmp_path / "c" / "figures").iterdir()} == drawn


def test_partition_shows_the_split_of_the_run(train, tmp_path):
    settings = {"clients": 4, "alpha": 0.2, "validation": 0.9, "seed": 5}
    trained = train(model="mlp", method="fedavg", rounds=1, **settings).clients()
    assert fedco.partition(progress=False, **settings).counts.tolist() == trained["counts"]
    (tmp_path / "c.toml").write_text("seed = 5\nclients = 9\nrounds = 3")
    flags = ["--clients", "4", "--alpha", "0.2", "--validation", "0.9", "--out", str(tmp_path / "p")]
    done = CliRunner().invoke(app, ["partition", str(tmp_path / "c.toml"), *flags])
    assert done.exit_code == 0 and "4 clients, 10 classes, 500 training rows" in done.stdout
    counts = [[0] * 10 for _ in range(4)]
    for line in csv.DictReader((tmp_path / "p" / "counts.csv").read_text().splitlines()):
        counts[int(line["client"])][trained["classes"].index(line["class"])] = int(line["rows"])
    assert counts == trained["counts"]
    assert (tmp_path / "p" / "figures" / "heatmap.pdf").exists()
    first = (tmp_path / "p" / "report.html").read_text()
    assert "dirichlet split with α = 0.2, seed 5" in first
    assert fedco.report.write(tmp_path / "p").read_text() == first


def test_a_split_replaces_an_earlier_split(tmp_path):
    fedco.report.write_partition(split_of([[1, 2]]), tmp_path)
    assert "7 training rows" in fedco.report.write_partition(split_of([[3, 4]]), tmp_path).read_text()


@pytest.mark.parametrize("name", ["report.html", "counts.csv", "partition.json"])
def test_a_split_overwrites_no_other_file(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(fedco.UserError, match=f"already holds {name}"):
        fedco.report.write_partition(split_of([[1, 2]]), tmp_path)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "{}")]


def test_mistakes_end_with_status_2_and_their_cause(tmp_path):
    run = make_run(tmp_path / "run", [0.5])
    for arguments, cause in [
        (["report", tmp_path / "absent"], "does not exist"),
        (["partition", "--out", run], "holds a run"),
        (["partition", "--out", run / "config.toml" / "below"], "Cannot write"),
        (["partition", "--alpha", "0"], "alpha cannot be"),
    ]:
        done = CliRunner().invoke(app, list(map(str, arguments)))
        assert (done.exit_code, cause in done.stderr) == (2, True), done.stderr
