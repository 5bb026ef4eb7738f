"""Rewrites a traced graph, so that each run of nodes that the kernels can compute becomes one call."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, cast

from torch import fx, nn
from torch.nn import functional

from fedco.accel import shuffle
from fedco.accel.classifier import dropout, linear
from fedco.accel.patterns import Patterns, reader
from fedco.accel.segment import Pass, Segment


class Rewrite:
    """Copies a graph for channels-last tensors. A subclass puts its device's kernels in place of some nodes."""

    def __init__(self, root: nn.Module, traced: fx.Graph, state: Pass) -> None:
        self.graph = fx.Graph()
        self.segments: list[Segment] = []
        self.stock: list[nn.Module] = []
        """The modules that the new graph calls as they are."""
        self._patterns, self._state = Patterns(root, traced), state
        self._values: dict[fx.Node, fx.Node] = {}
        for node in traced.nodes:
            if self._patterns.kind(node) is nn.Identity:
                node.replace_all_uses_with(node.all_input_nodes[0])
                traced.erase_node(node)
        for node in traced.nodes:
            self._visit(node)

    def _visit(self, node: fx.Node) -> None:
        self._copy(node)

    def _copy(self, node: fx.Node) -> None:
        if (layer := self._patterns.layer(node)) is not None:
            self.stock.append(layer)
        copy = self._values[node] = self.graph.node_copy(node, self._values.__getitem__)
        copy.type = None
        if copy.op == "call_method" and copy.target in ("view", "view_as"):
            # Channels-last memory cannot always be viewed in the shape that the model asks for.
            copy.target = str(copy.target).replace("view", "reshape")

    def _call(self, function: Callable[..., Any], *inputs: fx.Node) -> fx.Node:
        def fused(*values: Any) -> Any:
            return function(*values)

        return self.graph.call_function(fused, tuple(self._values[node] for node in inputs))


class CpuRewrite(Rewrite):
    def __init__(self, root: nn.Module, traced: fx.Graph, state: Pass) -> None:
        self._run: list[fx.Node] = []
        self._joined: dict[fx.Node, list[fx.Node]] = {}
        """By the copy that ends a shuffle, the tensors that it is to join as well."""
        super().__init__(root, traced, state)

    def _visit(self, node: fx.Node) -> None:
        if self._joins(node):
            self._run.append(node)
            return
        self._end_run()
        layer = self._patterns.layer(node)
        if self._patterns.is_linear(node):
            self.stock.append(layer)
            self._values[node] = self._call(partial(linear, layer), *node.all_input_nodes)
        elif self._patterns.kind(node) is nn.Dropout:
            self._values[node] = self._call(
                lambda x: dropout(x, layer.p, layer.training, layer.inplace), *node.all_input_nodes
            )
        elif end := self._patterns.shuffle_after(node):
            self._joined[end] = list(cast(list[fx.Node], node.args[0] if node.args else node.kwargs["tensors"]))
            self._values[node] = self._call(shuffle.outline, *self._joined[end])
        elif node in self._joined:
            self._values[node] = self._call(shuffle.joined, *node.all_input_nodes, *self._joined[node])
        elif self._patterns.is_copy_for_a_view(node):
            self._values[node] = self._call(shuffle.contiguous, *node.all_input_nodes)
        else:
            self._copy(node)
            if node.target is functional.dropout and node.kwargs.keys() == {"p", "training", "inplace"}:
                self._values[node].target = dropout

    def _joins(self, node: fx.Node) -> bool:
        patterns, run = self._patterns, self._run
        if patterns.is_convolution(node) or patterns.is_norm(node):
            return True
        if patterns.is_sum(node):
            return any(x in run for x in node.args)
        if patterns.is_global_mean(node):
            return node.args[0] in run
        if patterns.activation(node):
            # Other readers would see an activation that works in place.
            return any(x in run and reader(x) for x in node.all_input_nodes)
        return bool(patterns.pool(node)) and any(patterns.pool_after(x) is node for x in run)

    def _end_run(self) -> None:
        if self._run:
            segment = Segment(self._run, self._patterns, self._state)
            results = self._call(segment.run, *segment.inputs)
            for index, node in enumerate(segment.outputs):
                self._values[node] = self.graph.call_function(operator.getitem, (results, index))
            self.segments.append(segment)
            self._run = []
