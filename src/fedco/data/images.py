"""Encoded images as one array of pixels."""

import io
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image, ImageOps

from fedco.data.raw import MAX_PIXELS, by, check_size
from fedco.errors import UserError
from fedco.events import Listener

FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF", "PPM")
_BLOCK = 256
_MAX_THREADS = 8


def decode(files: Sequence[bytes], where: Callable[[int], str], origin: str, listener: Listener) -> np.ndarray:
    """N×H×W×C uint8, with one channel if all are grey and otherwise three. `where(i)` names image i in a message."""

    def one(index: int) -> np.ndarray:
        try:
            with Image.open(io.BytesIO(files[index]), formats=FORMATS) as image:
                return pixels(image)
        except Image.UnidentifiedImageError:
            reason = f"it is none of {', '.join(FORMATS)}"
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            reason = str(error).rstrip(".")
        raise UserError(f"Cannot read the image in {where(index)}: {reason}. Replace it, or remove it.")

    def block(start: int) -> list[np.ndarray]:
        return [one(index) for index in range(start, min(start + step, len(files)))]

    first = one(0)
    check_size(origin, first.nbytes * len(files))
    out = np.empty((len(files), *first.shape), dtype=np.uint8)
    step = min(_BLOCK, max(1, (1 << 22) // first.nbytes))
    starts = range(0, len(files), step)
    listener.begin("Decoding images", len(files))
    pool = ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1))
    try:
        for start, images in zip(starts, pool.map(block, starts), strict=True):
            for index, image in enumerate(images, start):
                if image.shape[:2] != first.shape[:2]:
                    raise UserError(
                        f"The image in {where(index)} is {by(image.shape[:2])} pixels, and the first is "
                        f"{by(first.shape[:2])}. Resize all images to one size."
                    )
                if image.shape[2] > out.shape[3]:
                    check_size(origin, 3 * out.nbytes)
                    out = np.repeat(out, 3, axis=3)
                out[index] = image
            listener.advance(len(images))
    finally:
        pool.shutdown(cancel_futures=True)
    return out


def pixels(image: Image.Image) -> np.ndarray:
    """H×W×1 or H×W×3 uint8, upright and without transparency."""
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"it has {image.height}×{image.width} pixels, and the limit is {MAX_PIXELS:,}")
    if image.mode.startswith(("I", "F")):
        raise ValueError("it has more than 8 bits a pixel, which only arrays and .npz files may have")
    if image.getexif():
        image = ImageOps.exif_transpose(image)
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    return np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))
