"""The checks and conversions that turn any reader's rows into `Data`."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fedco.data import labels, samples
from fedco.data.dataset import Data, Split
from fedco.data.holdout import require_two, with_test
from fedco.data.raw import MAX_CLASSES, Encoded, Raw, Rows, listed
from fedco.errors import UserError

Decode = Callable[[list[Encoded]], list[np.ndarray]]


def assemble(raw: Raw, decode: Decode | None = None, partial: bool = False) -> tuple[Data, list[str]]:
    """The data, and the lines that its user should read. Encoded images need `decode`, which runs after all checks."""
    if partial:
        train, test = (rows and replace(rows, owner=None) for rows in (raw.train, raw.test))
        raw = replace(raw, train=train, test=test, partial=True)  # type: ignore[arg-type]
    encoded = isinstance(raw.train.x, Encoded)
    raw = with_test(raw if encoded else _standard(raw))
    assert raw.test
    notes, parts = list(raw.notes), {"training": raw.train, "test": raw.test}
    classes, ys = _classes(raw, parts, notes)
    owners, owned = _owners(raw, notes)
    xs: list[Any] = [raw.train.x, raw.test.x]
    xs = decode(xs) if decode and encoded else xs
    groups = [None if raw.train.group is None else np.unique(raw.train.group, return_inverse=True)[1], None]
    splits = [Split(*fields) for fields in zip(xs, ys, owned, groups, strict=True)]
    mean, std = scaling(raw.columns) if raw.columns else samples.statistics(splits[0].x)
    fingerprint = _fingerprint(splits, classes, owners)
    return Data(splits[0], splits[1], classes, owners, mean, std, fingerprint, raw.kind, raw.columns), notes


def scaling(columns: Sequence[Mapping[str, Any]]) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The means and deviations of a table's inputs."""
    mean, std = (tuple(value for column in columns for value in column[key]) for key in ("mean", "std"))
    return mean, std


def _standard(raw: Raw) -> Raw:
    parts = {"training": raw.train} | ({"test": raw.test} if raw.test else {})
    xs = samples.standard({part: np.asarray(rows.x) for part, rows in parts.items()}, raw.origin)
    train, *test = (replace(rows, x=x) for rows, x in zip(parts.values(), xs, strict=True))
    return replace(raw, train=train, test=next(iter(test), None))


def _classes(raw: Raw, parts: dict[str, Rows], notes: list[str]) -> tuple[tuple[str, ...], list[np.ndarray]]:
    columns = [labels.column(rows.y, len(rows.x), f"{raw.origin}: the {part} labels") for part, rows in parts.items()]
    trained, tested = set(columns[0].names), set(columns[-1].names)
    require_two(columns[0].names, raw)
    if not trained & tested:
        raise UserError(
            f"{raw.origin}: the training labels ({listed(labels.ordered(trained))}) and the test labels "
            f"({listed(labels.ordered(tested))}) have no class in common. Name the classes alike in both."
        )
    classes = raw.classes + labels.ordered((trained | tested) - set(raw.classes))
    if len(classes) > MAX_CLASSES:
        raise UserError(
            f"{raw.origin} has {len(classes):,} classes, and the limit is {MAX_CLASSES:,}. "
            "Check that the labels are classes, and not identifiers or measurements."
        )
    if untrained := [name for name in classes if name not in trained and not raw.partial]:
        notes.append(f"{raw.origin} has no training rows of {listed(untrained)}, which the model cannot learn.")
    return classes, [column.indices(classes) for column in columns]


def _owners(raw: Raw, notes: list[str]) -> tuple[tuple[str, ...], list[np.ndarray | None]]:
    test = raw.test if raw.test and raw.test.owner is not None else None
    if raw.train.owner is None:
        if test:
            raise UserError(f"{raw.origin} names the owners of its test rows only. Name the training rows' too.")
        return (), [None, None]
    trained = labels.column(raw.train.owner, len(raw.train.x), f"{raw.origin}: the training rows' owners")
    owners = labels.ordered(trained.names)
    test_owner = None
    if test and test.owner is not None:
        tested = labels.column(test.owner, len(test.x), f"{raw.origin}: the test rows' owners")
        if strangers := labels.ordered(set(tested.names) - set(owners)):
            notes.append(
                f"{raw.origin} has test rows of {listed(strangers)}, who own no training rows, "
                "so the test rows are used without their owners."
            )
        else:
            test_owner = tested.indices(owners)
    return owners, [trained.indices(owners), test_owner]


def _fingerprint(splits: list[Split], classes: tuple[str, ...], owners: tuple[str, ...]) -> str:
    digest = hashlib.sha256(json.dumps([classes, owners]).encode())
    for split in splits:
        for array in vars(split).values():
            if array is not None:
                digest.update(f"{array.dtype}{array.shape}".encode())
                digest.update(array.data)
    return digest.hexdigest()[:32]
