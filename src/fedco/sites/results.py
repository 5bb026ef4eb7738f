"""The shapes that a site's result must have, before any of it is added to a sum."""

from fedco.engine.census import Census
from fedco.engine.evaluation import Evaluate
from fedco.engine.finishing import ANSWER, FAILED, SENT_NUMBERS, Question
from fedco.engine.measures import BINS
from fedco.engine.sites import Judge
from fedco.engine.sums import Sum
from fedco.engine.training import SENT, Train
from fedco.engine.worker import Request
from fedco.sites.messages import Unsound

Shapes = dict[str, tuple[int, ...]]


def check(request: Request, client: int, result: Sum, total: Sum, census: Census) -> None:
    """What a part sends has no shape that is known beforehand, and must match what other sites have sent."""
    needed, allowed, prefix = _shapes(request, client, census)
    if lacking := needed.keys() - result.values.keys():
        raise Unsound(f"It lacks {min(lacking)}")
    for key, value in result.values.items():
        of_part = prefix is not None and key.startswith(prefix)
        shape = total.values.get(key, value).shape if of_part else (needed | allowed).get(key)
        if value.shape != shape:
            raise Unsound(f"Its {key[:80]!r} has the shape {value.shape}, where {shape or 'none'} is expected")
        counts = key == "weight" or isinstance(request, Evaluate | Judge)
        if counts and value.min() < 0:
            raise Unsound(f"Its {key} is below zero")
    for key in result.values.keys() & {"classes", "owners", "validation"} if isinstance(request, Evaluate) else ():
        right, rows = result.values[key]
        if (right > rows).any() or not rows.any():
            raise Unsound(f"Its {key} has more right answers than rows, or no rows")


def _shapes(request: Request, client: int, census: Census) -> tuple[Shapes, Shapes, str | None]:
    """Those that a result needs, those that it may have, and how the keys of a method's parts begin."""
    classes = len(census.classes)
    if isinstance(request, Train):
        model = {name: tuple(vector.shape) for name, vector in request.weights._asdict().items()}
        return model | {"weight": (), "loss": ()}, {}, SENT
    if isinstance(request, Question):
        return {SENT_NUMBERS: ()}, {FAILED: ()}, ANSWER
    if isinstance(request, Evaluate):
        further = {"validation": (2, 1), "confusion": (classes, classes), "odds": (classes, 2, BINS)}
        return {"classes": (2, classes), "owners": (2, len(census.names))}, dict(further), None
    names = [f"{client} {model}" for model in ("federated", "alone")] if isinstance(request, Judge) else []
    return {}, dict.fromkeys(names, (classes, classes)) | dict.fromkeys((f"{name} auc" for name in names), ()), None
