"""Compares a rewritten network with its stock model on a few rows, and leaves no trace of having done so."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedco.accel.network import FastNetwork
from fedco.accel.tracing import undone

ROWS = 4
TOLERANCE = 0.02
"""Far above float32's error, even where BatchNorm over few values magnifies it, and far below that of a wrong graph."""
GRADIENT_TOLERANCE = 0.25
"""A deep network's float32 gradients are themselves wrong by some percent."""


class _NoDropout(TorchFunctionMode):
    """Dropout's mask follows the order of memory, which the rewrite changes."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (functional.dropout, functional.alpha_dropout, torch.dropout):
            return args[0]
        return function(*args, **kwargs or {})


@contextmanager
def _trial(network: FastNetwork, x: Tensor) -> Iterator[None]:
    """Runs the network in float32, and undoes what that did."""
    model, bf16 = network.model, network.bf16
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    network.bf16 = False
    try:
        with torch.random.fork_rng([x.device] if x.is_cuda else [], device_type="cuda"), undone(model):
            yield
    finally:
        network.bf16, network._mode = bf16, None
        for buffer, before in buffers:
            buffer.detach().copy_(before)


def _results(network: FastNetwork, x: Tensor, training: bool) -> list[Tensor]:
    with _trial(network, x), _NoDropout():
        outputs = network.train(x.clone()) if training else network.frozen()(x.clone())
        after = [buffer.detach().flatten().float() for buffer in network.model.buffers()]
        results = [outputs.logits, outputs.features, torch.cat(after) if after else None]
    return [result.detach() for result in results if result is not None]


def _gradients(network: FastNetwork, x: Tensor) -> list[Tensor]:
    trained = [parameter for parameter in network.model.parameters() if parameter.requires_grad]
    with _trial(network, x), _NoDropout():
        found = torch.autograd.grad(network.train(x.clone()).logits.sin().sum(), trained, materialize_grads=True)
    return [torch.cat([gradient.flatten() for gradient in found])]


def disagreement(network: FastNetwork, example: Tensor, gradients: bool) -> str | None:
    """What is wrong with the rewrite, in float32. Errors of the stock model itself are raised."""
    x, programs = example[:ROWS], network.programs
    trials = [(partial(_results, network, x, training), TOLERANCE) for training in (True, False)]
    if gradients:
        trials.append((partial(_gradients, network, x), GRADIENT_TOLERANCE))
    for results, tolerance in trials:
        network.programs = {}
        expected = results()
        network.programs = programs
        try:
            for ours, theirs in zip(results(), expected, strict=True):
                close = ours.shape == theirs.shape and (ours - theirs).norm() <= tolerance * theirs.norm() + 1e-6
                if not close and theirs.isfinite().all():
                    return "its results differ from stock PyTorch's"
        except Exception as error:
            return str(error).partition("\n")[0] or type(error).__name__
    return None


def replay_obstacle(network: FastNetwork, example: Tensor) -> str | None:
    """What the model does on the host, and a CUDA graph would therefore leave out."""
    if any(program.opaque for program in network.programs.values()):
        return "it has hooks"
    if any(isinstance(layer, nn.RNNBase) and layer.dropout for layer in network.model.modules()):
        return "cuDNN keeps one state for the dropout of all recurrent layers"
    trained = [parameter for parameter in network.model.parameters() if parameter.requires_grad]
    mode, generator = torch.cuda.get_sync_debug_mode(), torch.get_rng_state()
    with _trial(network, example), warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
        try:
            logits = network.train(example.clone()).logits
            torch.autograd.grad(logits, trained, torch.ones_like(logits), allow_unused=True)
            network.frozen()(example.clone())
        except RuntimeError:
            return "it waits for a value from the GPU, or sends one there"
        finally:
            torch.cuda.set_sync_debug_mode(mode)
        return None if torch.get_rng_state().equal(generator) else "it draws random numbers on the host"
