"""A secure sum between real sites: the messages of its five steps, at a site and at the coordinator."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Annotated, Any

import numpy as np
from pydantic import ConfigDict, Field

from fedco.engine.sums import LIMIT, Sum
from fedco.errors import RunError
from fedco.protect import secure
from fedco.protect.secure import Breach, Keys, Party
from fedco.sites.messages import Strict, Task, Unsound, pack, unpack
from fedco.sites.post import Office, Own
from fedco.sites.trust import Peers

Shapes = dict[str, tuple[Annotated[int, Field(ge=0)], ...]]
STEPS = ("share", "mask", "confirm", "reveal")
ATTEMPTS = 5


class Step(Strict):
    """What either side says at any step. Each step fills the fields that it needs."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    out: bool = False
    """The site has no part in this sum: it has been restarted, or its numbers cannot be held."""
    keys: Keys | None = None
    shapes: Shapes = Field(default_factory=dict)
    roster: dict[str, Keys] = Field(default_factory=dict)
    boxes: dict[str, dict[str, bytes]] = Field(default_factory=dict)
    """By sender, and then by receiver."""
    survivors: list[str] = Field(default_factory=list)
    signatures: dict[str, bytes] = Field(default_factory=dict)
    shares: dict[str, Annotated[bytes, Field(min_length=secure.SEED, max_length=secure.SEED)]] = Field(
        default_factory=dict
    )


def session(ticket: str, plan: str, task: bytes) -> bytes:
    """Sites sign it, so a sum fails unless all were given the same plan, the same task and the same model."""
    return hashlib.sha256(f"{ticket} {plan} {hashlib.sha256(task).hexdigest()}".encode()).digest()


class Masker:
    """A site's side. It holds one result from its first step to its last."""

    def __init__(self, peers: Peers) -> None:
        self._peers, self.held = peers, Sum()
        self._party: Party | None = None

    def begin(self, session: bytes, result: Sum) -> bytes:
        # Nobody could tell afterwards that the sum had wrapped around.
        if result.failed or max(result.reach.values(), default=0) >= LIMIT // len(self._peers):
            self._party = None
            return pack(Step(out=True))
        self._party, self.held = Party(self._peers.name, session, self._peers.sign, self._peers.signed), result
        return pack(Step(keys=self._party.keys, shapes={key: value.shape for key, value in result.values.items()}))

    def step(self, kind: str, message: bytes, limit: int) -> bytes:
        party, name, given = self._party, self._peers.name, unpack(Step, message)[0]
        if not party:
            return pack(Step(out=True))
        try:
            if kind == "share":
                return pack(Step(boxes={name: party.share(given.roster)}))
            if kind == "mask":
                boxes = {sender: own.get(name, b"") for sender, own in given.boxes.items()}
                masked = party.mask(boxes, self._vector(given.shapes, limit), _layout(given.shapes))
                return pack(Step(), masked.data.cast("B"))
            if kind == "confirm":
                return pack(Step(signatures={name: party.confirm(given.survivors)}))
            return pack(Step(shares=party.reveal(given.signatures)))
        except Breach as breach:
            raise Unsound(str(breach)) from None

    def _vector(self, shapes: Shapes, limit: int) -> np.ndarray:
        """With zeros for what only other sites have."""
        own = self.held.values
        if any(shapes.get(key) != value.shape for key, value in own.items()) or 8 * _size(shapes) > 2 * limit:
            raise Unsound("Its shapes do not fit this site's result")
        pieces = [own[key].ravel() if key in own else np.zeros(prod(shapes[key]), np.int64) for key in sorted(shapes)]
        return np.concatenate([np.zeros(1, np.int64), *pieces]).view(np.uint64)


@dataclass
class Gathering:
    """The coordinator's side of one sum."""

    office: Office
    peers: Peers
    quorum: int
    deadline: float
    limit: int
    note: Callable[[str], None]
    traffic: dict[str, int] = field(default_factory=lambda: {"bytes_down": 0, "bytes_up": 0})

    def collect(
        self, task: bytes, sites: Mapping[str, Own], check: Callable[[str, Shapes], None]
    ) -> tuple[Sum, list[str]]:
        """The sum, which has failed if a site's numbers could not be held, and the sites that are in it."""
        for _ in range(ATTEMPTS):
            if found := self._attempt(task, sites, check):
                return found
            self.note("Too few sites stayed to the end of a secure sum, so it begins again.")
        raise RunError(f"{ATTEMPTS} secure sums in a row were left with too few sites to hide one.")

    def _attempt(
        self, task: bytes, sites: Mapping[str, Own], check: Callable[[str, Shapes], None]
    ) -> tuple[Sum, list[str]] | None:
        shapes: Shapes = {}

        def advertised(site: str, step: Step, _: bytes) -> None:
            own = session(self.office.ticket, self.office.plan_ticket, task)
            if not step.keys or not self.peers.signed(
                site, secure.keys_statement(own, site, *step.keys[:2]), step.keys[2]
            ):
                raise Unsound("Its keys are not signed by its certificate")
            check(site, step.shapes)
            if any(shapes.get(key, shape) != shape for key, shape in step.shapes.items()):
                raise Unsound("Its shapes are not those of the other sites")
            if 8 * _size(shapes | step.shapes) > 2 * self.limit:
                raise Unsound("Its result is too large")
            shapes.update(step.shapes)

        quorum = max(self.quorum, secure.threshold(len(sites)))
        first = self._ask(task, sites, advertised, quorum)
        if failed := [site for site, step in first.items() if step.out]:
            return Sum(failed=True), failed
        roster = {site: step.keys for site, step in first.items() if step.keys}
        if len(roster) < (least := secure.threshold(len(roster))):
            raise RunError(f"{len(roster)} sites are too few for a secure sum.")
        own, total = session(self.office.ticket, self.office.plan_ticket, task), np.zeros(1 + _size(shapes), np.uint64)

        def shared(site: str, step: Step, _: bytes) -> None:
            _require(step.boxes.keys() == {site} and step.boxes[site].keys() == roster.keys())

        def masked(site: str, step: Step, body: bytes) -> None:
            _require(len(body) == total.nbytes)
            np.add(total, np.frombuffer(body, "<u8"), out=total)

        def confirmed(site: str, step: Step, _: bytes) -> None:
            statement = secure.survivors_statement(own, roster, survivors, _layout(shapes))
            _require(self.peers.signed(site, statement, step.signatures.get(site, b"")))

        boxes = {site: step.boxes[site] for site, step in self._step("share", roster, shared, roster=roster).items()}
        if len(boxes) < least:
            return None
        survivors = sorted(self._step("mask", boxes, masked, boxes=boxes, shapes=shapes))
        if len(survivors) < max(least, min(self.quorum, len(roster))):
            return None
        steps = self._step("confirm", survivors, confirmed, survivors=survivors)
        if len(signatures := {site: step.signatures[site] for site, step in steps.items()}) < least:
            return None
        steps = self._step(
            "reveal", signatures, lambda _, s, __: _require(s.shares.keys() == boxes.keys()), signatures=signatures
        )
        if len(steps) < least:
            return None
        return _as_sum(
            secure.unmask(total, roster, survivors, {n: s.shares for n, s in steps.items()}), shapes
        ), survivors

    def _step(
        self, kind: Any, sites: Iterable[str], check: Callable[[str, Step, bytes], None], **values: Any
    ) -> dict[str, Step]:
        found = self._ask(pack(Task(kind=kind), pack(Step(**values))), dict.fromkeys(sites, Own()), check, 0)
        return {site: step for site, step in found.items() if not step.out}

    def _ask(
        self, task: bytes, sites: Mapping[str, Own], check: Callable[[str, Step, bytes], None], quorum: int
    ) -> dict[str, Step]:
        found = {}

        def accept(site: str, message: bytes) -> None:
            step, body = unpack(Step, message)
            if not step.out:
                check(site, step, body)
            found[site] = step

        sizes = self.office.ask(task, sites, accept, quorum, self.deadline, 2 * self.limit + 1024)
        self.traffic["bytes_down"] += len(task) * len(sizes)
        self.traffic["bytes_up"] += sum(sizes.values())
        return found


def _as_sum(vector: np.ndarray, shapes: Shapes) -> Sum:
    """Every site's vector begins with a zero, which only the right masks bring back."""
    total, start = Sum(), 1
    try:
        if vector[0]:
            raise OverflowError
        for key in sorted(shapes):
            total.put(key, vector[start : (start := start + prod(shapes[key]))].view(np.int64).reshape(shapes[key]))
    except OverflowError:
        raise RunError("A secure sum came out wrong, so some site did not keep to the protocol.") from None
    return total


def _layout(shapes: Shapes) -> str:
    return json.dumps(shapes, sort_keys=True)


def _size(shapes: Shapes) -> int:
    return sum(map(prod, shapes.values()))


def _require(sound: bool) -> None:
    if not sound:
        raise Unsound("It does not fit this step of the secure sum")
