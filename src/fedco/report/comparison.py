"""The page of a comparison."""

from typing import Any

from fedco.config import merge
from fedco.records import CLIENTS
from fedco.report.clients import data_name, split_section
from fedco.report.page import Fact, Listing, Page, Section
from fedco.report.skew import Split
from fedco.report.standings import absent, cost_plates, standing_plates, weakest_plates
from fedco.report.trends import accuracy_curves, loss_curves, sweep_curves
from fedco.report.weights import weight_plates
from fedco.report.words import counted, percent, shorten
from fedco.study import statistics
from fedco.study.results import Cell, Comparison, Plan, spell, spell_value
from fedco.study.statistics import Row
from fedco.study.tables import tables

_MOST_POINTS = 4
"""That get a headline, or a split drawn, each."""
_UNFOLDED = 40
"""The most rows with which the table of accuracy starts open."""


def comparison_page(comparison: Comparison) -> Page:
    rows, settings = statistics.rows(comparison), _settings(comparison)
    listings = [
        Listing(table.title, table.headings, table.rows, table.notes, table.numeric, index > 0 or len(rows) > _UNFOLDED)
        for index, table in enumerate(tables(comparison))
    ]
    sections = [
        Section(
            "Results",
            [*standing_plates(comparison, rows), *sweep_curves(comparison, rows)],
            listings + _unfinished(comparison),
        ),
        Section("Accuracy by round", accuracy_curves(comparison)),
        Section("Loss by round", loss_curves(comparison)),
        Section("Classes and clients", weakest_plates(comparison, rows)),
        Section("Cost", cost_plates(comparison, rows)),
        *_weights(comparison),
        *_splits(comparison),
    ]
    lacking = absent(comparison.cells)
    seeds = counted(len({cell.seed for cell in comparison.cells}), "seed")
    on = f" on {data_name(settings)}" if "data" in settings and "data" not in comparison.swept else ""
    return Page(
        counted(len(comparison.methods), "method") + on,
        ", ".join([seeds, f"against {comparison.baseline}", *(f"{key} swept" for key in comparison.swept)]),
        _facts(comparison, rows),
        sections,
        settings,
        [f"Of {counted(len(comparison.cells), 'run')}: {lacking}. Means are of the finished ones."] if lacking else [],
    )


def _facts(comparison: Comparison, rows: list[Row]) -> list[Fact]:
    facts = []
    for point in comparison.points[:_MOST_POINTS]:
        here = [row for row in rows if row.point == point]
        means = {row.method: row.accuracy.mean for row in here if row.accuracy}
        # A mean that leaves out its diverged seeds must not take the headline.
        whole = [row.method for row in here if row.accuracy and row.finished == len(row.cells)]
        if whole:
            leader = max(whole, key=means.__getitem__)
            detail = shorten(leader, 40)
            if leader != comparison.baseline and comparison.baseline in means:
                detail += f"; {shorten(comparison.baseline, 40)} has {percent(means[comparison.baseline])}"
            label = "Highest mean" + (f" at {shorten(spell(point), 60)}" if point else "") + ", last round"
            facts.append(Fact(label, percent(means[leader]), detail))
    finished = sum(row.finished for row in rows)
    return [*facts, Fact("Runs finished", f"{finished:,} of {len(comparison.cells):,}")]


def _unfinished(comparison: Comparison) -> list[Listing]:
    rows = [
        [cell.label, cell.status, f"{len(cell.result.metrics) if cell.result else 0:,}", cell.error or ""]
        for cell in comparison.cells
        if cell.status != "finished"
    ]
    headings = ["Run", "State", "Rounds done", "Cause"]
    return [Listing("Runs without a result", headings, rows, numeric=[False, False, True, False])] if rows else []


def _settings(comparison: Comparison) -> dict[str, Any]:
    """Those on which all runs that have them agree, and the swept ones."""
    plan = Plan.read(comparison.folder)
    seen: dict[str, list[Any]] = {}
    for config in [cell.result.config for cell in comparison.cells if cell.result] or [plan.settings]:
        for key, value in merge(config).items():
            seen.setdefault(key, []).append(value)
    agreed = {key: values[0] for key, values in seen.items() if values.count(values[0]) == len(values)}
    renamed = {f"method {name}": text for name, text in plan.methods.items() if name != text}
    varied: dict[str, list[Any]] = {"seed": plan.seeds, **plan.sweep}
    return agreed | renamed | {key: ", ".join(map(spell_value, values)) for key, values in varied.items()}


def _weights(comparison: Comparison) -> list[Section]:
    for cell in comparison.cells:
        if (run := cell.result) and run.metrics and "weights" in run.metrics[0] and "counts" in run.clients():
            plates = weight_plates(run.metrics, Split.of(run.clients()), run.config["rounds"])
            return [Section(f"Aggregation in one run: {cell.label}", plates)]
    return []


def _splits(comparison: Comparison) -> list[Section]:
    """The first seed's, once for each point at which it differs."""
    first: dict[str, Cell] = {}
    for cell in comparison.cells:
        if cell.seed == comparison.cells[0].seed and (cell.folder / CLIENTS).is_file():
            first.setdefault(spell(cell.point), cell)
    distinct: list[tuple[dict[str, Any], Cell]] = []
    for cell in first.values():
        if cell.result and "counts" in (split := cell.result.clients()) and split not in [one for one, _ in distinct]:
            distinct.append((split, cell))
    sections = []
    for number, (split, cell) in enumerate(distinct[:_MOST_POINTS], 1):
        section = split_section(Split.of(split))
        plates = [plate._replace(name=f"split-{number}-{plate.name}") for plate in section.plates]
        sections.append(Section(f"{section.title}: {spell({**cell.point, 'seed': cell.seed})}", plates))
    return sections
