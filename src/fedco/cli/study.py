"""`fedco compare`, `fedco reproduce`, and `fedco resume` for their folders."""

from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedco.cli import train
from fedco.cli.options import ConfigFile, assignment, run_flags, typed
from fedco.errors import RunError

if TYPE_CHECKING:
    from fedco.study.results import Comparison

_OUT = typer.Option(metavar="DIR", help="The folder to make or extend. Default: runs/001, runs/002, ...")


@run_flags(without=("method",))
def compare(
    config: ConfigFile = None,
    methods: Annotated[str | None, typer.Option(metavar="A,B,...", help="See `fedco methods`")] = None,
    seeds: Annotated[int | None, typer.Option(metavar="N", help="Seeds, counted from --seed. Default: 3")] = None,
    out: Annotated[Path | None, _OUT] = None,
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
    _conclude(api.compare(config, out=out, **_joined(settings, own)))


@run_flags(without=("method",))
def reproduce(
    name: Annotated[str | None, typer.Argument(metavar="NAME", help="Without one, list the experiments")] = None,
    scale: Annotated[
        str | None, typer.Option(metavar="small|full", help="Default: small, which fits two cores")
    ] = None,
    out: Annotated[Path | None, _OUT] = None,
    methods: Annotated[str | None, typer.Option(metavar="A,B,...", help="In place of the experiment's own")] = None,
    seeds: Annotated[int | None, typer.Option(metavar="N", help="Seeds, counted from --seed. Default: 1")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say how long it would take, and stop")] = False,
    *,
    settings: dict[str, Any],
) -> None:
    """Run an experiment of the FedCO paper. Its protocol replaces the defaults below, and flags win over it."""
    if name is None:
        from fedco.study.paper import EXPERIMENTS

        for known, experiment in EXPERIMENTS.items():
            print(f"{known:12} {experiment.about}")
        print("\nRun one with: fedco reproduce NAME --scale small|full --out DIR")
        return
    from fedco import api

    own = {"scale": scale, "methods": methods, "seeds": seeds, "dry_run": dry_run}
    if isinstance(found := api.reproduce(name, out=out, **_joined(settings, own)), Path):
        print(f"The heatmap is in {found}")
    elif found:
        _conclude(found)


@wraps(train.resume)
def resume(folder: Path, **flags: Any) -> None:
    from fedco.study.results import Comparison

    if Comparison.holds(folder.expanduser()):
        compare(out=folder, **flags)
    else:
        train.resume(folder=folder, **flags)


def _joined(settings: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """--set can spell any keyword, and none may be passed twice."""
    return settings | {key: value for key, value in own.items() if value is not None}


def _conclude(comparison: "Comparison") -> None:
    from fedco.display import printable
    from fedco.study.formats import as_text
    from fedco.study.tables import tables

    print(*map(as_text, tables(comparison)), sep="\n\n")
    print(printable(f"\nresults.csv, table.csv, table.md, table.tex and report.html are in {comparison.folder}"))
    if any(cell.status == "failed" for cell in comparison.cells):
        raise typer.Exit(RunError.exit_code)
