"""The fast path: a stock model, rewritten onto fused CPU kernels."""

from collections.abc import Callable

from torch import Tensor, nn

from fedco.models.network import Network


def accelerate(model: nn.Module, head: str | None, example: Tensor, bf16: bool, note: Callable[[str], None]) -> Network:
    """The fastest network that computes what `model` does on batches like `example`."""
    return Network(model, head, bf16)
