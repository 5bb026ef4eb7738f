"""Smaller uploads. What a client leaves out, it adds to its next update (Seide et al. 2014; Stich et al. 2018)."""

from math import ceil
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

BLOCK = 256
"""Numbers that share a scale."""
LEAST = 1024
"""A smaller tensor goes as it is."""


class Packed(NamedTuple):
    shape: tuple[int, ...]
    codes: Tensor
    """In int8, for the numbers that are kept."""
    scales: Tensor
    mask: Tensor
    """A bit for each number, set if it is kept. Empty if all are."""

    def unpacked(self) -> Tensor:
        values = self.codes * self.scales.repeat_interleave(BLOCK)[: len(self.codes)]
        if not len(self.mask):
            return values.view(self.shape)
        kept = np.unpackbits(self.mask.numpy(), count=int(np.prod(self.shape))).view(bool)
        whole = np.zeros(len(kept), np.float32)
        whole[kept] = values.numpy()
        return torch.from_numpy(whole).view(self.shape)


def packed(value: Tensor, keep: float) -> Packed:
    """The share `keep` of the numbers that are largest, each rounded to one of 255 steps."""
    kept, mask = value.flatten().float().cpu(), np.zeros(0, np.uint8)
    if (dropped := len(kept) - ceil(keep * len(kept))) > 0:
        chosen = np.ones(len(kept), bool)
        chosen[np.argpartition(kept.abs().numpy(), dropped)[:dropped]] = False
        kept, mask = torch.from_numpy(kept.numpy()[chosen]), np.packbits(chosen)
    blocks = pad(kept, (0, -len(kept) % BLOCK)).view(-1, BLOCK)
    scales = blocks.abs().amax(1) / 127
    codes = (blocks / scales[:, None]).nan_to_num().round().clamp(-127, 127).flatten()[: len(kept)]
    return Packed(tuple(value.shape), codes.to(torch.int8), scales, torch.from_numpy(mask))
