"""Privacy for clients: each clips what it sends, and the server adds noise to the sum (McMahan et al. 2018).

A message has groups g, each within a bound B_g, which get the noise z·B_g/√s_g. The shares s add up to 1, so together
they are one Gaussian release with the multiplier z. The bounds on the change of the parameters and of BatchNorm's
statistics follow the median of those changes' lengths (Andrew et al. 2021).
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import exp, sqrt

import torch
from torch import Tensor

from fedco.models.weights import Layout
from fedco.protect import chance

CLIPS = "dp.clips"
"""The key under which the two bounds are broadcast."""
SHARES = {"statistics": 0.15, "weight": 0.03, "within": 0.03}
"""Those that a run does not need go to the parameters."""
PACE = 0.7
"""A bound changes by a factor of at most e^(PACE/2) in a round."""


@dataclass(frozen=True)
class Clipping:
    means: Tensor
    variances: Tensor
    """Places in `Weights.statistics`. No other buffer is released, so none changes."""
    weighs: bool

    @classmethod
    def of(cls, layout: Layout, norms: Sequence[str], weighs: bool) -> "Clipping":
        return cls(layout.positions(norms, "running_mean"), layout.positions(norms, "running_var"), weighs)

    def first_clips(self, parameters: float) -> list[float]:
        return [parameters, 0.3 * sqrt(2 * len(self.means))]

    def message(self, changes: Mapping[str, Tensor], old: Tensor, weight: float, clips: Tensor) -> dict[str, Tensor]:
        """`weight` is from 0 to 1, and `old` the broadcast statistics."""
        change, variance = changes["statistics"].cpu(), self._variance(old)
        # In units that suit every layer, and in which noise cannot make a variance negative.
        ratio = (1 + change[self.variances] / variance).clamp(min=1e-4)
        groups = changes["parameters"].cpu(), torch.cat([change[self.means] / variance.sqrt(), ratio.log()])
        found, within = {}, []
        for key, group, clip in zip(("parameters", "statistics"), groups, clips.tolist(), strict=True):
            length = float(group.norm())
            found[key] = group * (weight * min(1, clip / length)) if 0 < length < torch.inf else torch.zeros_like(group)
            within.append(0.5 if length <= clip else -0.5)
        return found | {
            "weight": torch.tensor(weight * self.weighs, dtype=torch.float64),
            "within": torch.tensor(within),
        }

    def shapes(self, parameters: int) -> dict[str, tuple[int, ...]]:
        return {"parameters": (parameters,), "statistics": (2 * len(self.means),), "weight": (), "within": (2,)}

    def bounds(self, clips: Sequence[float]) -> dict[str, float]:
        """On the length of each group that is released."""
        found = {"parameters": clips[0], "within": sqrt(0.5)}
        return found | ({"statistics": clips[1]} if len(self.means) else {}) | ({"weight": 1.0} if self.weighs else {})

    def deviations(self, clips: Sequence[float], noise: float) -> dict[str, float]:
        bounds = self.bounds(clips)
        shares = {key: SHARES[key] for key in bounds.keys() & SHARES.keys()}
        shares["parameters"] = 1 - sum(shares.values())
        return {key: noise * bound / sqrt(shares[key]) for key, bound in bounds.items()}

    def released(self, sums: Mapping[str, Tensor], clips: Sequence[float], noise: float) -> dict[str, Tensor]:
        """All that leaves the sum. What follows reads this alone."""
        return {
            key: sums[key] + std * chance.normal(sums[key].shape) for key, std in self.deviations(clips, noise).items()
        }

    def mean_changes(self, released: Mapping[str, Tensor], old: Tensor, expected: float) -> dict[str, Tensor]:
        """`expected` is the mean number of clients in a round, since the true one is secret."""
        weight = float(released["weight"].clamp(expected / 4, expected)) if self.weighs else expected
        statistics = torch.zeros_like(old, dtype=torch.float64)
        if len(self.means):
            (means, logs), variance = (released["statistics"] / weight).chunk(2), self._variance(old)
            statistics[self.means] = means * variance.sqrt()
            statistics[self.variances] = variance * logs.clamp(-3, 3).expm1()
        return {"parameters": released["parameters"] / weight, "statistics": statistics}

    def next_clips(self, within: Tensor, clips: Sequence[float], noise: float, expected: float) -> list[float]:
        # With few clients the count is mostly noise, and is then hardly followed.
        trust = 1 / (1 + (4 * self.deviations(clips, noise)["within"] / expected) ** 2)
        excess = (trust * within / expected).clamp(-0.5, 0.5).tolist()
        return [clip * exp(-PACE * share) for clip, share in zip(clips, excess, strict=True)]

    def _variance(self, old: Tensor) -> Tensor:
        return old.cpu()[self.variances].double().clamp(min=1e-12)
