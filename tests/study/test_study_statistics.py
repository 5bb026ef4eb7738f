"""The figures and their formats, on folders written by hand."""

import subprocess
import sys

import pytest
from pytest import approx
from study_support import by_hand, read_csv

from fedco import UserError
from fedco.study import exports, statistics
from fedco.study.formats import as_text
from fedco.study.results import PLAN, Comparison
from fedco.study.tables import tables

T1, T2 = 12.7062, 4.30265  # the 97.5% points of Student's t with one and two degrees of freedom


def test_the_mean_is_of_the_last_round_and_the_difference_is_paired(tmp_path):
    curves = {"base": [[0.9, 0.5], [0.9, 0.6], [0.9, 0.7]], "new": [[0.1, 0.51], [0.1, 0.62], [0.1, 0.73]]}
    base, new = statistics.rows(by_hand(tmp_path, curves))
    # The deviations are 0.1 for the baseline, and 0.01 for the differences 0.01, 0.02 and 0.03.
    assert base.accuracy == approx((0.6, T2 * 0.1 / 3**0.5, 3), rel=1e-5)
    assert new.difference == approx((0.02, T2 * 0.01 / 3**0.5, 3), rel=1e-5)
    assert base.difference is None


def test_one_seed_gives_no_interval(tmp_path):
    accuracy = tables(by_hand(tmp_path, {"base": [[0.5]], "new": [[0.25]]}))[0]
    assert accuracy.rows == [["base", "1", "50.00", ""], ["new", "1", "25.00", "-25.00"]]


def test_an_unfinished_seed_is_counted_and_left_out_of_the_pairs(tmp_path):
    comparison = by_hand(tmp_path, {"base": [[0.5], [0.6], "pending"], "new": ["diverged", [0.7], [0.9]]})
    accuracy = tables(comparison)[0]
    # Two values d apart have the standard error d/2.
    assert accuracy.rows[1] == ["new", "2 of 3", f"80.00 ± {10 * T1:.2f}", "+10.00 (n=1)"]
    assert accuracy.notes[-1] == "new, seed 0 diverged: The loss is nan."
    exports.write(comparison)
    rows = read_csv(tmp_path / "results.csv")
    assert [(row["status"], row["test_accuracy"]) for row in rows[1:4]] == [
        *[("finished", "0.6"), ("pending", ""), ("diverged", "")]
    ]


def test_cost_to_the_target_is_over_the_seeds_that_reach_it(tmp_path):
    curves = {"base": [[0.6, 0.1, 0.9], [0.1, 0.2, 0.7], [0.1, 0.2, 0.3]]}
    (row,) = statistics.rows(by_hand(tmp_path, curves, target=0.6))
    assert (row.reached, row.to_target, row.per_round) == (2, (2, 4, 600), (1, 2, 300))  # after 1 round and after 3


def test_the_default_target_follows_the_baseline(tmp_path):
    comparison = by_hand(tmp_path, {"base": [[0.4], [0.6]], "new": [[0.44, 0.46], [0.2]]})
    new = statistics.rows(comparison)[1]
    assert (new.target, new.reached, new.to_target.rounds) == (approx(0.45), 1, 2)
    assert "90% of the mean test accuracy of base" in tables(comparison)[-1].notes[-1]


def test_the_worst_is_named_by_majority_and_skips_what_was_not_tested(tmp_path):
    scores = [[0.1, 0.9], [0.8, 0.3], [None, 0.5]]
    comparison = by_hand(
        tmp_path,
        {"local": [[0.5]] * 3},
        class_accuracy=lambda _, seed: scores[seed],
        own_accuracy=lambda _, seed: scores[seed],
    )
    (row,) = statistics.rows(comparison)
    assert row.worst_class == ("b", approx(0.3))
    assert row.worst_client == ("1", 0.125)
    assert row.own_accuracy.mean == approx((0.5 + 0.55 + 0.5) / 3)


@pytest.mark.parametrize(
    ("name", "in_csv", "in_markdown", "in_latex", "on_screen"),
    [
        ("<b>x</b>", None, r"\<b\>x\</b\>", r"\textless{}b\textgreater{}x\textless{}/b\textgreater{}", None),
        ("=1+1", "'=1+1", None, None, None),
        (" @x", "' @x", None, None, None),
        ("a_b%$", None, r"a\_b%\$", r"a\_b\%\$", None),
        ("a|b,\\", None, r"a\|b,\\", r"a\textbar{}b,\textbackslash{}", None),
        ("[red]x", None, r"\[red\]x", "{[}red]x", None),
        ("a\x1b\nb", r"a\x1b\nb", r"a\\x1b\\nb", r"a\textbackslash{}x1b\textbackslash{}nb", r"a\x1b\nb"),
    ],
)
def test_names_stay_text(tmp_path, name, in_csv, in_markdown, in_latex, on_screen):
    comparison = by_hand(tmp_path, {"base": [[0.5]], "new": [[0.25]]}, classes=(name, "b"), clients=("0", name))
    exports.write(comparison)
    for file in ("results.csv", "table.csv"):
        row = read_csv(tmp_path / file)[1]
        assert row["worst_class"] == row["worst_client"] == (in_csv or name)
    assert row["difference"] == "-0.25"
    shown = in_markdown or name
    assert f"| new | 25.00 | {shown} | 12.50 | {shown} |\n" in (tmp_path / "table.md").read_text()
    shown = in_latex or name
    assert f"new & 25.00 & {shown} & 12.50 & {shown} \\\\\n" in (tmp_path / "table.tex").read_text()
    assert as_text(tables(comparison)[1]).count(on_screen or name) == 4


def test_a_folder_is_read_and_tabulated_without_pytorch(tmp_path):
    by_hand(tmp_path, {"base": [[0.5]]})
    code = "import sys; from fedco.study import exports, results; exports.write(results.Comparison.read(sys.argv[1]))"
    subprocess.run([sys.executable, "-c", f"{code}; sys.exit('torch' in sys.modules)", tmp_path], check=True)


@pytest.mark.parametrize(("text", "cause"), [("{", "Cannot read"), ("{}", "damaged"), ('{"format": 99}', "newer")])
def test_a_damaged_plan_is_named(tmp_path, text, cause):
    (tmp_path / PLAN).write_text(text)
    with pytest.raises(UserError, match=cause):
        Comparison.read(tmp_path)
