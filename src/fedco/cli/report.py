"""`fedco report` and `fedco partition`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from fedco.cli.options import ConfigFile, run_flags


def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder of a run, a comparison or a partition")],
) -> None:
    """Redraw a folder's report.html, during a run too, and write its figures as PDF."""
    from fedco.report import write

    _conclude(write(folder, pdf=True))


@run_flags("data", "label", "site", "group", "partition", "clients", "alpha", "validation", "seed", "set")
def partition(
    config: ConfigFile = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Also write a page, its figures as PDF and the counts as CSV")
    ] = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Show the split that a run with these settings would use, without training."""
    from fedco import api
    from fedco.records import REPORT
    from fedco.report.counts import split_table
    from fedco.study.formats import as_text

    print(as_text(split_table(api.partition(config, out=out, **settings))))
    if out is not None:
        _conclude(out / REPORT)


def _conclude(page: Path) -> None:
    from fedco.display import printable
    from fedco.report.page import FIGURES

    figures = page.with_name(FIGURES)
    print(printable(f"Open {page}" + (f". The figures as PDF are in {figures}" if figures.is_dir() else "")))
