"""A site: it asks the coordinator for work, does it on its own rows, and keeps its own state and log."""

import hashlib
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel
from rich.filesize import decimal

from fedco.config import Config
from fedco.data import samples
from fedco.engine import machine
from fedco.engine.evaluation import Evaluate
from fedco.engine.job import Job
from fedco.engine.summary import model_tensors, summarise
from fedco.engine.sums import Sum
from fedco.engine.worker import Worker
from fedco.errors import Diverged, UserError
from fedco.events import Listener
from fedco.executors.local import LocalExecutor
from fedco.models import pretrained
from fedco.protect.budget import Ledger
from fedco.records import CONFIG, Result, write_whole
from fedco.sites import disclosure, masking, messages, summable, terms
from fedco.sites.agreement import Agreement, Spread, Tally
from fedco.sites.duty import Duty
from fedco.sites.folder import SiteFolder
from fedco.sites.holding import Holding
from fedco.sites.link import Line
from fedco.sites.messages import Task, Unsound, pack, unpack
from fedco.sites.post import MAX_JSON, Courier, Own, limit_for
from fedco.sites.terms import Plan
from fedco.sites.trust import Credentials, Peers, fingerprint


@dataclass(frozen=True)
class Site:
    """All that a site's operator decides."""

    credentials: Credentials
    data: object
    code: Sequence[str]
    settings: Mapping[str, Any]
    out: Path | None
    demands: Config
    """The least protection with which it takes part."""
    consent: Callable[[str], None]
    """Shows the text, and raises unless the operator agrees."""


def join(address: str, site: Site, listener: Listener) -> Result:
    listener.note(f"{site.credentials.name} dials {address}. Federation: {fingerprint(site.credentials.authority)}")
    with closing(Line(address, site.credentials)) as line, ExitStack() as stack:
        courier, member = Courier(line, listener.note), None
        try:
            while True:
                envelope, start = courier.next()
                if not (member and member.ticket == envelope.plan):
                    if (found := courier.fetch(envelope.plan, MAX_JSON)) is None:
                        continue
                    stack.close()
                    member = Member(site, envelope.plan, unpack(Plan, found)[0], member, stack, listener)
                if (found := courier.fetch(envelope.ticket, member.limit, start, envelope.size)) is None:
                    continue
                task, body = unpack(Task, found)
                result = member.do(task, body, envelope.own, masking.session(envelope.ticket, envelope.plan, found))
                if task.kind == "deliver":  # the coordinator may end before its receipt is on its way
                    courier.send(envelope.ticket, result, patience=3)
                    return Result.read(member.folder.path)
                if not courier.send(envelope.ticket, result):
                    listener.note("That came too late, and is not counted.")
        except (Unsound, UserError) as fault:
            courier.leave()
            if isinstance(fault, UserError):
                raise
            raise UserError(f"This site refuses the coordinator's message. {fault}.") from None
        except KeyboardInterrupt as interrupt:
            interrupt.add_note("The same command goes on from here.")
            raise


class Member:
    """A site under one plan. `stack` holds its folder's lock and its worker, until the next plan."""

    def __init__(
        self, site: Site, ticket: str, plan: Plan, earlier: "Member | None", stack: ExitStack, listener: Listener
    ) -> None:
        self.ticket, self.limit, self._plan, self._site, self._listener = ticket, MAX_JSON, plan, site, listener
        threads = {"engine.threads": plan.settings.get("engine.threads") or machine.cores()}
        self._config: Config = plan.config(site.code, threads | dict(site.settings))
        _require_protection(self._config, site.demands)
        same = earlier is not None and earlier._plan.run == plan.run
        if earlier and not same and earlier.folder.record.promised:
            raise UserError("The coordinator has begun another run, which costs its own ε. To take part, join again.")
        run = hashlib.sha256(plan.run.encode()).hexdigest()[:8]
        usual = site.credentials.certificate.parent / "runs" / f"{site.credentials.name}-{run}"
        self.folder: SiteFolder = SiteFolder(site.out or usual, site.consent)
        self._holding: Holding = earlier._holding if earlier and same else Holding(site.data, self._config, listener)
        stack.enter_context(self.folder.locked())
        self.folder.enter(run, self._config)
        self._last: tuple[bytes, Sum] | None = None
        if pretrained.is_named(self._config.model):
            self.folder.require_consent(
                f"This site will download the weights of {self._config.model}, unless it has them."
            )
        self._duty: Duty | None = None
        try:
            self._peers = Peers(site.credentials, plan.certificates) if self._config.secure_sum else None
        except ValueError:
            raise Unsound("It has a certificate that the federation has not signed for that site") from None
        self._masker = None if self._peers is None else masking.Masker(self._peers)
        agreement = plan.agreement
        if agreement and agreement.scale and (agreement.features or not self._config.freeze):
            self._equip(agreement, stack)

    def do(self, task: Task, body: bytes, own: Own, session: bytes) -> bytes:
        """The message to send, which is in the log by now."""
        found: Sum | BaseModel | None = None
        if self._masker and task.kind in masking.STEPS:
            message, found = self._masker.step(task.kind, body, self.limit), self._masker.held
        elif task.kind == "deliver":
            message = pack(self._keep(task, body))
        else:
            found = self._serve(task, body, own) if task.kind in messages.REQUESTS else self._describe(task.kind)
            if self._masker and isinstance(found, Sum | Tally | Spread):
                message = self._masker.begin(session, found if isinstance(found, Sum) else summable.of(found))
            else:
                message = messages.of_sum(found) if isinstance(found, Sum) else pack(found)
        what = {"task": task.kind} | {key: task.values[key] for key in ("round", "part") if key in task.values}
        leaves = task.kind == "mask" or not self._masker
        disclosure.log(self.folder.path, what, message, found if leaves and isinstance(found, Sum) else None)
        if task.kind == "train":
            size = "masked" if self._masker else decimal(len(message))
            self._listener.note(f"Round {task.values['round']}/{self._config.rounds}  sending {size}")
        return message

    def _describe(self, kind: str) -> BaseModel:
        config, offer = self._config, self._holding.offer
        self.folder.require_consent(disclosure.before_agreeing(offer, config, self._peers))
        if kind == "offer":
            return offer
        agreement = self._plan.agreement
        if agreement and kind == "features" and config.freeze and not config.private:
            return Spread.of(samples.moments(self._job(agreement).data.train.x))
        if not agreement or kind != "tally":
            raise Unsound(f"It asks for {kind!r} out of turn")
        tally = self._holding.tally(agreement, config, self._index(agreement))
        self.folder.promise("dp_epsilon", "dp_delta", "dp_unit", "validation", "seed", "label", "group")
        self.folder.record.rows = tally.rows, tally.test_rows
        self.folder.save()
        if config.private != "record":
            return tally
        ledger = Ledger.read(self.folder.path)
        ledger.scale = tally.histograms if ledger.scale is None else ledger.scale
        ledger.write(self.folder.path)
        return tally.model_copy(update={"histograms": ledger.scale})

    def _serve(self, task: Task, body: bytes, own: Own) -> Sum:
        duty, asked = self._ready(), hashlib.sha256(pack(task, body) + pack(own)).digest() if self._masker else b""
        if self._last and self._last[0] == asked and self._masker:  # a secure sum that begins again costs no more ε
            return self._last[1]
        try:
            total = duty.serve(request := messages.as_request(task, body, duty.worker.initial), own)
        except Diverged as error:
            self._listener.note(str(error))
            return Sum(failed=True)
        if isinstance(request, Evaluate) and request.final:
            self.folder.record.accuracy = float(torch.div(*total.read("classes").sum(1)))
            self.folder.save()
        self._last = asked, total
        return total

    def _keep(self, task: Task, body: bytes) -> BaseModel:
        worker, model, accuracy = self._ready().worker, messages.tensors(body), task.values.get("test_accuracy")
        worker.load(worker.initial)
        messages.require_like(model, model_tensors(worker))
        if not (isinstance(accuracy, float | int) and isinstance(rounds := task.values.get("rounds"), int)):
            raise Unsound("It has no accuracy or no rounds")
        scores = {
            "rounds": rounds,
            "test_accuracy": accuracy,
            "site_accuracy": self.folder.record.accuracy,
        }
        write_whole(self.folder.path / CONFIG, worker.config.to_toml().encode())
        self.folder.finish(model, summarise(worker, scores, []))
        shutil.rmtree(worker.store.notes().root, ignore_errors=True)
        return messages.Result()

    def _equip(self, agreement: Agreement, stack: ExitStack) -> None:
        if not self.folder.record.rows:
            folder = self.folder.path
            raise UserError(f"{folder} is not the folder with which this site joined the run. Give that as --out.")
        job = self._job(agreement)
        rows, digest = (len(job.shards.rows), len(job.data.test.y)), job.data.fingerprint
        if (rows, digest) != (self.folder.record.rows, self.folder.record.data or digest):
            raise UserError("The data is not the data on which this run began. Put it back as it was.")
        config = job.config
        stack.enter_context(machine.tuned(config.engine.threads or 1, config.device))
        worker = Worker(job, self._listener.note)
        if Ledger.read(self.folder.path).scale and not worker.budget(1).others:
            raise Unsound("It leaves the histograms that this site has sent out of the budget")
        self.folder.record.data = job.data.fingerprint
        self.folder.promise("rounds", "epochs", "batch_size")
        self.folder.require_consent(disclosure.before_training(worker, agreement, self._plan.settings, self._peers))
        worker.store, self.limit = self.folder.store, limit_for(worker)
        executor = stack.enter_context(closing(LocalExecutor(1, config.device, [])))
        executor.start(worker, self._listener.note)
        self._duty = Duty(worker, executor, self._index(agreement), self.folder.path)

    def _job(self, agreement: Agreement) -> Job:
        index = self._index(agreement)
        data = terms.described(agreement, *self._holding.agreed(agreement, index), self._config)
        return terms.job_of(self._config, agreement, data, index, self._listener)

    def _index(self, agreement: Agreement) -> int:
        if (name := self._site.credentials.name) not in agreement.sites:
            raise Unsound(f"Its run does not have {name}")
        return agreement.sites.index(name)

    def _ready(self) -> Duty:
        if not self._duty:
            raise Unsound("It asks for work before the sites have agreed")
        return self._duty


def _require_protection(run: Config, demands: Config) -> None:
    if demands.secure_sum and not run.secure_sum:
        raise UserError("This site asks for a secure sum, and the run has none.")
    pairs = (run.dp_epsilon, demands.dp_epsilon), (run.dp_delta, demands.dp_delta)
    if demands.private and (run.private != "record" or any((given or 0) > (most or 0) for given, most in pairs)):
        wanted = f"ε ≤ {demands.dp_epsilon:g} and δ ≤ {demands.dp_delta:g}"
        raise UserError(f"This site asks for privacy for each record at {wanted}, and the run gives less.")
