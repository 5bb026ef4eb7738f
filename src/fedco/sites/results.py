"""What a site's result must look like, before any of it is added to a sum."""

from collections.abc import Mapping

from fedco.engine.census import Census
from fedco.engine.evaluation import Evaluate
from fedco.engine.finishing import ANSWER, Question
from fedco.engine.measures import BINS
from fedco.engine.private import Grade
from fedco.engine.sites import Judge
from fedco.engine.sums import LIMIT, Sum
from fedco.engine.training import SENT, Train
from fedco.engine.worker import Request, Worker
from fedco.sites.messages import Unsound

Shapes = Mapping[str, tuple[int, ...]]


def shapes_of(result: Sum) -> Shapes:
    return {key: value.shape for key, value in result.values.items()}


def check_shapes(request: Request, client: int, found: Shapes, earlier: Shapes, census: Census, worker: Worker) -> None:
    """What a part sends has no shape that is known beforehand, and must match the `earlier` sites'."""
    needed, allowed, prefix = _shapes(request, client, census, worker)
    if lacking := needed.keys() - found.keys():
        raise Unsound(f"It lacks {min(lacking)}")
    for key, shape in found.items():
        wanted = earlier.get(key, shape) if prefix and key.startswith(prefix) else {**needed, **allowed}.get(key)
        if shape != wanted:
            raise Unsound(f"Its {key[:80]!r} has the shape {shape}, where {wanted or 'none'} is expected")


def check_values(request: Request, result: Sum, sites: int) -> None:
    """Of one among so many `sites`, none of which may fill the sum's range with its counts."""
    if not isinstance(request, Train | Question) and (
        result.failed or sites * max(result.reach.values(), default=0) >= LIMIT
    ):
        raise Unsound("Its counts are too large")
    for key, value in result.values.items():
        if (key == "weight" or isinstance(request, Evaluate | Judge)) and value.min() < 0:
            raise Unsound(f"Its {key} is below zero")
        if key in ("classes", "owners", "validation") and ((value[0] > value[1]).any() or not value[1].any()):
            raise Unsound(f"Its {key} has more right answers than rows, or no rows")


def _shapes(request: Request, client: int, census: Census, worker: Worker) -> tuple[Shapes, Shapes, str | None]:
    """Those that a result needs, those that it may have, and how the keys of a method's parts begin."""
    classes, config = len(census.classes), worker.config
    if isinstance(request, Train) and config.private == "client":
        return {}, worker.clipping.shapes(len(request.weights.parameters)), None
    if isinstance(request, Train):
        model = {name: tuple(vector.shape) for name, vector in request.weights._asdict().items()}
        return model | dict.fromkeys(["weight"] + ["loss"] * (not config.private), ()), {}, SENT
    if isinstance(request, Question):
        return {}, {}, ANSWER
    if isinstance(request, Grade):
        return {"grades": (2, 2)}, {}, None
    if isinstance(request, Evaluate):
        further = {"validation": (2, 1), "confusion": (classes, classes), "odds": (classes, 2, BINS)}
        return {"classes": (2, classes)}, further | {"owners": (2, len(census.names))}, None
    names = [f"{client} {model}" for model in ("federated", "alone")] if isinstance(request, Judge) else []
    return {}, dict.fromkeys(names, (classes, classes)) | dict.fromkeys((f"{name} auc" for name in names), ()), None
