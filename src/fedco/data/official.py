"""CIFAR, MNIST and Tiny-ImageNet as their makers publish them, packed or unpacked. Nothing is extracted."""

import gzip
import io
import pickle
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from fedco.data import labels
from fedco.data.raw import Encoded, Raw, Rows, listed
from fedco.errors import UserError

ARCHIVES = (".tar.gz", ".tgz", ".tar", ".zip")
MAX_FILE = 1 << 30
FASHION_CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
_FASHION_LABELS = (9, 0, 0, 3, 0, 2, 7, 2, 5, 5, 0, 9, 5, 5, 7, 9)
"""Its first ones. Fashion-MNIST's files have the names of MNIST's."""
_MARK = r"batches\.meta(\.txt)?|meta|fine_label_names\.txt|train-images[-.]idx3-ubyte(\.gz)?|val_annotations\.txt"
_DAMAGE = (
    *(tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, pickle.UnpicklingError),
    *(EOFError, ValueError, KeyError, IndexError, TypeError),
)

Members = Mapping[str, Callable[[], bytes]]
"""How to read each file, by its path."""


def marks(names: Collection[str]) -> list[str]:
    """The file names by which an official data set is known."""
    return [name for name in filter(re.compile(_MARK).fullmatch, names) if name != "meta" or "train" in names]


def read(origin: str, files: list[Path]) -> Raw:
    """`files` are one archive, or the files of a folder."""
    try:
        members = _members(files)
        # Where a file is there twice, packed and unpacked, either will do.
        by_name = {PurePosixPath(path).name.replace(".idx", "-idx").removesuffix(".gz"): path for path in members}
        homes = {path.parent for path in map(PurePosixPath, members) if re.fullmatch(_MARK, path.name)}
        if len(homes) != 1:
            found = f"several data sets, in {listed(sorted(homes))}" if homes else "no CIFAR, MNIST or Tiny-ImageNet"
            raise UserError(f"{origin} holds {found}. Give --data one of those, and unpack any other archive first.")
        if "val_annotations.txt" in by_name:
            return _tiny_imagenet(origin, members, by_name["val_annotations.txt"])

        def content(name: str) -> bytes:
            if name not in by_name:
                raise UserError(f"{origin} lacks the file {name}. Download it again.")
            packed = members[by_name[name]]()
            return gzip.GzipFile(fileobj=io.BytesIO(packed)).read(MAX_FILE) if by_name[name].endswith(".gz") else packed

        if "train-images-idx3-ubyte" in by_name:
            return _mnist(origin, content)
        hundred = "meta" in by_name or "fine_label_names.txt" in by_name
        return _cifar(origin, content, hundred, binary=not by_name.keys() & {"meta", "batches.meta"})
    except UserError:
        raise
    except _DAMAGE as error:
        raise UserError(f"{origin} is damaged ({type(error).__name__}: {error}). Download it again.") from None


def _members(files: list[Path]) -> Members:
    if len(files) > 1 or not files[0].name.lower().endswith(ARCHIVES):
        return {str(file): file.read_bytes for file in files}
    if files[0].suffix.lower() == ".zip":
        zipped = zipfile.ZipFile(files[0])
        return {one.filename: partial(zipped.read, one) for one in zipped.infolist() if one.file_size <= MAX_FILE}
    members, size = {}, 0
    with tarfile.open(files[0]) as archive:  # which can only be read in its own order
        for member in archive:
            if (size := size + member.size) > MAX_FILE:
                raise UserError(f"{files[0]} is larger than any official archive. Unpack it, and give its folder.")
            if stream := archive.extractfile(member):
                members[member.name] = partial(bytes, stream.read())
    return members


class _ArraysOnly(pickle.Unpickler):
    """CIFAR's batches are pickles. This builds plain values and NumPy arrays, and can call nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        allowed = {
            ("numpy.core.multiarray", "_reconstruct"): np.empty(0).__reduce__()[0],
            ("numpy", "ndarray"): np.ndarray,
            ("numpy", "dtype"): np.dtype,
        }
        if (module, name) not in allowed:
            raise UserError(f"A CIFAR archive asks to run {module}.{name}, which the real one does not. Delete it.")
        return allowed[module, name]


def _cifar(origin: str, content: Callable[[str], bytes], hundred: bool, binary: bool) -> Raw:
    prefix = "fine_" * hundred

    def unpickled(name: str) -> Any:
        return _ArraysOnly(io.BytesIO(content(name)), encoding="latin1").load()

    def batch(name: str) -> tuple[np.ndarray, Any]:
        if binary:  # a record is the coarse label if there is one, the label, and the pixels
            records = np.frombuffer(content(f"{name}.bin"), np.uint8).reshape(-1, 3073 + hundred)
            return records[:, -3072:], records[:, -3073]
        found = unpickled(name)
        return found["data"], found[f"{prefix}labels"]

    def rows(*names: str) -> Rows:
        pixels, numbers = map(np.concatenate, zip(*map(batch, names), strict=True))
        return Rows(pixels.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), labels.named(numbers, classes, origin))

    if binary:
        classes = labels.declared(content("fine_label_names.txt" if hundred else "batches.meta.txt").split())
    else:
        classes = labels.declared(unpickled("meta" if hundred else "batches.meta")[f"{prefix}label_names"])
    if hundred:
        return Raw(origin, rows("train"), rows("test"), classes)
    return Raw(origin, rows(*(f"data_batch_{n}" for n in range(1, 6))), rows("test_batch"), classes)


def idx(content: bytes) -> np.ndarray:
    """An IDX file of bytes. Its fourth byte counts the dimensions, whose sizes follow."""
    shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)


def _mnist(origin: str, content: Callable[[str], bytes]) -> Raw:
    parts = [[idx(content(f"{p}-{kind}-ubyte")) for kind in ("images-idx3", "labels-idx1")] for p in ("train", "t10k")]
    classes = FASHION_CLASSES if tuple(parts[0][1][: len(_FASHION_LABELS)]) == _FASHION_LABELS else ()
    train, test = (Rows(x, labels.named(y, classes, origin) if classes else y) for x, y in parts)
    return Raw(origin, train, test, classes)


def _tiny_imagenet(origin: str, members: Members, annotations: str) -> Raw:
    """The test images have no public labels, so the validation images are the test set, as in the literature."""
    top = annotations.removesuffix("val/val_annotations.txt")
    pictures = sorted(path for path in members if path.startswith(f"{top}train/") and path.endswith(".JPEG"))
    train = {path: path.removeprefix(top).split("/")[1] for path in pictures}
    # People often move the validation images into a folder for each class.
    places = {PurePosixPath(path).name: path for path in members if path.startswith(f"{top}val/")}
    test = {places[file]: label for file, label, *_ in map(str.split, members[annotations]().decode().splitlines())}

    def rows(classes: dict[str, str]) -> Rows:
        x = Encoded(np.array(list(classes), object), lambda path: members[path](), lambda path: f"{path} of {origin}")
        return Rows(x, np.array(list(classes.values())))

    return Raw(origin, rows(train), rows(test))
