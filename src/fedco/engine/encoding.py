"""One client's sum as the bytes that a site sends."""

from math import ceil, prod

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from fedco.engine.sums import Sum
from fedco.protect.compress import BLOCK, Packed

_NARROW = (torch.int8, torch.int16, torch.int32)


def encode(own: Sum) -> bytes:
    """What is not compressed goes as its lower 32 bits and the rest, which mostly fits a byte."""
    tensors: dict[str, Tensor] = {}
    for key, value in own.values.items():
        if packed := own.packed.get(key):
            pieces = packed._asdict() | {"shape": torch.tensor(packed.shape)}
        else:
            narrow = next(kind for kind in _NARROW if own.reach[key] >> 32 < torch.iinfo(kind).max)
            pieces = {"upper": (torch.from_numpy(value) >> 32).to(narrow), "lower": torch.from_numpy(value).int()}
        tensors |= {f"{role}/{key}": piece for role, piece in pieces.items()}
    return safetensors.torch.save(tensors)


def decode(tensors: dict[str, Tensor]) -> Sum:
    """Raises ValueError for what `encode` cannot have made."""
    own, by_key = Sum(), dict[str, dict[str, Tensor]]()
    for name, value in tensors.items():
        role, _, key = name.partition("/")
        by_key.setdefault(key, {})[role] = value
    for key, pieces in by_key.items():
        try:
            if pieces.keys() == {*Packed._fields}:
                own.add(key, _checked(**pieces).unpacked())
            else:
                own.put(key, _joined(**pieces))
        except (TypeError, ValueError, OverflowError, RuntimeError):
            raise ValueError(f"Its {key[:80]!r} is malformed, not finite or too large") from None
    return own


def _joined(upper: Tensor, lower: Tensor) -> np.ndarray:
    if upper.shape != lower.shape or lower.dtype != torch.int32 or upper.dtype not in _NARROW:
        raise ValueError
    value = upper.numpy().astype(np.int64)
    value <<= 32
    value |= lower.numpy().view(np.uint32)
    return value


def _checked(shape: Tensor, codes: Tensor, scales: Tensor, mask: Tensor) -> Packed:
    kinds = [(piece.ndim, piece.dtype) for piece in (shape, codes, scales, mask)]
    if kinds != [(1, kind) for kind in (torch.int64, torch.int8, torch.float32, torch.uint8)] or len(shape) > 8:
        raise ValueError
    count = prod(shape.tolist())
    fits = len(mask) == ceil(count / 8) if len(mask) else len(codes) == count
    if not fits or len(scales) != ceil(len(codes) / BLOCK):
        raise ValueError
    return Packed(tuple(shape.tolist()), codes, scales, mask)
