"""The names of parts and of their combinations, and how a method's text becomes parts."""

import re
from collections.abc import Callable, Mapping, Sequence
from difflib import get_close_matches
from typing import Any, NamedTuple

from fedco import userfile
from fedco.config import Config, validate
from fedco.errors import UserError, unknown
from fedco.methods.aca import ACA
from fedco.methods.discriminant import Discriminant
from fedco.methods.fedavg import FedAvg, FedAvgM, ServerMomentum
from fedco.methods.fedbn import FedBN
from fedco.methods.feddecorr import FedDecorr
from fedco.methods.fedexp import FedExP
from fedco.methods.fedlc import FedLC
from fedco.methods.fednova import FedNova
from fedco.methods.fedntd import FedNTD
from fedco.methods.fedopt import FedAdagrad, FedAdam, FedYogi
from fedco.methods.fedproc import FedProc
from fedco.methods.fedprox import FedProx
from fedco.methods.fedrs import FedRS
from fedco.methods.fedvls import FedVLS
from fedco.methods.fesa import FeSA
from fedco.methods.lasa import LASA, Prior
from fedco.methods.method import Method
from fedco.methods.moon import MOON
from fedco.methods.part import HOOKS, Part
from fedco.methods.polish import Polish
from fedco.methods.pooledbn import PooledBN
from fedco.methods.references import Central, Local
from fedco.methods.scaffold import Scaffold

_CLASSES: list[type[Part]] = [
    *(LASA, FeSA, ACA),
    *(Prior, ServerMomentum, PooledBN, Discriminant, Polish),
    *(FedAvg, FedAvgM, FedAdam, FedYogi, FedAdagrad, FedNova, FedExP),
    *(FedProx, Scaffold, FedLC, FedRS, FedVLS, FedProc, MOON, FedDecorr, FedNTD, FedBN),
    *(Central, Local),
]
PARTS = {kind.name: kind for kind in _CLASSES}

COMBINATIONS: dict[str, dict[str, dict[str, Any]]] = {
    "fedco": {"lasa": {}, "fesa": {}, "aca": {}},
    "fedco-printed": {"lasa": {"form": "printed"}, "fesa": {}, "aca": {"form": "printed"}},
    "fedco-plus": {"prior": {}, "servermomentum": {}, "pooledbn": {}, "discriminant": {}, "polish": {}},
}
"""Each combination's parts, with the settings that its name fixes."""

MethodSource = str | Part | type[Part] | Sequence[str | Part | type[Part]]

_LACKS = {
    "moments": "BatchNorm layers that train their running statistics, and the model has none",
    "batchnorm": "BatchNorm layers, and the model has none",
    "features": "a model that ends in a linear layer, and this one does not",
    "sgd": "--optimizer sgd, from whose steps its equation is derived",
}


class Choice(NamedTuple):
    """A part that a method names."""

    kind: type[Part]
    fixed: Mapping[str, Any]
    combination: str | None = None


def canonical(method: str) -> str:
    """The method as a configuration records it."""
    return "+".join(
        userfile.absolute(name) if userfile.is_reference(name) else name.lower().replace("_", "-")
        for name in names(method)
    )


def loaded(source: MethodSource) -> list[Any]:
    """The same method, with each FILE.py:CLASS replaced by the class."""
    found = _pieces(source)
    return [userfile.load(one) if isinstance(one, str) and userfile.is_reference(one) else one for one in found]


def choices(source: MethodSource) -> list[Choice]:
    found = [choice for piece in _pieces(source) for choice in _expand(piece)]
    chosen = [choice.kind.name for choice in found]
    if twice := [name for name in chosen if chosen.count(name) > 1]:
        raise UserError(f"The method has {twice[0]} twice. Name each part once; `fedco methods` shows what names hold.")
    return found


def sections(source: MethodSource) -> dict[str, type[Part]]:
    """The parts whose settings a configuration with this method may hold."""
    return PARTS | {choice.kind.name: choice.kind for choice in choices(source)}


def assemble(
    source: MethodSource, config: Config, offered: set[str], note: Callable[[str], None]
) -> tuple[Method, dict[str, dict[str, Any]]]:
    """The method for a model that meets the needs in `offered`, and its settings as a configuration records them."""
    parts, recorded = [], {}
    chosen = choices(source)
    for kind, fixed, combination in chosen:
        if lacking := [_LACKS[need] for need in kind.needs if need not in offered]:
            if combination is None:
                raise UserError(f"{kind.name} needs {lacking[0]}.")
            note(f"{combination} runs without {kind.name}, which needs {lacking[0]}.")
            continue
        given = config.parts.get(kind.name, {})
        part = validate(kind, {**given, **fixed} or (kind.if_trained if "trained" in offered else {}), kind.name)
        for key in [key for key in fixed if given.get(key, fixed[key]) != fixed[key]]:
            note(f"{kind.name}.{key} is {fixed[key]!r}, which the method fixes.")
        parts.append(part)
        # A value that the name fixes is left out, or it would follow the file to another method.
        if settings := part.model_dump(exclude=set(fixed) if combination else None, exclude_none=True):
            recorded[kind.name] = settings
    for name in sorted(config.parts.keys() - {choice.kind.name for choice in chosen}):
        note(f"The settings of {name} are not used, since it is no part of this method.")
    return Method(parts), recorded


def _pieces(source: MethodSource) -> list[Any]:
    items = source if isinstance(source, list | tuple) else [source]
    return [piece for item in items for piece in (names(canonical(item)) if isinstance(item, str) else [item])]


def names(method: str) -> list[str]:
    # A path may hold a plus sign itself, and ends where the class's name does.
    return [name.strip() for name in re.findall(r"(?:^|\+)(\s*[/~.].*?\.py:\w+\s*|[^+]*)", method)]


def _expand(name: object) -> list[Choice]:
    if isinstance(name, str):
        if name in COMBINATIONS:
            return [Choice(PARTS[part], fixed, name) for part, fixed in COMBINATIONS[name].items()]
        if name in PARTS:
            return [Choice(PARTS[name], {})]
        if not userfile.is_reference(name):
            raise UserError(unknown("method", name, [*COMBINATIONS, *PARTS]))
    part = userfile.load(name) if isinstance(name, str) else name
    kind = type(part) if isinstance(part, Part) else part
    if not (isinstance(kind, type) and issubclass(kind, Part)):
        raise UserError(f"{name} is no part of a method: a part is a subclass of fedco.methods.Part.")
    if PARTS.get(kind.name, kind) is not kind or kind.name in Config.model_fields:
        raise UserError(f"The name {kind.name} is taken. Give the class {kind.__name__} another name.")
    if strange := set(kind.needs) - _LACKS.keys():
        raise UserError(f"{kind.name}.needs must be a tuple of: {', '.join(_LACKS)}. It has {sorted(strange)[0]!r}.")
    if kind.name not in PARTS:
        _check_hooks(kind)
    return [Choice(kind, part.model_dump(exclude_unset=True) if isinstance(part, Part) else {})]


def _check_hooks(kind: type[Part]) -> None:
    """A misspelt hook would never be called, and FedAvg would run under the part's name."""
    for name, value in vars(kind).items():
        if callable(value) and name[0] != "_" and name not in HOOKS and get_close_matches(name, HOOKS, cutoff=0.8):
            raise UserError(f"In {kind.__name__}: {unknown('hook', name, HOOKS)} A helper's name starts with _.")
    if not any(map(kind.fills, HOOKS)):
        raise UserError(f"{kind.__name__} fills no hook, so it would do nothing. The hooks are: {', '.join(HOOKS)}.")
