"""Shares a kernel's batch among threads, and joins what they find. The shares follow from shapes alone."""

from collections.abc import Callable
from typing import Any, NamedTuple

from fedco.accel.kernels import shares
from fedco.accel.tape import Buffer, Tape, Within


class Scratch(NamedTuple):
    """Bytes of which each thread has its own."""

    size: int


class Cut(NamedTuple):
    """A buffer with `pitch` bytes for each item of the batch."""

    buffer: Buffer | None
    pitch: int


class Summed(NamedTuple):
    """A result that is a sum over the batch."""

    buffer: Buffer | None
    values: int
    added: bool = False
    """Whether the kernel adds to it, and does not store it."""


class Pooled(NamedTuple):
    """Each channel's mean over the batch, and then its variance."""

    buffer: Buffer | None
    channels: int


Operand = Scratch | Cut | Summed | Pooled | Buffer | None
"""All threads read a plain buffer."""


def spread(
    tape: Tape, kernel: Callable[..., None], batch: int, threads: int, arguments: tuple[Any, ...], *operands: Operand
) -> None:
    """Record calls of `kernel`, which takes a number of items before its `arguments`, that cover the batch."""
    step = -(-batch // max(threads, 1))
    starts = range(0, batch, step)
    others = len(starts) - 1
    spares = {
        place: Buffer(others * _size(operand))
        for place, operand in enumerate(operands)
        if others and isinstance(operand, Summed | Pooled) and operand.buffer
    }

    def share(place: int, index: int) -> Buffer | Within | None:
        match operand := operands[place]:
            case Scratch(size):
                return Buffer(size)
            case Cut(buffer, pitch):
                return Within(buffer, index * step * pitch) if buffer else None
            case Summed() | Pooled():
                return (
                    Within(spares[place], (index - 1) * _size(operand)) if index and operand.buffer else operand.buffer
                )
        return operand

    for place, spare in spares.items():
        if isinstance(operand := operands[place], Summed) and operand.added:
            tape.add(shares.zero, (others * operand.values,), spare)
    for index, first in enumerate(starts):
        buffers = [share(place, index) for place in range(len(operands))]
        tape.add(kernel, (min(step, batch - first), *arguments), *buffers, beside=index > 0)
    for place, spare in spares.items():
        match operands[place]:
            case Summed(buffer, values):
                tape.add(shares.add_up, (others, values), buffer, spare)
            case Pooled(buffer, channels):
                tape.add(shares.pool_moments, (batch, step, channels), buffer, spare)


def _size(operand: Summed | Pooled) -> int:
    return 4 * operand.values if isinstance(operand, Summed) else 8 * operand.channels
