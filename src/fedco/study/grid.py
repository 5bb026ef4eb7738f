"""From what the user asks for to methods × seeds × points, and the configuration of each."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from numbers import Real
from operator import attrgetter
from os import PathLike
from typing import Any

from pydantic import Field

from fedco import userfile
from fedco.config import FROM_PYTHON, Config, Settings, merge, setting_names, validate
from fedco.engine.job import configure
from fedco.engine.machine import Room
from fedco.errors import UserError, unknown
from fedco.methods import registry
from fedco.methods.registry import MethodSource
from fedco.study.results import Plan, Point, spell

SEEDS = 3
MAX_CELLS = 100_000
_NOT_SWEPT = {"seed": "Use --seeds N.", "method": "Use --methods."}
_NOT_SWEPT |= dict.fromkeys(("workers", "executor", "ray_address"), "It changes no result.")

Methods = str | Iterable[MethodSource] | Mapping[str, MethodSource]


class Options(Settings):
    """The numbers that a comparison has and a run has not. `None` keeps what the folder has."""

    seeds: int | None = Field(None, ge=1, le=1000)
    target: float | None = Field(None, gt=0, le=1)
    tune: int | None = Field(None, ge=0, le=1000)


@dataclass(frozen=True)
class Request:
    methods: Methods | None
    """Without any, the folder's own methods and settings hold."""
    layers: Sequence[Mapping[str, Any]]
    """Settings, of which later ones win. The data and the model may be objects."""
    sweep: Mapping[str, Any] = field(default_factory=dict)
    baseline: str | None = None
    options: Options = field(default_factory=Options)


@dataclass(frozen=True)
class Grid:
    """A plan, with the Python objects that its file cannot hold."""

    plan: Plan
    methods: dict[str, MethodSource]
    objects: dict[str, Any]
    workers: int | None
    cluster: Room | None = None

    def points(self) -> list[Point]:
        return [dict(zip(self.plan.sweep, values, strict=True)) for values in product(*self.plan.sweep.values())]

    def parts(self, method: str) -> dict[str, registry.Choice]:
        return {choice.kind.name: choice for choice in registry.choices(self.methods[method])}

    def configure(self, method: str, seed: int, changes: Mapping[str, Any]) -> tuple[Config, dict[str, Any]]:
        foreign = {part for other in self.methods for part in self.parts(other)} - self.parts(method).keys()
        settings = self.plan.settings | dict(changes)
        own = {key: value for key, value in settings.items() if "." not in key or key.partition(".")[0] not in foreign}
        # Threads can change a result's last bits, so they follow neither the workers nor the number of cells.
        fixed = {"method": self.methods[method], "seed": seed, "workers": self.workers}
        return configure({"engine.threads": 1, "alone": False}, own, self.objects | fixed)


def lay_out(request: Request, before: Plan | None) -> Grid:
    """The grid of the request, joined to that of the plan `before`. It has no cells yet."""
    settings, objects = _merge([before.settings if before and request.methods is None else {}, *request.layers])
    settings.pop("method", None)  # a run's config.toml names one
    sweep = _sweep(request.sweep, settings, before)
    machine = validate(Config, {key: settings.pop(key) for key in ("seed", "workers") if key in settings})
    methods = _methods(request.methods, before)
    options = request.options
    # A folder keeps its seeds, unless more are asked for or the count is to begin at a new one.
    keep = before and ("seed" not in machine.model_fields_set or machine.seed in before.seeds)
    count = options.seeds or (0 if keep else SEEDS)
    plan = Plan(
        methods={name: source if isinstance(source, str) else FROM_PYTHON for name, source in methods.items()},
        seeds=list(dict.fromkeys([*(before.seeds if before else []), *range(machine.seed, machine.seed + count)])),
        sweep=sweep,
        settings={key: value for key, value in settings.items() if key not in sweep},
        baseline=_baseline(request.baseline or (before.baseline if before else None), list(methods)),
        target=options.target or (before.target if before else None),
        tune=options.tune if options.tune is not None else before.tune if before else 0,
    )
    grid = Grid(plan, methods, objects, machine.workers)
    _normalise(grid)
    return grid


def flatten(config: Config) -> dict[str, Any]:
    """The settings of a run other than its parts', with dotted keys."""
    return {key: attrgetter(key)(config) for key in setting_names(Config)}


def _merge(layers: list[Mapping[str, Any]]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings with dotted keys, and the data and the model if they are objects."""
    given = {key: layer[key] for layer in layers for key in ("data", "model") if layer.get(key) is not None}
    objects = {key: value for key, value in given.items() if not isinstance(value, str | Real | PathLike)}
    plain = [{key: FROM_PYTHON if key in objects else value for key, value in layer.items()} for layer in layers]
    return merge(*plain) | dict.fromkeys(objects, FROM_PYTHON), objects


def _sweep(asked: Mapping[str, Any], settings: dict[str, Any], before: Plan | None) -> dict[str, list[Any]]:
    """Values from three places: the sweep itself, lists of numbers among the settings, and the folder."""
    sweep = {key: values for key, value in settings.items() if (values := _numbers(value))}
    for key, values in merge(asked).items():
        listed = isinstance(values, Iterable) and not isinstance(values, str)
        sweep[key] = list(values) if listed else _numbers(values) or [values]
    for key, values in sweep.items():
        if key in _NOT_SWEPT:
            raise UserError(f"{key} cannot be swept. {_NOT_SWEPT[key]}")
        if not values or not all(isinstance(value, str | Real | PathLike) for value in values):
            raise UserError(f"A sweep needs numbers or names, as in --sweep alpha=0.05,0.5. {key} has something else.")
    earlier = before.sweep if before else {}
    for key in earlier:
        sweep[key] = [*earlier[key], *sweep.get(key, [settings[key]] if key in settings else [])]
    return {key: sweep[key] for key in earlier | sweep}


def _numbers(value: object) -> list[Any] | None:
    """The values of a setting that was given several numbers, as text or as a list."""
    if isinstance(value, str) and "," in value:
        with suppress(ValueError):
            pieces = [piece.strip() for piece in value.split(",")]
            list(map(float, pieces))
            return pieces
    if isinstance(value, list | tuple | range) and all(isinstance(item, Real) for item in value):
        return list(value)
    return None


def _methods(asked: Methods | None, before: Plan | None) -> dict[str, MethodSource]:
    found: dict[str, MethodSource] = {}
    if isinstance(asked, str):
        asked = [name for name in asked.split(",") if name.strip()]
    pairs = asked.items() if isinstance(asked, Mapping) else [(None, source) for source in asked or []]
    for given, source in pairs:
        if isinstance(source, list | tuple) and all(isinstance(name, str) for name in source):
            source = "+".join(source)
        source = registry.canonical(source) if isinstance(source, str) else source
        name = _name(source) if given is None else str(given)
        if found.setdefault(name, source) != source:
            raise UserError(f"Two methods are called {name}. Rename a class, or from Python pass a dict of names.")
    found = (before.methods if before else {}) | found
    if missing := [name for name, source in found.items() if source == FROM_PYTHON]:
        raise UserError(f"The method {missing[0]} was a Python object. Pass it again, from Python, in methods=...")
    if not found:
        raise UserError("Name the methods to compare, as in --methods fedavg,fedco. `fedco methods` lists them.")
    return found


def _name(source: MethodSource) -> str:
    if isinstance(source, list | tuple):
        return "+".join(map(_name, source))
    choices = registry.choices(source)
    if isinstance(source, str) and not userfile.is_reference(source):
        return source
    names = [
        choice.combination or choice.kind.name + (f"({spell(dict(choice.fixed))})" if choice.fixed else "")
        for choice in choices
    ]
    return "+".join(dict.fromkeys(names))


def _baseline(asked: str | None, names: list[str]) -> str:
    if asked is None:
        return "fedavg" if "fedavg" in names else names[0]
    for name in (asked, re.sub(r"\s", "", asked).lower().replace("_", "-")):
        if name in names:
            return name
    raise UserError(f"The baseline must be one of the methods. {unknown('method', asked, names)}")


def _normalise(grid: Grid) -> None:
    """Spell each value as its setting's type has it, so that "0.50" and 0.5 are one point."""
    plan = grid.plan
    owners = {part: method for method in grid.methods for part in grid.parts(method)}
    first = {key: values[0] for key, values in plan.sweep.items()}

    def normal(key: str, value: Any) -> Any:
        section, _, name = key.partition(".")
        method = owners.get(section, plan.baseline)
        config, _ = grid.configure(method, plan.seeds[-1], first | {key: value})
        if section in config.parts:
            kind = registry.sections(grid.methods[method])[section]
            return validate(kind, config.parts[section], section).model_dump(mode="json")[name]
        return flatten(config)[key]

    if unused := [key for key in plan.sweep if key.partition(".")[0] in registry.PARTS.keys() - owners.keys()]:
        raise UserError(f"{unused[0]} is swept, and none of the methods has that part.")
    plan.sweep = {key: list(dict.fromkeys(normal(key, value) for value in plan.sweep[key])) for key in plan.sweep}
    plan.settings = {key: normal(key, value) for key, value in plan.settings.items()}
    cells = len(plan.methods) * (len(plan.seeds) + plan.tune)
    for values in plan.sweep.values():
        cells *= len(values)
    if cells > MAX_CELLS:
        raise UserError(f"This comparison has {cells:,} runs, and the most is {MAX_CELLS:,}. Sweep fewer values.")
