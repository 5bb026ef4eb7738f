"""The tables of a comparison folder, as files."""

from typing import Any

from fedco.records import write_whole
from fedco.study import statistics
from fedco.study.formats import as_csv, as_latex, as_markdown
from fedco.study.results import Cell, Comparison, spell
from fedco.study.statistics import Cost, Estimate, Row, Worst
from fedco.study.tables import tables

FILES = ("results.csv", "trials.csv", "table.csv", "table.md", "table.tex")


def write(comparison: Comparison) -> None:
    found = tables(comparison)
    texts = {
        "results.csv": as_csv(_cell(comparison, cell) for cell in comparison.cells),
        "table.csv": as_csv(map(_row, statistics.rows(comparison))),
        "table.md": "\n\n".join(map(as_markdown, found)) + "\n",
        "table.tex": "% Needs \\usepackage{booktabs}\n" + "\n\n".join(map(as_latex, found)) + "\n",
    }
    if comparison.trials:
        texts["trials.csv"] = as_csv(_trial(comparison, trial) for trial in comparison.trials)
    for name, text in texts.items():
        write_whole(comparison.folder / name, text.encode())


def _cell(comparison: Comparison, cell: Cell) -> dict[str, Any]:
    target = statistics.target(comparison, cell.point)
    return {
        "method": cell.method,
        "alpha": cell.result.config.get("alpha") if cell.result else None,
        **cell.point,
        "seed": cell.seed,
        "test_accuracy": cell.summary.get("test_accuracy"),
        "validation_accuracy": cell.summary.get("validation_accuracy"),
        "own_accuracy": statistics.own_accuracy(cell),
        **_worst("class", statistics.worst_class(cell)),
        **_worst("client", statistics.worst_client(cell)),
        **_costs(statistics.cost_per_round(cell), target, statistics.cost_to(cell, target)),
        "tuned": spell(cell.tuned),
        **_state(comparison, cell),
    }


def _trial(comparison: Comparison, trial: Cell) -> dict[str, Any]:
    return {
        "method": trial.method,
        **trial.point,
        "seed": trial.seed,
        "settings": spell(trial.tuned),
        "validation_accuracy": trial.summary.get("validation_accuracy"),
        "chosen": int(any(cell.tuned == trial.tuned for cell in comparison.select(trial.method, trial.point))),
        **_state(comparison, trial),
    }


def _row(row: Row) -> dict[str, Any]:
    return {
        "method": row.method,
        **row.point,
        "seeds": len(row.cells),
        "finished": row.finished,
        **_estimate("test_accuracy", row.accuracy),
        **_estimate("difference", row.difference),
        "pairs": row.difference.count if row.difference else None,
        **_estimate("validation_accuracy", row.validation),
        **_estimate("own_accuracy", row.own_accuracy),
        **_worst("class", row.worst_class),
        **_worst("client", row.worst_client),
        **_costs(row.per_round, row.target, row.to_target),
        "reached": row.reached,
    }


def _estimate(name: str, value: Estimate | None) -> dict[str, Any]:
    return {name: value and value.mean, f"{name}_margin": value and value.margin}


def _worst(kind: str, worst: Worst | None) -> dict[str, Any]:
    return {f"worst_{kind}": worst and worst.name, f"worst_{kind}_accuracy": worst and worst.accuracy}


def _costs(per_round: Cost | None, target: float | None, to_target: Cost | None) -> dict[str, Any]:
    return {
        "seconds_per_round": per_round and per_round.seconds,
        "bytes_per_round": per_round and per_round.bytes,
        "target": target,
        **{f"{unit}_to_target": to_target and getattr(to_target, unit) for unit in Cost._fields},
    }


def _state(comparison: Comparison, cell: Cell) -> dict[str, Any]:
    return {"status": cell.status, "error": cell.error, "folder": str(cell.folder.relative_to(comparison.folder))}
