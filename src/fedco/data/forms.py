"""The one shape and type to which a data set's images are decoded."""

from collections.abc import Sequence
from statistics import median_low
from typing import NamedTuple

from fedco.data.raw import Reading


class Look(NamedTuple):
    """Of an image file."""

    height: int
    width: int
    colour: bool
    deep: bool
    """Whether it has more than 8 bits."""


class Form(NamedTuple):
    height: int
    width: int
    channels: int
    deep: bool
    """float32 from 0 to 1, in place of uint8."""

    @property
    def nbytes(self) -> int:
        return self.height * self.width * self.channels * (4 if self.deep else 1)


def side(height: int, width: int) -> int:
    """Of the square with the same area."""
    return round((height * width) ** 0.5)


def choose(looks: Sequence[Look], reading: Reading) -> Form:
    if reading.form:
        return Form(*reading.form)
    height, width = looks[0][:2]
    if len({look[:2] for look in looks}) > 1 or side(height, width) > reading.kept_side:
        height = width = min(reading.side, median_low(side(*look[:2]) for look in looks))
    colour, deep = any(look.colour for look in looks), 2 * sum(look.deep for look in looks) > len(looks)
    return Form(height, width, 3 if colour else 1, deep)
