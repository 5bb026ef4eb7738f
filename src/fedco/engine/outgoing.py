"""The client's side of the protections: what it does to its update or its answer before that joins a sum."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fedco.config import Config
from fedco.engine.encoding import encode
from fedco.engine.sums import Sum
from fedco.engine.worker import Worker
from fedco.methods.context import Client
from fedco.protect import compress, faults
from fedco.protect.clipping import CLIPS
from fedco.seeds import Purpose, stream

ERROR = "compress.error "
"""Marks what a client's state carries over to its next upload."""


def alters(config: Config, client: int) -> bool:
    plain = config.robust == config.compress == "none" and not config.private
    return not plain or client in faults.faulty(config)


def difference(after: Tensor, before: Tensor) -> Tensor:
    """Equal values differ by zero even when infinite."""
    return (after.double() - before).masked_fill_(after == before, 0)


def update(
    worker: Worker, client: Client, changes: dict[str, Tensor], others: dict[str, Tensor], old: Tensor, total: Sum
) -> float:
    """Returns the weight that it reports. `changes` are not yet weighted, and `old` are the broadcast statistics."""
    config, fault = worker.config, faults.fault_of(worker.config, client.index)
    rng = stream(config.seed, Purpose.FAULTS, client.round, client.index)
    loss, counters = others.pop("loss"), changes.pop("counters")
    changes, others = (faults.distorted(fault, tensors, rng) for tensors in (changes, others))
    weight = faults.weight(fault, client.weight)
    if config.private == "client":
        numbers = worker.clipping.message(changes, old, min(1, weight / client.size), client.shared[CLIPS])
    else:
        # A robust rule weighs for itself.
        factor = weight if config.robust == "none" else 1
        numbers = {key: value * factor for key, value in (changes | {"counters": counters}).items()}
        numbers |= others | {"loss": loss, "weight": torch.tensor(weight, dtype=torch.float64)}
    if config.private == "record":  # the noise covers the trained parameters, and what follows from those
        del numbers["loss"]
        numbers |= {key: torch.zeros_like(numbers[key]) for key in ("statistics", "counters")}
    own = Sum()
    for key, value in numbers.items():
        if config.compress != "none" and value.numel() >= compress.LEAST and key not in ("statistics", "counters"):
            value = _compressed(config, client.state, key, value, own)
        own.add(key, value)
    total.sent += len(encode(own)) if config.compress != "none" else 0
    hand_in(config, client.index, own, total)
    return weight


def answer(config: Config, client: int, number: int, tensors: Mapping[str, Tensor], total: Sum) -> None:
    own, fault = Sum(), faults.fault_of(config, client)
    for key, value in faults.distorted(fault, tensors, stream(config.seed, Purpose.FAULTS, 0, number, client)).items():
        own.add(key, value)
    hand_in(config, client, own, total)


def failure(config: Config, client: int, total: Sum) -> None:
    """In place of numbers that cannot be held."""
    hand_in(config, client, Sum(failed=True), total)


def _compressed(config: Config, state: dict[str, Tensor], key: str, value: Tensor, own: Sum) -> Tensor:
    wanted = value.float() + state.get(ERROR + key, 0)
    if not wanted.sum().isfinite():
        raise OverflowError(key)
    own.packed[key] = compress.packed(wanted, config.protect.keep if config.compress == "top-k" else 1)
    sent = own.packed[key].unpacked()
    state[ERROR + key] = wanted - sent.to(wanted.device)
    return sent


def hand_in(config: Config, client: int, own: Sum, total: Sum) -> None:
    if config.robust == "none":
        total.merge(own)
        total.packed = own.packed
    else:
        total.singles[client] = own
