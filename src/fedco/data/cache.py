"""Decoded data on disk, as arrays that every process maps into memory."""

import hashlib
import json
import os
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from platformdirs import user_cache_path

from fedco.data.dataset import Data, Split
from fedco.errors import UserError
from fedco.records import sync

FORMAT = 3
"""Raise this when a reader's result changes, so that older entries are made again."""

Loaded = tuple[Data, list[str]]
"""Data, and the notes that go with it."""


def root() -> Path:
    return Path(os.environ.get("FEDCO_CACHE") or user_cache_path("fedco")).expanduser().absolute()


def stamp(file: Path) -> object:
    """Changes when the file does. A copy can keep the size and the time of modification, but not the time of change."""
    stat = file.stat()
    with file.open("rb") as stream:
        # Two writes can fall in one tick of the clock. An .npz ends in its checksums, and Parquet in its statistics.
        stream.seek(max(0, stat.st_size - 4096))
        return str(file), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, zlib.crc32(stream.read())


class Shelf:
    """What has been made from one `version` of a source. It replaces what was made from other versions."""

    def __init__(self, source: str, version: object) -> None:
        self._home = root() / "data" / f"{Path(source).name[:40]}-{_digest(source)}"
        self._version = _digest([FORMAT, version])

    def facts(self, find: Callable[[], Any]) -> Any:
        """What `find` gave, through JSON."""
        file = self._home / f"{self._version}.json"
        with suppress(OSError, ValueError):
            return json.loads(file.read_bytes())
        text = json.dumps(find())
        with self._locked():
            file.write_text(text)
        return json.loads(text)

    def data(self, variant: object, make: Callable[[Path], Loaded]) -> Loaded:
        """What `make` gave. It may put its samples straight into the folder that it is given, with `stream`."""
        entry, partial = self._home / f"{self._version}-{_digest(variant)}", self._home / "partial"
        if found := _open(entry):
            return found
        with self._locked():
            if found := _open(entry):
                return found
            for old in list(self._home.iterdir()):
                if old == entry or not old.name.startswith((self._version, "lock")):
                    shutil.rmtree(old) if old.is_dir() else old.unlink()
            partial.mkdir()
            try:
                made = make(partial)
                _write(partial, *made)
                partial.rename(entry)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
            return _open(entry) or made

    @contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            self._home.mkdir(parents=True, exist_ok=True)
            with FileLock(self._home / "lock"):
                yield
        except OSError as error:
            if error.filename and not Path(error.filename).is_relative_to(root()) and self._home.is_dir():
                raise  # of reading the source
            raise UserError(
                f"Cannot write to the data cache {root()}: {error.strerror or error}.\n"
                "Set FEDCO_CACHE to a folder that you can write to, and that has room."
            ) from None


def stream(folder: Path, part: str, rows: int, blocks: Iterable[np.ndarray]) -> np.ndarray:
    """Store the samples of "train" or "test" as they come, and map them. A mapped write would die of a full disk."""
    path = folder / f"{part}_x.npy"
    with path.open("wb") as file:
        for block in blocks:
            if not file.tell():
                header = {"descr": block.dtype.str, "fortran_order": False, "shape": (rows, *block.shape[1:])}
                np.lib.format.write_array_header_1_0(file, header)
            file.write(np.ascontiguousarray(block).data)
    return np.load(path, mmap_mode="r")


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def _write(folder: Path, data: Data, notes: list[str]) -> None:
    arrays = {
        f"{part}_{name}": array
        for part, split in (("train", data.train), ("test", data.test))
        for name, array in vars(split).items()
        if array is not None
    }
    for name, array in arrays.items():
        if not (path := folder / f"{name}.npy").exists():
            np.save(path, array, allow_pickle=False)
        sync(path)
    facts = {name: value for name, value in vars(data).items() if not isinstance(value, Split)}
    (folder / "data.json").write_text(json.dumps({"data": facts, "arrays": list(arrays), "notes": notes}))


def _open(folder: Path) -> Loaded | None:
    """None if the entry is absent or damaged."""
    try:
        facts = json.loads((folder / "data.json").read_text())
        # Labels and owners are small, and PyTorch warns of arrays that it cannot write to.
        arrays = {
            name: np.load(folder / f"{name}.npy", mmap_mode="r" if name.endswith("_x") else None)
            for name in facts["arrays"]
        }
        train, test = (
            Split(arrays[f"{p}_x"], arrays[f"{p}_y"], arrays.get(f"{p}_owner"), arrays.get(f"{p}_group"))
            for p in ("train", "test")
        )
        kept: Any = {key: tuple(value) if isinstance(value, list) else value for key, value in facts["data"].items()}
        return Data(train, test, **kept), facts["notes"]
    except (OSError, ValueError, EOFError, KeyError):
        return None
