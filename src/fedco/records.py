"""The files of a run folder, and reading and writing them without PyTorch."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedco.config import read_toml
from fedco.errors import UserError

FORMAT = 1
CONFIG = "config.toml"
CLIENTS = "clients.json"
METRICS = "metrics.jsonl"
SUMMARY = "summary.json"
MODEL = "model.safetensors"
CHECKPOINT = "checkpoint.safetensors"
STATES = "client-state"
REPORT = "report.html"
FEDERATION = "federation.json"
SITE = "site.json"
PRIVACY = "privacy.json"


@dataclass(frozen=True, repr=False)
class Result:
    """What a run folder holds, be the run finished or not."""

    folder: Path
    config: dict[str, Any]
    metrics: list[dict[str, Any]]
    summary: dict[str, Any]
    """Empty until the run is finished."""

    @classmethod
    def read(cls, folder: Path) -> "Result":
        if not (folder / CONFIG).is_file():
            raise UserError(f"{folder} is no run folder: it has no {CONFIG}.")
        summary = read_json(folder / SUMMARY) if (folder / SUMMARY).exists() else {}
        if summary.get("format", FORMAT) > FORMAT:
            raise UserError(f"{folder} was written by a newer fedco. Upgrade to open it.")
        return cls(folder, read_toml(folder / CONFIG), read_metrics(folder), summary)

    @property
    def test_accuracy(self) -> float:
        """Of the delivered model, from 0 to 1."""
        return float(self.summary["test_accuracy"])

    def clients(self) -> dict[str, Any]:
        """The split: `names` of the clients, `classes`, and `counts` as clients × classes."""
        return read_json(self.folder / CLIENTS)

    def state_dict(self) -> dict[str, Any]:
        """The delivered model's tensors, for `load_state_dict`."""
        from safetensors.torch import load_file

        return load_file(self.folder / MODEL)

    def __repr__(self) -> str:
        accuracy = self.summary.get("test_accuracy")
        return f"Result(folder={str(self.folder)!r}, rounds={len(self.metrics)}, test_accuracy={accuracy})"


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"Cannot read {path}: {error}.") from None


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """The whole lines. A last one without its end is being written, or was cut off."""
    path = folder / METRICS
    try:
        return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1] if line.strip()]
    except FileNotFoundError:
        return []
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}.") from None


def write_whole(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write. After a crash or a power cut, `path` has its old content or all of that file's."""
    # In a folder, so that what a killed writer has left there under any name goes with the next write.
    partial = path.with_name(f".{path.name}.partial") / path.name
    partial.parent.mkdir(exist_ok=True)
    try:
        yield partial
        sync(partial)
        partial.replace(path)
    finally:
        shutil.rmtree(partial.parent, ignore_errors=True)
    sync(path.parent)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
