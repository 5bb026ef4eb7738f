"""Text files and workbooks as rows of text."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from fedco.data import layout
from fedco.errors import UserError

THREE_PLACES = r"^([+-]?[1-9]\d{0,2}\.\d{3})$"
"""Could be thousands. A cell that its file holds as a number gets a fourth place."""


class Page(NamedTuple):
    """One way to see a file as rows: a workbook's sheet, or text under one separator."""

    origin: str
    rows: Callable[[], Iterator[Sequence[str]]]
    semicolons: bool = False


def pages_of(path: Path) -> list[Page]:
    return list((_workbook if path.name.lower().endswith(layout.WORKBOOKS) else _text)(path))


def _text(path: Path) -> list[Page]:
    from charset_normalizer import from_bytes

    if (found := from_bytes(path.read_bytes(), threshold=1, cp_isolation=["utf_8", "utf_16", "cp1252"]).best()) is None:
        raise UserError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as CSV UTF-8.")
    content = str(found).encode()

    def rows(separator: str) -> Iterator[list[str]]:
        lines = io.TextIOWrapper(io.BytesIO(content), "utf-8")
        return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)

    return [Page(str(path), partial(rows, separator), separator == ";") for separator in ",;\t|"]


def _workbook(path: Path) -> Iterator[Page]:
    from python_calamine import CalamineError, CalamineWorkbook

    def spelt(number: float) -> str:
        return str(int(number)) if number.is_integer() else re.sub(THREE_PLACES, r"\g<1>0", str(number))

    def rows(sheet: Any) -> Iterator[list[str]]:
        for row in sheet.iter_rows() if sheet.height else ():
            yield [spelt(cell) if isinstance(cell, float) else str(cell) for cell in row]

    try:
        with CalamineWorkbook.from_path(path) as book:
            for name in book.sheet_names:
                origin = f"{path}, sheet {name!r}" if len(book.sheet_names) > 1 else str(path)
                yield Page(origin, partial(rows, book.get_sheet_by_name(name, load_merged_cells=False)))
    except CalamineError as error:
        raise UserError(f"Cannot read {path} as a workbook: {error}.") from None
