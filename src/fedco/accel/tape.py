"""A list of kernel calls that is laid out once and replayed.

Python that runs between two kernels finds its caches emptied, and would take a fifth of a step.
"""

import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedco.accel.geometry import round_up
from fedco.accel.team import run_together


@dataclass(eq=False, slots=True)
class Buffer:
    size: int = 0
    """In bytes. Without one, the caller of the tape brings a tensor."""
    home: "Buffer | None" = None
    """The buffer that this one is a part of."""
    offset: int = 0


class Within(NamedTuple):
    buffer: Buffer
    offset: int


class _Call(NamedTuple):
    kernel: Callable[..., None]
    arguments: tuple[Any, ...]
    places: list[Any]
    """`Within` or `None`, and once the tape is sealed, a home's index and an offset."""


Memory = dict[Buffer, Tensor]


_POOLED = 2**20
_idle: dict[int, Any] = {}


def allocate(size: int) -> Tensor:
    """Large blocks are kept for reuse. The C library may return them to the system, and every page faults again."""
    if size < _POOLED:
        return torch.empty(size, dtype=torch.uint8)
    block = None
    for key, candidate in sorted(_idle.items(), key=lambda item: item[1].size):
        block = key
        if candidate.size >= size + 64:
            break
    # Where none is large enough, the largest gives way to a new one.
    memory = _idle.pop(block or 0, None)
    if memory is None or memory.size < size + 64:
        memory = np.empty(size + 64, np.uint8)
    lent = memory[-memory.ctypes.data % 64 :][:size]
    weakref.finalize(lent, _idle.__setitem__, id(memory), memory).atexit = False
    return torch.from_numpy(lent)


def arrange(lives: dict[Buffer, tuple[int, float]]) -> None:
    """House buffers, which come in the order of their first use, so that those in use together do not overlap."""
    home = Buffer()
    for buffer, (_, last) in lives.items():
        if last == torch.inf:
            buffer.home, buffer.offset = home, home.size
            home.size += round_up(buffer.size, 64)
    floor = home.size
    alive: list[Buffer] = []
    for buffer, (first, last) in lives.items():
        if last == torch.inf:
            continue
        alive = sorted((other for other in alive if lives[other][1] >= first), key=lambda other: other.offset)
        buffer.home, buffer.offset = home, floor
        for other in alive:
            if buffer.offset + buffer.size <= other.offset:
                break
            buffer.offset = round_up(other.offset + other.size, 64)
        home.size = max(home.size, buffer.offset + buffer.size)
        alive.append(buffer)


class Tape:
    def __init__(self, pooled: bool = True) -> None:
        """Memory that is kept for long is not `pooled`, since it would tie up a block of many times its size."""
        self._pooled = pooled
        self._steps: list[list[_Call]] = []
        """The calls of one step run at the same time."""
        self._owned: set[Buffer] = set()
        self.homes: list[Buffer] = []

    def add(
        self,
        kernel: Callable[..., None],
        arguments: tuple[Any, ...],
        *buffers: Buffer | Within | None,
        beside: bool = False,
    ) -> None:
        """The kernel takes `arguments`, and then a tuple of the buffers' addresses, with 0 for `None`.

        With `beside` it runs on another thread, while the call before it does.
        """
        if not (beside and self._steps):
            self._steps.append([])
        self._steps[-1].append(
            _Call(kernel, arguments, [Within(b, 0) if isinstance(b, Buffer) else b for b in buffers])
        )

    def buffers(self) -> set[Buffer]:
        return {buffer for step in self._steps for buffer in _used(step)}

    def seal(self, outliving: Collection[Buffer] = ()) -> None:
        """Find room for the buffers that have none. A later tape reads the `outliving` ones."""
        lives: dict[Buffer, tuple[int, float]] = {}
        for time, step in enumerate(self._steps):
            for buffer in _used(step):
                if buffer.size and not buffer.home:
                    lives[buffer] = lives.get(buffer, (time,))[0], torch.inf if buffer in outliving else time
        arrange(lives)
        self._owned = {buffer.home for buffer in lives if buffer.home}
        homes: dict[Buffer, int] = {}

        def locate(buffer: Buffer, offset: int) -> tuple[int, int]:
            return homes.setdefault(buffer.home or buffer, len(homes)), buffer.offset + offset

        for step in self._steps:
            for call in step:
                call.places[:] = [locate(*place) if place else (-1, 0) for place in call.places]
        self.homes = list(homes)

    def run(self, memory: Memory) -> None:
        """Adds what it allocates to `memory`."""
        for home in self._owned:
            memory[home] = allocate(home.size) if self._pooled else torch.empty(home.size, dtype=torch.uint8)
        bases = [memory[home].data_ptr() for home in self.homes] + [0]
        steps = [
            [
                (kernel, (*arguments, tuple([bases[home] + offset for home, offset in places])))
                for kernel, arguments, places in step
            ]
            for step in self._steps
        ]
        for step in steps:
            if len(step) > 1:
                run_together(step)
            else:
                step[0][0](*step[0][1])


def _used(step: list[_Call]) -> list[Buffer]:
    return [place.buffer for call in step for place in call.places if place]
