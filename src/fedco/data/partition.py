"""Which rows each client holds, and which rows are held out."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from fedco.config import MAX_SITES, Config
from fedco.data.dataset import Data
from fedco.errors import UserError
from fedco.events import Listener

DEFAULT_CLIENTS = 10
STRATUM = 5
"""The mean number of rows of one owner and class from which owners, too, give up equal shares."""
# Retries are bounded by a count of work, not by the clock, so that every machine makes the same split.
_RETRY_WORK = 4_000_000
_WORK_PER_CLASS = 1_000


def hold_out(
    labels: np.ndarray, fraction: float, rng: np.random.Generator, groups: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The rows that stay, and `fraction` of each class's rows. A class always keeps a row.

    With `groups` it counts those in place of rows, each under the class of its first row.
    """
    held = np.zeros(len(labels), dtype=bool)
    if groups is not None:
        _, first, codes = np.unique(groups, return_index=True, return_inverse=True)
        held = np.isin(codes, hold_out(labels[first], fraction, rng)[1])
    elif fraction > 0:
        order, sizes = _shuffled_groups(labels, rng)
        wanted = sizes * fraction
        counts = np.minimum(wanted.astype(np.int64), sizes - 1)
        missing = max(1, round(len(labels) * fraction)) - counts.sum()
        by_remainder = np.lexsort((rng.random(len(sizes)), counts - wanted))
        counts[by_remainder[(counts < sizes - 1)[by_remainder]][:missing]] += 1
        if not counts.any():
            raise UserError("No rows can be held out, because every class has a single row or group.")
        held[order[_ranks(sizes) < np.repeat(counts, sizes)]] = True
    return np.flatnonzero(~held), np.flatnonzero(held)


def are_sites(owners: np.ndarray, labels: np.ndarray, groups: np.ndarray | None) -> bool:
    """Whether owners are few and large, and share no group, so that each can hold out rows by itself."""
    if len(np.unique(owners)) > MAX_SITES:
        return False
    units = len(owners) if groups is None else len(np.unique(groups))
    if groups is not None and len(np.unique(groups * (owners.max() + 1) + owners)) > units:
        return False
    return STRATUM * len(np.unique(owners * (labels.max() + 1) + labels)) <= units


def hold_out_at_sites(
    labels: np.ndarray,
    fraction: float,
    rng_of: Callable[[int], np.random.Generator],
    groups: np.ndarray | None,
    owners: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """`hold_out` on each owner's rows alone, so that a real site holds out the rows that its simulation did."""
    held = np.zeros(len(labels), dtype=bool)
    for owner in np.unique(owners).tolist() if fraction else []:
        own = np.flatnonzero(owners == owner)
        with suppress(UserError):  # it has no row to spare
            held[own[hold_out(labels[own], fraction, rng_of(owner), None if groups is None else groups[own])[1]]] = True
    return np.flatnonzero(~held), np.flatnonzero(held)


def partition(
    data: Data, rows: np.ndarray, config: Config, rng: np.random.Generator, listener: Listener | None = None
) -> list[np.ndarray]:
    """Divide `rows` of the training set among the clients. Each part is in ascending order, and none is empty."""
    rows = np.sort(np.asarray(rows, dtype=np.int64))
    if config.partition == "natural":
        holder = _natural(data, rows, config.clients)
    else:
        clients = config.clients or DEFAULT_CLIENTS
        _check_room(len(rows), clients, config)
        labels = data.train.y[rows]
        if config.partition == "dirichlet":
            holder = _dirichlet(labels, clients, config.alpha, config.split.min_samples, rng, listener or Listener())
        elif config.partition == "classes":
            holder = _few_classes(labels, clients, config.split.classes, rng)
        elif config.partition == "quantity":
            least = config.split.min_samples
            sizes = least + _apportion(len(rows) - clients * least, _shares(clients, config.alpha, rng), rng)
            holder = rng.permutation(np.repeat(np.arange(clients), sizes))
        else:
            holder = rng.permutation(np.arange(len(rows)) % clients)
    return np.split(rows[np.argsort(holder, kind="stable")], np.cumsum(np.bincount(holder))[:-1])


def _check_room(rows: int, clients: int, config: Config) -> None:
    least, setting = {
        "iid": (1, ""),
        "classes": (config.split.classes, "split.classes"),
    }.get(config.partition, (config.split.min_samples, "split.min_samples"))
    if clients * least <= rows:
        return
    fixes = [f"use --clients {rows // least} or fewer"] if rows >= least else []
    if setting and rows >= clients:
        fixes.append(f"add --set {setting}={rows // clients}")
    raise UserError(
        f"{rows:,} training rows are too few to give {clients:,} clients {least} or more each.\n"
        f"To fit, {', or '.join(fixes) or f'lower both --clients and {setting}'}."
    )


def _natural(data: Data, rows: np.ndarray, clients: int | None) -> np.ndarray:
    if data.train.owner is None:
        raise UserError(
            "The natural partition needs each row's owner, and this data names none.\n"
            "Give a table --site, keep images as SITE/CLASS/, add client_train to an .npz, or split in another way."
        )
    if clients not in (None, len(data.owners)):
        raise UserError(
            f"The data has {len(data.owners):,} owners, so the natural partition cannot make {clients:,} clients. "
            "Leave out --clients."
        )
    holder = data.train.owner[rows]
    sizes = np.bincount(holder, minlength=len(data.owners))
    if not sizes.all():
        raise UserError(
            f"The owner {data.owners[sizes.argmin()]!r} has no training rows left after the validation split. "
            "Lower --validation, or remove that owner's rows."
        )
    return holder


def _dirichlet(
    labels: np.ndarray, clients: int, alpha: float, least: int, rng: np.random.Generator, listener: Listener
) -> np.ndarray:
    order, class_sizes = _shuffled_groups(labels, rng)
    draws = max(1, _RETRY_WORK // (len(class_sizes) * (clients + _WORK_PER_CLASS)))
    best = None
    for _ in range(draws):
        takers, counts = _deal_classes(class_sizes, clients, alpha, rng)
        short = np.maximum(least - np.bincount(takers, counts, clients).astype(np.int64), 0)
        if best is None or short.sum() < best[0].sum():
            best = short, takers, counts
        if not short.any():
            break
    assert best is not None
    short, takers, counts = best
    holder = np.empty(len(labels), dtype=np.int64)
    holder[order] = np.repeat(takers, counts)
    if short.any():
        _top_up(holder, labels, short, least, rng)
        listener.note(
            f"No Dirichlet draw gave every client {least} rows, so {short.sum():,} rows "
            f"were moved to the {np.count_nonzero(short):,} clients that fell short."
        )
    return holder


def _deal_classes(
    class_sizes: np.ndarray, clients: int, alpha: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """One draw, as runs of (client, count) in the order of the classes."""
    even_share = class_sizes.sum() / clients
    sizes = np.zeros(clients, dtype=np.int64)
    takers, counts = [], []
    for class_size in class_sizes:
        # Any subset of Dirichlet shares, rescaled, is Dirichlet too, so full clients can be left out of the draw.
        wanting = np.flatnonzero(sizes < even_share)
        dealt = _apportion(class_size, _shares(len(wanting), alpha, rng), rng)
        sizes[wanting] += dealt
        takers.append(wanting[dealt > 0])
        counts.append(dealt[dealt > 0])
    return np.concatenate(takers), np.concatenate(counts)


def _top_up(holder: np.ndarray, labels: np.ndarray, short: np.ndarray, least: int, rng: np.random.Generator) -> None:
    """Move rows that their clients can spare to those that are `short`, in runs of one class, which keeps the skew."""
    order, sizes = _shuffled_groups(holder, rng)
    moved = rng.choice(order[_ranks(sizes) >= least], short.sum(), replace=False)
    takers = rng.permutation(len(short))
    holder[moved[np.argsort(labels[moved], kind="stable")]] = np.repeat(takers, short[takers])


def _few_classes(labels: np.ndarray, clients: int, each: int, rng: np.random.Generator) -> np.ndarray:
    order, class_sizes = _shuffled_groups(labels, rng)
    classes = len(class_sizes)
    if not each <= classes <= clients * each:
        raise UserError(
            f"{clients:,} clients with {each} classes each cannot hold exactly the {classes:,} classes of the data.\n"
            f"Give --set split.classes a value from {-(-classes // clients)} to {classes}."
        )
    # Dealing from one shuffled deck of classes after another gives all classes equally many holders, to within one.
    cards: list[int] = []
    while len(cards) < clients * each:
        hand = set(cards[len(cards) - len(cards) % each :])
        cards += sorted(rng.permutation(classes).tolist(), key=hand.__contains__)
    slots, holders = _shuffled_groups(np.array(cards[: clients * each]), rng)
    if (holders > class_sizes).any():
        rarest = (class_sizes - holders).argmin()
        raise UserError(
            f"A class of {class_sizes[rarest]} training rows cannot be shared by {holders[rarest]} clients. "
            "Lower --clients or split.classes, or choose another --partition."
        )
    holder = np.empty(len(labels), dtype=np.int64)
    first_slot = np.repeat(np.cumsum(holders) - holders, class_sizes)
    holder[order] = slots[first_slot + _ranks(class_sizes) % np.repeat(holders, class_sizes)] // each
    return holder


def _shares(count: int, alpha: float, rng: np.random.Generator) -> np.ndarray:
    """Dirichlet(α) up to scale. Gamma(α) is Gamma(α + 1) · U^(1/α), and its logarithm does not underflow at small α."""
    alpha = min(max(alpha, 1e-100), 1e100)
    logs = np.log(rng.standard_gamma(alpha + 1, count)) - rng.standard_exponential(count) / alpha
    return np.exp(logs - logs.max())


def _apportion(total: int, weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Whole counts that sum to `total`. The random offset makes each one's expectation its exact share."""
    edges = np.zeros(len(weights) + 1)
    np.cumsum(weights, out=edges[1:])
    cuts = np.minimum((edges / edges[-1] * total + rng.random()).astype(np.int64), total)
    return cuts[1:] - cuts[:-1]


def _shuffled_groups(keys: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Positions sorted by key and shuffled within a key, and the size of each group that occurs."""
    order = rng.permutation(len(keys))
    sizes = np.bincount(keys)
    return order[np.argsort(keys[order], kind="stable")], sizes[sizes > 0]


def _ranks(sizes: np.ndarray) -> np.ndarray:
    """0, 1, 2, ... within each of consecutive groups."""
    return np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)
