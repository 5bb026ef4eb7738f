"""What travels: a line of JSON, and after it tensors as safetensors. Reading one checks it, and runs nothing."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import safetensors.torch
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError
from torch import Tensor

from fedco.engine.encoding import decode, encode
from fedco.engine.evaluation import Evaluate, EvaluateOwn
from fedco.engine.finishing import Question
from fedco.engine.private import Grade
from fedco.engine.sites import Judge
from fedco.engine.sums import Sum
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
    "grade": Grade,
}
_NAMED = ("shared", "given")
"""The fields of requests that hold tensors by name."""


class Unsound(Exception):
    """A message that is refused, and why."""


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Task(Strict):
    kind: str = Field(max_length=20)
    values: dict[str, bool | int | float | str | None] = {}


class Result(Strict):
    record: float | None = Field(None, ge=0)
    failed: bool = False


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


def of_sum(own: Sum) -> bytes:
    if own.failed:
        return pack(Result(failed=True))
    return pack(Result(record=next(iter(own.records.values()), None)), encode(own))


def as_sum(message: bytes) -> tuple[Sum, float | None]:
    head, body = unpack(Result, message)
    try:
        return Sum(failed=True) if head.failed else decode(tensors(body)), head.record
    except ValueError as error:
        raise Unsound(str(error)) from None
