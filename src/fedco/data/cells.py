"""The columns of a table that may become a model's inputs, while they are still text."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fedco.config import TableSettings
from fedco.data import columns, samples, screening
from fedco.data.labels import Column
from fedco.data.numbers import Numbers
from fedco.data.raw import Raw, listed
from fedco.data.sheets import Sheet
from fedco.errors import UserError

FEW_VALUES = 10
"""A column of numbers and words is one of categories if it has no more numbers than this, as stages 1, 2 and 3a."""


class Candidate(NamedTuple):
    name: str
    values: np.ndarray | Column
    """Of the training rows: numbers with NaN for none, or texts."""
    reason: str | None
    """Why it is to be left out."""


class Cells:
    """`raw` has row numbers for samples, which count through `parts`. All is judged by its training rows alone."""

    def __init__(self, raw: Raw, parts: list[Sheet], names: list[str], settings: TableSettings) -> None:
        self.raw, self._parts, self._names, self._settings = raw, parts, names, settings
        self._rows, self._readers = np.asarray(raw.train.x), [Numbers(sheet, settings.decimal) for sheet in parts]

    def candidates(self) -> Iterator[Candidate]:
        drop, keep, categorical = map(self._listed, ("drop", "keep", "categorical"))
        y = np.unique(self.raw.train.y, return_inverse=True)[1]
        for name in (name for name in self._names if name not in drop):
            numbers = None if name in categorical else self.numbers(name)
            values = self.texts(name) if numbers is None else numbers
            codes = values.codes if isinstance(values, Column) else values
            reason = screening.reason_to_drop(name, codes, numbers is None, y)
            reason = None if name in keep and not np.isnan(codes).all() else reason
            if not reason and screening.decides_label(codes, y):
                self.raw.notes.append(
                    f"The column {name!r} alone decides the label. If it was made from the label, add it to table.drop."
                )
            yield Candidate(name, values, reason)

    def _describe(self) -> tuple[dict[str, Any], ...]:
        described, dropped, notes, rows = [], dict[str, list[str]](), self.raw.notes, len(self._rows)
        for name, values, reason in self.candidates():
            if reason:
                dropped.setdefault(reason, []).append(name)
            elif isinstance(values, Column):
                described.append(columns.of_categories(name, values.counts(), rows))
            else:
                described.append(columns.of_numbers(name, samples.known(values), rows))
        notes += [f"Left out, unless table.keep names it: {listed(own)}, since {why}." for why, own in dropped.items()]
        if not (described := [column for column in described if column["mean"]]):
            lines = [f"{self._parts[0].origin} has no column from which to learn.", *notes[-len(dropped) :]]
            raise UserError("\n".join(lines))
        notes += columns.kinds(described)
        return tuple(described)

    def encoded(self, agreed: Sequence[dict[str, Any]] = ()) -> Raw:
        """By the columns that sites have `agreed` on, or else by this table's own."""
        described = agreed or self._describe()
        x = np.concatenate([columns.encode(sheet, described, self._settings.decimal)[0] for sheet in self._parts])
        assert self.raw.test
        train, test = (replace(rows, x=x[np.asarray(rows.x)]) for rows in (self.raw.train, self.raw.test))
        return replace(self.raw, train=train, test=test, columns=tuple(described))

    def texts(self, name: str) -> Column:
        cells = pa.concat_arrays([sheet.columns[sheet.find(name)] for sheet in self._parts])
        return columns.texts(cells.take(self._rows), folded=True)

    def numbers(self, name: str) -> np.ndarray | None:
        """None for a column of categories."""
        each = [reader.read(sheet.find(name)) for sheet, reader in zip(self._parts, self._readers, strict=True)]
        values = np.concatenate(each)[self._rows]
        numbers, words = np.isfinite(values), np.isinf(values)
        if words.any() and (words.sum() > numbers.sum() or len(np.unique(values[numbers])) <= FEW_VALUES):
            return None
        advice = " If it holds categories, add it to table.categorical."
        for sheet, own in zip(self._parts, each, strict=True):
            columns.require_numbers(sheet, sheet.find(name), own, advice)
        return values

    def _listed(self, key: str) -> set[str]:
        sheet, names = self._parts[0], [name.strip() for name in getattr(self._settings, key).split(",")]
        # A setting may be meant for another site's column.
        own = [name for name in names if name and (sheet.has(name) or not self.raw.partial)]
        return {sheet.find(name, f"table.{key} column") for name in own}
