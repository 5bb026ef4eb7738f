"""The files of a comparison folder, and reading them without PyTorch."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from fedco.errors import UserError
from fedco.records import CONFIG, Result, read_json

FORMAT = 1
PLAN = "comparison.json"
FAILURE = "failure.json"
"""In the folder of a cell that stopped: its `status` and `error`."""

Status = Literal["finished", "diverged", "failed", "pending"]
Point = dict[str, Any]
"""A value for each swept setting."""


class Entry(BaseModel):
    """A run that the plan asks for. Entries that are the same computation have the same folder."""

    method: str
    seed: int
    point: Point
    folder: str
    tuned: dict[str, Any] = {}
    tunable: list[str] = []
    resolved: dict[str, Any] = {}
    """All that decides the result before tuning, defaults included, by which a changed setting is found."""
    published: dict[str, float] = {}


class Plan(BaseModel):
    """What `comparison.json` holds."""

    format: int = FORMAT
    methods: dict[str, str]
    """Each method's name in the tables, and its text in a configuration."""
    seeds: list[int]
    sweep: dict[str, list[Any]] = {}
    settings: dict[str, Any] = {}
    baseline: str
    target: float | None = None
    tune: int = 0
    cells: list[Entry] = []
    trials: list[Entry] = []

    @classmethod
    def read(cls, folder: Path) -> "Plan":
        if not Comparison.holds(folder):
            raise UserError(f"{folder} is no comparison folder: it has no {PLAN}.")
        found = read_json(folder / PLAN)
        if isinstance(found.get("format"), int) and found["format"] > FORMAT:
            raise UserError(f"{folder} was written by a newer fedco. Upgrade to open it.")
        try:
            return cls.model_validate(found)
        except ValidationError as error:
            problem = error.errors()[0]
            raise UserError(f"{folder / PLAN} is damaged at {problem['loc'][0]}: {problem['msg']}.") from None


@dataclass(frozen=True)
class Cell:
    """One method on one seed at one point of the sweep."""

    method: str
    seed: int
    point: Point
    tuned: dict[str, Any]
    folder: Path
    status: Status
    error: str | None
    result: Result | None
    """None until the cell has begun. Its summary is empty unless the cell is finished."""
    published: dict[str, float] = field(default_factory=dict)
    """The paper's `accuracy` in percent or `seconds` a round, where `reproduce` found its settings to be these."""

    @classmethod
    def read(cls, root: Path, entry: Entry) -> "Cell":
        folder = root / entry.folder
        result = Result.read(folder) if (folder / CONFIG).is_file() else None
        ending: dict[str, Any] = {"status": "pending"}
        if result and result.summary:
            ending = {"status": "finished"}
        elif (folder / FAILURE).is_file():
            ending = read_json(folder / FAILURE)
        status, error = ending.get("status", "failed"), ending.get("error")
        return cls(entry.method, entry.seed, entry.point, entry.tuned, folder, status, error, result, entry.published)

    @property
    def summary(self) -> dict[str, Any]:
        return self.result.summary if self.result else {}

    @property
    def label(self) -> str:
        return ", ".join(filter(None, [self.method, spell(self.point), f"seed {self.seed}"]))


@dataclass(frozen=True, repr=False)
class Comparison:
    """What a comparison folder holds, be the comparison finished or not."""

    folder: Path
    methods: list[str]
    baseline: str
    swept: list[str]
    cells: list[Cell]
    target: float | None = None
    """The accuracy that the user set as a target, if any."""
    trials: tuple[Cell, ...] = ()
    """The runs of tuning. Their `tuned` holds the values that they tried."""

    @staticmethod
    def holds(folder: Path) -> bool:
        return (folder / PLAN).is_file()

    @classmethod
    def read(cls, folder: Path | str) -> "Comparison":
        root = Path(folder)
        plan = Plan.read(root)
        cells = [Cell.read(root, entry) for entry in plan.cells]
        trials = tuple(Cell.read(root, entry) for entry in plan.trials)
        return cls(root, list(plan.methods), plan.baseline, list(plan.sweep), cells, plan.target, trials)

    @property
    def points(self) -> list[Point]:
        """In the order of the sweep. Without a sweep there is one, which is empty."""
        return list({repr(cell.point): cell.point for cell in self.cells}.values())

    def select(self, method: str, point: Point) -> list[Cell]:
        """A cell for each seed."""
        return [cell for cell in self.cells if cell.method == method and cell.point == point]

    def __repr__(self) -> str:
        finished = sum(cell.status == "finished" for cell in self.cells)
        return f"Comparison(folder={str(self.folder)!r}, methods={self.methods}, finished={finished}/{len(self.cells)})"


def spell(settings: dict[str, Any]) -> str:
    """Settings as `--set` takes them."""
    return " ".join(f"{key}={spell_value(value)}" for key, value in settings.items())


def spell_value(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)
