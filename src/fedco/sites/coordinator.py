"""The coordinator: it has the sites agree, runs the one round loop over them, and hands each the model."""

import hashlib
import secrets
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from fedco.callbacks import Callback
from fedco.config import Config, merge, read_toml
from fedco.data import columns
from fedco.data.raw import listed
from fedco.engine import frozen, suiting
from fedco.engine.census import Census
from fedco.engine.folder import RunFolder
from fedco.engine.job import Job, check, configure
from fedco.engine.worker import Worker
from fedco.errors import UserError
from fedco.events import Listener
from fedco.methods import registry
from fedco.records import CONFIG, FEDERATION, MODEL, Result, read_json, write_whole
from fedco.runner import conduct
from fedco.sites import agreement as agree
from fedco.sites import link, terms
from fedco.sites.agreement import Agreement, Offer, Spread, Tally
from fedco.sites.executor import DEADLINE, SitesExecutor
from fedco.sites.messages import Task, pack, unpack
from fedco.sites.post import Office, Own
from fedco.sites.terms import Plan
from fedco.sites.trust import Federation


class Record(BaseModel):
    """What a coordinator needs to go on, beside its checkpoint."""

    run: str
    federation: Path
    listen: str
    threads: int | None
    agreement: Agreement
    counts: list[list[int]]
    validation_rows: int
    test_rows: list[int]
    delivered: dict[str, int] = {}
    """The rounds of the last model that each site has received."""

    def census(self) -> Census:
        named, tests = (self.agreement.sites, tuple(self.agreement.names.classes)), np.array(self.test_rows)
        return Census(*named, np.array(self.counts), int(tests.sum()), self.validation_rows, tests)

    def write(self, folder: Path) -> None:
        write_whole(folder / FEDERATION, self.model_dump_json().encode())


def serve(
    layers: list[Mapping[str, Any]],
    federation: Path | None,
    listen: str | None,
    out: Path | None,
    listener: Listener,
    on_round: Callback | None,
) -> Result:
    """If `out` holds a federation's run, go on with it."""
    record = None
    if out and (out / FEDERATION).exists() and (out / CONFIG).exists():
        record, layers = Record.model_validate(read_json(out / FEDERATION)), [read_toml(out / CONFIG), *layers]
    elif out:
        RunFolder(out).refuse_if_used()
    config = _configure(layers)
    if not (federation := federation or (record.federation if record else None)):
        raise UserError("Name the federation's folder with --federation. `fedco federation create` makes one.")
    members, listen = Federation(federation.absolute()), listen or (record.listen if record else f"0.0.0.0:{link.PORT}")
    if not (sites := record.agreement.sites if record else members.members()):
        raise UserError(f"{federation} has no sites. Admit them with `fedco federation admit`.")
    for name, count in ("quorum", config.quorum), ("per_round", config.per_round):
        if (count or 0) > len(sites):
            raise UserError(f"{name} is {count}, and there are only {len(sites)} sites.")
    office = Office(members, listener.note)
    with link.listening(listen, members.credentials, office.answer), closing(office):
        listener.note(f"Listening on {listen} for {listed(sites, 20)}.")
        coordinator = _Coordinator(office, config, listener)
        place = {"federation": members.folder, "listen": listen}
        record = record.model_copy(update=place) if record else coordinator.agree(sites, place)
        result = Result.read(out) if out and (out / CONFIG).exists() else None
        if not result or result.summary.get("rounds") != config.rounds or _differs(config, result):
            result = coordinator.train(record, out, result is None, on_round)
        coordinator.deliver(record, result)
    return result


def _configure(layers: list[Mapping[str, Any]]) -> Config:
    """A simulation's configuration will do."""
    plain = [{key: value for key, value in layer.items() if key != "data"} for layer in layers]
    if objects := [k for layer in plain for k in ("model", "method") if not isinstance(layer.get(k), str | None)]:
        raise UserError(f"Sites run their own copy of the {objects[0]}, so name it as FILE.py:NAME.")
    unused = (*terms.SIMULATED, "ray_address")
    settings = {key: value for key, value in merge(*plain).items() if key.partition(".")[0] not in unused}
    config = configure(settings, terms.FIXED | {"device": "cpu", "executor": "local"})[0]
    check(config)
    if any(choice.kind.reference == "pooled" for choice in registry.choices(config.method)):
        raise UserError("central pools all rows, and real sites keep theirs. It can only be simulated.")
    return config


def _differs(config: Config, result: Result) -> bool:
    """From the finished run, in more than where and how long the coordinator waits."""
    settings = [merge(one.model_dump(exclude={"deadline", "quorum"})) for one in (config, _configure([result.config]))]
    return settings[0] != settings[1]


class _Coordinator:
    def __init__(self, office: Office, config: Config, listener: Listener) -> None:
        self._office, self._config, self._listener = office, config, listener

    def agree(self, sites: list[str], place: Mapping[str, Any]) -> Record:
        config, note, run = self._config, self._listener.note, secrets.token_hex(16)
        self._listener.begin("Agreeing with the sites", 0)

        def ask[Reply: BaseModel](
            kind: Any, reply: type[Reply], agreement: Agreement | None, require: Callable[[Reply], None]
        ) -> dict[str, Reply]:
            """Every site must answer."""
            found, asked = {}, agreement.sites if agreement else sites

            def accept(site: str, message: bytes) -> None:
                require(one := unpack(reply, message)[0])
                found[site] = one

            self._office.publish(pack(Plan.of(run, self._config, config.engine.threads, agreement)))
            self._office.ask(pack(Task(kind=kind)), dict.fromkeys(asked, Own()), accept, len(asked))
            if agreement and (gone := [site for site in asked if site not in found]):
                raise UserError(f"{listed(gone)} was revoked before training began. Start again.")
            return found

        named = agree.on_names(ask("offer", Offer, None, lambda _: None), config, note)
        tallies = ask("tally", Tally, named, lambda tally: tally.require(named.names))
        agreement, census = agree.on_scale(named, tallies, config, note)
        for line in columns.kinds(agreement.columns()):
            note(line)
        assert census.own_tests is not None
        counts = {"counts": census.counts.tolist(), "test_rows": census.own_tests.tolist()}
        facts = {"run": run, "threads": config.engine.threads, "validation_rows": census.validation_rows}
        record = Record.model_validate({**facts, **counts, **place, "agreement": agreement})
        if config.freeze:
            width = self._job(record).data.train.x.shape[1]
            spreads = ask("features", Spread, agreement, lambda spread: spread.require(width))
            scale = agree.scale_of(*frozen.scale(agree.pooled([spreads[site] for site in agreement.sites])))
            record.agreement = agreement.model_copy(update={"features": scale})
        return record

    def train(self, record: Record, out: Path | None, fresh: bool, on_round: Callback | None) -> Result:
        def begin(worker: Worker) -> None:
            record.write(worker.store.root.parent)
            self._office.publish(pack(Plan.of(record.run, worker.config, record.threads, record.agreement)))

        executor = SitesExecutor(self._office, census := record.census(), begin)
        return conduct(self._job(record), census, executor, out, self._listener, fresh, on_round)

    def deliver(self, record: Record, result: Result) -> None:
        summary, config = result.summary, _configure([result.config])
        due = {
            site: Own(accuracy=accuracy)
            for site, accuracy in zip(record.agreement.sites, summary["client_accuracy"], strict=True)
            if record.delivered.get(site) != summary["rounds"]
        }

        def accept(site: str, _: bytes) -> None:
            record.delivered[site] = summary["rounds"]
            record.write(result.folder)

        self._listener.begin("Sending the model to the sites", 0)
        self._office.publish(pack(Plan.of(record.run, config, record.threads, record.agreement)))
        task = Task(kind="deliver", values={"test_accuracy": summary["test_accuracy"]})
        message = pack(task, (result.folder / MODEL).read_bytes())
        deadline = max(self._config.deadline or DEADLINE, link.TIMEOUT)
        if missed := due.keys() - self._office.ask(message, due, accept, 0, deadline).keys():
            self._listener.note(f"{listed(sorted(missed))} did not get the model. `fedco resume` offers it again.")

    def _job(self, record: Record) -> Job:
        agreement, census, rows = record.agreement, record.census(), terms.specimens(record.agreement)
        data = terms.described(agreement, rows, rows, hashlib.sha256(census.counts).hexdigest(), self._config)
        total = int(census.sizes.sum()) + census.validation_rows
        self._config = suiting.with_training(self._config, data, len(agreement.sites), total)
        return terms.job_of(self._config, agreement, data, 0, self._listener)
