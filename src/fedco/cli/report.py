"""`fedco report` and `fedco partition`."""

from pathlib import Path
from typing import Annotated

import typer


def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder of a run, a comparison or a partition")],
) -> None:
    """Redraw a folder's report.html, during a run too, and write its figures as PDF."""
    from fedco.report import write

    _conclude(write(folder, pdf=True))


def _conclude(page: Path) -> None:
    from fedco.display import printable
    from fedco.report.page import FIGURES

    print(printable(f"Open {page}. The figures as PDF are in {page.with_name(FIGURES)}"))
