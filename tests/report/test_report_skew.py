import csv
import io
from math import log

import numpy as np
import pytest
from made_up import NAMES, awkward_split, plates, split_of

from fedco.report import Split
from fedco.report.canvas import styled
from fedco.report.clients import partition_page
from fedco.report.counts import counts_csv, split_table
from fedco.report.words import shorten
from fedco.study.formats import as_text

# The pool has 8, 4 and 4 of 16 rows, so q = (1/2, 1/4, 1/4, 0). No one holds the last class.
COUNTS = [[4, 0, 0, 0], [2, 1, 1, 0], [2, 2, 0, 0], [0, 1, 3, 0]]
ENTROPY = [0, 1.5 * log(2), log(2), log(4) / 4 + 0.75 * log(4 / 3)]
# 1·ln(1/½); equal to q; ½·ln 1 + ½·ln(½/¼); ¼·ln 1 + ¾·ln(¾/¼)
DIVERGENCE = [log(2), 0, log(2) / 2, 0.75 * log(3)]


def test_entropy_and_divergence_are_those_worked_out_by_hand():
    split = Split.of(split_of(COUNTS))
    assert split.entropy == pytest.approx(ENTROPY)
    assert split.divergence == pytest.approx(DIVERGENCE)
    assert split.pooled_entropy == pytest.approx(1.5 * log(2))
    assert split.figures(0) == ["4", "1", "0.000", "0.693"]
    assert split.figures(1) == ["4", "3", "1.040", "0.000"]


def test_the_pool_counts_rows_and_not_clients():
    # q = (9/10, 1/10), where a mean over clients would give (1/2, 1/2).
    assert Split.of(split_of([[9, 0], [0, 1]])).divergence == pytest.approx([log(10 / 9), log(10)])


def test_the_figures_draw_each_client_in_its_own_row():
    with styled():
        drawn = plates(partition_page(Split.of(split_of(COUNTS)), {}))
    for name, expected in [("entropy", ENTROPY), ("divergence", DIVERGENCE)]:
        assert drawn[name].axes[0].patches[0].get_data().values[::2] == pytest.approx(expected)
    shares = drawn["heatmap"].axes[0].images[0].get_array()
    assert shares.tolist()[2:] == [[50, 50, None, None], [None, 25, 75, None]]


def test_the_table_of_a_large_split_is_small_and_ends_with_the_most_skewed_client():
    counts = np.ones((1000, 200), int)
    counts[7, 1:] = 0
    lines = as_text(split_table(Split.of(split_of(counts)))).splitlines()
    assert len(lines) <= 24 and max(map(len, lines)) <= 100
    # Class 0 has 1,000 of the 999 · 200 + 1 rows, and ln 199.801 = 5.297.
    assert lines[21].split() == ["7", "1", "1", "0.000", "5.297", "c0", "100%"]
    assert "20 of the 1,000 clients" in lines[22]


def test_names_stay_text_in_the_terminal():
    text = as_text(split_table(Split.of(awkward_split())))
    assert "\x1b" not in text
    starts = [*NAMES[:-2], r"\x1b[2J\nz", "long long …g end"]
    assert all(line.startswith(start) for line, start in zip(text.splitlines()[2:12], starts, strict=True))


def test_no_cell_of_the_csv_is_a_formula():
    split = Split.of(split_of([[1, 0], [2, 3]], ["=1+1", "a,b"], ["@x", "猫"]))
    assert list(csv.reader(io.StringIO(counts_csv(split)))) == [
        ["client", "class", "rows"],
        ["'=1+1", "'@x", "1"],
        ["a,b", "'@x", "2"],
        ["a,b", "猫", "3"],
    ]


def test_a_shortened_name_keeps_its_end_and_can_be_encoded():
    assert shorten("hospital-of-the-north-17", 10) == "hospit…-17"
    assert shorten("a\udcff\u202e") == r"a\udcff\u202e"
