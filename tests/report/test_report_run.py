import json
import re
import subprocess
import sys

import matplotlib
import numpy as np
import pytest
from made_up import NAMES, awkward_split, figures, make_run, plates, split_of, words

from fedco import UserError
from fedco.records import Result
from fedco.report import Split, write, write_partition
from fedco.report.canvas import styled
from fedco.report.run import run_page
from fedco.report.weights import weight_plates

pytestmark = pytest.mark.filterwarnings("error")
OF_THE_SPLIT = {"heatmap", "sizes", "entropy", "divergence"}


def page_of(folder):
    with styled():
        return run_page(Result.read(folder))


def test_the_headline_is_the_last_round_and_the_costs_are_sums(tmp_path):
    page = page_of(make_run(tmp_path / "run", [0.3, 0.9, None, 0.5]))
    assert [tuple(fact) for fact in page.facts] == [
        ("Test accuracy", "50.00%", "after round 4 of 4"),
        ("Worst class", "10.00%", "class c1"),
        ("Worst client", "20.00%", "client 0"),
        ("Training time", "8.0 s", "2.0 s a round"),
        ("Traffic", "16.0 kB", "4.0 kB of it from clients"),
    ]
    drawn = plates(page)
    assert drawn["accuracy"].axes[0].lines[0].get_xydata().tolist() == [[1, 30], [2, 90], [4, 50]]
    assert [line.get_ydata().tolist() for line in drawn["bytes"].axes[0].lines] == [[3, 6, 9, 12], [1, 2, 3, 4]]
    assert "weights" not in drawn


def test_a_running_run_shows_its_last_evaluation_and_ignores_a_half_written_line(tmp_path):
    folder = make_run(tmp_path / "run", [0.9, 0.4, None], finished=False, rounds=9)
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"round": 4, "test_acc')
    text = words(write(folder).read_text())
    assert "40.00% after round 2 of 9" in text and "it has had 3 of 9 rounds" in text


def test_a_run_with_no_round_shows_its_split(tmp_path):
    assert figures(write(make_run(tmp_path / "run", [], finished=False, rounds=9))).keys() == OF_THE_SPLIT


def test_the_share_by_size_is_among_the_clients_of_the_round():
    split = Split.of(split_of([[10, 0], [100, 100], [15, 15]]))
    with styled():
        _, against_entropy = weight_plates([{"round": 1, "weights": {"0": 0.5, "2": 0.5}}], split, 1)
    # By size they would have 10/40 and 30/40.
    assert against_entropy.drawing.lines[0].get_xydata() == pytest.approx(np.array([[0, 2], [np.log(2), 2 / 3]]))


def test_a_line_of_weights_leads_to_the_share_by_size():
    metrics = [{"round": number, "weights": {"0": first, "1": 1 - first}} for number, first in [(1, 0.5), (2, 0.75)]]
    with styled():
        axes = weight_plates(metrics, Split.of(split_of([[1, 0], [2, 2]])), 2)[0].drawing
    assert [list(line.get_ydata()) for line in axes.lines] == [[50, 75], [75, 20], [50, 25], [25, 80]]


def test_awkward_names_are_drawn_as_text(tmp_path):
    own = {"own_accuracy": [None, *[0.5] * 9]}
    equal = dict.fromkeys(map(str, range(10)), 0.1)
    folder = make_run(tmp_path / "run", [0.5], awkward_split(), weights=lambda _: equal, summary=own)
    drawn = figures(write(folder))
    for name in (*OF_THE_SPLIT, "class-accuracy", "client-accuracy", "weights"):
        assert set(NAMES[:8]) <= set(drawn[name].split()), name
    assert "Own model" in drawn["client-accuracy"]


def test_pdfs_are_a_column_wide_with_truetype_fonts_whatever_the_names(tmp_path):
    folder = write_partition(split_of([[1, 2], [3, 0]], NAMES[5:7], NAMES[8:]), tmp_path).parent
    assert {path.stem for path in (folder / "figures").iterdir()} == OF_THE_SPLIT
    for path in (folder / "figures").iterdir():
        content = path.read_bytes()
        assert b"/FontFile2" in content and b"/Type3" not in content
        assert float(re.search(rb"/MediaBox \[ 0 0 ([\d.]+)", content)[1]) == pytest.approx(3.3 * 72)


def test_a_page_stays_small_with_many_clients_classes_and_rounds(tmp_path):
    rng = np.random.default_rng(0)

    def weights(_):
        return {str(client): rng.random() for client in rng.choice(10_000, 20, replace=False)}

    split = split_of(rng.integers(0, 9, (10_000, 200)))
    page = write(make_run(tmp_path / "run", rng.random(1000).tolist(), split, weights=weights))
    assert len(figures(page)) == 12
    assert page.stat().st_size < 1_000_000


def test_the_callers_matplotlib_settings_neither_change_nor_matter(tmp_path):
    folder = make_run(tmp_path / "run", [], finished=False, rounds=1)
    plain = write(folder).read_bytes()
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30, "axes.facecolor": "red"}):
        before = matplotlib.rcParams.copy()
        assert write(folder).read_bytes() == plain
        assert dict.__eq__(matplotlib.rcParams, before)


def test_the_command_loads_neither_pytorch_nor_pyplot(tmp_path):
    folder = make_run(tmp_path / "run", [], finished=False, rounds=1)
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "fedco", "report", folder], capture_output=True, text=True
    )
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and (folder / "figures" / "heatmap.pdf").exists()
    assert "matplotlib.figure" in loaded and not loaded & {"torch", "scipy", "matplotlib.pyplot"}


@pytest.mark.parametrize("others", [{}, {"config.toml": "title = 'A site'"}, {"partition.json": '{"disk": 1}'}])
def test_another_programs_report_is_left_alone(tmp_path, others):
    for name, content in {"report.html": "theirs", **others}.items():
        (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match="no folder of a run"):
        write(tmp_path, pdf=True)
    assert (tmp_path / "report.html").read_text() == "theirs" and not (tmp_path / "figures").exists()


def test_damaged_files_are_named_and_the_old_page_stays(tmp_path):
    folder = make_run(tmp_path / "run", [0.5])
    (folder / "report.html").write_text("old")
    (folder / "metrics.jsonl").write_text(json.dumps({"test_accuracy": 0.5}) + "\n")
    with pytest.raises(UserError, match=r"damaged.*round"):
        write(folder)
    assert (folder / "report.html").read_text() == "old"
