"""Which protections go with each other and with which parts. Any other combination is refused, with its reason."""

from collections.abc import Sequence

from fedco.config import Config
from fedco.errors import UserError, extra
from fedco.methods.part import HOOKS, Part
from fedco.protect import robust

LEAST_SITES, MOST_SITES = 3, 50
"""In a secure sum. Of two, each would learn the other's."""
MOST_SINGLES = 1 << 30
"""The numbers that a robust rule may hold at once, at 8 bytes each."""
FLAGS = {
    "robust": "--robust",
    "client": "--dp-epsilon for clients",
    "record": "--dp-unit record",
    "secure_sum": "--secure-sum",
    "compress": "--compress",
}
CLASHES = {
    ("robust", "secure_sum"): "the rule needs the single updates that the secure sum hides",
    ("robust", "client"): "one client can move the rule's result further than the noise allows for",
    ("compress", "secure_sum"): "a masked update is random in every bit, and cannot shrink",
    ("compress", "client"): "what is carried over from earlier rounds would pass the bound on an update",
}
_SERVERS_OWN = ("step", "receive", "deliver")


def chosen(config: Config) -> set[str]:
    asked = {"robust": config.robust != "none", "compress": config.compress != "none", "secure_sum": config.secure_sum}
    return {name for name, given in asked.items() if given} | ({config.private} if config.private else set())


def tolerated(config: Config) -> int:
    """A fifth of a round's clients, and at least one."""
    return max(1, (config.per_round or 0) // 5) if config.tolerate is None else config.tolerate


def check_settings(config: Config) -> None:
    on = chosen(config)
    for (first, second), reason in CLASHES.items():
        if {first, second} <= on:
            raise UserError(f"{FLAGS[first]} does not go with {FLAGS[second]}: {reason}.")
    if config.compress == "top-k" and config.robust in ("median", "trimmed-mean"):
        raise UserError(
            f"top-k does not go with {config.robust}, which would find zeros in the middle. Use multi-krum."
        )
    if not config.private and (config.dp_delta or config.dp_unit):
        raise UserError("--dp-delta and --dp-unit give no privacy without --dp-epsilon. Add it.")
    if config.tolerate is not None and "robust" not in on:
        raise UserError("--tolerate does nothing without --robust. Add it.")
    if config.alone and config.hides_clients:
        raise UserError("--alone reports on each client, which privacy and a secure sum rule out. Add --no-alone.")
    if config.private:
        extra("dp_accounting", "privacy")


def check_parts(config: Config, parts: Sequence[type[Part]]) -> None:
    for name in sorted(chosen(config)):
        for part in parts:
            if reason := objection(name, part):
                raise UserError(f"{part.name} does not go with {FLAGS[name]}: {reason}. Name a method without it.")


def objection(protection: str, part: type[Part]) -> str | None:
    if part.reference:
        return "it is no federation"
    if protection == "client" and (part.fills("finish") or (part.fills("send") and part.sends != "")):
        return "it sends statistics that are neither clipped nor accounted for"
    if protection == "record" and not part.per_record and any(part.fills(h) for h in HOOKS if h not in _SERVERS_OWN):
        return "its loss, its weight or what it sends would let a record act outside its own clipped gradient"
    return None


def check_counts(config: Config, rows: int, numbers: int) -> None:
    """Once the clients, their `rows` and the model's `numbers` are known."""
    clients, at_once, on = config.clients or 0, config.per_round or 0, chosen(config)
    if config.fault[0] > clients:
        raise UserError(f"{config.fault[0]} clients cannot be faulty, since there are only {clients}.")
    if "robust" in on and at_once < (least := robust.fewest(config.robust, tolerated(config))):
        raise UserError(
            f"To tolerate {tolerated(config)}, {config.robust} needs {least} clients a round, not {at_once}."
        )
    if "robust" in on and at_once * numbers > MOST_SINGLES:
        raise UserError(f"--robust holds all updates, which allows {MOST_SINGLES // numbers:,} a round of this model.")
    if "secure_sum" in on and (at_once < LEAST_SITES or clients > MOST_SITES):
        raise UserError(f"--secure-sum needs {LEAST_SITES} sites a round to hide one, and takes {MOST_SITES} at most.")
    if {"secure_sum", "client"} <= on and at_once < clients:
        raise UserError(
            "--secure-sum with --dp-epsilon needs all clients in each round: a random few could not hide one."
        )
    units = clients if "client" in on else rows
    if config.private and (config.dp_delta or 0) * units >= 1:
        raise UserError(
            f"δ = {config.dp_delta:g} would allow one of {units:,} {config.private}s to be given away. Lower it."
        )
