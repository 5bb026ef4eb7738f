"""Rewrites a traced graph, so that a training BatchNorm and the clamp after it are one call of the Triton kernels."""

from functools import partial
from math import inf
from typing import Any

import torch
from torch import Tensor, fx
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from fedco.accel.gpu import kernels
from fedco.accel.kernels.channels import CLAMP
from fedco.accel.patterns import reader
from fedco.accel.rewrite import Rewrite
from fedco.accel.segment import Pass, pixels
from fedco.models.network import watch_norms

UNBOUNDED = (-inf, inf)
MOST_ELEMENTS = 2**30
"""The kernels' offsets have 32 bits."""


class GpuRewrite(Rewrite):
    def _visit(self, node: fx.Node) -> None:
        patterns = self._patterns
        if node in self._values:
            return
        layer = patterns.layer(node)
        if not (patterns.is_norm(node) and _is_usual(layer)):
            self._copy(node)
            return
        last, bounds = node, UNBOUNDED
        if (after := reader(node)) and (activation := patterns.activation(after)) and activation[0] == CLAMP:
            last, bounds = after, activation[1:]
        self._values[last] = self._call(partial(_norm, layer, bounds, self._state), *node.all_input_nodes)


def _is_usual(layer: Any) -> bool:
    tensors = layer.weight, layer.bias, layer.running_mean, layer.running_var, layer.num_batches_tracked
    whole = all(tensor is not None for tensor in tensors)
    return whole and layer.training and layer.track_running_stats and layer.momentum is not None


def _norm(layer: Any, bounds: tuple[float, float], state: Pass, x: Tensor) -> Tensor:
    name = state.names[layer]
    if x.ndim != 4 or not x.shape[1] == layer.num_features < x.numel() <= MOST_ELEMENTS:
        with watch_norms({name: layer}, state.moments):
            return torch.nn.functional.hardtanh(layer(x), *bounds)
    y, mean, variance = _Norm.apply(pixels(x, x.dtype), layer.weight, layer.bias, layer, bounds)
    if state.moments is not None:
        state.moments[name] = mean, variance
    return y


def _launch(x: Tensor) -> tuple[tuple[int, int], Tensor, tuple[int, int]]:
    """The grid, room for its parts' sums, and x's rows and width."""
    width = x.shape[1]
    rows = x.numel() // width
    parts = min(kernels.PARTS.value, -(-rows // (4 * kernels.ROWS.value)))
    sums = x.new_empty((parts, 2, width), dtype=torch.float32)
    return (parts, -(-width // kernels.CHANNELS.value)), sums, (rows, width)


class _Norm(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, layer: Any, bounds: tuple[float, float]) -> Any:
        grid, sums, size = _launch(x)
        y, mean, variance = torch.empty_like(x), torch.empty_like(weight), torch.empty_like(weight)
        running = layer.running_mean, layer.running_var, layer.num_batches_tracked
        rates = float(layer.eps), float(layer.momentum)
        kernels.measure[grid](x, sums, *size)
        kernels.normalise[grid](x, y, sums, weight, bias, mean, variance, *running, *size, *rates, *bounds)
        ctx.save_for_backward(x, weight, bias, mean, variance)
        ctx.set_materialize_grads(False)
        ctx.constants = rates[0], *bounds
        return y, mean, variance

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor | None, *dmoments: Tensor | None) -> Any:
        x, *layer = ctx.saved_tensors
        grid, sums, size = _launch(x)
        dy = torch.zeros_like(x) if dy is None else pixels(dy, x.dtype)
        dx, dweight, dbias = (torch.empty_like(tensor) for tensor in (x, *layer[:2]))
        dense = [None if moment is None else moment.contiguous() for moment in dmoments]
        kernels.measure_gradient[grid](x, dy, sums, *layer, *size, *ctx.constants)
        kernels.spread_gradient[grid](x, dy, dx, sums, *layer, dweight, dbias, *dense, *size, *ctx.constants)
        return dx, dweight, dbias, None, None
