"""The fast path: a stock model, rewritten onto fused CPU kernels."""

from collections.abc import Callable

from torch import Tensor, nn

from fedco.accel.check import disagreement
from fedco.accel.network import FastNetwork, can_gain
from fedco.models.network import Network


def accelerate(model: nn.Module, head: str | None, example: Tensor, bf16: bool, note: Callable[[str], None]) -> Network:
    """The fastest network that computes what `model` does on batches like `example`."""
    if not example.is_cpu or not can_gain(model):
        return Network(model, head, bf16)
    network = FastNetwork(model, head, bf16)
    obstacle = network.programs[True].obstacle or network.programs[False].obstacle
    if problem := disagreement(network, example):
        note(f"The model runs on stock PyTorch, because the fast path failed its check: {problem}")
        network.programs = {}
    elif obstacle:
        note(f"Only parts of the model can use the fast path: {obstacle}")
    return network
