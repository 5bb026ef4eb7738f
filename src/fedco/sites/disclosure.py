"""What a site's operator reads before anything is sent, and the log of what was."""

import hashlib
import json
import os
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from fedco.config import Config
from fedco.data import columns
from fedco.data.raw import by, listed
from fedco.engine.sums import Sum
from fedco.engine.worker import Worker
from fedco.methods import registry
from fedco.models import pretrained
from fedco.sites.agreement import Agreement, Offer

LOG = "sent.jsonl"
SPELT_OUT = 64
"""The log has the numbers of a tensor with no more than this."""
MOST = 1000
_ALSO = {
    "scaffold": "the change of its control variate, which is of the model's size",
    "fedproc": "its rows of each class, and the sum of their features",
    "moon": "nothing more: its last model stays here",
    "fedexp": "the length of the change",
    "fednova": "its number of steps",
    "aca": "a weight that follows from its mix of classes, and from how far training changed its predictions",
    "pooledbn": "each BatchNorm channel's mean and variance",
    "discriminant": "its rows of each class, each class's mean feature, and the features' covariance",
    "polish": "up to 100 gradients of as few as 20 rows, or of all that it has. Such gradients can be inverted to rows",
}


def before_agreeing(offer: Offer, config: Config) -> str:
    lines = ["To agree on the data, this site will send:", f"  its classes, {listed(offer.classes, MOST)}"]
    lines.append("  how many training rows it has of each class, and how many validation and test rows")
    if offer.kind != "table":
        lines.append(f"  the shape of a sample, {by(offer.shape)}, and the mean and variance of each channel or input")
    if numbers := [column.name for column in offer.of("numbers")]:
        lines.append(f"  the count, mean and variance of {listed(numbers, MOST)}")
    for column in offer.of("categories"):
        lines.append(f"  the values {listed(column.categories, MOST)} of {column.name!r}")
    lines += ["  how many rows have each value that any site names"] * bool(offer.of("categories"))
    if named := [column.name for column in offer.of("withheld") + offer.of("nothing")]:
        lines.append(f"  no more than the name of {listed(named, MOST)}")
    if config.freeze:
        lines.append("  the mean and variance of each of the frozen model's features")
    if pretrained.is_named(config.model):
        lines.append(f"It will download the weights of {config.model}, unless it has them.")
    return "\n".join(lines)


def before_training(worker: Worker, agreement: Agreement, settings: Mapping[str, object]) -> str:
    config, parts = worker.config, worker.method.parts

    def sent(*hooks: str) -> list[str]:
        found = [part.name for part in parts if any(map(part.fills, hooks)) and not part.reference]
        return [f"  for {name}, {_ALSO[name] if name in registry.PARTS else 'what its code sends'}" for name in found]

    return "\n".join(
        [
            f"The sites are {listed(agreement.sites, MOST)}. Classes: {listed(agreement.names.classes, 20)}.",
            *columns.kinds(agreement.columns()),
            f"They train {config.model} with {config.method}, for {config.rounds} rounds of {config.epochs} epochs.",
            "Settings: " + ", ".join(f"{key}={value}" for key, value in settings.items() if value != ""),
            "In each round this site will send:",
            f"  the change that its rows make to the model's {sum(worker.layout.sizes):,} numbers, and its mean loss",
            *sent("weighting", "send"),
            "  how many of its test rows of each class, and of its validation rows, the model gets right",
            "At the end it will send:",
            *sent("answer"),
            *["  how many of a tenth of its training rows several models get right"] * bool(worker.method.finishers),
            "  the confusion matrix of its test rows, and how many of them have each score",
            *["  that matrix and the AUC of a model that it trains alone, and keeps"] * config.alone,
            "No row is sent. A model's change can still reveal much of the rows that made it.",
        ]
    )


def log(folder: Path, what: dict[str, Any], message: bytes, total: Sum | None) -> None:
    """On disk before the message leaves."""
    line = {"time": datetime.now(UTC).isoformat(timespec="seconds"), **what, "bytes": len(message)}
    line |= {"sha256": hashlib.sha256(message).hexdigest(), "json": json.loads(message[: message.index(b"\n")])}
    if total:
        line["tensors"] = {
            key: {"shape": value.shape} | ({"values": total.read(key).tolist()} if value.size <= SPELT_OUT else {})
            for key, value in total.values.items()
        }
    with (folder / LOG).open("a") as file:
        file.write(json.dumps(line) + "\n")
        file.flush()
        os.fsync(file.fileno())
