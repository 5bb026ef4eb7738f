"""The server's side of the protections: an executor around the real one, whose sums are robust or noisy."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedco.engine.census import Census
from fedco.engine.finishing import Question
from fedco.engine.private import Grade, accuracies
from fedco.engine.sums import Sum
from fedco.engine.training import MODEL, Train
from fedco.engine.worker import Advance, Executor, Request, Worker
from fedco.errors import Diverged, RunError
from fedco.models.weights import Weights
from fedco.protect import combinations, robust
from fedco.protect.budget import Ledger
from fedco.protect.clipping import CLIPS

_ASIDE = ("counters", "loss", "weight")


class Robust:
    """Gives, in place of a sum, what the sum would be if every client had sent what a typical one did."""

    def __init__(self, inner: Executor, worker: Worker, census: Census) -> None:
        self._inner, self._config, self._sizes = inner, worker.config, torch.from_numpy(census.sizes).double()
        self._variances = worker.layout.positions(list(worker.anatomy.norms), "running_var")

    def exchange(self, request: Request, items: list[Any], advance: Advance) -> Sum:
        total = self._inner.exchange(request, items, advance)
        if not isinstance(request, Train | Question):
            return total
        training, tolerate = isinstance(request, Train), combinations.tolerated(self._config)
        singles, shapes = _sound(total.singles)
        unsound = sorted(total.singles.keys() - singles.keys())
        if len(unsound) > tolerate:
            raise Diverged(f"{len(unsound)} clients sent what is too large or no number, which is past --tolerate.")
        if len(total.singles) < robust.fewest(self._config.robust, tolerate):
            raise RunError(f"{len(total.singles)} clients are too few for {self._config.robust}.")
        sizes = self._sizes[[*singles]]
        weights = torch.stack([own.read("weight") for own in singles.values()]) if training else sizes
        # What is not a change of the model grows with a client's rows, and is compared for each row.
        stacks = {key: _stack(singles, key, shape, None if key in MODEL else sizes) for key, shape in shapes.items()}
        rule, left, rows = self._config.robust, tolerate - len(unsound), float(self._sizes[[*total.singles]].sum())
        # Number by number, the median of a class's statistics would be those of the clients that lack it.
        whole = {key: stacks.pop(key) for key in [*stacks] if rule != "multi-krum" and key not in (*MODEL, *_ASIDE)}
        verdict = robust.combine(rule, left, stacks, weights, _ASIDE)
        verdict.values.update(robust.combine("multi-krum", left, whole, weights, ()).values)
        weight = float(verdict.values.pop("weight", 0)) * rows * bool(verdict.shares.any())
        if isinstance(request, Train):
            change, old = verdict.values["statistics"], request.weights.statistics[self._variances]
            change[self._variances] *= old + change[self._variances] > 0
            total.add("weight", weight)
            _report(total, [*singles], unsound, weight, verdict)
        try:
            for key, value in verdict.values.items():
                total.add(key, value.view(shapes[key]), factor=weight if key in MODEL else rows)
        except OverflowError as error:
            raise Diverged(f"Training diverged: the clients' {error} became too large.") from None
        total.singles = {}
        return total


def _report(total: Sum, sound: list[int], unsound: list[int], weight: float, verdict: robust.Verdict) -> None:
    total.records = dict.fromkeys(unsound, 0.0) | dict(zip(sound, (weight * verdict.shares).tolist(), strict=True))
    dropped = dict.fromkeys(unsound, 1.0) | dict(zip(sound, verdict.discarded.tolist(), strict=True))
    total.facts["left_out"] = {str(one): round(share, 3) for one, share in sorted(dropped.items()) if share}


def _sound(singles: dict[int, Sum]) -> tuple[dict[int, Sum], dict[str, tuple[int, ...]]]:
    """In order, those that are numbers in the commonest shapes, and those shapes."""
    singles = {client: own for client, own in sorted(singles.items()) if not own.failed}
    seen = Counter((key, value.shape) for own in singles.values() for key, value in own.values.items())
    shapes = dict(sorted(dict(pair for pair, _ in reversed(seen.most_common())).items()))
    alike = {one: own for one, own in singles.items() if all(v.shape == shapes[k] for k, v in own.values.items())}
    return alike, shapes


def _stack(singles: dict[int, Sum], key: str, shape: tuple[int, ...], sizes: Tensor | None) -> Tensor:
    stack = torch.zeros(len(singles), int(np.prod(shape)))
    for row, own in zip(stack, singles.values(), strict=True):
        if key in own.values:
            row.copy_(own.read(key, 1, torch.float32).flatten())
    return stack if sizes is None else stack.div_(sizes[:, None])


class Private:
    """Enters each round in the ledger before it begins. For clients, it then adds the noise."""

    def __init__(self, inner: Executor, worker: Worker, census: Census) -> None:
        self._inner, self._worker, self._folder = inner, worker, worker.store.root.parent
        self.budget, self.ledger = worker.budget(int(census.sizes.sum())), Ledger.read(self._folder)

    def exchange(self, request: Request, items: list[Any], advance: Advance) -> Sum:
        if not isinstance(request, Train):
            return self._inner.exchange(request, items, advance)
        if self.ledger.rounds >= self.budget.rounds:
            raise RunError("The privacy budget is spent.")
        self.ledger.rounds += 1
        self.save()
        config, clipping = self._worker.config, self._worker.clipping
        if config.private == "record":
            return self._inner.exchange(request, items, advance)
        clips, noise = self.ledger.clips or clipping.first_clips(config.protect.clip), self.budget.noise
        # The numbers of rows are the clients' secret as well.
        request = replace(
            request, shared=request.shared | {CLIPS: torch.tensor(clips, dtype=torch.float64)}, samples=1, population=1
        )
        exact = self._inner.exchange(request, items, advance) if items else Sum()
        shapes = clipping.shapes(len(request.weights.parameters))
        sums = {key: exact.read(key) if key in exact.values else torch.zeros(shapes[key]).double() for key in shapes}
        released, expected, total = clipping.released(sums, clips, noise), config.per_round or 1, Sum()
        changes = clipping.mean_changes(released, request.weights.statistics, expected)
        self.ledger.clips = clipping.next_clips(released["within"], clips, noise, expected)
        self.save()
        changes |= {"counters": torch.zeros_like(request.weights.counters), "weight": torch.ones(())}
        for key, value in changes.items():
            total.add(key, value)
        return total

    def grade(self, weights: Weights) -> dict[str, float]:
        """Once in a run."""
        if self.ledger.test is None:
            clients = list(range(self._worker.config.clients or 0))
            grades = self._inner.exchange(Grade(weights), clients, lambda _: None).read("grades")
            self.ledger.test = accuracies(grades, self._worker)
            self.save()
        return dict(zip(("test_accuracy", "validation_accuracy"), self.ledger.test, strict=False))

    def spent(self) -> float:
        # For records, the test is a release of its own, over other rows.
        tested = self.ledger.test and self._worker.config.private == "record"
        return self.budget.epsilon if tested else self.budget.spent(self.ledger.rounds)

    def save(self) -> None:
        self.ledger.write(self._folder)

    def report(self) -> dict[str, Any]:
        """All that a second accountant needs."""
        budget = self.budget
        return {
            "unit": self._worker.config.private,
            "epsilon": self.spent(),
            "delta": budget.delta,
            "noise": budget.noise,
            "rate": budget.rate,
            "steps": budget.steps * self.ledger.rounds,
            "others": budget.others,
        }
