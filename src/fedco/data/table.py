"""A table as training and test rows."""

import re

import numpy as np
import pyarrow as pa

from fedco.data import columns, labels, sheets
from fedco.data.cells import FEW_VALUES, Cells
from fedco.data.holdout import require_two, with_test
from fedco.data.layout import Layout
from fedco.data.raw import LABEL_COLUMNS, Raw, Reading, Rows, listed
from fedco.data.sheets import Sheet
from fedco.errors import UserError

MAX_COLUMNS = 100_000


def read(layout: Layout, origin: str, reading: Reading) -> Cells:
    wanted = [name for name in (reading.label, reading.site, reading.group) if name]
    wanted += () if reading.label else LABEL_COLUMNS
    test_files = layout.test or layout.validation
    train, test = ([sheets.read(path, wanted) for path in paths] for paths in (layout.train, test_files))
    unused = [file.name for file in layout.files if file not in layout.train + test_files]
    cells = _read(origin, train, test, reading)
    cells.raw.notes[:0] = [f"Not used from {origin}: {listed(unused)}."] * bool(unused)
    return cells


def from_object(source: object, reading: Reading) -> Cells:
    return _read("The table", [sheets.from_arrow(source, "The table")], [], reading)


def _read(origin: str, train: list[Sheet], test: list[Sheet], reading: Reading) -> Cells:
    first, notes = train[0], [note for sheet in train + test for note in sheet.notes]
    if len(first.columns) > MAX_COLUMNS:
        raise UserError(f"{first.origin} has {len(first.columns):,} columns, and the limit is {MAX_COLUMNS:,}.")
    label = _label(first, reading.label)
    # A site's own file need not say whose it is.
    named = {"site": None if reading.partial and not first.has(reading.site or "") else reading.site}
    site, group = (
        name and first.find(name, f"--{role} column") for role, name in (named | {"group": reading.group}).items()
    )
    if label in (site, group):
        raise UserError(f"{first.origin}: the column {label!r} cannot be the label and also the site or the group.")
    if len(train) > 1 and not (site or reading.partial):
        notes.append(f"The training files of {origin} are pooled. To make them sites, give them a column for --site.")
    parts = [_labelled(sheet, label, notes) for sheet in train + test]
    y, owners, groups = (_names(parts, name) if name else None for name in (label, not reading.partial and site, group))
    assert y is not None
    if len(fractions := [name for name in np.unique(y).tolist() if re.fullmatch(r"-?\d*[.,]\d+", name)]) > FEW_VALUES:
        raise UserError(
            f"{first.origin}: {label!r} holds measurements, such as {min(fractions)}. The label must be a class."
        )
    whole = Rows(np.arange(len(y)), y, owners, groups)
    cut = sum(len(sheet.rows) for sheet in parts[: len(train)])
    given = whole[np.arange(cut)], whole[np.arange(cut, len(y))] if test else None
    raw = with_test(Raw(origin, *given, notes=notes, kind="table", partial=reading.partial))
    assert raw.test
    classes, counts = np.unique(raw.train.y, return_counts=True)
    require_two(classes.tolist(), raw)
    if (counts == 1).any():
        raw.notes.append(f"One training row alone has the class {listed(classes[counts == 1])}. Is it misspelt?")
    if group and len(shared := np.intersect1d(np.asarray(raw.train.group), np.asarray(raw.test.group))):
        raise UserError(f"{origin} has rows of the group {listed(shared)} in both its training and its test files.")
    every = {sheets.key(name): name for sheet in reversed(train) for name in sheet.columns}.values()
    names = [name for name in sorted(every, key=sheets.key) if name not in (label, site, group)]
    return Cells(raw, parts, names, reading.table)


def _label(sheet: Sheet, given: str | None) -> str:
    if given:
        return sheet.find(given, "--label column")
    if len(usual := [name for name in sheet.columns if name.lower() in LABEL_COLUMNS]) != 1:
        raise UserError(
            f"Name the column of {sheet.origin} to predict, with --label. It has {listed(sheet.columns, 20)}."
        )
    return usual[0]


def _labelled(sheet: Sheet, label: str, notes: list[str]) -> Sheet:
    found = columns.texts(sheet.columns[sheet.find(label)])
    known = np.array([name not in ("", "NA") for name in found.names])[found.codes]
    if not known.any():
        raise UserError(f"{sheet.origin} has no value in its column {label!r}.")
    if not known.all():
        notes.append(f"Rows of {sheet.origin} that have no {label!r} are left out: {listed(sheet.rows[~known])}.")
    return sheet.only(known)


def _names(parts: list[Sheet], name: str) -> np.ndarray:
    """Each row's class, site or group."""
    found = columns.texts(pa.concat_arrays([sheet.columns[sheet.find(name)] for sheet in parts]))
    for sheet in parts if "" in found.names else []:
        if "" in (own := columns.texts(sheet.columns[sheet.find(name)])).names:
            row = int((own.codes == own.names.index("")).argmax())
            raise UserError(f"{sheet.where(name, row)}, has no value. Fill it in, or remove the row.")
    return np.array(labels.unified(found.names, np.bincount(found.codes)))[found.codes]
