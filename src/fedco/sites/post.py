"""How a task reaches the sites and their results return: sites ask for work, and all goes in pieces.

A result counts only under the ticket of the task that is open, so a late one can never reach a later round.
"""

import hashlib
import secrets
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from math import inf
from threading import Condition
from time import monotonic, sleep
from typing import Literal, Self

from pydantic import Field

from fedco.data.raw import listed
from fedco.engine.worker import Worker
from fedco.errors import FedcoError, RunError, UserError
from fedco.methods.discriminant import MOST_FEATURES
from fedco.sites.link import Line, Unreachable
from fedco.sites.messages import Strict, Unsound, pack, unpack
from fedco.sites.trust import Federation

PIECE = 1 << 20
POLL = 10.0
"""Seconds for which the coordinator keeps a site waiting before it says that there is no work."""
REMIND = 30.0
MAX_JSON = 64 << 20
"""The size of a message without tensors. A table may have 100,000 columns."""


def limit_for(worker: Worker) -> int:
    """Of a message with tensors: several models' worth, and a square matrix of the last layer's inputs."""
    head = worker.layout.places.get(worker.anatomy.of_head("weight")) if worker.anatomy.head is not None else None
    return MAX_JSON + 32 * sum(worker.layout.sizes) + 4 * min(head.shape[1] if head else 0, MOST_FEATURES) ** 2


class Call(Strict):
    verb: Literal["next", "get", "put", "leave"]
    ticket: str = Field("", max_length=64)
    offset: int = Field(0, ge=0)
    size: int = Field(0, ge=0)


class Own(Strict):
    """What a task says to one site alone."""

    rank: int = Field(0, ge=0)
    counted: int = Field(0, ge=0)
    """The last round, or question, in which its result was counted."""


class Answer(Strict):
    status: Literal["ok", "wait", "closed", "refused"]
    reason: str = Field("", max_length=1000)
    ticket: str = Field("", max_length=64)
    size: int = Field(0, ge=0)
    plan: str = Field("", max_length=64)
    """The ticket under which the run's plan is fetched."""
    own: Own = Own()


@dataclass
class _Open:
    task: bytes
    sites: Mapping[str, Own]
    accept: Callable[[str, bytes], None]
    limit: int
    ticket: str = field(default_factory=lambda: secrets.token_hex(16))
    arriving: dict[str, bytearray] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)
    """Of the results that count, by site."""


class Office:
    """The coordinator's side."""

    def __init__(self, federation: Federation, note: Callable[[str], None]) -> None:
        self._federation, self._note, self._changed = federation, note, Condition()
        self._open: _Open | None = None
        self._plan, self.plan_ticket, self._closed = b"", "", False
        self._reason = self.ticket = ""
        """The ticket is that of the latest task."""
        self._counted: dict[str, str] = {}
        self._seen, self._away = set[str](), set[str]()

    def publish(self, plan: bytes) -> None:
        with self._changed:
            self._plan, self.plan_ticket = plan, hashlib.sha256(plan).hexdigest()

    def ask(
        self,
        task: bytes,
        sites: Mapping[str, Own],
        accept: Callable[[str, bytes], None],
        quorum: int,
        deadline: float = 0.0,
        limit: int = MAX_JSON,
        grace: float = 0.0,
    ) -> dict[str, int]:
        """Returns the size of each result that `accept` took, once all are in, or a quorum and the deadline is past.

        A site that missed the last task gets only the `grace` until it calls again, and a revoked one nothing.
        """
        began = reminded = monotonic()
        with self._changed:
            self._open = asked = _Open(task, sites, accept, limit)
            self.ticket = asked.ticket
            self._changed.notify_all()
            try:
                while missing := (admitted := sites.keys() & self._federation.members()) - asked.sizes.keys():
                    late = monotonic() - began >= (grace if missing <= self._away else deadline)
                    if late and len(asked.sizes) >= min(quorum, len(admitted)):
                        break
                    if monotonic() - reminded > REMIND * (1 if late else 10):
                        reminded = monotonic()
                        self._note(f"Waiting for {listed(sorted(missing))}.")
                    self._changed.wait(0.25)
            finally:
                self._open = None
            if newly := missing - self._away:
                self._note(f"Going on without {listed(sorted(newly))}, after the deadline of {deadline:g} s.")
            self._away |= missing
        if quorum and not asked.sizes:
            raise RunError(f"{listed(sites)} had to answer, and no such site is admitted any more.")
        return asked.sizes

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        """Sites that are waiting hear why the run has stopped."""
        with self._changed:
            self._closed, self._reason = True, str(error).partition("\n")[0] if isinstance(error, FedcoError) else ""
            self._changed.notify_all()
        sleep(0.5 * bool(self._reason))

    def answer(self, identity: str, message: bytes) -> bytes:
        if not (site := self._federation.member(identity)):
            return pack(Answer(status="refused", reason="This certificate is revoked"))
        with self._changed:
            if site not in self._seen or site in self._away:
                self._note(f"{site} {'is back' if site in self._seen else 'has connected'}.")
            self._seen.add(site)
            self._away.discard(site)
            try:
                call, piece = unpack(Call, message)
                if call.verb == "leave":
                    self._note(f"{site} has stopped with an error, which its operator can see.")
                    return pack(Answer(status="ok"))
                if call.verb == "put":
                    return pack(self._put(site, call, piece))
                return self._get(site, call) if call.verb == "get" else self._next(site)
            except Unsound as fault:
                self._note(f"A message from {site} is refused. {fault}.")
                self._away.add(site)
                return pack(Answer(status="refused", reason=str(fault)[:1000]))

    def _due(self, site: str) -> _Open | None:
        asked = self._open
        return asked if asked and site in asked.sites and site not in asked.sizes else None

    def _next(self, site: str) -> bytes:
        self._changed.wait_for(lambda: self._closed or self._due(site), POLL)
        if not (asked := self._due(site)) or site not in self._federation.members():
            return pack(Answer(status="wait", reason=self._reason[:1000]))
        facts = {"ticket": asked.ticket, "size": len(asked.task), "plan": self.plan_ticket, "own": asked.sites[site]}
        return pack(Answer.model_validate({"status": "ok", **facts}), asked.task[:PIECE])

    def _get(self, site: str, call: Call) -> bytes:
        asked = self._due(site)
        if not asked or not (whole := {asked.ticket: asked.task, self.plan_ticket: self._plan}.get(call.ticket)):
            return pack(Answer(status="closed"))
        return pack(Answer(status="ok", size=len(whole)), whole[call.offset : call.offset + PIECE])

    def _put(self, site: str, call: Call, piece: bytes) -> Answer:
        if self._counted.get(site) == call.ticket:  # its receipt was lost
            return Answer(status="ok")
        if not (asked := self._due(site)) or asked.ticket != call.ticket:
            return Answer(status="closed")
        if call.size > asked.limit:
            raise Unsound(f"It has {call.size:,} bytes, and the limit is {asked.limit:,}")
        arrived = asked.arriving.setdefault(site, bytearray())
        if call.offset > len(arrived) or call.offset + len(piece) > call.size:
            raise Unsound("Its pieces do not fit together")
        arrived[call.offset :] = piece
        if len(arrived) == call.size:
            asked.accept(site, bytes(asked.arriving.pop(site)))
            asked.sizes[site], self._counted[site] = call.size, call.ticket
            self._changed.notify_all()
        return Answer(status="ok")


class Courier:
    """A site's side. It tries each call until the coordinator answers."""

    def __init__(self, line: Line, note: Callable[[str], None]) -> None:
        self._line, self._note = line, note

    def next(self) -> tuple[Answer, bytes]:
        """A task's envelope, and its first piece."""
        while (found := self._call(Call(verb="next")))[0].status != "ok":
            if reason := found[0].reason:
                self._note(f"The coordinator has stopped. {reason}")
                sleep(1)
        return found

    def leave(self) -> None:
        """It says nothing of why, since an error may quote the data."""
        with suppress(Unreachable, UserError):
            self._line.call(pack(Call(verb="leave")))

    def fetch(self, ticket: str, limit: int, start: bytes = b"", size: int | None = None) -> bytes | None:
        """None if its task is over."""
        whole = bytearray(start)
        while size is None or len(whole) < size <= limit:
            answer, piece = self._call(Call(verb="get", ticket=ticket, offset=len(whole)))
            if answer.status != "ok" or not piece:
                return None
            size, whole[len(whole) :] = answer.size, piece
        if size > limit:
            raise Unsound(f"It has {size:,} bytes, and the limit is {limit:,}")
        return bytes(whole)

    def send(self, ticket: str, result: bytes, patience: float = inf) -> bool:
        """Whether it came in time. `patience` is the seconds for which a piece is tried."""
        for offset in range(0, len(result), PIECE):
            call = Call(verb="put", ticket=ticket, offset=offset, size=len(result))
            if self._call(call, memoryview(result)[offset : offset + PIECE], patience)[0].status != "ok":
                return False
        return True

    def _call(self, call: Call, piece: bytes | memoryview = b"", patience: float = inf) -> tuple[Answer, bytes]:
        problem, began = None, monotonic()
        while True:
            try:
                answer, body = unpack(Answer, self._line.call(pack(call, piece)))
                break
            except Unreachable as error:
                if monotonic() - began > patience:
                    return Answer(status="closed"), b""
                if problem is None:
                    self._note(f"Cannot reach the coordinator: {error}. Trying again until it answers.")
                problem = error
                sleep(0.5)
        if problem:
            self._note("The coordinator answers.")
        if answer.status == "refused":
            raise UserError(f"The coordinator refuses this site's message. {answer.reason}.")
        return answer, body
