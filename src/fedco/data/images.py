"""Image files as arrays of one shape and type."""

import io
import os
import zipfile
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from fedco.data.forms import Form, Look
from fedco.data.raw import Encoded
from fedco.errors import UserError

FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF", "PPM")
MAX_FILE_PIXELS = 80_000_000
SURVEYED = 200
_BLOCK, _MAX_THREADS = 256, 8
_GREY = ("1", "L", "LA", "I", "F")


def survey(files: Encoded) -> list[Look]:
    """Of images from all over the data, by their headers."""
    keys = files.keys[np.unique(np.linspace(0, len(files) - 1, SURVEYED).astype(int))]
    return [_using(files, key, look) for key in keys]


def look(image: Image.Image) -> Look:
    height, width = image.size if _orientation(image) > 4 else image.size[::-1]
    return Look(height, width, in_colour(image), _is_deep(image))


def in_colour(image: Image.Image) -> bool:
    return image.mode.partition(";")[0] not in _GREY


def _is_deep(image: Image.Image) -> bool:
    return image.mode[0] in "IF"


def _orientation(image: Image.Image) -> int:
    if image.format == "PNG":  # whose tags may follow its pixels. Looking in none takes a fifth of a small one's time.
        image.load()
        if not image.info:
            return 1
    return int(image.getexif().get(0x0112, 1))


def decoded(files: Encoded, form: Form, see: Callable[[Image.Image], object] = id) -> Iterator[np.ndarray]:
    """Blocks of N×H×W×C, in order. `see` is shown each image first."""

    def one(image: Image.Image) -> np.ndarray:
        see(image)
        # A JPEG decodes far sooner at a fraction of its size.
        image.draft(None, (2 * max(form.height, form.width),) * 2)
        return pixels(image, form)

    def block(start: int) -> np.ndarray:
        return np.stack([_using(files, key, one) for key in files.keys[start : start + step]])

    step = min(_BLOCK, max(1, (1 << 22) // form.nbytes))
    # Small images take their time in Python, where threads only get in each other's way.
    threads = min(_MAX_THREADS, os.cpu_count() or 1) if form.height * form.width >= 48 * 48 else 1
    with ThreadPoolExecutor(threads) as pool:
        ahead: deque[Future[np.ndarray]] = deque()
        for start in range(0, len(files), step):
            ahead.append(pool.submit(block, start))
            if len(ahead) > threads:
                yield ahead.popleft().result()
        yield from (future.result() for future in ahead)


def pixels(image: Image.Image, form: Form | None = None) -> np.ndarray:
    """H×W×C, upright and on white where it was transparent. Without a `form`, in the image's own."""
    if _orientation(image) != 1:
        image = ImageOps.exif_transpose(image)
    deep, white = _is_deep(image), 255
    form = form or Form(image.height, image.width, 3 if in_colour(image) else 1, deep)
    if deep:
        white = 1 if image.mode == "F" else 65535
        image = Image.fromarray(np.asarray(image, np.float32))
    else:
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image if image.mode == (mode := "RGB" if form.channels == 3 else "L") else image.convert(mode)
    if image.size != (form.width, form.height):
        image = image.resize((form.width, form.height), Image.Resampling.BILINEAR)
    values = np.atleast_3d(np.asarray(image))
    if deep and not np.isfinite(values).all():
        raise ValueError("it has a pixel that is no number")
    if form.deep:
        values = values / np.float32(white)
    elif deep:
        values = (values * (255 / white)).round().clip(0, 255).astype(np.uint8)
    return values if values.shape[2] == form.channels else values.repeat(3, 2)


def _using[T](files: Encoded, key: Any, use: Callable[[Image.Image], T]) -> T:
    try:
        with Image.open(io.BytesIO(files.content(key)), formats=FORMATS) as image:
            if image.width * image.height > MAX_FILE_PIXELS:
                raise ValueError(f"it has {image.height}×{image.width} pixels, and the limit is {MAX_FILE_PIXELS:,}")
            return use(image)
    except Image.UnidentifiedImageError:
        reason = f"it is none of {', '.join(FORMATS)}"
    except Image.DecompressionBombError:
        reason = f"it has more pixels than the limit of {MAX_FILE_PIXELS:,}"
    except (OSError, ValueError, SyntaxError, TypeError, zipfile.BadZipFile) as error:
        reason = str(getattr(error, "strerror", None) or error).rstrip(".")
    raise UserError(f"Cannot read the image in {files.where(key)}: {reason}. Replace it, or remove it.")
