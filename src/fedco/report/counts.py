"""A split as text: a table for a terminal, and its counts as CSV."""

import numpy as np

from fedco.report.charts import spread
from fedco.report.skew import Split
from fedco.report.words import counted, shorten
from fedco.study.formats import Table, as_csv

_MOST_CLIENTS = 20
_LARGEST = 3


def split_table(split: Split) -> Table:
    """Its size is bounded, whatever the number of clients or classes."""
    count = len(split.names)
    shown = np.arange(count)
    notes = [
        f"Mean entropy {split.entropy.mean():.3f} (pooled labels {split.pooled_entropy:.3f}), "
        f"mean KL divergence {split.divergence.mean():.3f}, in nats."
    ]
    if count > _MOST_CLIENTS:
        shown = np.argsort(split.divergence, kind="stable")[spread(count, _MOST_CLIENTS)]
        notes.insert(0, f"These are {_MOST_CLIENTS} of the {count:,} clients, from the least skewed to the most.")
    return Table(
        f"{counted(count, 'client')}, {len(split.classes):,} classes, {split.sizes.sum():,} training rows",
        ["Client", "Rows", "Classes", "Entropy", "KL", "Largest classes"],
        [False, True, True, True, True, False],
        [
            [shorten(split.names[client], 16), *split.figures(client), _largest(split, client)]
            for client in shown.tolist()
        ],
        notes,
    )


def counts_csv(split: Split) -> str:
    """A line for each class that a client holds, so that no name is a heading and an empty cell costs nothing."""
    return as_csv(
        {"client": split.names[client], "class": split.classes[label], "rows": int(split.counts[client, label])}
        for client, label in np.argwhere(split.counts)
    )


def _largest(split: Split, client: int) -> str:
    shares = split.shares[client]
    largest = np.argsort(-shares, kind="stable")[:_LARGEST]
    return ", ".join(f"{shorten(split.classes[index], 14)} {shares[index]:.0%}" for index in largest if shares[index])
