"""Traces a module with `torch.fx`, and refuses when the graph would not repeat what the module does."""

import copy
import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.autograd import Function

from fedco.accel.patterns import hooked

_PLUMBING = frozenset(vars(nn.Module())) - {"training", "_parameters", "_buffers", "_modules"}


class Untraceable(Exception):
    pass


class Holder(nn.Module):
    """Calls a module on one tensor, without its hooks, and takes the constants that tracing stores on its root."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, x: Tensor) -> Any:
        return self.inner.forward(x)


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def __init__(self) -> None:
        super().__init__()
        self.context = _context()

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return hooked(module) or super().is_leaf_module(module, name)

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        if _context() != self.context:
            raise Untraceable("it switches gradients or autocast")
        return super().create_node(*args, **kwargs)


def _context() -> tuple[bool, ...]:
    return torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")


def _random_state() -> tuple[Any, ...]:
    return torch.get_rng_state().numpy(), random.getstate(), np.random.get_state()  # noqa: NPY002


def _attributes(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _PLUMBING}


def _same(now: Any, before: Any) -> bool:
    if isinstance(before, dict) and isinstance(now, dict):
        return now.keys() == before.keys() and all(_same(now[key], before[key]) for key in before)
    if isinstance(before, list) and isinstance(now, list):
        return len(now) == len(before) and all(map(_same, now, before))
    return now is before


@contextmanager
def undone(root: nn.Module) -> Iterator[Callable[[], str | None]]:
    """Afterwards, restore the global generators and the modules' attributes. Yields a test for a change in either."""
    generators = _random_state()
    held = {module: _attributes(module) for module in root.modules()}
    contents = {
        module: {name: copy.copy(value) if type(value) in (list, dict) else value for name, value in values.items()}
        for module, values in held.items()
    }

    def change() -> str | None:
        if pickle.dumps(_random_state()) != pickle.dumps(generators):
            return "it draws random numbers that do not depend on its input"
        if not all(_same(_attributes(module), before) for module, before in contents.items()):
            return "it changes its own attributes"
        return None

    try:
        yield change
    finally:
        torch.set_rng_state(torch.from_numpy(generators[0]))
        random.setstate(generators[1])
        np.random.set_state(generators[2])  # noqa: NPY002
        for module, values in held.items():
            for name in _attributes(module).keys() - values.keys():
                del vars(module)[name]
            vars(module).update(values)
            for name, value in values.items():
                if type(value) in (list, dict):
                    value.clear()
                    (value.extend if type(value) is list else value.update)(contents[module][name])


@contextmanager
def _no_custom_functions() -> Iterator[None]:
    """Tracing would record such a function's forward pass, and lose its backward pass."""

    def refuse(function: type, *args: Any, **kwargs: Any) -> None:
        raise Untraceable(f"it calls the autograd function {function.__name__}")

    apply = vars(Function)["apply"]
    Function.apply = classmethod(refuse)
    try:
        yield
    finally:
        Function.apply = apply


def trace(holder: Holder) -> fx.Graph:
    """The graph of the held module in its present mode. Raises whatever stops the tracing."""
    if "forward" in vars(holder.inner):
        raise Untraceable("its forward method was replaced")
    # With autocast on, a region that turns it off shows as a change.
    cpu, gpu = torch.autocast("cpu"), torch.autocast("cuda", enabled=any(p.is_cuda for p in holder.parameters()))
    with undone(holder.inner) as change, _no_custom_functions(), torch.enable_grad(), cpu, gpu:
        graph = _Tracer().trace(holder)
        if reason := change():
            raise Untraceable(reason)
    return graph
