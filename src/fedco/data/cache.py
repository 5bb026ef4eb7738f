"""Decoded data on disk, as arrays that every process maps into memory."""

import hashlib
import json
import os
import shutil
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np
from filelock import FileLock
from platformdirs import user_cache_path

from fedco.data.dataset import Data, Split
from fedco.errors import UserError

FORMAT = 1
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


def cached(source: str, version: object, make: Callable[[], Loaded]) -> Loaded:
    """What `make` gave for this `version` of `source`, which replaces the source's other versions."""
    home = root() / "data" / f"{Path(source).name[:40]}-{_digest(source)}"
    entry = home / _digest([FORMAT, version])
    if found := _open(entry):
        return found
    try:
        home.mkdir(parents=True, exist_ok=True)
        lock = FileLock(home / "lock").acquire()
    except OSError as error:
        raise unwritable(error) from None
    with lock:
        if found := _open(entry):
            return found
        made = make()
        try:
            for old in filter(Path.is_dir, list(home.iterdir())):
                shutil.rmtree(old, ignore_errors=True)
            _write(home / "partial", *made)
            (home / "partial").rename(entry)
        except OSError as error:
            shutil.rmtree(home / "partial", ignore_errors=True)
            raise unwritable(error) from None
        return _open(entry) or made


def unwritable(error: OSError) -> UserError:
    return UserError(
        f"Cannot write to the data cache {root()}: {error.strerror or error}.\n"
        "Set FEDCO_CACHE to a folder that you can write to, and that has room."
    )


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def _write(folder: Path, data: Data, notes: list[str]) -> None:
    folder.mkdir()
    arrays = {
        f"{part}_{name}": array
        for part, split in (("train", data.train), ("test", data.test))
        for name, array in vars(split).items()
        if array is not None
    }
    for name, array in arrays.items():
        with (folder / f"{name}.npy").open("wb") as file:
            np.save(file, array, allow_pickle=False)
            file.flush()
            os.fsync(file.fileno())
    facts = {name: value for name, value in vars(data).items() if not isinstance(value, Split)}
    (folder / "data.json").write_text(json.dumps(facts | {"arrays": list(arrays), "notes": notes}))


def _open(folder: Path) -> Loaded | None:
    """None if the entry is absent or damaged."""
    try:
        facts = json.loads((folder / "data.json").read_text())
        # Labels and owners are small, and PyTorch warns of arrays that it cannot write to.
        arrays = {
            name: np.load(folder / f"{name}.npy", mmap_mode="r" if name.endswith("_x") else None)
            for name in facts["arrays"]
        }
        train, test = (Split(arrays[f"{p}_x"], arrays[f"{p}_y"], arrays.get(f"{p}_owner")) for p in ("train", "test"))
        classes, owners, mean, std = (tuple(facts[name]) for name in ("classes", "owners", "mean", "std"))
        return Data(train, test, classes, owners, mean, std, facts["fingerprint"]), facts["notes"]
    except (OSError, ValueError, EOFError, KeyError):
        return None
