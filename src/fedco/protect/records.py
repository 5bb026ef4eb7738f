"""Privacy for records: DP-SGD at each client (Abadi et al. 2016), on Opacus's gradients of single rows."""

import warnings
from collections.abc import Callable
from math import prod

import numpy as np
import torch
from torch import Tensor, nn

from fedco.errors import UserError, describe, extra
from fedco.protect import chance
from fedco.seeds import global_generators

MOST_NUMBERS = 1 << 26
"""Of the rows' gradients that are held at once."""


class RowGradients:
    """Making one checks that the model treats each row by itself, on which the guarantee rests."""

    def __init__(self, model: nn.Module, example: Tensor) -> None:
        _require_apart(model, example)
        self._trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.most_rows = max(1, MOST_NUMBERS // sum(prod(parameter.shape) for parameter in self._trained))
        opacus = extra("opacus", "privacy")
        try:
            self._hooks = opacus.GradSampleModule(model, strict=False)
            with torch.enable_grad(), global_generators(np.random.default_rng(0), example.device.type):
                self.clipped_sum(lambda: model.train()(example).mean(), len(example), 1)
        except UserError:
            raise
        except Exception as error:
            raise UserError(f"Opacus cannot take this model's gradients row by row. {describe(error)}") from error

    def clipped_sum(self, mean_loss: Callable[[], Tensor], count: int, clip: float) -> list[Tensor]:
        """Of `count` rows, for each trained tensor. No row's gradient, over all of them, is longer than `clip`."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Full backward hook")  # of the first layer, whose input has no gradient
            mean_loss().backward()
        each = [getattr(parameter, "grad_sample", None) for parameter in self._trained]
        self._hooks.zero_grad(set_to_none=True)
        if any(rows is not None and len(rows) != count for rows in each):
            raise UserError("--dp-unit record needs each layer to get the batch's rows as its first dimension.")
        lengths = torch.stack([rows.reshape(len(rows), -1).norm(dim=1) for rows in each if rows is not None]).norm(
            dim=0
        )
        factors = (clip / (lengths * (1 + 1e-5))).clamp(max=1).masked_fill(~lengths.isfinite(), 0)
        return [
            torch.zeros_like(parameter) if rows is None else torch.tensordot(factors, rows.nan_to_num(), 1)
            for parameter, rows in zip(self._trained, each, strict=True)
        ]

    def release(self, sums: list[list[Tensor]], deviation: float, expected: float) -> None:
        """Leave the noisy mean as each tensor's gradient. `expected` is a batch's mean size, as its own is secret."""
        for parameter, *pieces in zip(self._trained, *sums, strict=True):
            noise = deviation * chance.normal(parameter.shape).to(parameter.device)
            parameter.grad = (sum(pieces, noise) / expected).float()


@torch.no_grad()
def _require_apart(model: nn.Module, example: Tensor) -> None:
    buffers, other = [buffer.clone() for buffer in model.buffers()], example.clone()
    other[0] = 3 * other[1] + 1
    outputs = []
    for x in example, other:
        with global_generators(np.random.default_rng(0), x.device.type):
            outputs.append(model.train()(x.contiguous())[1:])
    if not torch.allclose(outputs[0], outputs[1], rtol=1e-5, atol=1e-6) or not all(
        map(torch.equal, buffers, model.buffers())
    ):
        raise UserError(
            "--dp-unit record needs a model in which no row affects another. "
            "This one mixes a batch's rows, or keeps something of them in a buffer."
        )
