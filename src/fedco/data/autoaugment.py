"""AutoAugment's CIFAR-10 policy (Cubuk et al. 2019) on a batch of N×H×W×C bytes, changed in place.

The operations are those of torchvision's `AutoAugment` on tensors, up to rounding. Each operation runs once a step,
on all the images that drew it.
"""

from collections.abc import Callable

import numpy as np

from fedco.jit import kernel

# Each sub-policy is two steps of: operation, probability, level from 0 to 9.
POLICY = (
    (("invert", 0.1, 0), ("contrast", 0.2, 6)),
    (("rotate", 0.7, 2), ("translate_x", 0.3, 9)),
    (("sharpness", 0.8, 1), ("sharpness", 0.9, 3)),
    (("shear_y", 0.5, 8), ("translate_y", 0.7, 9)),
    (("auto_contrast", 0.5, 0), ("equalize", 0.9, 0)),
    (("shear_y", 0.2, 7), ("posterize", 0.3, 7)),
    (("color", 0.4, 3), ("brightness", 0.6, 7)),
    (("sharpness", 0.3, 9), ("brightness", 0.7, 9)),
    (("equalize", 0.6, 0), ("equalize", 0.5, 0)),
    (("contrast", 0.6, 7), ("sharpness", 0.6, 5)),
    (("color", 0.7, 7), ("translate_x", 0.5, 8)),
    (("equalize", 0.3, 0), ("auto_contrast", 0.4, 0)),
    (("translate_y", 0.4, 3), ("sharpness", 0.2, 6)),
    (("brightness", 0.9, 6), ("color", 0.2, 8)),
    (("solarize", 0.5, 2), ("invert", 0.0, 0)),
    (("equalize", 0.2, 0), ("auto_contrast", 0.6, 0)),
    (("equalize", 0.2, 0), ("equalize", 0.6, 0)),
    (("color", 0.9, 9), ("equalize", 0.6, 0)),
    (("auto_contrast", 0.8, 0), ("solarize", 0.2, 8)),
    (("brightness", 0.1, 3), ("color", 0.7, 0)),
    (("solarize", 0.4, 5), ("auto_contrast", 0.9, 0)),
    (("translate_y", 0.9, 9), ("translate_y", 0.7, 9)),
    (("auto_contrast", 0.9, 0), ("solarize", 0.8, 3)),
    (("equalize", 0.8, 0), ("invert", 0.1, 0)),
    (("translate_y", 0.7, 9), ("auto_contrast", 0.9, 0)),
)
_BYTES = np.arange(256, dtype=np.uint8)


def autoaugment(images: np.ndarray, rng: np.random.Generator) -> None:
    """Give each image a sub-policy of its own."""
    count = len(images)
    apply(images, rng.integers(len(POLICY), size=count), rng.random((count, 2)), rng.integers(2, size=(count, 2)))


def apply(images: np.ndarray, policies: np.ndarray, chances: np.ndarray, signs: np.ndarray) -> None:
    """Image i takes step s of its sub-policy if `chances[i, s]` is below the step's probability."""
    for step in range(2):
        codes = np.where(chances[:, step] < _PROBABILITIES[policies, step], _CODES[policies, step], -1)
        strengths = _LEVELS[policies, step] / 9 * (2 * signs[:, step] - 1)
        for code, operation in enumerate(OPERATIONS.values()):
            if len(group := np.flatnonzero(codes == code)):
                images[group] = operation(images[group], strengths[group])


# An operation takes images and a strength from −1 to 1 for each. Those that have no direction ignore its sign.


def _invert(images: np.ndarray, strengths: np.ndarray) -> np.ndarray:
    return ~images


def _posterize(images: np.ndarray, strengths: np.ndarray) -> np.ndarray:
    dropped = np.rint(4 * np.abs(strengths)).astype(np.uint8).reshape(-1, 1, 1, 1)
    return images >> dropped << dropped


def _solarize(images: np.ndarray, strengths: np.ndarray) -> np.ndarray:
    thresholds = (255 * (1 - np.abs(strengths))).astype(np.float32).reshape(-1, 1, 1)
    return _through_tables(images, np.where(thresholds <= _BYTES, ~_BYTES, _BYTES))


def _brightness(images: np.ndarray, strengths: np.ndarray) -> np.ndarray:
    return _through_tables(images, _blend(_BYTES[None, None], np.zeros((1, 1, 1), np.float32), strengths))


def _contrast(images: np.ndarray, strengths: np.ndarray) -> np.ndarray:
    means = _grey(images).mean(axis=(1, 2, 3), dtype=np.float32).reshape(-1, 1, 1)
    return _through_tables(images, _blend(_BYTES[None, None], means, strengths))


def _color(images: np.ndarray, strengths: np.ndarray) -> np.ndarray:
    return images if images.shape[3] == 1 else _blend(images, _grey(images).repeat(3, axis=3), strengths)


def _sharpness(images: np.ndarray, strengths: np.ndarray) -> np.ndarray:
    if min(images.shape[1:3]) < 3:
        return images
    wide = images.astype(np.uint16)
    columns = wide[:, :-2] + wide[:, 1:-1] + wide[:, 2:]
    # A 3×3 mean in which the centre counts five times, rounded. The border is not smoothed.
    sums = columns[:, :, :-2] + columns[:, :, 1:-1] + columns[:, :, 2:] + 4 * wide[:, 1:-1, 1:-1]
    wide[:, 1:-1, 1:-1] = (sums + 6) // 13
    return _blend(images, wide, strengths)


def _auto_contrast(images: np.ndarray, strengths: np.ndarray) -> np.ndarray:
    present = _histograms(images) > 0
    low, high = present.argmax(axis=2, keepdims=True), 255 - present[..., ::-1].argmax(axis=2, keepdims=True)
    low, span = np.where(high > low, (low, high - low), np.reshape((0, 255), (2, 1, 1, 1))).astype(np.float32)
    return _through_tables(images, ((_BYTES - low) * (1 / span * 255)).clip(0, 255))


def _equalize(images: np.ndarray, strengths: np.ndarray) -> np.ndarray:
    counts = _histograms(images)
    darker = counts.cumsum(axis=2) - counts
    steps = (darker * (counts > 0)).max(axis=2, keepdims=True) // 255
    tables = np.minimum((darker + steps // 2) / np.maximum(steps, 1), 255)
    return _through_tables(images, np.where(steps > 0, tables, _BYTES))


def _rotate(images: np.ndarray, strengths: np.ndarray) -> np.ndarray:
    cos, sin = np.cos(np.pi / 6 * strengths), np.sin(np.pi / 6 * strengths)
    y, x = (images.shape[1] - 1) / 2, (images.shape[2] - 1) / 2
    return _warp(images, cos, -sin, x - cos * x + sin * y, sin, cos, y - sin * x - cos * y)


def _shear_y(images: np.ndarray, strengths: np.ndarray) -> np.ndarray:
    # The image's top left corner stays, and it lies half a pixel from the first pixel's centre.
    return _warp(images, 1, 0, 0, 0.3 * strengths, 1, 0.15 * strengths)


def _translate_x(images: np.ndarray, strengths: np.ndarray) -> np.ndarray:
    return _warp(images, 1, 0, -np.trunc(150 / 331 * images.shape[2] * strengths), 0, 1, 0)


def _translate_y(images: np.ndarray, strengths: np.ndarray) -> np.ndarray:
    return _warp(images, 1, 0, 0, 0, 1, -np.trunc(150 / 331 * images.shape[1] * strengths))


OPERATIONS: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    operation.__name__.removeprefix("_"): operation
    for operation in (
        *(_invert, _posterize, _solarize, _brightness, _contrast, _color, _sharpness, _auto_contrast, _equalize),
        *(_rotate, _shear_y, _translate_x, _translate_y),
    )
}
_CODES = np.array([[list(OPERATIONS).index(name) for name, _, _ in steps] for steps in POLICY])
_PROBABILITIES = np.array([[probability for _, probability, _ in steps] for steps in POLICY])
_LEVELS = np.array([[level for _, _, level in steps] for steps in POLICY])


def _blend(images: np.ndarray, plain: np.ndarray, strengths: np.ndarray) -> np.ndarray:
    """Move away from `plain` at a positive strength, and towards it at a negative one."""
    excess = (0.9 * strengths).astype(np.float32).reshape(-1, *[1] * (images.ndim - 1))
    return ((1 + excess) * images - excess * plain).clip(0, 255).astype(np.uint8)


def _grey(images: np.ndarray) -> np.ndarray:
    if images.shape[3] == 1:
        return images
    red, green, blue = np.float32(0.2989), np.float32(0.587), np.float32(0.114)
    return (red * images[..., 0] + green * images[..., 1] + blue * images[..., 2]).astype(np.uint8)[..., None]


def _through_tables(images: np.ndarray, tables: np.ndarray) -> np.ndarray:
    """Replace each byte by its entry in the table of its image, or of its image and channel."""
    full = np.empty((len(images), images.shape[3], 256), dtype=np.uint8)
    full[:] = tables
    out = np.empty_like(images)
    _look_up(out, images, full)
    return out


def _histograms(images: np.ndarray) -> np.ndarray:
    counts = np.zeros((len(images), images.shape[3], 256), dtype=np.int64)
    _count(counts, images)
    return counts


def _warp(images: np.ndarray, *matrix: np.ndarray | float) -> np.ndarray:
    """With `matrix` (a, b, c, d, e, f), pixel (x, y) becomes that nearest to (ax + by + c, dx + ey + f), or black."""
    matrices = np.empty((len(images), 6))
    for index, entry in enumerate(matrix):
        matrices[:, index] = entry
    out = np.zeros_like(images)
    _resample(out, images, matrices)
    return out


@kernel
def _look_up(out: np.ndarray, images: np.ndarray, tables: np.ndarray) -> None:
    count, height, width, channels = images.shape
    for n in range(count):
        for c in range(channels):
            for y in range(height):
                for x in range(width):
                    out[n, y, x, c] = tables[n, c, images[n, y, x, c]]


@kernel
def _count(counts: np.ndarray, images: np.ndarray) -> None:
    count, height, width, channels = images.shape
    for n in range(count):
        for y in range(height):
            for c in range(channels):
                for x in range(width):
                    counts[n, c, images[n, y, x, c]] += 1


@kernel
def _resample(out: np.ndarray, images: np.ndarray, matrices: np.ndarray) -> None:
    count, height, width, channels = images.shape
    for n in range(count):
        a, b, c, d, e, f = matrices[n]
        for y in range(height):
            for x in range(width):
                across, down = int(np.rint(a * x + b * y + c)), int(np.rint(d * x + e * y + f))
                if 0 <= across < width and 0 <= down < height:
                    for channel in range(channels):
                        out[n, y, x, channel] = images[n, down, across, channel]
