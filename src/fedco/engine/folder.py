"""The run folder: its files, the order in which they are written, and how a run is taken up again."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fedco.config import Config
from fedco.engine.store import ClientStore, write_tensors
from fedco.errors import UserError
from fedco.methods.context import Server
from fedco.models.weights import Weights
from fedco.records import (
    CHECKPOINT,
    CLIENTS,
    CONFIG,
    FORMAT,
    METRICS,
    MODEL,
    PRIVACY,
    REPORT,
    STATES,
    SUMMARY,
    read_metrics,
    write_whole,
)

_CHANGED = {
    "data": "The data is not the data on which this run began",
    "model": "The model does not have the tensors with which this run began",
}
_HEADER = b"# Written by fedco. `fedco run` on this file repeats the run.\n"


def next_free(parent: Path = Path("runs")) -> Path:
    """Claim the next numbered folder."""
    parent.mkdir(exist_ok=True)
    taken = [int(path.name) for path in parent.glob("[0-9][0-9][0-9]*") if path.name.isdigit()]
    for number in count(max(taken, default=0) + 1):
        try:
            (parent / f"{number:03}").mkdir()
        except FileExistsError:
            continue
        break
    return parent / f"{number:03}"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.store = ClientStore(path.resolve() / STATES)
        self._identity: dict[str, Any] = {}

    def refuse_if_used(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self.path} is a file. Give --out a folder.")
        if self._is_ours():
            raise UserError(
                f"{self.path} holds a run. Continue it with `fedco resume {self.path}`, or choose another --out."
            )
        for name in (CONFIG, CLIENTS, METRICS, SUMMARY, MODEL, REPORT, STATES):
            if (self.path / name).exists():
                raise UserError(f"{self.path} holds {name}, which a run would overwrite. Run with another --out.")

    def _is_ours(self) -> bool:
        config = self.path / CONFIG
        return (self.path / CHECKPOINT).exists() or (config.is_file() and config.read_bytes().startswith(_HEADER))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other processes out. The lock ends with this process, however that ends."""
        lock = FileLock(self.path / ".lock", timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise UserError(f"Another process is running in {self.path}.") from None
        except OSError as error:
            raise UserError(f"Cannot write to {self.path}: {error.strerror}.") from None
        try:
            yield
        finally:
            lock.release()

    def open(self, config: Config, clients: Mapping[str, Any], initial: Weights, identity: dict[str, Any]) -> Server:
        """The server as last checkpointed, or else as it begins. `identity` is what must not have changed."""
        self._identity = identity
        begun = (self.path / CHECKPOINT).exists()
        if not begun and read_metrics(self.path):
            raise UserError(f"{self.path} has lost its {CHECKPOINT}, without which it cannot go on.")
        if not self._is_ours():
            self.refuse_if_used()
        if begun and config.private and not (self.path / PRIVACY).exists():
            raise UserError(f"{self.path} has lost its {PRIVACY}, so nobody knows how much of its ε is spent.")
        server = self._restore() if begun else Server(initial)
        if server.round > config.rounds:
            raise UserError(f"This run has had {server.round} rounds, so it cannot end at {config.rounds}.")
        lines = self.metrics()[: server.round]
        if len(lines) < server.round:
            raise UserError(f"{self.path / METRICS} has {len(lines)} rounds, and the checkpoint {server.round}.")
        write_whole(self.path / CONFIG, _HEADER + config.to_toml().encode())
        write_whole(self.path / CLIENTS, json.dumps(clients).encode())
        # A line past the checkpoint is of a round that will run again.
        self.rewrite(lines)
        if not begun:
            self._checkpoint(server)
        if server.round < config.rounds:
            (self.path / SUMMARY).unlink(missing_ok=True)
        return server

    def commit(self, server: Server, metrics: Mapping[str, Any]) -> None:
        """Store a round. The line goes first, so that no checkpointed round can lack one."""
        with (self.path / METRICS).open("ab") as file:
            file.write(_line(metrics))
            file.flush()
            os.fsync(file.fileno())
        self._checkpoint(server)

    def rewrite(self, metrics: list[dict[str, Any]]) -> None:
        write_whole(self.path / METRICS, b"".join(map(_line, metrics)))

    def finish(self, model: Mapping[str, Tensor], summary: Mapping[str, Any]) -> None:
        """Deliver the model. The summary goes last, and marks the run as finished."""
        write_tensors(self.path / MODEL, model)
        write_whole(self.path / SUMMARY, json.dumps(summary, indent=1).encode())

    def metrics(self) -> list[dict[str, Any]]:
        return read_metrics(self.path)

    def _checkpoint(self, server: Server) -> None:
        groups = {"weights": server.weights._asdict(), "state": server.state, "shared": server.shared}
        tensors = {f"{group}/{name}": value for group, named in groups.items() for name, value in named.items()}
        facts = {"format": FORMAT, "round": server.round, "identity": self._identity}
        write_tensors(self.path / CHECKPOINT, tensors, {"fedco": json.dumps(facts)})

    def _restore(self) -> Server:
        groups: dict[str, dict[str, Tensor]] = {"weights": {}, "state": {}, "shared": {}}
        try:
            with safe_open(self.path / CHECKPOINT, "pt") as file:
                facts = json.loads(file.metadata()["fedco"])
                if facts["format"] > FORMAT:
                    raise UserError(f"{self.path} was written by a newer fedco. Upgrade to open it.")
                for key in file.keys():  # noqa: SIM118
                    group, _, name = key.partition("/")
                    groups[group][name] = file.get_tensor(key).clone()
        except (SafetensorError, KeyError, TypeError) as error:
            raise UserError(f"{self.path / CHECKPOINT} is damaged: {error}.") from None
        # A setting that the checkpoint does not know came with a later version, whose default keeps the old way.
        for key, was in facts["identity"].items():
            if (now := self._identity.get(key, was)) != was:
                cause = _CHANGED.get(key, f"This run began with {key} = {was}, and now has {now}")
                raise UserError(f"{cause}. Put it back as it was, or start a new run.")
        return Server(Weights(**groups["weights"]), facts["round"], groups["state"], groups["shared"])


def _line(metrics: Mapping[str, Any]) -> bytes:
    return json.dumps(metrics).encode() + b"\n"
