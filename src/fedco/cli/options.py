"""The flags that describe a run, shared by every command that takes one."""

import inspect
import tomllib
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from fedco.errors import UserError

# Flags are read as text and checked by the configuration, so that a mistake has one message wherever it is made.
FLAGS = {
    "data": ("NAME|PATH", "Image folders, a table, an .npz, or a name such as cifar10. Default: sample"),
    "label": ("COLUMN", "Of a table: the class to predict"),
    "site": ("COLUMN", "Of a table: each row's owner. Sites are then the clients"),
    "group": ("COLUMN", "Of a table: rows that are never parted into training and test, as one patient's"),
    "image_size": ("PIXELS", "The side of the square that the model takes. Default: suits the images"),
    "partition": ("NAME", "dirichlet (default), iid, classes, quantity or natural"),
    "clients": ("N", "Number of clients. Default: 10"),
    "alpha": ("A", "Dirichlet concentration; lower is more skewed. Default: 0.5"),
    "per_round": ("K", "Clients in each round. Default: all"),
    "validation": ("FRACTION", "Training rows to hold out for choosing settings. Default: 0"),
    "augment": ("NAME", "none, crop, crop-flip or autoaugment. Default: crop for image folders, else none"),
    "model": (
        "NAME|FILE.py:FUNCTION",
        "cnn, linear, mlp, mobilenetv2, resnet18, timm/NAME, torchvision/NAME or your own",
    ),
    "method": ("NAME[+NAME...]", "See `fedco methods`. Default: fedco"),
    "rounds": ("R", "Default: 15, or what suits your own data"),
    "epochs": ("E", "Local epochs a round. Default: 2"),
    "batch_size": ("B", "Default: 64, or what suits your own data"),
    "optimizer": ("NAME", "sgd (default) or adamw"),
    "lr": ("X", "Local learning rate. Default: 0.01, or 0.001 for adamw"),
    "momentum": ("X", "Default: 0.9"),
    "weight_decay": ("X", "Default: 1e-5"),
    "robust": ("RULE", "median, trimmed-mean or multi-krum, against faulty clients"),
    "tolerate": ("COUNT", "The faulty clients that the rule allows for. Default: a fifth of a round's"),
    "faulty": ("COUNT:KIND", "Simulate sign-flip, noise, label-flip or inflated-weight"),
    "dp_epsilon": ("X", "Differential privacy, with this ε for the whole run"),
    "dp_delta": ("X", "Default: 1e-5"),
    "dp_unit": ("NAME", "What it protects: client (default) or record"),
    "compress": ("NAME", "int8 or top-k, for smaller uploads"),
    "eval_every": ("N", "Rounds between evaluations; 0 for the last alone. Default: 1"),
    "seed": ("S", "Default: 0"),
    "device": ("NAME", "auto (default), cpu or cuda"),
    "precision": ("NAME", "auto (default), fp32 or bf16"),
    "workers": ("W", "Clients that train at once. Default: one a core"),
    "executor": ("NAME", "local (default) or ray"),
    "ray_address": ("HOST:PORT", "Of a Ray cluster, or auto. Default: RAY_ADDRESS, or else one on this machine"),
}
SWITCHES = {
    "freeze": "Train only the last layer of a pretrained model",
    "alone": "Also train each client alone, to compare. Default: for the sites of a table or of image folders",
    "secure_sum": "At real sites, let the coordinator learn only sums",
    "tensorboard": "Log the rounds in DIR/tensorboard",
}
Command = Callable[..., None]
ConfigFile = Annotated[Path | None, typer.Argument(metavar="CONFIG.toml", help="Settings, over which flags win")]


def run_flags(*only: str, without: tuple[str, ...] = ()) -> Callable[[Command], Command]:
    """Give a command the flags of a run, or `only` these. It gets those that were given as the dict `settings`."""
    added: dict[str, Any] = {
        name: Annotated[str | None, typer.Option(f"--{name.replace('_', '-')}", metavar=metavar, help=text)]
        for name, (metavar, text) in FLAGS.items()
        if (name in only or not only) and name not in without
    }
    for name, text in SWITCHES.items():
        if name in only or not only:
            flag = name.replace("_", "-")
            added[name] = Annotated[bool | None, typer.Option(f"--{flag}/--no-{flag}", help=text, show_default=False)]
    if "set" in only or not only:
        option = typer.Option("--set", metavar="SECTION.KEY=VALUE", help="Any setting. May be repeated")
        added["assignments"] = Annotated[list[str] | None, option]

    def decorate(command: Command) -> Command:
        @wraps(command)
        def parsed(**values: Any) -> None:
            assignments = dict(map(assignment, values.pop("assignments", None) or []))
            flags = {name: value for name in added if (value := values.pop(name, None)) is not None}
            command(**values, settings=flags | {key: typed(value) for key, value in assignments.items()})

        own = [parameter for name, parameter in inspect.signature(command).parameters.items() if name != "settings"]
        more = [
            inspect.Parameter(n, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=a) for n, a in added.items()
        ]
        parsed.__signature__ = inspect.Signature([*own, *more])  # type: ignore[attr-defined]
        parsed.__annotations__ = {parameter.name: parameter.annotation for parameter in [*own, *more]}
        return parsed

    return decorate


def assignment(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    key = key.strip().lower().replace("-", "_")
    if not equals or not key:
        raise UserError(f"{text!r} is not of the form KEY=VALUE, as in engine.fast=false.")
    if key in ("config", "out", "progress", "report"):
        raise UserError(f"{key} is no setting of a run.")
    return key, value.strip()


def typed(text: str) -> Any:
    """A value as TOML reads it, and otherwise the text itself."""
    with suppress(tomllib.TOMLDecodeError):
        return tomllib.loads(f"value = {text}")["value"]
    return text
