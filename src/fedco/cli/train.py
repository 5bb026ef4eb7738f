"""`fedco run` and `fedco resume`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedco.cli.options import ConfigFile, run_flags

if TYPE_CHECKING:
    from fedco.records import Result


@run_flags()
def run(
    config: ConfigFile = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The run folder. Default: runs/001, runs/002, ...")
    ] = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Train one model. With no options, on a built-in sample of Fashion-MNIST."""
    from fedco import api

    conclude(api.run(config, out=out, **settings))


@run_flags(
    *("rounds", "eval_every", "alone", "tensorboard", "data", "model"),
    *("workers", "device", "precision", "executor", "ray_address"),
)
def resume(folder: Annotated[Path, typer.Argument(metavar="DIR")], *, settings: dict[str, Any]) -> None:
    """Continue a run from its checkpoint."""
    from fedco import api

    conclude(api.resume(folder, **settings))


def conclude(result: "Result") -> None:
    from fedco.study.formats import as_text
    from fedco.study.sites import sites_table

    if sites := result.summary.get("sites"):
        print(as_text(sites_table(sites)), end="\n\n")
    some = f", on the {rows:,} rows of the sites that were there" if (rows := result.summary.get("test_rows")) else ""
    print(f"Test accuracy {result.test_accuracy:.2%}{some}. The results are in {result.folder}")
