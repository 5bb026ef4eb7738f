"""Tensor files that are whole or absent, and the clients' state on disk."""

import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from numbers import Real
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from fedco.errors import UserError
from fedco.records import replacing, sync


def as_tensors(state: Mapping[str, Any]) -> dict[str, Tensor]:
    """State as it will be read back, so that a resumed run sees what an unbroken one does."""
    for key, value in state.items():
        if not isinstance(value, Tensor | Real):
            raise UserError(f"A part's state holds tensors and numbers, and {key!r} is a {type(value).__name__}.")
    return {key: torch.as_tensor(value) for key, value in state.items()}


def on_device(tensors: Mapping[str, Tensor], device: str) -> dict[str, Tensor]:
    return {key: value.to(device) for key, value in tensors.items()}


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    apart, seen = {}, set()
    for name, value in tensors.items():
        value = value.detach().cpu().contiguous()
        memory = value.untyped_storage()
        # safetensors refuses tensors that share memory.
        apart[name] = value.clone() if memory.data_ptr() in seen or memory.nbytes() != value.nbytes else value
        seen.add(memory.data_ptr())
    with replacing(path) as partial:
        try:
            safetensors.torch.save_file(apart, partial, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from None
        partial.chmod(partial.parent.stat().st_mode & 0o666)  # safetensors ignores the umask


class ClientStore:
    """Each client's state as CLIENT/ROUND.safetensors, so that memory does not grow with the number of clients.

    A client's earlier file stays until the round is checkpointed. A round that is run again thus finds what it
    found the first time.
    """

    def __init__(self, root: Path) -> None:
        self.root = root

    def load(self, client: int, before: int) -> dict[str, Tensor]:
        """The state that the client had when round `before` began."""
        files = self._files(client, before)
        return safetensors.torch.load(files[-1].read_bytes()) if files else {}

    def save(self, client: int, round: int, state: Mapping[str, Tensor]) -> None:
        folder = self.root / str(client)
        if not folder.exists():
            folder.mkdir(parents=True)
            sync(self.root)
        write_tensors(folder / f"{round}.safetensors", state)

    def settle(self, clients: Iterable[int], round: int) -> None:
        """Drop what the checkpoint of `round` has made obsolete."""
        if self.root.exists():
            for client in clients:
                for file in self._files(client, round + 1)[:-1]:
                    file.unlink()

    def rewind(self, client: int, round: int) -> None:
        """Keep only the state that the client had after `round`, the last in which its update counted."""
        kept = self._files(client, round + 1)[-1:]
        for file in set(self._files(client, sys.maxsize)) - set(kept):
            file.unlink()

    def files(self, clients: Iterable[int]) -> list[Path]:
        """All that is stored of these clients, with their notes."""
        stores = [store for store in (self, self.notes()) if store.root.exists()]
        return [file for client in clients for store in stores for file in store._files(client, sys.maxsize)]

    def notes(self) -> "ClientStore":
        """For what clients keep from one question of a finishing step to the next."""
        return ClientStore(self.root / "notes")

    @contextmanager
    def fresh_notes(self) -> Iterator[None]:
        """Drops the notes that a killed run has left, and afterwards its own."""
        shutil.rmtree(self.notes().root, ignore_errors=True)
        try:
            yield
        finally:
            shutil.rmtree(self.notes().root, ignore_errors=True)
            with suppress(OSError):  # it stays if clients have state
                self.root.rmdir()

    def _files(self, client: int, before: int) -> list[Path]:
        found = {int(file.stem): file for file in (self.root / str(client)).glob("[0-9]*.safetensors")}
        return [found[round] for round in sorted(found) if round < before]
