"""A table from any of its file formats, as columns of text under their names."""

import csv
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedco.data import labels, layout, parquet
from fedco.data.pages import THREE_PLACES, Page, pages_of
from fedco.data.raw import listed
from fedco.errors import UserError, unknown

MAX_FILE = 2 << 30
HEADER_WITHIN = 50
"""The rows in which the header is looked for."""
_CHUNK = 1 << 18


def key(name: str) -> str:
    """What two spellings of a column's name have in common."""
    return labels.folded(name.replace("_", " "))


@dataclass(frozen=True)
class Sheet:
    """Cells are trimmed, and an empty one is null."""

    origin: str
    columns: dict[str, pa.Array]
    rows: np.ndarray
    """Each row's number in its file, from 1 under the header."""
    semicolons: bool = False
    """Whether they part its cells, as they do where the decimal mark is a comma."""
    notes: list[str] = field(default_factory=list)

    def has(self, name: str) -> bool:
        return key(name) in self._spellings

    def find(self, name: str, role: str = "column") -> str:
        """The sheet's own spelling of `name`."""
        if name in self.columns:
            return name
        if self.has(name):
            return self._spellings[key(name)]
        raise UserError(f"{self.origin}: {unknown(role, name, self.columns, listed(self.columns, 20))}")

    @cached_property
    def _spellings(self) -> dict[str, str]:
        return {key(name): name for name in self.columns}

    def where(self, name: str, row: int) -> str:
        return f"{self.origin}, column {name!r}, row {self.rows[row]} under the header"

    def only(self, rows: np.ndarray) -> "Sheet":
        columns = {name: cells.filter(rows) for name, cells in self.columns.items()}
        return Sheet(self.origin, columns, self.rows[rows], self.semicolons, self.notes)


def read(path: Path, wanted: Collection[str], others: bool = True) -> Sheet:
    """The header is the row that has the most of the `wanted` names, in any sheet or under any separator.

    Without `others`, no other column is needed.
    """
    if path.stat().st_size > MAX_FILE:
        raise UserError(f"{path} is over {MAX_FILE >> 30} GiB, which is the limit for a table.")
    if path.name.lower().endswith(layout.PARQUET):
        with parquet.opened(path) as file:
            return from_arrow(file.read(), str(path), None if others else wanted)
    pages = pages_of(path)
    if not (headers := [header for page in pages if (header := _header(page, set(map(key, wanted))))]):
        raise UserError(f"{path} is empty.")
    best = max(headers, key=lambda header: (header.found, len(header.keys)))
    page, rest = best.page, [header for header in headers if header.page.origin != best.page.origin]
    if twins := [header.page.origin for header in rest if header.keys == best.keys]:
        raise UserError(
            f"{page.origin} has the columns of {twins[0]}.\n"
            "Keep one, or put all rows on one sheet with a column for the site."
        )
    rows = islice(page.rows(), best.row, None)
    names = [name.strip() for name in next(rows)]
    grid = _columns(rows, len(names), page.origin)
    sheet = _sheet(page.origin, names + [""] * (len(grid) - len(names)), grid, page.semicolons)
    sheet.notes.extend([f"Only {page.origin} is read."] if rest else [])
    return sheet


def from_arrow(source: Any, origin: str, wanted: Collection[str] | None = None) -> Sheet:
    """From a pandas, Polars or Arrow table, or a dict of columns. It keeps every row."""
    keys = None if wanted is None else set(map(key, wanted))

    def is_wanted(name: str) -> bool:
        return not name.startswith("__index_") if keys is None else key(name) in keys

    def spelt(name: str, cells: Any) -> pa.Array:
        text = pa.array(declared[name]).take(cells) if name in declared else cells.cast(pa.string())
        typed = pa.types.is_floating(cells.type) or pa.types.is_decimal(cells.type)
        return _tidy(pc.replace_substring_regex(text, THREE_PLACES, r"\10") if typed else text)

    try:
        table = pa.table({n: source[n] for n in source if is_wanted(n)} if isinstance(source, Mapping) else source)
        declared = parquet.class_names(table.schema, Path(origin))
        kept = [(n, spelt(n, c)) for n, c in zip(table.column_names, table.columns, strict=True) if is_wanted(n)]
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise UserError(f"{origin}: each column must hold one number or one text in a row. {error}") from None
    if not kept:
        raise UserError(f"{origin} has none of the columns {listed(wanted or ['that a model could use'])}.")
    return _sheet(origin, [name.strip() for name, _ in kept], [cells for _, cells in kept], False, keep_empty=True)


Grid = list[pa.Array]


class _Header(NamedTuple):
    page: Page
    row: int
    keys: set[str]
    found: int
    """How many of them are wanted."""


def _header(page: Page, wanted: set[str]) -> _Header | None:
    best = None
    with suppress(csv.Error):  # which the page that is chosen raises again when it is read
        for index, row in enumerate(islice(page.rows(), HEADER_WITHIN)):
            keys = {key(cell) for cell in row if cell.strip()}
            own = _Header(page, index, keys, len(keys & wanted))
            # A title may happen to be one of the names, and so may a cell of the data.
            if keys and (not best or (own.found, len(keys)) >= (best.found, 2 * len(best.keys))):
                best = own
    return best


def _columns(rows: Iterator[Sequence[str]], width: int, origin: str) -> Grid:
    """A short row ends in empty cells."""
    chunks, count = [], 0
    while True:
        chunk = []
        try:
            for row in islice(rows, _CHUNK // width + 1):
                chunk.append(row)
                count += 1
        except csv.Error as error:
            where = f"{origin}, row {count + 1} under the header"
            raise UserError(f"{where}, cannot be read: {error}. Check its quotation marks.") from None
        if not chunk:
            break
        chunks.append((len(chunk), [pa.array(cells, pa.string()) for cells in zip_longest(*chunk)]))
    width = max(width, *(len(own) for _, own in chunks), 0)
    pieces = ([own[i] if i < len(own) else pa.nulls(size, pa.string()) for size, own in chunks] for i in range(width))
    return [_tidy(pa.chunked_array(column, pa.string())) for column in pieces]


def _tidy(cells: Any) -> pa.Array:
    cells = pc.utf8_trim_whitespace(pa.chunked_array(cells if isinstance(cells, pa.ChunkedArray) else [cells]))
    return pc.if_else(pc.equal(cells, ""), None, cells).combine_chunks()


def _sheet(origin: str, header: Sequence[str], grid: Grid, semicolons: bool, keep_empty: bool = False) -> Sheet:
    columns = {name: cells for name, cells in zip(header, grid, strict=True) if name}
    spellings = Counter(key(name) for name in header if name)
    if twice := [name for name in columns if spellings[key(name)] > 1]:
        raise UserError(f"{origin} has two columns called {twice[0]!r}. Rename one.")
    filled, repeats = np.full(len(grid[0]) if grid else 0, keep_empty), True
    for name, cells in columns.items():
        filled |= mask(cells.is_valid())
        repeats &= mask(pc.equal(cells, name))
    # Files that were joined end to end have their header again.
    rows = filled & ~np.asarray(repeats)
    if not rows.any():
        raise UserError(f"{origin} has no rows under its header, {listed(columns)}.")
    last, notes = max(index for index, name in enumerate(header) if name), []
    for index, cells in enumerate(grid):
        if not header[index] and (stray := mask(cells.is_valid()) & rows).any():
            if index > last:
                raise UserError(
                    f"{origin}, row {stray.argmax() + 1} under the header, has more cells than the header has names. "
                    "Name the column, or put quotation marks around a cell that holds the separator."
                )
            notes.append(f"Column {index + 1} of {origin} has no name, and is left out.")
    return Sheet(origin, columns, np.arange(len(rows)) + 1, semicolons, notes).only(rows)


def mask(condition: pa.Array) -> np.ndarray:
    """False where it is null."""
    return condition.fill_null(False).to_numpy(zero_copy_only=False)
