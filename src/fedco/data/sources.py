"""From a name, a path or a Python object to `Data`.

A reader that needs PyTorch, torchvision, PyArrow or Pillow is imported where it is used, so a cached load needs none.
"""

import os
from collections.abc import Callable
from pathlib import Path

from fedco.data import cache, layout, npz
from fedco.data.assemble import assemble
from fedco.data.dataset import Data
from fedco.data.raw import Raw
from fedco.errors import UserError, unknown
from fedco.events import Listener

NAMES = ("sample", "cifar10", "cifar100", "fashion-mnist", "tiny-imagenet")
SAMPLE = Path(__file__).parent / "sample" / "fashion-mnist.npz"


def locate(text: str) -> str:
    """The name or absolute path that `text` stands for. A name wins over a folder of that name: write `./cifar10`."""
    names = {_squeezed(name): name for name in NAMES}
    return names.get(_squeezed(text)) or str(_existing(text))


def load(source: object, listener: Listener) -> Data:
    """Read a name, a path, or arrays or Datasets in memory."""
    if isinstance(source, Data):
        return source
    try:
        data, notes = _load(source, listener)
    except MemoryError:
        raise UserError("The data does not fit in memory while it is decoded. Use fewer or smaller samples.") from None
    for note in notes:
        listener.note(note)
    return data


def _load(source: object, listener: Listener) -> cache.Loaded:
    if not isinstance(source, str | os.PathLike):
        from fedco.data import objects

        return assemble(objects.read(source, listener))
    place = locate(source) if isinstance(source, str) else str(_existing(os.fspath(source)))
    if place == "sample":
        return assemble(npz.read(SAMPLE))
    if place in NAMES:
        from fedco.data import named

        return cache.cached(place, named.SOURCES[place].checksums, lambda: assemble(named.read(place, listener)))
    try:
        files, read = _reader(Path(place), listener)
        return cache.cached(place, [cache.stamp(file) for file in files], lambda: assemble(read()))
    except OSError as error:
        raise UserError(f"Cannot read {error.filename or place}: {error.strerror or error}.") from None


def _reader(path: Path, listener: Listener) -> tuple[list[Path], Callable[[], Raw]]:
    """The files that `path` stands for, and how to read them."""
    if path.is_file() and path.suffix.lower() == ".npz":
        return [path], lambda: npz.read(path)
    found = layout.find(path)

    def read() -> Raw:
        from fedco.data import parquet

        return parquet.read(found, str(path), listener)

    return found.files, read


def _existing(text: str) -> Path:
    try:
        # Links stay as they are: the Hub's cache links each file to a blob that has no suffix.
        path = Path(os.path.abspath(Path(text).expanduser()))  # noqa: PTH100
        if text and (path.is_dir() or (path.is_file() and path.suffix.lower() in (".npz", *layout.SUFFIXES))):
            return path
        exists = bool(text and path.stat())  # `exists` would take a forbidden path for a missing one
    except FileNotFoundError:
        exists = False
    except (OSError, RuntimeError) as error:
        raise UserError(f"Cannot look for the data {text[:200]!r}: {getattr(error, 'strerror', error)}.") from None
    if exists:
        raise UserError(f"{path} is not a kind of file that --data reads. Give an .npz, or a Parquet file or folder.")
    if Path(text).name != text or Path(text).suffix:
        raise UserError(f"There is no file or folder {path}. Check the path given as the data.")
    raise UserError(f"{unknown('data', text, NAMES)} No file or folder has that name either.")


def _squeezed(name: str) -> str:
    return name.strip().lower().replace("-", "").replace("_", "")
