"""`fedco compare`."""

from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedco.cli import train
from fedco.cli.options import assignment, run_flags, typed
from fedco.errors import RunError

if TYPE_CHECKING:
    from fedco.study.results import Comparison


@run_flags(without=("method",))
def compare(
    config: Annotated[
        Path | None, typer.Argument(metavar="[CONFIG.toml]", help="Settings of every cell, over which flags win")
    ] = None,
    methods: Annotated[str | None, typer.Option(metavar="A,B,...", help="See `fedco methods`")] = None,
    seeds: Annotated[int | None, typer.Option(metavar="N", help="Seeds, counted from --seed. Default: 3")] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The folder to make or extend. Default: runs/001, runs/002, ...")
    ] = None,
    sweep: Annotated[
        list[str] | None, typer.Option(metavar="KEY=V1,V2", help="Values of any setting. May be repeated")
    ] = None,
    baseline: Annotated[
        str | None, typer.Option(metavar="METHOD", help="What differences are from. Default: fedavg, or the first")
    ] = None,
    target: Annotated[
        float | None, typer.Option(metavar="ACCURACY", help="From 0 to 1. Default: 90% of the baseline's mean")
    ] = None,
    tune: Annotated[
        int | None, typer.Option(metavar="BUDGET", help="Trials for each method, on validation data. Default: 0")
    ] = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Train several methods on the same splits, and tabulate them. The same command again goes on."""
    from fedco import api

    swept: dict[str, list[Any]] = {}
    for key, values in map(assignment, sweep or []):
        swept.setdefault(key, []).extend(typed(value.strip()) for value in values.split(",") if value.strip())
    own = {"methods": methods, "seeds": seeds, "sweep": swept, "baseline": baseline, "target": target, "tune": tune}
    conclude(api.compare(config, out=out, **settings | {key: value for key, value in own.items() if value is not None}))


@wraps(train.resume)
def resume(folder: Path, **flags: Any) -> None:
    from fedco.study.results import Comparison

    if Comparison.holds(folder.expanduser()):
        compare(out=folder, **flags)
    else:
        train.resume(folder=folder, **flags)


def conclude(comparison: "Comparison") -> None:
    from fedco.display import printable
    from fedco.study.formats import as_text
    from fedco.study.running import how_to_go_on
    from fedco.study.tables import tables

    print(*map(as_text, tables(comparison)), sep="\n\n")
    print(printable(f"\nresults.csv, table.csv, table.md, table.tex and report.html are in {comparison.folder}"))
    if failed := sum(cell.status == "failed" for cell in comparison.cells):
        raise RunError(f"{failed} of {len(comparison.cells)} cells failed.\n{how_to_go_on(comparison.folder)}")
