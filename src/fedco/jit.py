"""The one way in which a function is compiled."""

import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from numba import njit


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile on first use, and keep the machine code on disk."""
    # Numba renews a cached function only when its own file changes, though it also holds code from its neighbours.
    function.__qualname__ += f"_{_checksum(Path(function.__code__.co_filename).parent):08x}"
    return njit(cache=True, nogil=True, error_model="numpy", no_cfunc_wrapper=True)(function)


def routine(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """A part of a kernel. Python cannot call it, which makes it quicker to compile."""
    return njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, **options)(function)


def inlined(function: Callable[..., Any]) -> Callable[..., Any]:
    """A routine for inner loops."""
    return routine(function, forceinline=True)


@cache
def _checksum(folder: Path) -> int:
    return zlib.crc32(b"".join(path.read_bytes() for path in sorted(folder.glob("*.py"))))
