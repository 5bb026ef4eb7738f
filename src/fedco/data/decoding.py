"""A data set's images, decoded straight into the cache."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from fedco.data import cache, images
from fedco.data.forms import Form
from fedco.data.raw import Encoded, check_size
from fedco.events import Listener


class _Colour(Exception):
    """The images that were surveyed are grey, and another is not."""


def decode(parts: list[Encoded], form: Form, folder: Path, origin: str, listener: Listener) -> list[np.ndarray]:
    """The training and the test images."""

    def see(image: Image.Image) -> None:
        if form.channels == 1 and images.in_colour(image):
            raise _Colour

    def blocks(files: Encoded) -> Iterator[np.ndarray]:
        for block in images.decoded(files, form, see):
            listener.advance(len(block))
            yield block

    count = sum(map(len, parts))
    check_size(origin, count * form.nbytes)
    listener.begin("Decoding images", count)
    try:
        return [cache.stream(folder, name, len(x), blocks(x)) for name, x in zip(("train", "test"), parts, strict=True)]
    except _Colour:
        return decode(parts, form._replace(channels=3), folder, origin, listener)
