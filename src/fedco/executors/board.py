"""Shared memory on which one process leaves an object for its own child or parent."""

import io
import mmap
import os
import pickle
import tempfile
from typing import Any

import cloudpickle
import numpy as np
import torch

Receipt = tuple[bytes, list[tuple[int, int]]]
"""The object without its arrays, and where on the board each array lies."""


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.memmap) and isinstance(value.base, mmap.mmap) and value.mode == "r":
            order = "C" if value.flags.c_contiguous else "F"
            return np.memmap, (value.filename, value.dtype, "r", value.offset, value.shape, order)
        if type(value) is torch.Tensor and value.dtype in (torch.float32, torch.int64) and value.is_cpu:  # noqa: SIM102
            if not value.requires_grad and value.layout == torch.strided:
                return torch.from_numpy, (value.numpy(),)
        return super().reducer_override(value)


class Board:
    """A file with no name, so that nothing is left behind and no other process can open it."""

    def __init__(self, descriptor: int | None = None) -> None:
        if descriptor is not None:
            self.descriptor = descriptor
        elif hasattr(os, "memfd_create"):
            self.descriptor = os.memfd_create("fedco")
        else:
            self.descriptor, name = tempfile.mkstemp()
            os.unlink(name)  # noqa: PTH108

    def put(self, value: object) -> Receipt:
        """Overwrites the arrays of what was put before."""
        buffers: list[pickle.PickleBuffer] = []
        skeleton = io.BytesIO()
        _Pickler(skeleton, protocol=5, buffer_callback=buffers.append).dump(value)
        spans, end = [], 0
        for buffer in buffers:
            rest, start = buffer.raw(), end + -end % 64
            end = start
            while len(rest):
                written = os.pwrite(self.descriptor, rest, end)
                rest, end = rest[written:], end + written
            spans.append((start, end))
        return skeleton.getvalue(), spans

    def get(self, receipt: Receipt) -> Any:
        """The object, whose arrays are views of the board and good until the next `put`."""
        skeleton, spans = receipt
        size = os.fstat(self.descriptor).st_size
        view = memoryview(mmap.mmap(self.descriptor, size, access=mmap.ACCESS_COPY) if size else bytearray())
        return pickle.loads(skeleton, buffers=[view[start:end] for start, end in spans])

    def close(self) -> None:
        os.close(self.descriptor)
