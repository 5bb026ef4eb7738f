"""One of the paper's experiments as a comparison, with the published figures where they apply."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fedco.config import Config
from fedco.data import sources
from fedco.errors import UserError, unknown
from fedco.events import Listener
from fedco.methods import registry
from fedco.study import paper
from fedco.study.grid import flatten
from fedco.study.paper import EXPERIMENTS, Experiment
from fedco.study.results import Entry, Plan

_FREE = ("data", "image_size", "model", "eval_every", "precision", "executor", "engine")
"""Settings, and sections, that are not held to their defaults when a cell is matched with a published figure."""


@dataclass(frozen=True)
class Reproduction:
    experiment: Experiment
    settings: dict[str, Any]
    """The protocol at the chosen scale. The user's settings go over it."""
    data: str | None
    """The paper's data set that is used, where the scale is full and the data is one of them."""

    @classmethod
    def of(cls, name: str, scale: str, data: object, listener: Listener) -> "Reproduction":
        if name not in EXPERIMENTS:
            raise UserError(unknown("experiment", name, EXPERIMENTS))
        if scale not in ("small", "full"):
            raise UserError(unknown("scale", scale, ("small", "full")))
        experiment = EXPERIMENTS[name]
        if scale == "small":
            changes = experiment.full if experiment.small is None else experiment.small
            return cls(experiment, paper.SMALL | changes | {"data": "cifar10"}, None)
        known = experiment.data if data is None else _recognise(data, listener)
        if data is not None:
            found = f"has the size of {known}, whose protocol is used" if known else "is none of the paper's"
            listener.note(f"The data {found}.")
        return cls(
            experiment, paper.FULL[known or experiment.data] | experiment.full | {"data": experiment.data}, known
        )

    def attach_figures(self, plan: Plan, listener: Listener) -> None:
        """Give each cell whose settings are the paper's its published figure."""
        for cell in plan.cells:
            for figures in self.experiment.published:
                value = figures.values.get(cell.method.removesuffix("-printed"))
                if value and figures.data == self.data and not plan.tune and self._as_published(cell, plan, figures.at):
                    cell.published = {self.experiment.measure: value}
        if any(cell.published for cell in plan.cells):
            if self.experiment.remark:
                listener.note(self.experiment.remark)
        elif self.data and self.experiment.published:
            listener.note("No published figure is shown, since the paper gives none for these settings.")

    def _as_published(self, cell: Entry, plan: Plan, at: Mapping[str, Any]) -> bool:
        defaults = {key: value for key, value in flatten(Config()).items() if key.partition(".")[0] not in _FREE}
        for choice in registry.choices(plan.methods[cell.method]):
            part = choice.kind(**choice.fixed)
            # Either form of a part is a reading of the paper.
            defaults |= {f"{part.name}.{key}": value for key, value in part if key != "form"}
        wanted = defaults | paper.FULL[str(self.data)] | {"per_round": paper.COMMON["clients"]} | dict(at)
        if self.experiment.measure == "seconds":
            del wanted["rounds"]  # the figure is of one round
        return all(cell.resolved.get(key, value) == value for key, value in wanted.items())


def _recognise(source: object, listener: Listener) -> str | None:
    data = sources.load(source, listener)
    return paper.SIZES.get((len(data.train.y), len(data.test.y), data.input_shape, len(data.classes)))
