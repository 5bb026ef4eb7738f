"""Compares a rewritten network with its stock model on a few rows, and leaves no trace of having done so."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedco.accel.network import FastNetwork
from fedco.accel.tracing import undone

ROWS = 4
TOLERANCE = 0.02
"""Far above float32's error, even where BatchNorm over few values magnifies it, and far below that of a wrong graph."""


class _NoDropout(TorchFunctionMode):
    """Dropout's mask follows the order of memory, which the rewrite changes."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (functional.dropout, functional.alpha_dropout, torch.dropout):
            return args[0]
        return function(*args, **kwargs or {})


def _results(network: FastNetwork, x: Tensor, training: bool) -> list[Tensor]:
    model, bf16 = network.model, network.bf16
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    network.bf16 = False
    try:
        with undone(model), _NoDropout():
            outputs = network.train(x.clone()) if training else network.frozen()(x.clone())
            after = [buffer.detach().flatten().float() for buffer in model.buffers()]
        results = [outputs.logits, outputs.features, torch.cat(after) if after else None]
        return [result.detach() for result in results if result is not None]
    finally:
        network.bf16, network._mode = bf16, None
        for buffer, before in buffers:
            buffer.detach().copy_(before)


def disagreement(network: FastNetwork, example: Tensor) -> str | None:
    """What is wrong with the rewrite, in float32. Errors of the stock model itself are raised."""
    x, programs = example[:ROWS], network.programs
    for training in True, False:
        network.programs = {}
        expected = _results(network, x, training)
        network.programs = programs
        try:
            found = _results(network, x, training)
            for ours, theirs in zip(found, expected, strict=True):
                close = ours.shape == theirs.shape and (ours - theirs).norm() <= TOLERANCE * theirs.norm() + 1e-6
                if not close and theirs.isfinite().all():
                    return "its results differ from stock PyTorch's"
        except Exception as error:
            return str(error).partition("\n")[0] or type(error).__name__
    return None
