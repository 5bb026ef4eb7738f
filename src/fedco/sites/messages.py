"""What travels: a line of JSON, and after it tensors as safetensors. Reading one checks it, and runs nothing."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any, Literal

import numpy as np
import safetensors.torch
import torch
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError
from torch import Tensor

from fedco.engine.evaluation import Evaluate, EvaluateOwn
from fedco.engine.finishing import Question
from fedco.engine.sites import Judge
from fedco.engine.sums import LIMIT, Sum
from fedco.engine.training import Train
from fedco.engine.worker import Request
from fedco.models.weights import Weights

Tensors = Mapping[str, Tensor]
REQUESTS: dict[str, Any] = {
    "train": Train,
    "evaluate": Evaluate,
    "evaluate own": EvaluateOwn,
    "question": Question,
    "judge": Judge,
}
_NAMED = ("shared", "given")
"""The fields of requests that hold tensors by name."""
_NARROW = (np.int8, np.int16, np.int32)


class Unsound(Exception):
    """A message that is refused, and why."""


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Task(Strict):
    kind: Literal["offer", "tally", "features", "deliver", "train", "evaluate", "evaluate own", "question", "judge"]
    values: dict[str, bool | int | float | str | None] = {}


class Result(Strict):
    record: float | None = Field(None, ge=0)
    diverged: bool = False


def pack(head: BaseModel, body: bytes | memoryview | Tensors = b"") -> bytes:
    if isinstance(body, Mapping):
        body = safetensors.torch.save({name: value.detach().cpu().clone().contiguous() for name, value in body.items()})
    return b"".join([head.model_dump_json(exclude_defaults=True).encode(), b"\n", body])


def unpack[Head: BaseModel](kind: type[Head], message: bytes) -> tuple[Head, bytes]:
    head, _, body = message.partition(b"\n")
    try:
        return kind.model_validate_json(head), body
    except ValidationError as error:
        problem = error.errors()[0]
        raise Unsound(f"{'.'.join(map(str, problem['loc']))[:80] or 'Its JSON'}: {problem['msg']}") from None


def tensors(body: bytes) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load(body)
    except (safetensors.SafetensorError, KeyError, ValueError, RuntimeError):
        raise Unsound("Its tensors cannot be read") from None


def require_like(found: Tensors, own: Tensors) -> None:
    """The same names, shapes and types. Only where `own` is infinite, as a mask may be, may `found` be."""
    if strange := found.keys() ^ own.keys():
        raise Unsound(f"It has other tensors than the model, such as {min(strange)[:80]!r}")
    for name, value in own.items():
        if (found[name].shape, found[name].dtype) != (value.shape, value.dtype):
            raise Unsound(f"Its {name} has another shape or type than the model's")
        # A sum is finite only if its terms are, and is far quicker to look at.
        if not found[name].sum().isfinite() and not (found[name].isfinite() | (found[name] == value.cpu())).all():
            raise Unsound(f"Its {name} is not finite")


def of_request(request: Any) -> bytes:
    kind = next(name for name, kind in REQUESTS.items() if isinstance(request, kind))
    values = dict(vars(request))
    named = {"weights": values.pop("weights")._asdict()} | {key: values.pop(key) for key in _NAMED if key in values}
    flat = {f"{group}/{name}": value for group, members in named.items() for name, value in members.items()}
    return pack(Task(kind=kind, values=values), flat)


def as_request(task: Task, body: bytes, initial: Weights) -> Request:
    kind = REQUESTS[task.kind]
    types: dict[str, Any] = {field.name: field.type for field in fields(kind)}
    named: dict[str, dict[str, Tensor]] = {group: {} for group in ("weights", *_NAMED) if group in types}
    try:
        for key, value in tensors(body).items():
            named[key.partition("/")[0]][key.partition("/")[2]] = value
        values = {key: TypeAdapter(types[key]).validate_python(task.values[key]) for key in types.keys() - named.keys()}
    except (KeyError, ValidationError):
        raise Unsound(f"It is no request to {task.kind}") from None
    require_like(weights := named.pop("weights"), initial._asdict())
    if not all(value.isfinite().all() for members in named.values() for value in members.values()):
        raise Unsound("What it shares is not finite")
    return kind(weights=Weights(**weights), **named, **values)


def of_sum(total: Sum) -> bytes:
    """Each number as its lower 32 bits and the rest, which mostly fits a byte."""
    halves: dict[str, np.ndarray] = {}
    for key, value in total.values.items():
        upper, flat = np.asarray(value >> 32), total.reach[key] >> 32
        narrow = next(kind for kind in _NARROW if flat < np.iinfo(kind).max)
        halves |= {f"upper/{key}": upper.astype(narrow), f"lower/{key}": value.astype(np.int32)}
    return pack(
        Result(record=next(iter(total.records.values()), None)), {k: torch.from_numpy(v) for k, v in halves.items()}
    )


def as_sum(body: bytes) -> Sum:
    found, total = tensors(body), Sum()
    for key in {name.partition("/")[2] for name in found}:
        upper, lower = (found.get(f"{half}/{key}") for half in ("upper", "lower"))
        if upper is None or lower is None or upper.shape != lower.shape or lower.dtype != torch.int32:
            raise Unsound(f"Its {key[:80]!r} is no sum")
        if upper.dtype not in (torch.int8, torch.int16, torch.int32):
            raise Unsound(f"Its {key[:80]!r} is no sum")
        value = total.values[key] = upper.numpy().astype(np.int64)
        value <<= 32
        value |= lower.numpy().view(np.uint32)
        total.reach[key] = max(int(value.max(initial=0)), -int(value.min(initial=0)))
        if total.reach[key] >= LIMIT:
            raise Unsound(f"Its {key[:80]!r} is too large")
    return total
