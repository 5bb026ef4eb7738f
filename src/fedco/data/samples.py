"""Arrays of samples in the one layout that training reads, and their statistics."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fedco.data.raw import MAX_CHANNELS, MAX_PIXELS, by, check_size
from fedco.errors import UserError

_CHUNK_VALUES = 1 << 18
Scale = tuple[tuple[float, ...], tuple[float, ...]]


def standard(parts: dict[str, np.ndarray], origin: str) -> list[np.ndarray]:
    """The training and test samples, alike in shape and type: N×H×W×C in uint8 or float32, or N×F in float32."""
    check_size(origin, sum(x.nbytes for x in parts.values()))
    arrays = {part: _channels_last(x, f"{origin}: the {part} samples") for part, x in parts.items()}
    shapes = [x.shape[1:] for x in arrays.values()]
    if len(set(shapes)) > 1:
        raise UserError(
            f"{origin}: a training sample is {by(shapes[0])} and a test sample is {by(shapes[1])}. Give both one shape."
        )
    others = [x for x in arrays.values() if x.dtype != np.uint8]
    if len(shapes[0]) == 3 and (scale := _pixel_scale(list(arrays.values()))):
        return [_as_bytes(x, scale) for x in arrays.values()]
    if len(shapes[0]) == 3 and len(others) < len(arrays):
        raise UserError(
            f"{origin}: one part's images are uint8 and the other's are {others[0].dtype}, on another scale. "
            "Save both with one type."
        )
    return [_as_floats(x, f"{origin}: the {part} samples") for part, x in arrays.items()]


def like(x: np.ndarray, shape: tuple[int, ...], kind: str, what: str) -> np.ndarray:
    """New samples in the `shape` and of the `kind` that `standard` gave a run's own."""
    x = _channels_last(x, what)
    if x.shape[1:] != shape:
        raise UserError(f"{what} are {by(x.shape[1:])} each, and the model takes a batch of {by(shape)}.")
    if kind != "uint8":
        return _as_floats(x, what)
    if not (scale := 1 if x.dtype == np.uint8 else _pixel_scale([x])):
        raise UserError(f"{what} are no 8-bit pixels, on which the model was trained. Give 0 to 255, not normalised.")
    return _as_bytes(x, scale)


class Moments(NamedTuple):
    """Of each channel or column."""

    rows: int
    mean: np.ndarray
    variance: np.ndarray

    @classmethod
    def pooled(cls, parts: Sequence["Moments"]) -> "Moments":
        rows = sum(part.rows for part in parts)
        shares = np.array([part.rows for part in parts]) / max(rows, 1)
        mean = shares @ [part.mean for part in parts]
        return cls(rows, mean, shares @ [part.variance + np.square(part.mean - mean) for part in parts])

    @property
    def constant(self) -> np.ndarray:
        # What is left of a constant is the rounding of its mean. The floor keeps 1 / std within float32.
        return np.sqrt(self.variance) <= np.maximum(1e-11 * np.abs(self.mean), 1e-37)

    def scale(self) -> Scale:
        """The means and standard deviations. A constant gets a deviation of 1."""
        return tuple(self.mean.tolist()), tuple(np.where(self.constant, 1, np.sqrt(self.variance)).tolist())


def statistics(x: np.ndarray) -> Scale:
    return moments(x).scale()


def known(values: np.ndarray) -> Moments:
    """Of one column's values that are not NaN."""
    found = values[~np.isnan(values), None]
    return moments(found) if len(found) else Moments(0, np.zeros(1), np.zeros(1))


def moments(x: np.ndarray) -> Moments:
    width = x.shape[-1]
    count = x.size // width

    def total(values: np.ndarray, kind: type) -> np.ndarray:
        return values.sum(axis=0, dtype=kind).reshape(-1, width).sum(axis=0, dtype=np.float64)

    if x.dtype == np.uint8:  # whose sums are exact, and several times as quick
        sums = sum(np.stack([total(c, np.uint32), total(np.square(c, dtype=np.uint16), np.uint64)]) for c in _chunks(x))
        mean, square = np.divide(sums, count)
        return Moments(len(x), mean / 255, (square - mean * mean).clip(0) / 255**2)
    mean = sum((total(chunk, np.float64) for chunk in _chunks(x)), np.zeros(width)) / count
    centre = np.broadcast_to(mean, x.shape[1:]).copy()
    squares = sum((total(np.square(chunk - centre), np.float64) for chunk in _chunks(x)), np.zeros(width))
    return Moments(len(x), mean, squares / count)


def _channels_last(x: np.ndarray, what: str) -> np.ndarray:
    if x.dtype.kind not in "biuf":
        raise UserError(f"{what} are of type {x.dtype}. They must be numbers, in one array.")
    if not 1 <= x.ndim <= 4 or x.size == 0:
        raise UserError(f"{what} have the shape {by(x.shape)}. Give N×H×W×C or N×H×W images, or N×F vectors.")
    if x.ndim in (1, 3):
        x = x[..., None]
    if x.ndim == 2:
        return x
    if x.shape[3] > 4 and x.shape[1] < x.shape[3] and (x.shape[1] <= 4 or x.shape[2] == x.shape[3]):
        x = x.transpose(0, 2, 3, 1)
    _, height, width, channels = x.shape
    if channels > MAX_CHANNELS or height * width > MAX_PIXELS:
        raise UserError(
            f"{what} are {height}×{width} images of {channels} channels, and the limits are {MAX_PIXELS:,} pixels "
            f"and {MAX_CHANNELS} channels. Give smaller images, as N×H×W×C."
        )
    return x


def _pixel_scale(arrays: list[np.ndarray]) -> int | None:
    """The factor, 1 or 255, that turns all of `arrays` back into 8-bit pixels, if they are such pixels."""
    others = [x for x in arrays if x.dtype != np.uint8]
    if not all(x.min() >= 0 and x.max() <= 255 for x in others):
        return None
    # 0..1 stands for 0..255, unless a uint8 part shows that 0 and 1 are the pixels themselves.
    scale = 255 if all((x.max() <= 1) != (x.dtype == np.uint8) for x in arrays) else 1
    scaled = (chunk * np.float32(scale) for x in others for chunk in _chunks(x))
    return scale if all((np.abs(chunk - np.rint(chunk)) <= 1e-6 * chunk).all() for chunk in scaled) else None


def _as_bytes(x: np.ndarray, scale: int) -> np.ndarray:
    if x.dtype == np.uint8:
        return np.ascontiguousarray(x)
    out = np.empty(x.shape, dtype=np.uint8)
    for target, chunk in zip(_chunks(out), _chunks(x), strict=True):
        target[:] = np.rint(chunk * np.float32(scale))
    return out


def _as_floats(x: np.ndarray, what: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        out = np.ascontiguousarray(x, dtype=np.float32)
    if not (np.isfinite(out.min()) and np.isfinite(out.max())):
        place = np.unravel_index(np.isfinite(out).argmin(), out.shape)
        raise UserError(
            f"{what} hold {x[place]} in row {place[0]}, which is no finite float32. Fill it in, or remove the row."
        )
    return out


def _chunks(x: np.ndarray) -> Iterator[np.ndarray]:
    step = max(1, _CHUNK_VALUES // x[0].size)
    return (x[start : start + step] for start in range(0, len(x), step))
