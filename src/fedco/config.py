"""One validated description of a run. TOML, flags and Python all build it, with the same names."""

import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import tomli_w
from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator

from fedco.errors import UserError, unknown

MAX_CLIENTS = 1_000_000
MAX_SITES = 200
MAX_CONFIG_BYTES = 1 << 20
FAULTS = ("sign-flip", "noise", "label-flip", "inflated-weight")
DELTA = 1e-5
FROM_PYTHON = "<python>"
"""Stands for data or a model that was passed as an object, which a file cannot record."""
AT_SITES = "<sites>"
"""Stands for the data of a real federation, which no one machine has."""
PLACEMENT = ("workers", "device", "executor", "ray_address", "deadline", "quorum")
"""Settings that say where a run takes place, and may change while it lasts."""


class Settings(BaseModel):
    """A group of settings that refuses unknown keys and cannot change."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _as_typed(cls, value: Any, info: ValidationInfo) -> Any:
        annotation = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and annotation is not bool:
            raise ValueError("true and false are not values of this setting")
        if isinstance(value, str) and _choices(annotation):
            return value.strip().lower()
        return value


def _choices(annotation: Any) -> tuple[str, ...]:
    found = (get_args(one) for one in (annotation, *get_args(annotation)) if get_origin(one) is Literal)
    return next(found, ())


class SplitSettings(Settings):
    min_samples: int = Field(10, ge=1, description="Fewest rows of a client under dirichlet and quantity")
    classes: int = Field(2, ge=1, description="Classes that a client holds under the classes partition")
    feature_skew: float = Field(0.0, ge=0, le=10, description="How far clients differ in colour, contrast and noise")


class TableSettings(Settings):
    """Columns are named as in "age,sex"."""

    drop: str = Field("", description="Columns to leave out")
    keep: str = Field("", description="Columns to use though they look like an identifier or a copy of the label")
    categorical: str = Field("", description="Columns whose numbers stand for categories")
    decimal: Literal["auto", "point", "comma"] = Field("auto", description="The decimal mark of cells such as 1,234")


class EngineSettings(Settings):
    fast: bool = Field(True, description="Rewrite the model onto fused kernels, and replay its step on a GPU")
    threads: int | None = Field(None, ge=1, le=1024, description="Threads for each client")


class ProtectSettings(Settings):
    clip: float = Field(1.0, gt=0, description="The bound on a row's gradient, or the first bound on a client's update")
    keep: float = Field(0.22, gt=0, le=1, description="The share of an update's numbers that top-k sends")


class Config(Settings):
    """A run. It works out what is `None`, suits to its data what is not set, and records both in `config.toml`."""

    data: str = Field("sample", min_length=1)
    label: str | None = Field(None, min_length=1)
    site: str | None = Field(None, min_length=1)
    group: str | None = Field(None, min_length=1)
    folders: Literal["auto", "class", "site/class"] = "auto"
    image_size: int | None = Field(None, ge=1, le=4096)
    model: str | None = None
    freeze: bool = False
    projection: int = Field(0, ge=0, le=65536)
    method: str = "fedco"
    partition: Literal["dirichlet", "iid", "classes", "quantity", "natural"] = "dirichlet"
    clients: int | None = Field(None, ge=1, le=MAX_CLIENTS)
    alpha: float = Field(0.5, gt=0)
    per_round: int | None = Field(None, ge=1)
    rounds: int = Field(15, ge=1, le=1_000_000)
    epochs: int = Field(2, ge=1)
    batch_size: int = Field(64, ge=1)
    optimizer: Literal["sgd", "adamw"] = "sgd"
    lr: float | None = Field(None, gt=0)
    momentum: float = Field(0.9, ge=0, lt=1)
    weight_decay: float = Field(1e-5, ge=0)
    validation: float = Field(0.0, ge=0, lt=1)
    augment: Literal["none", "crop", "crop-flip", "autoaugment"] = "none"
    robust: Literal["none", "median", "trimmed-mean", "multi-krum"] = "none"
    tolerate: int | None = Field(None, ge=0)
    faulty: str = "none"
    dp_epsilon: float | None = Field(None, ge=0.1, le=1000)
    dp_delta: float | None = Field(None, ge=1e-12, lt=1)
    dp_unit: Literal["client", "record"] | None = None
    secure_sum: bool = False
    compress: Literal["none", "int8", "top-k"] = "none"
    eval_every: int = Field(1, ge=0)
    alone: bool = False
    tensorboard: bool = False
    seed: int = Field(0, ge=0, lt=2**63)
    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    workers: int | None = Field(None, ge=1, le=1024)
    executor: Literal["local", "ray"] = "local"
    ray_address: str | None = Field(None, min_length=1)
    deadline: float | None = Field(None, gt=0, le=30 * 86400)
    quorum: int | None = Field(None, ge=1)
    disjoint_classes: bool = False
    split: SplitSettings = SplitSettings()
    table: TableSettings = TableSettings()
    protect: ProtectSettings = ProtectSettings()
    engine: EngineSettings = EngineSettings()
    parts: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """The sections named after a method's parts. Each part validates its own."""

    @field_validator("faulty")
    @classmethod
    def _count_and_kind(cls, value: str) -> str:
        value = "".join(value.lower().replace("_", "-").split())
        if not re.fullmatch(rf"none|[0-9]{{1,7}}:({'|'.join(FAULTS)})", value):
            raise ValueError(f"it must be COUNT:KIND, where KIND is one of {', '.join(FAULTS)}")
        return value

    @property
    def fault(self) -> tuple[int, str]:
        count, _, kind = self.faulty.rpartition(":")
        return int(count or 0), kind

    @property
    def private(self) -> str | None:
        """What differential privacy protects, if it is on."""
        return (self.dp_unit or "client") if self.dp_epsilon else None

    @property
    def hides_clients(self) -> bool:
        """Whether the server is to report nothing of any one client."""
        return self.secure_sum or bool(self.private)

    def to_toml(self) -> str:
        # "All clients" is left unsaid, so that it still holds when the file is used with more clients.
        unsaid = {"parts", "per_round"} if self.per_round == self.clients else {"parts"}
        return tomli_w.dumps(self.model_dump(exclude_none=True, exclude=unsaid) | self.parts)


def validate[S: Settings](kind: type[S], values: Mapping[str, Any], section: str = "", others: Iterable[str] = ()) -> S:
    """Build `kind`, or raise one line for each mistake. `others` are more names to suggest."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        lines = [_explain(kind, problem, section, others) for problem in error.errors()]
        raise UserError("\n".join(lines)) from None


def setting_names(kind: type[Settings], section: str = "") -> list[str]:
    """Every key of `kind` as `--set` spells it."""
    prefix = f"{section}." if section else ""
    names = []
    for name, field in kind.model_fields.items():
        if isinstance(field.default, Settings):
            names += setting_names(type(field.default), name)
        elif name != "parts":
            names.append(prefix + name)
    return names


def _explain(kind: type[Settings], problem: Mapping[str, Any], section: str, others: Iterable[str]) -> str:
    key = ".".join(str(piece) for piece in (section, *problem["loc"]) if piece != "")
    value = problem["input"]
    if problem["type"] == "extra_forbidden":
        if isinstance(value, dict) and value:
            key = f"{key}.{next(iter(value))}"
        known = [*setting_names(kind, section), *others]
        # A right key in the wrong section is nearer to its home than any spelling measure says.
        homes = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]
        return f"Unknown setting {key!r}. Did you mean {homes[0]!r}?" if homes else unknown("setting", key, known)
    if problem["type"] == "literal_error":
        return unknown(key, str(value), _choices(kind.model_fields[problem["loc"][0]].annotation))
    if problem["type"] == "model_type":
        return f"{key} is a section: set its keys, as in {next(n for n in setting_names(kind) if key in n)}."
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it must")
    return f"{key} cannot be {value!r}: {reason}."


def merge(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Layers of settings as one mapping with dotted keys. Later layers win."""
    return {key: value for layer in layers for key, value in _flatten(layer).items()}


def build(settings: Mapping[str, Any], parts: Mapping[str, type[Settings]]) -> Config:
    """Validate merged settings. `parts` are the sections that methods own."""
    values: dict[str, Any] = {}
    for key, value in settings.items():
        section, dot, inner = key.partition(".")
        if dot and not isinstance(settings.get(section, {}), dict):
            raise UserError(f"{section} is set both as a value and as a section, in {key}.")
        if dot:
            values.setdefault(section, {})[inner] = value
        else:
            values[key] = value
    if "ray_address" in values:
        values.setdefault("executor", "ray")
    if "dp_epsilon" in values:
        values.setdefault("dp_delta", DELTA)
        values.setdefault("dp_unit", "client")
    others = [name for section, kind in parts.items() for name in setting_names(kind, section)]
    if "parts" in values:
        raise UserError(unknown("setting", "parts", others))
    sections = {name: values.pop(name) for name in parts if isinstance(values.get(name), dict)}
    for name, section_values in sections.items():
        validate(parts[name], section_values, name, setting_names(Config))
    return validate(Config, values | {"parts": sections}, others=others)


def _flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Dotted keys, spelt one way: `Batch-Size` is `batch_size`. A value of `None` is not set."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        name = prefix + str(key).strip().lower().replace("-", "_")
        found = _flatten(value, f"{name}.") if isinstance(value, Mapping) else {name: value}
        if twice := found.keys() & flat.keys():
            raise UserError(f"{twice.pop()} is set twice, in two spellings. Keep one.")
        flat |= {inner: setting for inner, setting in found.items() if setting is not None}
    return flat


def read_toml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise UserError(f"{path} is over 1 MiB, so it is no configuration. Data is passed with --data.")
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UserError(f"Cannot read the configuration {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text, which TOML requires. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{path} is not valid TOML: {error}.") from None
