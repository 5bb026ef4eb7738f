"""The public data sets that are downloaded by name."""

import http.client
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from fedco.data import cache, official
from fedco.data.raw import Raw
from fedco.errors import UserError
from fedco.events import Listener


@dataclass(frozen=True)
class Source:
    address: str
    """The folder on the web that holds the files."""
    checksums: Mapping[str, str]
    """The MD5 of each file, by its name."""


def read(name: str, listener: Listener) -> Raw:
    source = SOURCES[name]
    folder = cache.root() / "downloads" / name
    files = [_fetch(source.address + file, folder / file, md5, listener) for file, md5 in source.checksums.items()]
    listener.begin(f"Reading {name}", 0)
    return official.read(name, files)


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


_TORONTO = "https://www.cs.toronto.edu/~kriz/"
SOURCES = {
    "cifar10": Source(_TORONTO, {"cifar-10-python.tar.gz": "c58f30108f718f92721af3b95e74349a"}),
    "cifar100": Source(_TORONTO, {"cifar-100-python.tar.gz": "eb9058c3a382ffc7106e4002c42a8d85"}),
    "fashion-mnist": Source(
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        {
            "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
            "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
            "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
        },
    ),
    "tiny-imagenet": Source(
        "http://cs231n.stanford.edu/", {"tiny-imagenet-200.zip": "90528d7ca1a48142e341f4ef8d21d0de"}
    ),
}
