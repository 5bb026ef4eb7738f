"""A table from any of its file formats, as columns of text under their names."""

import io
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedco.data import layout, parquet
from fedco.data.raw import listed
from fedco.errors import UserError, unknown

MAX_FILE = 2 << 30
HEADER_WITHIN = 50
"""The rows in which the header is looked for."""


def key(name: str) -> str:
    """What two spellings of a column's name have in common."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


@dataclass(frozen=True)
class Sheet:
    """Cells are trimmed, and an empty one is null."""

    origin: str
    columns: dict[str, pa.Array]
    rows: np.ndarray
    """Each row's number in its file, from 1 under the header and without the empty ones."""
    semicolons: bool = False
    """Whether they part its cells, as they do where the decimal mark is a comma."""
    notes: list[str] = field(default_factory=list)

    def find(self, name: str, role: str = "column") -> str:
        """The sheet's own spelling of `name`."""
        if name in self.columns:
            return name
        for own in self.columns:
            if key(own) == key(name):
                return own
        raise UserError(f"{self.origin}: {unknown(role, name, self.columns, listed(self.columns, 20))}")

    def where(self, name: str, row: int) -> str:
        return f"{self.origin}, column {name!r}, row {self.rows[row]} under the header"

    def only(self, rows: np.ndarray) -> "Sheet":
        columns = {name: cells.filter(rows) for name, cells in self.columns.items()}
        return Sheet(self.origin, columns, self.rows[rows], self.semicolons, self.notes)


def read(path: Path, wanted: Collection[str]) -> Sheet:
    """The header is the first row that has the most of the `wanted` names."""
    if path.stat().st_size > MAX_FILE:
        raise UserError(f"{path} is over {MAX_FILE >> 30} GiB, which is the limit for a table.")
    if path.name.lower().endswith(layout.PARQUET):
        with parquet.opened(path) as file:
            return from_arrow(file.read(), str(path))
    keys, best = set(map(key, wanted)), None
    for origin, grid, semicolons in (_workbook if path.name.lower().endswith(layout.WORKBOOKS) else _text)(path):
        top = list(zip(*(cells[:HEADER_WITHIN].to_pylist() for cells in grid), strict=True))
        for index, row in enumerate(top):
            names = [cell for cell in row if cell]
            # A title may be the label's name, and has no other cells. With no name in sight, the first full row.
            found = len(keys.intersection(map(key, names))) if len(names) > 1 or len(grid) == 1 else 0
            score = found, 0 if found else len(names)
            if best is None or score > best[0]:
                best = score, origin, row, [cells[index + 1 :] for cells in grid], semicolons
        if best and best[0][0]:
            break
    if best is None:
        raise UserError(f"{path} is empty.")
    return _sheet(*best[1:])


def from_arrow(source: Any, origin: str) -> Sheet:
    """From a pandas, Polars or Arrow table, or a dict of columns."""
    try:
        table = pa.table(source)
        declared = parquet.class_names(table.schema, Path(origin))
        kept = [(n, c) for n, c in zip(table.column_names, table.columns, strict=True) if not n.startswith("__index_")]
        grid = [_tidy(pa.array(declared[n]).take(c) if n in declared else c.cast(pa.string())) for n, c in kept]
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise UserError(f"{origin}: each column must hold one number or one text in a row. {error}") from None
    return _sheet(origin, [name.strip() for name, _ in kept], grid, False)


Grid = list[pa.Array]


def _text(path: Path) -> Iterator[tuple[str, Grid, bool]]:
    import charset_normalizer
    import duckdb

    match = charset_normalizer.from_bytes(
        path.read_bytes(), threshold=1, cp_isolation=["utf_8", "utf_16", "cp1252"]
    ).best()
    if match is None:
        raise UserError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as CSV UTF-8.")
    text = io.StringIO(str(match), newline=None).read()
    options: dict[str, Any] = {"header": False, "all_varchar": True, "null_padding": True, "skiprows": 0}
    options |= {"quotechar": '"', "escapechar": '"', "comment": "", "parallel": False, "sample_size": -1}
    # With a decimal comma in every column, the commas pass for the separator.
    for separator in ({}, {"sep": ";"}) if text.strip() else ():
        try:
            with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
                table = database.read_csv(io.StringIO(text), **options | separator).to_arrow_table()
        except duckdb.Error as error:
            lines = [line for line in str(error).splitlines() if line][:3]
            raise UserError(f"Cannot read {path} as a table. Check its quotation marks.\n" + "\n".join(lines)) from None
        yield str(path), list(map(_tidy, table.columns)), text.count(";") >= table.num_rows


def _workbook(path: Path) -> Iterator[tuple[str, Grid, bool]]:
    from python_calamine import CalamineError, CalamineWorkbook

    def spelt(cell: object) -> str:
        return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)

    try:
        with CalamineWorkbook.from_path(path) as book:
            for name in book.sheet_names:
                columns = zip_longest(*book.get_sheet_by_name(name).to_python(), fillvalue="")
                origin = f"{path}, sheet {name!r}" if len(book.sheet_names) > 1 else str(path)
                yield origin, [_tidy(pa.array(map(spelt, cells), pa.string())) for cells in columns], False
    except CalamineError as error:
        raise UserError(f"Cannot read {path} as a workbook: {error}.") from None


def _tidy(cells: Any) -> pa.Array:
    cells = pc.utf8_trim_whitespace(pa.chunked_array(cells if isinstance(cells, pa.ChunkedArray) else [cells]))
    return pc.if_else(pc.equal(cells, ""), None, cells).combine_chunks()


def _sheet(origin: str, header: Sequence[str | None], grid: Grid, semicolons: bool) -> Sheet:
    columns = {name: cells for name, cells in zip(header, grid, strict=True) if name}
    spellings = Counter(key(name) for name in header if name)
    if twice := [name for name in columns if spellings[key(name)] > 1]:
        raise UserError(f"{origin} has two columns called {twice[0]!r}. Rename one.")
    filled, repeats = np.zeros(len(grid[0]) if grid else 0, bool), True
    for name, cells in columns.items():
        filled |= mask(cells.is_valid())
        repeats &= mask(pc.equal(cells, name))
    # Files that were joined end to end have their header again.
    rows = filled & ~np.asarray(repeats)
    if not rows.any():
        raise UserError(f"{origin} has no rows under its header, {listed(columns)}.")
    last, notes = max(index for index, name in enumerate(header) if name), []
    for index, cells in enumerate(grid):
        if not header[index] and (stray := mask(cells.is_valid())[rows]).any():
            if index > last:
                raise UserError(
                    f"{origin}, row {stray.argmax() + 1} under the header, has more cells than the header has names. "
                    "Name the column, or put quotation marks around a cell that holds the separator."
                )
            notes.append(f"Column {index + 1} of {origin} has no name, and is left out.")
    return Sheet(origin, columns, rows.cumsum(), semicolons, notes).only(rows)


def mask(condition: pa.Array) -> np.ndarray:
    """False where it is null."""
    return condition.fill_null(False).to_numpy(zero_copy_only=False)
