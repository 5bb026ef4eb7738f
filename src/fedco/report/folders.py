"""Which page a folder gets, and which folders get none.

Modules that load SciPy are imported where they are used, since a run's page must not wait for it.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

from fedco.errors import UserError
from fedco.records import CLIENTS, CONFIG, METRICS, REPORT, Result, read_json, write_whole
from fedco.report.canvas import styled
from fedco.report.clients import partition_page
from fedco.report.page import FIGURES, Page
from fedco.report.run import run_page
from fedco.report.skew import Split
from fedco.study.results import Comparison

PARTITION = "partition.json"
COUNTS = "counts.csv"


def write(folder: str | PathLike[str], pdf: bool = False) -> Path:
    """Draw the `report.html` of a run, a comparison or a split, finished or not, and return its path.

    With `pdf`, each figure also goes to the folder's figures/.
    """
    folder = Path(folder).expanduser()
    with styled(), _writing(folder):
        return _page(folder).save(folder, pdf)


def write_partition(
    split: Mapping[str, Any], folder: str | PathLike[str], settings: Mapping[str, Any] | None = None
) -> Path:
    """Write a split's page, PDFs and counts. `split` is as a run's `clients.json`, and `settings` are what made it."""
    from fedco.report.counts import counts_csv

    folder = Path(folder).expanduser()
    refuse_if_used(folder)
    checked = Split.of(split)
    record = {"names": checked.names, "classes": checked.classes, "counts": checked.counts.tolist()}
    with _writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        write_whole(folder / PARTITION, json.dumps(record | {"settings": dict(settings or {})}).encode())
        write_whole(folder / COUNTS, counts_csv(checked).encode(errors="backslashreplace"))
    return write(folder, pdf=True)


def refuse_if_used(folder: Path) -> None:
    """A split may replace an earlier split, and nothing else."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Give --out a folder.")
    if _is_run(folder) or Comparison.holds(folder):
        raise UserError(f"{folder} holds a run or a comparison, whose report shows its split. Choose another --out.")
    if _partition(folder) is None:
        for name in (REPORT, PARTITION, COUNTS, FIGURES):
            if (folder / name).exists():
                raise UserError(f"{folder} already holds {name}, which this would overwrite. Choose another --out.")


def _page(folder: Path) -> Page:
    if _is_run(folder):
        return run_page(Result.read(folder))
    if record := _partition(folder):
        return partition_page(Split.of(record), record["settings"])
    if Comparison.holds(folder):
        from fedco.report.comparison import comparison_page

        return comparison_page(Comparison.read(folder))
    problem = "is no folder of a run, a comparison or a partition" if folder.exists() else "does not exist"
    raise UserError(f"{folder} {problem}. Give the --out folder of `fedco run`, `compare` or `partition`.")


def _is_run(folder: Path) -> bool:
    # Many programs have a config.toml.
    return all((folder / name).is_file() for name in (CONFIG, CLIENTS, METRICS))


def _partition(folder: Path) -> dict[str, Any] | None:
    record = read_json(folder / PARTITION) if (folder / PARTITION).is_file() else {}
    return record if record.keys() >= {"names", "classes", "counts", "settings"} else None


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot write the report in {folder}: {error.strerror}.") from None
    except (KeyError, IndexError) as error:
        raise UserError(f"The files in {folder} are damaged, or do not belong together: {error!r}.") from error
