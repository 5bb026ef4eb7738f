"""Rules that take the clients' messages one by one, and of which `tolerate` may be anything at all.

median, trimmed-mean   For each number, the mean of the clients' without the highest and lowest (Yin et al. 2018)
multi-krum             The weighted mean of the clients that lie nearest to the others (Blanchard et al. 2017)
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

BOUND = 3
"""No weight counts for more than this many times the median weight of its round."""
REACH = 10
"""Under multi-krum, a tensor that lies further out than so many times the median client's is pulled in to that."""
_CHUNK = 1 << 22


class Verdict(NamedTuple):
    values: dict[str, Tensor]
    """What a typical client sent."""
    shares: Tensor
    """Of each client in that. They add up to 1, or are all 0."""
    discarded: Tensor
    """For each client, the share of its largest tensor that was dropped as extreme."""


def fewest(rule: str, tolerate: int) -> int:
    """The clients that a rule needs."""
    return 2 * tolerate + (3 if rule == "multi-krum" else 1)


def bounded(weights: Tensor) -> Tensor:
    # Of two middle values the lower, which fewer than half cannot raise.
    return weights.clamp(0, BOUND * float(weights.median().clamp(min=0)))


def combine(rule: str, tolerate: int, stacks: Mapping[str, Tensor], weights: Tensor, aside: Collection[str]) -> Verdict:
    """`stacks` are clients × numbers. Those `aside` differ among honest clients, and always take the median."""
    count, judged = len(weights), [stack for key, stack in stacks.items() if key not in aside and stack.numel()]
    middle = (count - 1) // 2
    values = {key: _trimmed(stacks[key], middle) for key in stacks if key in aside}
    if rule != "multi-krum":
        cut = middle if rule == "median" else tolerate
        values |= {key: _trimmed(stack, cut) for key, stack in stacks.items() if key not in aside}
        extreme = _extremes(max(judged, key=Tensor.numel), tolerate) if judged else torch.zeros(count)
        return Verdict(values, torch.full((count,), 1 / count, dtype=torch.float64), extreme)
    # Each tensor has an equal say, or a lie in a small one would hide behind the spread of a large one.
    scores = {key: _krum(stack, tolerate) for key, stack in stacks.items() if key not in aside}
    relative = [own / own.median() for own in scores.values() if own.median() > 0]
    worst = sum(relative, torch.zeros(count, dtype=torch.float64)).argsort(stable=True)[count - tolerate :]
    discarded = torch.zeros(count).index_fill(0, worst, 1)
    shares = bounded(weights) * (1 - discarded)
    shares = shares / shares.sum() if shares.any() else shares
    for key, own in scores.items():
        # Honest clients that stand out in one tensor may have taken the places of those that lie in another.
        pulled = shares * (REACH * (own.median() / own).sqrt()).nan_to_num(1).clamp(max=1)
        pulled[own.argmin()] += shares.sum() - pulled.sum()
        values[key] = torch.cat([pulled @ piece.double() for piece in _pieces(stacks[key])])
    return Verdict(values, shares, discarded)


def _trimmed(stack: Tensor, cut: int) -> Tensor:
    return torch.cat([piece.sort(0).values[cut : len(stack) - cut].double().mean(0) for piece in _pieces(stack)])


def _extremes(stack: Tensor, cut: int) -> Tensor:
    count = torch.zeros(len(stack))
    for piece in _pieces(stack):
        ordered = piece.sort(0).values
        count += ((piece < ordered[cut]) | (piece > ordered[-1 - cut])).sum(1)
    return count / stack.shape[1]


def _krum(stack: Tensor, tolerate: int) -> Tensor:
    """The sum of each client's squared distances to its n − f − 2 nearest others."""
    products = sum(
        (piece.double() @ piece.double().T for piece in _pieces(stack)), torch.zeros((), dtype=torch.float64)
    )
    squares = (products.diagonal()[:, None] + products.diagonal() - 2 * products).clamp(min=0)
    return squares.sort(1).values[:, 1 : max(2, len(stack) - tolerate - 1)].sum(1)


def _pieces(stack: Tensor) -> tuple[Tensor, ...]:
    return stack.split(max(1, _CHUNK // len(stack)), dim=1)
