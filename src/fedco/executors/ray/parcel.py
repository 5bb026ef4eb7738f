"""A job or its data, packed for machines that share no disk with this one."""

import pickle
import sys
import sysconfig
from dataclasses import dataclass, replace
from functools import cache
from importlib import invalidate_caches
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import cloudpickle
import numpy as np

from fedco import userfile
from fedco.data.dataset import Data
from fedco.errors import RunError, UserError, describe
from fedco.methods import registry


@dataclass(frozen=True)
class Parcel:
    """Objects, with the source of the user's own modules that they may need."""

    pickled: bytes
    sources: dict[str, bytes]
    release: str

    @classmethod
    def of(cls, value: object) -> "Parcel":
        try:
            return cls(cloudpickle.dumps(value), _own_sources(), version("fedco"))
        except Exception as error:
            raise UserError(f"The model or the method cannot be sent to another machine. {describe(error)}") from None

    def open(self) -> Any:
        if (own := version("fedco")) != self.release:
            raise RunError(f"It has fedco {own}, and the run has {self.release}.")
        for name, source in self.sources.items():
            path = Path(_library().name, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(source)
        invalidate_caches()
        return pickle.loads(self.pickled)


@dataclass(frozen=True)
class Samples:
    """Ray keeps one read-only copy of an array on each node. Labels go as bytes, since PyTorch wants to write."""

    train: np.ndarray
    test: np.ndarray
    rest: bytes

    @classmethod
    def of(cls, data: Data) -> "Samples":
        rest = _with(data, np.empty(0), np.empty(0))
        return cls(np.asarray(data.train.x), np.asarray(data.test.x), pickle.dumps(rest, protocol=4))

    def open(self) -> Data:
        return _with(pickle.loads(self.rest), self.train, self.test)


def loaded(model: Any, method: Any) -> dict[str, Any]:
    """A model and a method that name no file of this machine."""
    named = isinstance(model, str) and userfile.is_reference(model)
    return {"model": userfile.load(model) if named else model, "method": registry.loaded(method)}


def _with(data: Data, train: np.ndarray, test: np.ndarray) -> Data:
    return replace(data, train=replace(data.train, x=train), test=replace(data.test, x=test))


@cache
def _library() -> TemporaryDirectory[str]:
    folder = TemporaryDirectory(prefix="fedco")
    sys.path.append(folder.name)  # last, so that what the node has installed wins
    return folder


def _own_sources() -> dict[str, bytes]:
    """By the path from which each imports: the loaded modules that are not installed."""
    installed = (sysconfig.get_path("stdlib"), str(Path(userfile.__file__).parent))
    found = {}
    for name, module in list(sys.modules.items()):
        file = Path(getattr(module, "__dict__", {}).get("__file__") or "")
        own = not (str(file).startswith(installed) or {"site-packages", "dist-packages"} & {*file.parts})
        if own and not name.startswith("__") and file.is_absolute() and file.suffix == ".py" and file.is_file():
            found[name.replace(".", "/") + ("/__init__.py" if file.stem == "__init__" else ".py")] = file.read_bytes()
    return found
