"""From a name, a path or a Python object to `Data`.

A reader that needs PyTorch, torchvision, PyArrow or Pillow is imported where it is used, so a cached load needs none.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache as remembered
from pathlib import Path
from typing import TYPE_CHECKING

from fedco.data import cache, finding, forms, npz
from fedco.data.assemble import assemble
from fedco.data.dataset import Data
from fedco.data.finding import Found
from fedco.data.raw import Encoded, Raw, Reading
from fedco.errors import UserError, unknown
from fedco.events import Listener

if TYPE_CHECKING:
    from fedco.data.cells import Cells

NAMES = ("sample", "cifar10", "cifar100", "fashion-mnist", "tiny-imagenet")
SAMPLE = Path(__file__).parent / "sample" / "fashion-mnist.npz"


def locate(text: str) -> str:
    """The name or absolute path that `text` stands for. A name wins over a folder of that name: write `./cifar10`."""
    names = {_squeezed(name): name for name in NAMES}
    return names.get(_squeezed(text)) or str(_existing(text))


def load(source: object, listener: Listener, reading: Reading | None = None) -> Data:
    """Read a name, a path, or arrays, a table or Datasets in memory."""
    if isinstance(source, Data):
        return source
    try:
        data, notes = _load(source, listener, reading or Reading())
    except MemoryError:
        raise UserError("The data does not fit in memory while it is decoded. Use fewer or smaller samples.") from None
    for note in notes:
        listener.note(note)
    return data


def cells(source: object, reading: Reading) -> "Cells | None":
    """A table before it is encoded, and None for any other data."""
    if hasattr(source, "__arrow_c_stream__"):
        from fedco.data import table

        return table.from_object(source, reading)
    if not isinstance(source, str | os.PathLike) or (place := _place(source)) in NAMES:
        return None
    with _readable(place):
        return finding.find(Path(place), reading).cells()


def _load(source: object, listener: Listener, reading: Reading) -> cache.Loaded:
    if not isinstance(source, str | os.PathLike):
        if table := cells(source, reading):
            return assemble(table.encoded())
        from fedco.data import objects

        finding.refuse_columns(objects.ORIGIN, reading)
        return assemble(objects.read(source, listener), partial=reading.partial)
    if (place := _place(source)) in NAMES:
        finding.refuse_columns(place, reading)
    if place == "sample":
        return assemble(npz.read(SAMPLE))
    if place in NAMES:
        from fedco.data import named

        found = Found(named.SOURCES[place].checksums, lambda: named.read(place, listener))
        return _cached(place, found, reading, listener)
    with _readable(place):
        return _cached(place, finding.find(Path(place), reading), reading, listener)


def _place(source: str | os.PathLike[str]) -> str:
    return locate(source) if isinstance(source, str) else str(_existing(os.fspath(source)))


@contextmanager
def _readable(place: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot read {error.filename or place}: {error.strerror or error}.") from None


def _cached(place: str, found: Found, reading: Reading, listener: Listener) -> cache.Loaded:
    shelf, read = cache.Shelf(place, found.version), remembered(found.read)
    looks = shelf.facts(lambda: _survey(read)) if found.may_be_encoded else None
    form = forms.choose([forms.Look(*look) for look in looks], reading) if looks else None

    def make(folder: Path) -> cache.Loaded:
        if form is None:
            return assemble(read(), partial=reading.partial)
        from fedco.data.decoding import decode

        return assemble(read(), lambda parts: decode(parts, form, folder, place, listener), reading.partial)

    return shelf.data([found.variant, form, reading.partial], make)


def _survey(read: Callable[[], Raw]) -> list[forms.Look]:
    if not isinstance(files := read().train.x, Encoded):
        return []
    from fedco.data.images import survey

    return survey(files)


def _existing(text: str) -> Path:
    try:
        # Links stay as they are: the Hub's cache links each file to a blob that has no suffix.
        path = Path(os.path.abspath(Path(text).expanduser()))  # noqa: PTH100
        if text and (path.is_dir() or (path.is_file() and path.name.lower().endswith(finding.SUFFIXES))):
            return path
        exists = bool(text and path.stat())  # `exists` would take a forbidden path for a missing one
    except FileNotFoundError:
        exists = False
    except (OSError, RuntimeError) as error:
        raise UserError(f"Cannot look for the data {text[:200]!r}: {getattr(error, 'strerror', error)}.") from None
    if exists:
        raise UserError(f"{path} is not a kind of file that --data reads. {finding.KINDS}")
    if Path(text).name != text or Path(text).suffix:
        raise UserError(f"There is no file or folder {path}. Check the path given as the data.")
    raise UserError(f"{unknown('data', text, NAMES)} No file or folder has that name either.")


def _squeezed(name: str) -> str:
    return name.strip().lower().replace("-", "").replace("_", "")
