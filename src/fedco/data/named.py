"""The public data sets that are downloaded by name. Archives are read in place, and nothing in them is extracted."""

import gzip
import http.client
import io
import pickle
import tarfile
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from fedco.data import cache, labels
from fedco.data.raw import Raw, Rows
from fedco.errors import UserError
from fedco.events import Listener

FASHION_CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)


@dataclass(frozen=True)
class Source:
    address: str
    """The folder on the web that holds the files."""
    checksums: Mapping[str, str]
    """The MD5 of each file, by its name."""
    reader: Callable[[str, list[Path], Listener], Raw]


def read(name: str, listener: Listener) -> Raw:
    source = SOURCES[name]
    folder = cache.root() / "downloads" / name
    files = [_fetch(source.address + file, folder / file, md5, listener) for file, md5 in source.checksums.items()]
    return source.reader(name, files, listener)


def _fetch(url: str, path: Path, md5: str, listener: Listener) -> Path:
    from torchvision.datasets.utils import download_url

    if not path.exists():
        listener.note(f"Downloading {url}")
    try:
        download_url(url, path.parent, path.name, md5)
    except (OSError, RuntimeError, http.client.HTTPException) as error:
        reason = "it does not have the published checksum" if type(error) is RuntimeError else error
        raise UserError(
            f"Cannot download {url}: {reason}.\nTry again, or fetch the file yourself and save it as {path}"
        ) from None
    return path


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


def _cifar(
    name: str, files: list[Path], listener: Listener, *, train: list[str], test: str, meta: str, prefix: str
) -> Raw:
    found = {}
    listener.begin(f"Reading {name}", len(train) + 2)
    with tarfile.open(files[0]) as archive:
        for member in archive:
            key = PurePosixPath(member.name).name
            if key in (*train, test, meta) and (stream := archive.extractfile(member)):
                found[key] = _ArraysOnly(io.BytesIO(stream.read()), encoding="latin1").load()
                listener.advance(1)
    classes = labels.declared(found[meta][f"{prefix}label_names"])

    def rows(keys: list[str]) -> Rows:
        planes = np.concatenate([found[key]["data"] for key in keys]).reshape(-1, 3, 32, 32)
        numbers = np.concatenate([found[key][f"{prefix}labels"] for key in keys])
        return Rows(planes.transpose(0, 2, 3, 1), labels.named(numbers, classes, name))

    return Raw(name, rows(train), rows([test]), classes)


def read_idx(path: Path) -> np.ndarray:
    """A gzipped IDX file of bytes. Its fourth byte counts the dimensions, whose sizes follow."""
    content = gzip.decompress(path.read_bytes())
    shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)


def _fashion_mnist(name: str, files: list[Path], listener: Listener) -> Raw:
    x_train, y_train, x_test, y_test = map(read_idx, files)
    train, test = (Rows(x, labels.named(y, FASHION_CLASSES, name)) for x, y in ((x_train, y_train), (x_test, y_test)))
    return Raw(name, train, test, FASHION_CLASSES)


def _tiny_imagenet(name: str, files: list[Path], listener: Listener) -> Raw:
    """The test images have no public labels, so the validation images are the test set, as in the literature."""
    from fedco.data import images

    top = "tiny-imagenet-200"
    with zipfile.ZipFile(files[0]) as archive:
        train = {
            member: member.split("/")[2]
            for member in sorted(archive.namelist())
            if member.startswith(f"{top}/train/") and member.endswith(".JPEG")
        }
        lines = archive.read(f"{top}/val/val_annotations.txt").decode().splitlines()
        test = {f"{top}/val/images/{file}": label for file, label, *_ in map(str.split, lines)}
        members = [*train, *test]
        encoded = [archive.read(member) for member in members]
    x = images.decode(encoded, lambda index: f"{members[index]} of {files[0]}", name, listener)
    y, cut = np.array([*train.values(), *test.values()]), len(train)
    return Raw(name, Rows(x[:cut], y[:cut]), Rows(x[cut:], y[cut:]))


_TORONTO = "https://www.cs.toronto.edu/~kriz/"
SOURCES = {
    "cifar10": Source(
        _TORONTO,
        {"cifar-10-python.tar.gz": "c58f30108f718f92721af3b95e74349a"},
        partial(
            _cifar, train=[f"data_batch_{n}" for n in range(1, 6)], test="test_batch", meta="batches.meta", prefix=""
        ),
    ),
    "cifar100": Source(
        _TORONTO,
        {"cifar-100-python.tar.gz": "eb9058c3a382ffc7106e4002c42a8d85"},
        partial(_cifar, train=["train"], test="test", meta="meta", prefix="fine_"),
    ),
    "fashion-mnist": Source(
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        {
            "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
            "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
            "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
        },
        _fashion_mnist,
    ),
    "tiny-imagenet": Source(
        "http://cs231n.stanford.edu/", {"tiny-imagenet-200.zip": "90528d7ca1a48142e341f4ef8d21d0de"}, _tiny_imagenet
    ),
}
