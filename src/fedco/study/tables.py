"""A comparison's figures as tables of plain text, which every format escapes in its own way."""

from collections.abc import Callable

from rich.filesize import decimal

from fedco.study import statistics
from fedco.study.formats import Table
from fedco.study.results import Comparison, spell, spell_value
from fedco.study.statistics import TARGET_SHARE, Estimate, Row, Worst

Column = tuple[str, bool, Callable[[Row], str]]
"""A heading, whether the cells are figures, and how a row gives its cell."""


def tables(comparison: Comparison) -> list[Table]:
    """Accuracy, the weakest, cost, and the choices of tuning if there was any. Empty tables are left out."""
    rows = statistics.rows(comparison)
    found = [make(comparison, rows) for make in (_accuracy, _weakest, _cost, _choices)]
    return [table for table in found if len(table.headings) > 1 + len(comparison.swept)]


def tabulate(title: str, comparison: Comparison, rows: list[Row], columns: list[Column], notes: list[str]) -> Table:
    """`columns` after the swept settings and the method, without those that are empty throughout."""
    kept = [column for column in columns if any(map(column[2], rows))]
    return Table(
        title,
        [*comparison.swept, "Method", *(heading for heading, _, _ in kept)],
        [False] * (len(comparison.swept) + 1) + [numeric for _, numeric, _ in kept],
        [[*map(spell_value, row.point.values()), row.method, *(cell(row) for _, _, cell in kept)] for row in rows],
        notes,
    )


def percent(value: Estimate | None, sign: str = "") -> str:
    if value is None:
        return ""
    return f"{100 * value.mean:{sign}.2f}" + ("" if value.margin is None else f" ± {100 * value.margin:.2f}")


def _accuracy(comparison: Comparison, rows: list[Row]) -> Table:
    columns: list[Column] = [
        ("Seeds", True, lambda row: _share(row.finished, len(row.cells))),
        ("Test %", True, lambda row: percent(row.accuracy)),
        ("Published %", True, lambda row: _published(row, "accuracy", ".2f")),
        (f"vs {comparison.baseline}", True, _difference),
        ("Validation %", True, lambda row: percent(row.validation)),
        ("Own model %", True, lambda row: percent(row.own_accuracy)),
    ]
    notes = ["The last round's mean over the finished seeds, ± its 95% t interval. Differences are paired by seed."]
    notes += [f"{cell.label} {cell.status}: {cell.error}" for cell in comparison.cells if cell.error]
    return tabulate("Accuracy", comparison, rows, columns, notes)


def _weakest(comparison: Comparison, rows: list[Row]) -> Table:
    columns: list[Column] = [
        ("Worst class %", True, lambda row: _score(row.worst_class)),
        ("Class", False, lambda row: row.worst_class.name if row.worst_class else ""),
        ("Worst client %", True, lambda row: _score(row.worst_client)),
        ("Client", False, lambda row: row.worst_client.name if row.worst_client else ""),
    ]
    note = "The mean of each seed's lowest accuracy, and the name that was lowest most often."
    return tabulate("Worst class and client", comparison, rows, columns, [note])


def _cost(comparison: Comparison, rows: list[Row]) -> Table:
    columns: list[Column] = [
        ("s/round", True, lambda row: f"{row.per_round.seconds:.2f}" if row.per_round else ""),
        ("Published s (RTX 4090)", True, lambda row: _published(row, "seconds", ".1f")),
        ("Bytes/round", True, lambda row: decimal(round(row.per_round.bytes)) if row.per_round else ""),
        ("Target %", True, lambda row: "" if row.target is None else f"{100 * row.target:.2f}"),
        ("Reached", True, lambda row: "" if row.target is None else f"{row.reached} of {len(row.cells)}"),
        ("Rounds", True, lambda row: f"{row.to_target.rounds:.1f}" if row.to_target else ""),
        ("Seconds", True, lambda row: f"{row.to_target.seconds:.1f}" if row.to_target else ""),
        ("Bytes", True, lambda row: decimal(round(row.to_target.bytes)) if row.to_target else ""),
    ]
    notes = ["Rounds, seconds and bytes to the target are means over the seeds that reached it."]
    if comparison.target is None:
        notes.append(f"The target is {TARGET_SHARE:.0%} of the mean test accuracy of {comparison.baseline}.")
    return tabulate("Cost", comparison, rows, columns, notes)


def _choices(comparison: Comparison, rows: list[Row]) -> Table:
    def tried(row: Row) -> str:
        trials = [trial for trial in comparison.trials if (trial.method, trial.point) == (row.method, row.point)]
        return _share(sum(trial.status == "finished" for trial in trials), len(trials)) if trials else ""

    columns: list[Column] = [
        ("Trials", True, tried),
        ("Chosen", False, lambda row: spell(row.cells[0].tuned) if row.cells else ""),
    ]
    return tabulate("Tuning", comparison, rows, columns, ["Chosen by validation accuracy, on a seed of its own."])


def _share(done: int, planned: int) -> str:
    return str(done) if done == planned else f"{done} of {planned}"


def _difference(row: Row) -> str:
    fewer = row.difference and row.difference.count < len(row.cells) and f" (n={row.difference.count})"
    return percent(row.difference, "+") + (fewer or "")


def _published(row: Row, measure: str, style: str) -> str:
    return next((format(cell.published[measure], style) for cell in row.cells if measure in cell.published), "")


def _score(worst: Worst | None) -> str:
    return f"{100 * worst.accuracy:.2f}" if worst else ""
