"""A site's own data: what the site says of it, and the same data under the federation's names and scale."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from fedco.config import Config
from fedco.data import columns, labels, samples, screening, sheets, sources
from fedco.data.assemble import assemble
from fedco.data.dataset import Data, Split
from fedco.engine import suiting
from fedco.engine.job import validation_split
from fedco.errors import UserError
from fedco.events import Listener
from fedco.protect import scaling
from fedco.sites.agreement import Agreement, Column, Offer, Spread, Tally


class Holding:
    def __init__(self, source: object, config: Config, listener: Listener) -> None:
        self._source, self._listener = source, listener
        self._reading = suiting.reading(config)._replace(sites=False, partial=True)
        self._cells = sources.cells(source, self._reading)
        self._reading = self._reading._replace(site=None)
        if self._cells:
            self._data, notes = assemble(self._cells.raw)  # for its labels, with row numbers for samples
            for note in notes:
                listener.note(note)
        else:
            self._data = sources.load(source, listener, self._reading)

    @cached_property
    def offer(self) -> Offer:
        data = self._data
        if not self._cells:
            shape, dtype = data.train.x.shape[1:], str(data.train.x.dtype)
            return Offer.model_validate({"kind": data.kind, "classes": data.classes, "shape": shape, "dtype": dtype})
        found = []
        for name, values, reason in self._cells.candidates():
            if reason not in (None, screening.CONSTANT):  # which is for all sites together to say
                self._listener.note(f"Left out, unless table.keep names it: {name!r}, since {reason}.")
                found.append(Column(name=name, holds="withheld"))
            elif isinstance(values, labels.Column):
                common = columns.of_categories(name, values.counts(), len(values.codes))["categories"]
                found.append(Column(name=name, holds="categories", categories=common))
            else:
                found.append(Column(name=name, holds="nothing" if np.isnan(values).all() else "numbers"))
        return Offer(kind="table", classes=list(data.classes), columns=found)

    def tally(self, agreement: Agreement, config: Config, index: int) -> Tally:
        names, data, cells = agreement.names, self._read(agreement.names), self._cells
        train = _renamed(data.train, data.classes, names.classes, index)
        rows, validation = validation_split(train, config)
        sizes = Tally(rows=len(rows), validation_rows=len(validation), test_rows=len(data.test.y))
        numbers = [self._numbers(column.name) for column in names.of("numbers")]
        if config.private:
            own = numbers if cells else [train.x] * scaling.width(names.kind, names.dtype, 0)
            found = scaling.histograms([values[rows] for values in own], config)
            return sizes.model_copy(update={"histograms": found.tolist()})
        counts = [(cells.texts(one.name).counts(), one.categories) for one in names.of("categories") if cells]
        moments = map(samples.known, numbers) if cells else [samples.moments(train.x)]
        return sizes.model_copy(
            update={
                "classes": np.bincount(train.y[rows], minlength=len(names.classes)).tolist(),
                "spreads": list(map(Spread.of, moments)),
                "categories": [[found.get(text, 0) for text in texts] for found, texts in counts],
            }
        )

    def _numbers(self, name: str) -> np.ndarray:
        if not self._cells or (values := self._cells.numbers(name)) is None:
            raise UserError(f"The column {name!r} holds words here, and numbers at other sites.")
        return values

    def agreed(self, agreement: Agreement, index: int) -> tuple[Split, Split, str]:
        """The training rows, the test rows, and their digest."""
        data = self._read(agreement.names)
        if self._cells:
            self._require_offered((column.name, column.categories is not None) for column in agreement.encodings)
            data = assemble(self._cells.encoded(agreement.columns()))[0]
        train, test = (_renamed(rows, data.classes, agreement.names.classes, index) for rows in (data.train, data.test))
        return train, test, data.fingerprint

    def _read(self, names: Offer) -> Data:
        """With samples of the agreed shape."""
        if self._cells:
            self._require_offered((column.name, column.holds == "categories") for column in names.columns)
        elif names.form and not self._has(names):
            self._data = sources.load(self._source, self._listener, self._reading._replace(form=names.form))
        if not self._has(names):
            raise UserError("This site's samples are not of the kind and shape that the sites have agreed on.")
        return self._data

    def _has(self, names: Offer) -> bool:
        x = self._data.train.x
        return names.kind == "table" if self._cells else (list(x.shape[1:]), x.dtype) == (names.shape, names.dtype)

    def _require_offered(self, asked: Iterable[tuple[str, bool]]) -> None:
        """Of columns, each with whether it is to hold categories. Counts of a number's values would give them away."""
        offered = {sheets.key(column.name): column.holds for column in self.offer.columns}
        for name, categories in asked:
            if offered.get(sheets.key(name)) not in ("nothing", "categories" if categories else "numbers"):
                raise UserError(f"The run uses the column {name!r}, which this site lacks, withholds or has otherwise.")


def _renamed(rows: Split, own: Sequence[str], agreed: Sequence[str], index: int) -> Split:
    """With each class at its agreed place, and the site as every row's owner."""
    places = {labels.folded(name): place for place, name in enumerate(agreed) if len(name) > 1}
    places |= {name: place for place, name in enumerate(agreed)}
    found = [places.get(name, places.get(labels.folded(name) if len(name) > 1 else name)) for name in own]
    if None in found:
        raise UserError(f"This site has the class {own[found.index(None)]!r}, on which the sites have not agreed.")
    return replace(rows, y=np.array(found, np.int64)[rows.y], owner=np.full(len(rows.y), index))
