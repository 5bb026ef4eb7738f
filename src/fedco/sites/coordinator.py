"""The coordinator: it has the sites agree, runs the one round loop over them, and hands each the model."""

import secrets
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from fedco.callbacks import Callback
from fedco.config import Config, merge, read_toml
from fedco.data import columns
from fedco.data.raw import listed
from fedco.engine import frozen, suiting
from fedco.engine.folder import RunFolder
from fedco.engine.job import Job, check, configure
from fedco.engine.worker import Worker
from fedco.errors import RunError, UserError
from fedco.events import Listener
from fedco.methods import registry
from fedco.protect import combinations
from fedco.records import CONFIG, FEDERATION, MODEL, Result, read_json, write_whole
from fedco.runner import conduct
from fedco.sites import agreeing, link, summable, terms
from fedco.sites.agreement import Agreement, Offer, Spread, Tally
from fedco.sites.executor import DEADLINE, SitesExecutor
from fedco.sites.masking import Gathering
from fedco.sites.messages import Task, Unsound, pack, unpack
from fedco.sites.post import MAX_JSON, Office, Own
from fedco.sites.terms import Plan, Run
from fedco.sites.trust import PEM, Federation, Peers

GRACE = 60.0
"""Seconds for which the model is kept for a site that has missed the last task, and may still be at work on it."""


class Record(BaseModel):
    """What a coordinator needs to go on, beside its checkpoint."""

    run: Run
    federation: Path
    listen: str
    agreement: Agreement
    tallies: list[Tally]
    """With no more than their rows and classes."""
    delivered: dict[str, int] = {}
    """The rounds of the last model that each site has received."""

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
    # Whatever can be refused is refused before any operator is asked.
    known = config.model_copy(update={"clients": len(sites), "per_round": config.per_round or len(sites)})
    combinations.check_counts(known, rows=1, numbers=1)
    if "method" in config.model_fields_set:
        combinations.check_parts(config, [choice.kind for choice in registry.choices(config.method)])
    office = Office(members, listener.note)
    with link.listening(listen, members.credentials, office.answer), office:
        listener.note(f"Listening on {listen} for {listed(sites, 20)}.")
        coordinator = _Coordinator(office, members, config, listener)
        place = {"federation": members.folder, "listen": listen}
        record = record.model_copy(update=place) if record else coordinator.agree(sites, listen)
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
    def __init__(self, office: Office, federation: Federation, config: Config, listener: Listener) -> None:
        self._office, self._federation, self._config, self._listener = office, federation, config, listener

    def agree(self, sites: list[str], listen: str) -> Record:
        config, note, federation = self._config, self._listener.note, self._federation
        secured = {name: federation.certificate(name).public_bytes(PEM).decode() for name in sites if config.secure_sum}
        run = Run(name=secrets.token_hex(16), threads=config.engine.threads, certificates=secured)
        self._listener.begin("Agreeing with the sites", 0)
        self._office.publish(pack(Plan.of(run, config)))
        named = agreeing.on_names(self._ask("offer", Offer, sites, lambda _: None), config, note)
        tallies = self._pool(run, "tally", Tally, named, lambda tally: tally.require(named.names, config))
        agreement = agreeing.on_scale(named, tallies, config, note)
        for line in columns.kinds(agreement.columns()):
            note(line)
        bare = [tally.model_copy(update={"spreads": [], "categories": [], "histograms": []}) for tally in tallies]
        record = Record(run=run, federation=federation.folder, listen=listen, agreement=agreement, tallies=bare)
        if config.freeze:
            data = self._job(record).data
            scale = data.mean, data.std  # which under privacy are constants
            if not config.private:
                spreads = self._pool(run, "features", Spread, agreement, lambda one: one.require(len(data.mean)))
                scale = frozen.scale(agreeing.pooled(spreads))
            record.agreement = agreement.model_copy(update={"features": agreeing.scale_of(*scale)})
        return record

    def train(self, record: Record, out: Path | None, fresh: bool, on_round: Callback | None) -> Result:
        def begin(worker: Worker) -> None:
            record.write(worker.store.root.parent)
            self._office.publish(pack(Plan.of(record.run, worker.config, record.agreement)))

        census = agreeing.census_of(record.agreement, record.tallies, self._config)
        executor = SitesExecutor(self._office, census, self._peers(record.run), begin)
        return conduct(self._job(record), census, executor, out, self._listener, fresh, on_round)

    def deliver(self, record: Record, result: Result) -> None:
        summary, config = result.summary, _configure([result.config])
        due = {site: Own() for site in record.agreement.sites if record.delivered.get(site) != summary["rounds"]}

        def accept(site: str, _: bytes) -> None:
            record.delivered[site] = summary["rounds"]
            record.write(result.folder)

        self._listener.begin("Sending the model to the sites", 0)
        self._office.publish(pack(Plan.of(record.run, config, record.agreement)))
        task = Task(kind="deliver", values={key: summary[key] for key in ("test_accuracy", "rounds")})
        message = pack(task, (result.folder / MODEL).read_bytes())
        deadline = max(self._config.deadline or DEADLINE, link.TIMEOUT)
        if missed := due.keys() - self._office.ask(message, due, accept, 0, deadline, grace=GRACE).keys():
            self._listener.note(f"{listed(sorted(missed))} did not get the model. `fedco resume` offers it again.")

    def _ask[Reply: BaseModel](
        self, kind: str, reply: type[Reply], sites: list[str], require: Callable[[Reply], None]
    ) -> dict[str, Reply]:
        """Every site that is still admitted must answer."""
        found = {}

        def accept(site: str, message: bytes) -> None:
            require(one := unpack(reply, message)[0])
            found[site] = one

        self._office.ask(pack(Task(kind=kind)), dict.fromkeys(sites, Own()), accept, len(sites))
        return found

    def _pool[Reply: (Tally, Spread)](
        self, run: Run, kind: str, reply: type[Reply], agreement: Agreement, require: Callable[[Reply], None]
    ) -> list[Reply]:
        """Each site's reply in order, or under a secure sum one for all."""
        sites, deadline = agreement.sites, self._config.deadline or DEADLINE
        self._office.publish(pack(Plan.of(run, self._config, agreement)))
        if peers := self._peers(run):
            gathering = Gathering(self._office, peers, len(sites), deadline, MAX_JSON, self._listener.note)
            total, present = gathering.collect(pack(Task(kind=kind)), dict.fromkeys(sites, Own()), lambda *_: None)
            try:
                found: list[Any] = [summable.tally(total)] if reply is Tally else summable.spreads(total)
                require(found[0])
            except (Unsound, LookupError, ValueError):
                raise RunError("What the sites say of their data does not add up. Start again.") from None
        else:
            each: dict[str, Reply] = self._ask(kind, reply, sites, require)
            found, present = [each[site] for site in sites if site in each], [*each]
        if gone := [site for site in sites if site not in present]:
            raise UserError(f"{listed(gone)} was revoked before training began. Start again.")
        return found

    def _peers(self, run: Run) -> Peers | None:
        return Peers(self._federation.credentials, run.certificates) if run.certificates else None

    def _job(self, record: Record) -> Job:
        agreement, rows = record.agreement, terms.specimens(record.agreement)
        data = terms.described(agreement, rows, rows, record.run.name, self._config)
        total = sum(tally.rows + tally.validation_rows for tally in record.tallies)
        self._config = suiting.with_training(self._config, data, len(agreement.sites), total)
        return terms.job_of(self._config, agreement, data, 0, self._listener)
