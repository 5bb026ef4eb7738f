import shutil

import pytest
from made_up import figures, make_comparison, plates, words

from fedco.report import write
from fedco.report.canvas import styled
from fedco.report.comparison import comparison_page
from fedco.report.trends import groups
from fedco.study.results import Comparison

pytestmark = pytest.mark.filterwarnings("error")
LAST = {
    ("base", 1.0): [0.60, 0.70, 0.80],
    ("better", 1.0): [0.64, 0.75, 0.86],
    ("shaky", 1.0): [0.90, "diverged", "running"],
    ("base", 0.1): [0.40, 0.40, 0.40],
    ("better", 0.1): [0.30, 0.40, 0.50],
    ("shaky", 0.1): ["pending"] * 3,
}


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    outcomes = {(*key, seed): outcome for key, seeds in LAST.items() for seed, outcome in enumerate(seeds)}
    with styled():
        return comparison_page(Comparison.read(make_comparison(tmp_path_factory.mktemp("c") / "c", outcomes)))


def test_the_headline_is_of_the_last_round_and_of_a_method_that_finished_every_seed(page):
    # Every finished run had 95% in round 2, and one seed of shaky ended at 90%.
    assert page.facts[0] == ("Highest mean at alpha=1, last round", "75.00%", "better; base has 70.00%")
    assert page.facts[-1].value == "13 of 18"


def test_a_curve_is_the_mean_and_its_band_the_range_of_the_seeds(page):
    axes = plates(page)["accuracy"].axes[0]
    assert axes.get_title() == "alpha=1"
    assert axes.lines[1].get_ydata() == pytest.approx([20, 95, 75])
    assert {round(y) for x, y in axes.collections[1].get_paths()[0].vertices if x == 3} == {64, 86}


def test_differences_are_paired_and_filled_only_when_their_interval_excludes_zero(page):
    clear, unclear = (axes.lines[2] for axes in plates(page)["differences"].axes)
    # 4, 5 and 6 points: a mean of 5 and a deviation of 1, so ± 4.303 / √3.
    assert clear.get_xdata() == pytest.approx([2.516, 5, 7.484], abs=1e-3)
    assert clear.get_markerfacecolor() != "white" == unclear.get_markerfacecolor()


def test_a_swept_number_runs_upwards(page):
    axes = plates(page)["accuracy-by-alpha"].axes[0]
    assert [label.get_text() for label in axes.get_xticklabels()] == ["0.1", "1"]
    assert list(axes.lines[1].get_ydata()) == pytest.approx([40, 75])


def test_runs_without_a_result_are_shown(page):
    drawn = plates(page)
    remarks = [[text.get_text() for text in axes.texts] for axes in drawn["last-round"].axes]
    assert remarks == [["1 diverged, 1 pending"], ["3 pending"]]
    assert [line.get_marker() for line in drawn["accuracy"].axes[0].lines[3:]] == ["x", "."]
    listed = page.sections[0].listings[-1].rows
    assert len(listed) == 5 and listed[0] == ["shaky, alpha=1, seed 1", "diverged", "2", "The step is <i>NaN</i>."]


def test_a_panel_with_nothing_to_draw_says_so(tmp_path):
    outcomes = {("a", 0.1, 0): 0.5, ("b", 0.1, 0): 0.6, ("a", 1.0, 0): "pending", ("b", 1.0, 0): "pending"}
    with styled():
        drawn = plates(comparison_page(Comparison.read(make_comparison(tmp_path / "c", outcomes))))
    assert [[text.get_text() for text in axes.texts] for axes in drawn["accuracy"].axes] == [[], ["No result"]]
    assert [len(axes.lines) for axes in drawn["differences"].axes] == [3, 1]


def test_thirty_methods_are_each_drawn_once_beside_the_baseline_in_colours_that_do_not_repeat(tmp_path):
    methods = [f"m{number}" for number in range(30)]
    found = groups(Comparison(tmp_path, methods, "m7", [], []))
    assert [name for looks in found for name in looks if name != "m7"] == methods[:7] + methods[8:]
    assert all("m7" in looks and len({look["color"] for look in looks.values()}) == len(looks) for looks in found)


@pytest.mark.parametrize(("outcome", "said"), [("pending", "1 pending"), ("diverged", "1 diverged"), (0.5, "50.00%")])
def test_a_comparison_of_one_run_has_a_page_at_every_stage(tmp_path, outcome, said):
    path = write(make_comparison(tmp_path / "c", {("only", 0.5, 0): outcome}))
    assert said in words(path.read_text())
    assert ("accuracy" in figures(path)) == (outcome != "pending")


def test_a_figure_that_the_page_lost_is_removed_and_the_users_copy_is_not(tmp_path):
    folder = make_comparison(tmp_path / "c", {("only", 0.5, 0): "running"})
    write(folder, pdf=True)
    shutil.copy(folder / "figures" / "accuracy.pdf", folder / "figures" / "mine.pdf")
    (folder / "cells" / "0" / "metrics.jsonl").write_text("")
    kept = figures(write(folder, pdf=True)).keys()
    assert "accuracy" not in kept
    assert {path.stem for path in (folder / "figures").iterdir()} == {*kept, "mine"}
