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
from fedco.protect import scaling
from fedco.sites.agreement import Agreement, Offer
from fedco.sites.trust import Peers, fingerprint

LOG = "sent.jsonl"
SPELT_OUT = 64
"""The log has the numbers of a tensor with no more than this."""
MOST = 1000
_UNPROTECTED = "No row is sent. A model's change can still reveal much of the rows that made it."


def before_agreeing(offer: Offer, config: Config, peers: Peers | None) -> str:
    column = f" from the column {config.label!r}" if config.label else ""
    lines = [f"its classes{column}, {listed(offer.classes, MOST)}"]
    if offer.kind != "table":
        lines.append(f"the shape of a sample, {by(offer.shape)}")
    lines += [f"the values {listed(one.categories, MOST)} of {one.name!r}" for one in offer.of("categories")]
    if named := [column.name for column in offer.of("withheld") + offer.of("nothing")]:
        lines.append(f"no more than the name of {listed(named, MOST)}")
    lines.append("how many training, validation and test rows it has")
    numbers = listed([one.name for one in offer.of("numbers")], MOST) if offer.kind == "table" else "its inputs"
    if config.private:
        lines += [f"a histogram of {numbers}"] * scaling.width(offer.kind, offer.dtype, bool(offer.of("numbers")))
    else:
        lines.append(
            "how many training rows it has of each class"
            + " and of each value that the coordinator names" * bool(offer.of("categories"))
        )
        lines.append(f"the count, mean and variance of {numbers}")
        lines += ["the mean and variance of each of the frozen model's features"] * config.freeze
    return "\n".join([*_sent("To agree on the data, this site will send:", lines), *_protections(config, peers)])


def before_training(worker: Worker, agreement: Agreement, settings: Mapping[str, object], peers: Peers | None) -> str:
    config, finishes = worker.config, bool(worker.method.finishers)

    def of_parts(*hooks: str) -> list[str]:
        found = [part for part in worker.method.parts if any(map(part.fills, hooks)) and not part.reference]
        return [f"for {part.name}, {part.sends or 'what its code sends'}" for part in found if part.sends != ""]

    rounds = [
        f"the change that its rows make to the model's {sum(worker.layout.sizes):,} numbers",
        *of_parts("weighting", "send"),
    ]
    end = [*of_parts("answer"), *["how many of a tenth of its training rows several models get right"] * finishes]
    if config.private:
        end.append("how many of its test rows, and of its validation rows, the model gets right")
    else:
        rounds += [
            "its mean loss",
            "how many of its test rows of each class, and of its validation rows, the model gets right",
        ]
        end.append("the confusion matrix of its test rows, and how many of them have each score")
        end += ["that matrix and the AUC of a model that it trains alone, and keeps"] * config.alone
    lines = [
        f"The sites are {listed(agreement.sites, MOST)}. Classes: {listed(agreement.names.classes, 20)}.",
        *columns.kinds(agreement.columns()),
        f"They train {config.model} with {config.method}, for {config.rounds} rounds of {config.epochs} epochs.",
        "Settings: " + ", ".join(f"{key}={value}" for key, value in settings.items() if value not in ("", "none")),
        *_sent("In each round this site will send:", rounds),
        *_sent("At the end it will send:", end),
    ]
    return "\n".join([*lines, *(_protections(config, peers) or [_UNPROTECTED])])


def _sent(heading: str, lines: list[str]) -> list[str]:
    return [heading, *(f"  {line}" for line in lines)]


def _protections(config: Config, peers: Peers | None) -> list[str]:
    lines, budget = [], f"ε = {config.dp_epsilon} and δ = {config.dp_delta}"
    if config.private == "record":
        lines.append(f"This site adds noise to all but names and numbers of rows, for {budget} for each record.")
    if config.private == "client":
        lines.append(f"The coordinator is trusted to add noise for {budget} for each site. This site adds none.")
    if peers is not None:
        lines.append("All numbers are masked, and the coordinator gets their sum over these sites. Check their keys:")
        lines += [f"  {name}: {fingerprint(one)}" for name, one in peers.certificates.items()]
    return lines


def log(folder: Path, what: dict[str, Any], message: bytes, total: Sum | None) -> None:
    """On disk before the message leaves."""
    line = {"time": datetime.now(UTC).isoformat(timespec="seconds"), **what, "bytes": len(message)}
    line |= {"sha256": hashlib.sha256(message).hexdigest(), "json": json.loads(message[: message.index(b"\n")])}
    if total:
        line["before masking" if what["task"] == "mask" else "tensors"] = {
            key: {"shape": value.shape} | ({"values": total.read(key).tolist()} if value.size <= SPELT_OUT else {})
            for key, value in total.values.items()
        }
    with (folder / LOG).open("a") as file:
        file.write(json.dumps(line) + "\n")
        file.flush()
        os.fsync(file.fileno())
