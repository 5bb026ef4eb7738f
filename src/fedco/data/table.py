"""A table as training and test rows."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from fedco.config import TableSettings
from fedco.data import columns, labels, screening, sheets
from fedco.data.holdout import require_two, with_test
from fedco.data.layout import Layout
from fedco.data.numbers import Numbers
from fedco.data.raw import LABEL_COLUMNS, Raw, Reading, Rows, listed
from fedco.data.sheets import Sheet
from fedco.errors import UserError

MAX_COLUMNS = 100_000
FEW_VALUES = 10
"""A column of numbers and words is one of categories if it has no more numbers than this, as stages 1, 2 and 3a."""


def read(layout: Layout, origin: str, reading: Reading) -> Raw:
    wanted = [name for name in (reading.label, reading.site, reading.group) if name]
    wanted += () if reading.label else LABEL_COLUMNS
    test_files = layout.test or layout.validation
    train, test = ([sheets.read(path, wanted) for path in paths] for paths in (layout.train, test_files))
    unused = [file.name for file in layout.files if file not in layout.train + test_files]
    raw = _read(origin, train, test, reading)
    return replace(raw, notes=[f"Not used from {origin}: {listed(unused)}."] * bool(unused) + raw.notes)


def from_object(source: object, reading: Reading) -> Raw:
    return _read("The table", [sheets.from_arrow(source, "The table")], [], reading)


def _read(origin: str, train: list[Sheet], test: list[Sheet], reading: Reading) -> Raw:
    first, notes = train[0], [note for sheet in train + test for note in sheet.notes]
    if len(first.columns) > MAX_COLUMNS:
        raise UserError(f"{first.origin} has {len(first.columns):,} columns, and the limit is {MAX_COLUMNS:,}.")
    label = _label(first, reading.label)
    site, group = (
        name and first.find(name, f"--{role} column")
        for role, name in (("site", reading.site), ("group", reading.group))
    )
    if label in (site, group):
        raise UserError(f"{first.origin}: the column {label!r} cannot be the label and also the site or the group.")
    if len(train) > 1 and not site:
        notes.append(f"The training files of {origin} are pooled. To make them sites, give them a column for --site.")
    parts = [_labelled(sheet, label, notes) for sheet in train + test]
    y, owners, groups = (_names(parts, name) if name else None for name in (label, site, group))
    assert y is not None
    if len(fractions := [name for name in np.unique(y).tolist() if re.fullmatch(r"-?\d*[.,]\d+", name)]) > FEW_VALUES:
        raise UserError(
            f"{first.origin}: {label!r} holds measurements, such as {min(fractions)}. The label must be a class."
        )
    whole = Rows(np.arange(len(y)), y, owners, groups)
    cut = sum(len(sheet.rows) for sheet in parts[: len(train)])
    given = whole[np.arange(cut)], whole[np.arange(cut, len(y))] if test else None
    raw = with_test(Raw(origin, *given, notes=notes, kind="table"))
    assert raw.test
    classes, codes, counts = np.unique(raw.train.y, return_inverse=True, return_counts=True)
    require_two(classes.tolist(), origin)
    if (counts == 1).any():
        raw.notes.append(f"One training row alone has the class {listed(classes[counts == 1])}. Is it misspelt?")
    if group and len(shared := np.intersect1d(np.asarray(raw.train.group), np.asarray(raw.test.group))):
        raise UserError(f"{origin} has rows of the group {listed(shared)} in both its training and its test files.")
    rows, test_rows = np.asarray(raw.train.x), np.asarray(raw.test.x)
    every = {sheets.key(name): name for sheet in reversed(train) for name in sheet.columns}.values()
    names = [name for name in sorted(every, key=sheets.key) if name not in (label, site, group)]
    described = _describe(parts, names, rows, codes, reading.table, raw.notes)
    x = np.concatenate([columns.encode(sheet, described, reading.table.decimal)[0] for sheet in parts])
    return replace(raw, train=replace(raw.train, x=x[rows]), test=replace(raw.test, x=x[test_rows]), columns=described)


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


def _describe(
    parts: list[Sheet], names: list[str], rows: np.ndarray, y: np.ndarray, settings: TableSettings, notes: list[str]
) -> tuple[dict[str, Any], ...]:
    """From the training `rows` alone."""
    drop, keep, categorical = (_listed(parts[0], settings, key) for key in ("drop", "keep", "categorical"))
    described, dropped = [], dict[str, list[str]]()
    readers = [Numbers(sheet, settings.decimal) for sheet in parts]
    for name in (name for name in names if name not in drop):
        values = None if name in categorical else _numbers(parts, readers, name, rows)
        if is_text := values is None:
            texts = columns.texts(pa.concat_arrays([s.columns[s.find(name)] for s in parts]).take(rows), folded=True)
        values = texts.codes if values is None else values
        if (reason := screening.reason_to_drop(name, values, is_text, y)) and (
            name not in keep or np.isnan(values).all()
        ):
            dropped.setdefault(reason, []).append(name)
            continue
        if screening.decides_label(values, y):
            notes.append(
                f"The column {name!r} alone decides the label. If it was made from the label, add it to table.drop."
            )
        described.append(columns.of_categories(name, texts) if is_text else columns.of_numbers(name, values))
    notes += [f"Left out, unless table.keep names it: {listed(found)}, since {why}." for why, found in dropped.items()]
    if not (described := [column for column in described if column["mean"]]):
        raise UserError("\n".join([f"{parts[0].origin} has no column from which to learn.", *notes[-len(dropped) :]]))
    for kind, is_text in ("Numbers", False), ("Categories", True):
        if found := [column["name"] for column in described if ("categories" in column) == is_text]:
            notes.append(f"{kind}: {listed(found, 20)}.")
    return tuple(described)


def _numbers(parts: list[Sheet], readers: Sequence[Numbers], name: str, rows: np.ndarray) -> np.ndarray | None:
    """None for a column of categories."""
    each = [reader.read(sheet.find(name)) for sheet, reader in zip(parts, readers, strict=True)]
    values = np.concatenate(each)[rows]
    numbers, words = np.isfinite(values), np.isinf(values)
    if words.any() and (words.sum() > numbers.sum() or len(np.unique(values[numbers])) <= FEW_VALUES):
        return None
    for sheet, own in zip(parts, each, strict=True):
        columns.require_numbers(sheet, sheet.find(name), own, " If it holds categories, add it to table.categorical.")
    return values


def _listed(sheet: Sheet, settings: TableSettings, key: str) -> set[str]:
    return {
        sheet.find(name.strip(), f"table.{key} column") for name in getattr(settings, key).split(",") if name.strip()
    }
