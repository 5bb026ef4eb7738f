"""What this computer offers, and how a process is set up to train on it."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import NamedTuple

import torch

from fedco.errors import RunError

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_OPTIONS = {"TRIM_THRESHOLD": -1, "TOP_PAD": -2, "MMAP_THRESHOLD": -3, "MMAP_MAX": -4}  # from glibc's malloc.h
KEEP = {"TRIM_THRESHOLD": 2**31 - 1, "TOP_PAD": 64 << 20, "MMAP_MAX": 0}
# glibc cannot report its settings. These are where its own tuning ends up in a process that uses large arrays.
_USUAL = {"TRIM_THRESHOLD": 64 << 20, "TOP_PAD": 128 << 10, "MMAP_THRESHOLD": 32 << 20, "MMAP_MAX": 65536}


class Room(NamedTuple):
    """What a cluster offers."""

    cores: int
    widest: int
    """The most cores of one machine."""
    gpus: int


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def gpus() -> list[dict[str, str]]:
    """For the current GPU and then each other of its kind, the environment of a process that sees it alone.

    Another kind would round differently, and a result would depend on who trained which client.
    """
    current, count = torch.cuda.current_device(), torch.cuda.device_count()  # the count is CUDA's once it has started
    names = os.environ.get(_VISIBLE, ",".join(map(str, range(count)))).split(",")
    if len(names) < count:  # the variable has changed since
        return [{}]
    alike = [i for i in range(count) if torch.cuda.get_device_name(i) == torch.cuda.get_device_name(current)]
    return [{_VISIBLE: names[i].strip()} for i in sorted(alike, key=lambda i: i != current)]


def require_free_gpu() -> None:
    """For a child process, which leaves a card to whoever is already using it."""
    free, total = torch.cuda.mem_get_info()
    if free < total / 2:
        raise RunError(f"GPU {os.environ.get(_VISIBLE, 0)} has over half of its memory in use.")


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
    _set(libc, KEEP)
    try:
        with exact, _whole_products():
            yield
    finally:
        torch.set_num_threads(before)
        _set(libc, _USUAL)


@contextmanager
def _whole_products() -> Iterator[None]:
    """A caller's lower precision for matrix products would hold in this process, and not in its children."""
    backends = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    overall, each = "highest", [backend.fp32_precision for backend in backends]
    with suppress(RuntimeError):  # which it raises once a backend has been set by itself
        overall = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(overall)
        for backend, precision in zip(backends, each, strict=True):
            backend.fp32_precision = precision


def _set(libc: ctypes.CDLL | None, options: dict[str, int]) -> None:
    if libc is not None:
        for option, value in options.items():
            libc.mallopt(_OPTIONS[option], value)
        libc.malloc_trim(0)
