"""Rewrites a traced graph onto the fused steps."""

from collections.abc import Callable
from enum import IntEnum
from functools import partial
from typing import Any

from torch import fx, nn

from fedco.accel import steps
from fedco.accel.kernels.channels import CLAMP
from fedco.accel.patterns import Patterns


class Stage(IntEnum):
    """How much of `activation(norm(raw) + residual)` a pending value holds."""

    RAW = 0
    NORMALISED = 1
    SUMMED = 2
    ACTIVATED = 3
    SUMMED_AND_ACTIVATED = 4


def _reader(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


class Rewriter:
    """Copies a graph node by node. A value stays pending only while it has one reader, which can take it in."""

    def __init__(self, root: nn.Module, state: steps.Pass, names: dict[nn.Module, str]) -> None:
        self.patterns, self.state, self.names = Patterns(root), state, names
        self.graph = fx.Graph()
        self.values: dict[fx.Node, fx.Node] = {}
        self.pending: dict[fx.Node, Stage] = {}
        self.absorbed: set[fx.Node] = set()
        self.fused: set[nn.Module] = set()
        self.called: list[nn.Module] = []

    def rewrite(self, graph: fx.Graph) -> fx.Graph:
        for node in graph.nodes:
            stage = self._fuse(node)
            if stage is not None:
                self.pending[node] = stage
                if _reader(node) is None:
                    self._tensor(node)
            elif node not in self.values:
                self._copy(node)
        return self.graph

    def _fuse(self, node: fx.Node) -> Stage | None:
        patterns = self.patterns
        source: Any = node.args[0] if node.args else None
        stage = self.pending.get(source) if isinstance(source, fx.Node) else None
        if node in self.absorbed:
            self.values[node] = self.values[source]
            return stage
        if patterns.is_convolution(node):
            taken = self._taken(source, Stage.RAW, Stage.NORMALISED, Stage.ACTIVATED)
            self._emit(node, self._convolution(node).run, taken)
            return Stage.RAW
        if patterns.is_norm(node):
            layer = patterns.layer(node)
            self.fused.add(layer)
            self._emit(
                node, steps.Normalisation(self.state, layer, self.names[layer]).run, self._taken(source, Stage.RAW)
            )
            return Stage.NORMALISED
        if patterns.is_sum(node):
            return self._sum(node)
        if patterns.is_linear(node):
            self._emit(node, partial(steps.linear, patterns.layer(node)), self._tensor(source))
            self.called.append(patterns.layer(node))
            return None
        if stage is None:
            return None
        if stage <= Stage.SUMMED and (activation := patterns.activation(node)):
            self._emit(node, lambda x: steps.activate(x, activation), self.values[source])
            return Stage.SUMMED_AND_ACTIVATED if stage == Stage.SUMMED else Stage.ACTIVATED
        if patterns.is_global_mean(node):
            self._emit(node, steps.average, self.values[source])
        return None

    def _convolution(self, node: fx.Node) -> steps.Convolution:
        patterns, reader = self.patterns, _reader(node)
        # A clamp keeps the order of values, so a pool that follows it can come first.
        clamped = reader is not None and (patterns.activation(reader) or [None])[0] == CLAMP
        pool = _reader(reader) if reader and clamped else reader
        window = patterns.pool(pool) if pool else None
        if pool and window:
            self.absorbed.add(pool)
            reader = None if clamped else _reader(pool)
        norm = patterns.layer(reader) if reader and patterns.is_norm(reader) else None
        self.fused.add(patterns.layer(node))
        return steps.Convolution(self.state, patterns.layer(node), window or (1, 1), norm)

    def _sum(self, node: fx.Node) -> Stage | None:
        first, second = node.args
        for x, other in (first, second), (second, first):
            if isinstance(x, fx.Node) and isinstance(other, fx.Node) and x is not other:
                if self.pending.get(x) in (Stage.RAW, Stage.NORMALISED):
                    self._emit(node, steps.add, self.values[x], self._tensor(other))
                    return Stage.SUMMED
        return None

    def _copy(self, node: fx.Node) -> None:
        copy = self.values[node] = self.graph.node_copy(node, self._tensor)
        copy.type = None
        if node.op == "call_module":
            self.called.append(self.patterns.layer(node))
        if copy.op == "call_method" and copy.target in ("view", "view_as"):
            # Channels-last memory cannot always be viewed in the shape that the model asks for.
            copy.target = str(copy.target).replace("view", "reshape")

    def _emit(self, node: fx.Node, step: Callable[..., Any], *inputs: fx.Node) -> None:
        def call(*values: Any) -> Any:
            return step(*values)

        self.values[node] = self.graph.call_function(call, inputs)

    def _taken(self, node: fx.Node, *stages: Stage) -> fx.Node:
        return self.values[node] if self.pending.get(node) in stages else self._tensor(node)

    def _tensor(self, node: fx.Node) -> fx.Node:
        if self.pending.pop(node, None) is not None:
            self._emit(node, steps.settle, self.values[node])
        return self.values[node]
