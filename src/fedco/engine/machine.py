"""What this computer offers, and how a process is set up to train on it."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -2, -3, -4  # from glibc's malloc.h
_KEEP = {_TRIM_THRESHOLD: 2**31 - 1, _TOP_PAD: 64 << 20, _MMAP_MAX: 0}
# glibc cannot report its settings. These are where its own tuning ends up in a process that uses large arrays.
_USUAL = {_TRIM_THRESHOLD: 64 << 20, _TOP_PAD: 128 << 10, _MMAP_THRESHOLD: 32 << 20, _MMAP_MAX: 65536}


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def has_bf16(device: str = "cpu") -> bool:
    if device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


@contextmanager
def tuned(threads: int, device: str = "cpu") -> Iterator[None]:
    """Fix PyTorch's threads, and have glibc keep freed memory: faulting it in again halves a deep model's speed.

    On a GPU, cuDNN keeps to kernels that repeat exactly, and float32 is not cut to TF32.
    """
    exact = (
        torch.backends.cudnn.flags(True, deterministic=True, allow_tf32=False) if device == "cuda" else nullcontext()
    )
    libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    _set(libc, _KEEP)
    try:
        with exact:
            yield
    finally:
        torch.set_num_threads(before)
        _set(libc, _USUAL)


def _set(libc: ctypes.CDLL | None, options: dict[int, int]) -> None:
    if libc is not None:
        for option, value in options.items():
            libc.mallopt(option, value)
        libc.malloc_trim(0)
