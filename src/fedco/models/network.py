"""Calls a stock model for the engine, and taps what a method asks to see inside it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

BatchNorm = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm
Moments = dict[str, tuple[Tensor, Tensor]]
"""By BatchNorm layer's name: the mean and the biased variance of its input over the batch, in float32."""


class Outputs(NamedTuple):
    logits: Tensor
    features: Tensor | None
    """The input of the final linear layer, where the model has one."""
    moments: Moments
    """Empty unless asked for. Gradients flow through them."""


def inference_batch(shape: Sequence[int], device: str) -> int:
    """Enough samples to hide the cost of a call and, on a CPU, few enough for a layer's output to stay in the cache."""
    return min(1024, max(8, (2**19 if device == "cuda" else 2**17) // prod(shape[1:])))


def example_of(shape: Sequence[int]) -> Tensor:
    """A batch on which to try a model. It is noise, so that machines with different rows come to one verdict."""
    x = torch.randn(4, *shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x


class Network:
    """A model on stock PyTorch. The fast path overrides `_training` and `_frozen`, and shares the model's tensors."""

    replayable = False
    """Whether a CUDA graph of one call does what any later call would."""

    def __init__(self, model: nn.Module, head: str | None, bf16: bool = False) -> None:
        """`head` names the final linear layer."""
        self.model, self.head, self.bf16 = model, head, bf16
        self.norms = {name: layer for name, layer in model.named_modules() if isinstance(layer, BatchNorm)}
        self._features: Tensor | None = None
        self._mode: bool | None = None
        if head is not None:
            model.get_submodule(head).register_forward_pre_hook(self._keep_features)

    def twin(self, model: nn.Module) -> "Network":
        """A network of this kind for another copy of the model."""
        return Network(model, self.head, self.bf16)

    def manner(self) -> tuple[bool, ...]:
        """Two networks give the same bytes only if this is equal."""
        return (self.bf16,)

    def train(self, x: Tensor, moments: bool = False) -> Outputs:
        """A forward pass in training mode, which moves BatchNorm's running statistics."""
        found: Moments = {}
        with self._context(x, training=True, bf16=self.bf16):
            return self._outputs(self._training(x, found if moments else None), found)

    def frozen(self, exact: bool = False) -> Callable[[Tensor], Outputs]:
        """The model in eval mode, good until its weights change. With `exact` it computes in float32."""
        bf16 = self.bf16 and not exact
        forward = self._frozen(bf16)

        def call(x: Tensor) -> Outputs:
            with self._context(x, training=False, bf16=bf16):
                return self._outputs(forward(x), {})

        return call

    def _training(self, x: Tensor, moments: Moments | None) -> Tensor:
        with watch_norms(self.norms, moments):
            return self.model(x.contiguous())

    def _frozen(self, bf16: bool) -> Callable[[Tensor], Tensor]:
        return lambda x: self.model(x.contiguous())

    @contextmanager
    def _context(self, x: Tensor, training: bool, bf16: bool) -> Iterator[None]:
        if self._mode != training:
            self.model.train(training)
            self._mode = training
        with torch.set_grad_enabled(training), torch.autocast(x.device.type, torch.bfloat16, enabled=bf16):
            yield

    def _keep_features(self, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self._features = inputs[0]

    def _outputs(self, logits: Tensor, moments: Moments) -> Outputs:
        features, self._features = self._features, None
        return Outputs(logits.float(), None if features is None else features.float(), moments)


@contextmanager
def watch_norms(norms: dict[str, Any], moments: Moments | None) -> Iterator[None]:
    """While stock BatchNorm layers train, record their moments, and let one value a channel pass.

    One value has no variance, so the layer then uses its running statistics and records nothing.
    """
    resting = []

    def before(name: str, layer: Any, x: Tensor) -> None:
        if not layer.training:
            return
        if x.numel() == x.shape[1]:
            resting.append(layer.eval())
        elif moments is not None:
            variance, mean = torch.var_mean(x.float(), [0, *range(2, x.ndim)], correction=0)
            moments[name] = mean, variance

    hooks = [
        layer.register_forward_pre_hook(lambda layer, inputs, name=name: before(name, layer, inputs[0]))
        for name, layer in norms.items()
    ]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
        for layer in resting:
            layer.train()
