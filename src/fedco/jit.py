"""The one way in which a function is compiled."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numba import njit

# Numba renews a cached function only when its own file changes, though it also holds code inlined from this one.
_INLINED = zlib.crc32((Path(__file__).parent / "accel" / "simd.py").read_bytes())


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile on first use, and keep the machine code on disk."""
    function.__qualname__ += f"_{_INLINED:08x}"
    return njit(cache=True, nogil=True, error_model="numpy")(function)
