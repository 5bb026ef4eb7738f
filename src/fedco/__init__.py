"""Federated learning for data that is split unevenly among its owners."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fedco.errors import Diverged, FedcoError, RunError, UserError

if TYPE_CHECKING:
    from fedco import report as report
    from fedco.api import Comparison, Model, Result, compare, join, load, partition, reproduce, resume, run, serve

__all__ = [
    "Comparison",
    "Diverged",
    "FedcoError",
    "Model",
    "Result",
    "RunError",
    "UserError",
    "compare",
    "join",
    "load",
    "partition",
    "reproduce",
    "resume",
    "run",
    "serve",
]


def __getattr__(name: str) -> Any:
    # The API loads PyTorch, which `fedco --help` must not wait for.
    if name in __all__:
        return getattr(import_module("fedco.api"), name)
    if name == "report":
        return import_module("fedco.report")
    raise AttributeError(f"module 'fedco' has no attribute {name!r}")
