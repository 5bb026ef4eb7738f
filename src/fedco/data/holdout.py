"""Test rows for data that comes without."""

from dataclasses import replace

import numpy as np

from fedco.data import labels
from fedco.data.partition import STRATUM, are_sites, hold_out, hold_out_at_sites
from fedco.data.raw import Raw, listed
from fedco.errors import UserError

TEST_FRACTION = 0.2


def with_test(raw: Raw) -> Raw:
    """The same rows in every run, whatever its seed."""
    if raw.test:
        return raw
    whole, origin = raw.train, raw.origin
    classes = labels.column(whole.y, len(whole.x), f"{origin}: the training labels")
    require_two(classes.names, raw)
    strata, unit = classes.codes, "row" if whole.group is None else "group"
    groups = np.arange(len(strata)) if whole.group is None else np.unique(whole.group, return_inverse=True)[1]
    first = np.unique(groups, return_index=True)[1]
    if np.bincount(strata[first]).max() < 2:
        raise UserError(f"{origin} has no test rows, and no class has a second {unit} to spare. Check the labels.")
    owners = None
    if whole.owner is not None:
        owners = labels.column(whole.owner, len(whole.x), f"{origin}: the training rows' owners").codes
        joint = np.unique(owners * len(classes.names) + strata, return_inverse=True)[1]
        strata = joint if STRATUM * (joint.max() + 1) <= len(first) else strata
    if owners is not None and are_sites(owners, classes.codes, groups):
        kept, held = hold_out_at_sites(strata, TEST_FRACTION, lambda _: np.random.default_rng(0), groups, owners)
    else:
        kept, held = hold_out(strata, TEST_FRACTION, np.random.default_rng(0), groups)
    if owners is not None:
        # An owner with no training rows could not be a client.
        stranded = np.isin(groups[held], groups[held][~np.isin(owners[held], owners[kept])])
        kept, held = np.union1d(kept, held[stranded]), held[~stranded]
        if not len(held):
            raise UserError(f"{origin} has no test rows, and its owners have none to spare. Add test rows.")
    note = (
        f"{origin} has no test rows, so {len(held):,} of its {len(strata):,} rows are held out for testing: "
        f"a fifth of each class{' in whole groups' * (unit == 'group')}, the same in every run."
    )
    return replace(raw, train=whole[kept], test=whole[held], notes=[*raw.notes, note])


def require_two(classes: list[str], raw: Raw) -> None:
    if len(names := set(classes)) < 2 and not raw.partial:
        raise UserError(f"{raw.origin}: every training row has the class {listed(names)}. Give two classes or more.")
