"""The checks and conversions that turn any reader's rows into `Data`."""

import hashlib
import json

import numpy as np

from fedco.data import labels, samples
from fedco.data.dataset import Data, Split
from fedco.data.partition import hold_out
from fedco.data.raw import MAX_CLASSES, Raw, Rows, listed
from fedco.errors import UserError

TEST_FRACTION = 0.2


def assemble(raw: Raw) -> tuple[Data, list[str]]:
    """The data, and the lines that its user should read."""
    notes = list(raw.notes)
    parts = {"training": raw.train} | ({"test": raw.test} if raw.test else {})
    xs = samples.standard({part: rows.x for part, rows in parts.items()}, raw.origin)
    classes, ys = _classes(raw, parts, notes)
    owners, owned = _owners(raw, notes)
    splits = [Split(*fields) for fields in zip(xs, ys, owned, strict=False)]
    if raw.test is None:
        splits = _split_off_test(splits[0], raw.origin)
        notes.append(
            f"{raw.origin} has no test rows, so {len(splits[1].y):,} of its {len(ys[0]):,} rows are held out for "
            "testing: a fifth of each class, the same in every run."
        )
    train, test = splits
    mean, std = samples.statistics(train.x)
    return Data(train, test, classes, owners, mean, std, _fingerprint(splits, classes, owners)), notes


def _classes(raw: Raw, parts: dict[str, Rows], notes: list[str]) -> tuple[tuple[str, ...], list[np.ndarray]]:
    columns = [labels.column(rows.y, len(rows.x), f"{raw.origin}: the {part} labels") for part, rows in parts.items()]
    trained, tested = set(columns[0].names), set(columns[-1].names)
    if len(trained) < 2:
        raise UserError(f"{raw.origin}: every training row has the class {listed(trained)}. Give two classes or more.")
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
    if untrained := [name for name in classes if name not in trained]:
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


def _split_off_test(whole: Split, origin: str) -> list[Split]:
    if np.bincount(whole.y).max() < 2:
        raise UserError(f"{origin} has no test rows, and no class has a second row to spare. Check the labels.")
    kept, held = hold_out(whole.y, TEST_FRACTION, np.random.default_rng(0))
    if whole.owner is not None:
        # An owner with no training rows could not be a client.
        stranded = ~np.isin(whole.owner[held], whole.owner[kept])
        kept, held = np.union1d(kept, held[stranded]), held[~stranded]
        if not len(held):
            raise UserError(f"{origin} has no test rows, and its owners have none to spare. Add test rows.")
    return [
        Split(whole.x[rows], whole.y[rows], None if whole.owner is None else whole.owner[rows]) for rows in (kept, held)
    ]


def _fingerprint(splits: list[Split], classes: tuple[str, ...], owners: tuple[str, ...]) -> str:
    digest = hashlib.sha256(json.dumps([classes, owners]).encode())
    for split in splits:
        for array in (split.x, split.y, split.owner):
            if array is not None:
                digest.update(f"{array.dtype}{array.shape}".encode())
                digest.update(array.data)
    return digest.hexdigest()[:32]
