"""Recognises the nodes of a traced graph that the kernels can compute."""

import operator
from math import inf
from typing import Any

import torch
from torch import fx, nn
from torch.nn import functional

from fedco.accel.geometry import Pair
from fedco.accel.kernels.channels import CLAMP, HARD_SWISH, SILU, Activation

RELU, RELU6 = (CLAMP, 0.0, inf), (CLAMP, 0.0, 6.0)
_ACTIVATIONS: dict[Any, Activation] = {
    **dict.fromkeys([nn.ReLU, functional.relu, torch.relu, torch.relu_, "relu", "relu_"], RELU),
    **dict.fromkeys([nn.ReLU6, functional.relu6], RELU6),
    **dict.fromkeys([nn.Hardswish, functional.hardswish], (HARD_SWISH, 0.0, 0.0)),
    **dict.fromkeys([nn.SiLU, functional.silu], (SILU, 0.0, 0.0)),
}
_SHAPE_ARITHMETIC = operator.getitem, operator.floordiv
_DTYPES = dict.fromkeys(["weight", "bias", "running_mean", "running_var"], torch.float32)
_DTYPES["num_batches_tracked"] = torch.int64
_POOL_DEFAULTS = {
    "kernel_size": None,
    "stride": None,
    "padding": 0,
    "dilation": 1,
    "ceil_mode": False,
    "return_indices": False,
}


def hooked(module: nn.Module) -> bool:
    """Whether calling the module does more than its class's `forward`."""
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    return any(hooks) or "forward" in vars(module)


def _pair(value: Any) -> Any:
    return tuple(value) if isinstance(value, tuple | list) else (value, value)


def reader(node: fx.Node) -> fx.Node | None:
    """The node's only user, if it has just one."""
    return next(iter(node.users)) if len(node.users) == 1 else None


class Patterns:
    def __init__(self, root: nn.Module, graph: fx.Graph) -> None:
        self.root = root
        self.modules = dict(root.named_modules(remove_duplicate=False))
        self._kinds = {node: self._kind(node) for node in graph.nodes}

    def layer(self, node: fx.Node) -> Any:
        return self.modules[str(node.target)] if node.op == "call_module" else None

    def kind(self, node: fx.Node) -> Any:
        """The exact class, function or method name that a node calls on its first argument."""
        return self._kinds[node]

    def _kind(self, node: fx.Node) -> Any:
        if not node.args or not isinstance(node.args[0], fx.Node):
            return None
        if (layer := self.layer(node)) is not None:
            tensors = [*layer._parameters.items(), *layer._buffers.items()]
            plain = all(tensor is None or tensor.dtype == _DTYPES.get(name) for name, tensor in tensors)
            return type(layer) if plain and not hooked(layer) else None
        return node.target if node.op in ("call_function", "call_method") else None

    def is_convolution(self, node: fx.Node) -> bool:
        layer = self.layer(node)
        if self.kind(node) is not nn.Conv2d or layer.padding_mode != "zeros" or isinstance(layer.padding, str):
            return False
        return layer.groups == 1 or layer.groups == layer.in_channels == layer.out_channels

    def is_norm(self, node: fx.Node) -> bool:
        return self.kind(node) is nn.BatchNorm2d

    def is_linear(self, node: fx.Node) -> bool:
        return type(self.layer(node)) is nn.Linear and len(node.args) == len(node.all_input_nodes) == 1

    def is_sum(self, node: fx.Node) -> bool:
        nodes = [isinstance(x, fx.Node) for x in node.args] == [True, True]
        return self.kind(node) in (operator.add, torch.add, "add") and nodes and not node.kwargs

    def is_copy_for_a_view(self, node: fx.Node) -> bool:
        plain = self.kind(node) == "contiguous" and len(node.args) == 1 and not node.kwargs
        return plain and (after := reader(node)) is not None and self.kind(after) in ("view", "view_as", "reshape")

    def shuffle_after(self, node: fx.Node) -> fx.Node | None:
        """The copy that ends a shuffle of channels that `node` has joined, if nothing else reads their values."""
        options = dict(zip(("tensors", "dim"), node.args, strict=False)) | node.kwargs
        parts = options.pop("tensors", None)
        if node.target is not torch.cat or options != {"dim": 1} or not isinstance(parts, tuple | list):
            return None
        chain = [node]
        for kinds in ("view", "reshape"), ("transpose", torch.transpose), ("contiguous",):
            readers = [user for user in chain[-1].users if not self._reads_shape(user)]
            if len(readers) != 1 or self.kind(readers[0]) not in kinds or readers[0].args[0] is not chain[-1]:
                return None
            chain += readers
        # Any other call on the way might change a part in place.
        between = node.next
        while between in chain[:-1] or self._reads_shape(between) or between.target in _SHAPE_ARITHMETIC:
            between = between.next
        swapped = chain[2].args[1:] in ((1, 2), (2, 1))
        return between if between is chain[-1] and swapped and self.is_copy_for_a_view(between) else None

    def _reads_shape(self, node: fx.Node) -> bool:
        return self.kind(node) == "size" or (self.kind(node) is getattr and node.args[1:] == ("shape",))

    def activation(self, node: fx.Node) -> Activation | None:
        return _ACTIVATIONS.get(self.kind(node))

    def pool(self, node: fx.Node) -> Pair | None:
        """The window of a max-pool whose windows tile the image."""
        if self.kind(node) is nn.MaxPool2d:
            options = {name: getattr(self.layer(node), name) for name in _POOL_DEFAULTS}
        elif self.kind(node) in (functional.max_pool2d, torch.max_pool2d):
            options = _POOL_DEFAULTS | dict(zip(_POOL_DEFAULTS, node.args[1:], strict=False)) | node.kwargs
        else:
            return None
        window = _pair(options["kernel_size"])
        fixed = len(window) == 2 and all(isinstance(side, int) and 0 < side < 16 for side in window)
        tiles = _pair(options["stride"] or window) == window and not options["ceil_mode"]
        plain = (_pair(options["padding"]), _pair(options["dilation"])) == ((0, 0), (1, 1))
        return window if fixed and tiles and plain and not options["return_indices"] else None

    def pool_after(self, node: fx.Node) -> fx.Node | None:
        """The pool that a convolution can take in. A clamp keeps the order of values, so one may come between."""
        after = reader(node) if self.is_convolution(node) else None
        if after and (activation := self.activation(after)) and activation[0] == CLAMP:
            after = reader(after)
        return after if after and self.pool(after) else None

    def is_global_mean(self, node: fx.Node) -> bool:
        if self.kind(node) is nn.AdaptiveAvgPool2d:
            return _pair(self.layer(node).output_size) == (1, 1)
        return self.kind(node) is functional.adaptive_avg_pool2d and [*map(_pair, node.args[1:])] == [(1, 1)]
