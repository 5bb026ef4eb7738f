"""The fast path: a stock model, rewritten onto fused kernels."""

from collections.abc import Callable
from importlib.util import find_spec

from torch import Tensor, nn

from fedco.accel.check import disagreement, replay_obstacle
from fedco.accel.kernels.simd import HAS_BF16
from fedco.accel.network import FastNetwork, can_gain
from fedco.accel.rewrite import Rewrite
from fedco.models.network import Network


def accelerate(model: nn.Module, head: str | None, example: Tensor, bf16: bool, note: Callable[[str], None]) -> Network:
    """The fastest network that computes what `model` does on batches like `example`."""
    if example.is_cuda:
        network = FastNetwork(model, head, bf16, _gpu_rewrite())
    elif can_gain(model):
        # Without the processor's support, bfloat16 would only be slower.
        network = FastNetwork(model, head, bf16 and HAS_BF16)
    else:
        return Network(model, head, bf16)
    obstacle = network.programs[True].obstacle or network.programs[False].obstacle
    # A GPU's kernels are built by a compiler and for a card that the tests may never have met.
    if problem := disagreement(network, example, gradients=example.is_cuda):
        note(f"The model runs on stock PyTorch, because the fast path failed its check: {problem}")
        network.programs = {}
    elif example.is_cuda and (problem := obstacle or replay_obstacle(network, example)):
        note(f"Clients train one at a time, since the model's step cannot be replayed: {problem}")
    elif obstacle:
        note(f"Only parts of the model can use the fast path: {obstacle}")
    network.replayable = example.is_cuda and not problem
    return network


def _gpu_rewrite() -> type[Rewrite]:
    if not find_spec("triton"):
        return Rewrite
    from fedco.accel.gpu.norm import GpuRewrite

    return GpuRewrite
