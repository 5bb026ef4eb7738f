"""Progress for people: a bar on a terminal, and plain lines anywhere else."""

import re
from datetime import timedelta
from threading import Lock
from time import monotonic
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from fedco.errors import UserError
from fedco.events import Listener

QUIET_SECONDS = 30
"""The longest that a log goes without a line while work advances."""


def printable(text: str) -> str:
    """Text whose control characters cannot command a terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


def ask_consent(text: str) -> None:
    print(printable(text), flush=True)
    try:
        answer = input("Go ahead? [y/N] ")
    except EOFError:
        raise UserError("Nobody can answer here. Read the above, and add --yes to agree to it.") from None
    if answer.strip().lower() not in ("y", "yes"):
        raise UserError("The operator did not agree, so that is not sent.")


class Display(Listener):
    def __init__(self, bar: bool = True) -> None:
        self._console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
        self._live = bar and self._console.is_terminal and not self._console.is_dumb_terminal
        columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
        self._bar = Progress(
            *columns, TextColumn("{task.fields[left]}"), console=self._console, transient=True, refresh_per_second=4
        )
        self._task = self._bar.add_task("", total=None, left="", visible=False)
        self._lock = Lock()
        self._label, self._total, self._done = "", 0, 0
        self._began = self._shown = self._spoke = monotonic()

    def __enter__(self) -> Self:
        if self._live:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._bar.stop()

    def note(self, text: str) -> None:
        self._spoke = monotonic()
        self._console.print(printable(text))

    def begin(self, label: str, total: int) -> None:
        self._label, self._total, self._done = printable(label), total, 0
        self._bar.remove_task(self._task)
        self._task = self._bar.add_task(self._label, total=total or None, left="")

    def advance(self, amount: int) -> None:
        with self._lock:
            now = monotonic()
            if not self._done:
                # Timed from the first unit on, since that one waits for kernels to compile.
                self._began, self._first = now, amount
            self._done += amount
            if now - self._shown < 0.2:
                return
            self._shown = now
            self._bar.update(self._task, completed=self._done, left=self._left())
            if not self._live and self._total and now - self._spoke > QUIET_SECONDS:
                self.note(f"{self._label}: {min(self._done / self._total, 1):.0%}  {self._left()}")

    def round(self, metrics: dict[str, Any], rounds: int) -> None:
        fields = [f"Round {metrics['round']:>{len(str(rounds))}}/{rounds}"]
        fields += [
            f"{name} {metrics[key]:.3f}" for name, key in (("loss", "train_loss"), ("ε", "epsilon")) if key in metrics
        ]
        fields += [
            f"{name} {metrics[key]:.2%}" for name in ("validation", "test") if (key := f"{name}_accuracy") in metrics
        ]
        fields.append(f"{metrics['seconds']:.1f} s")
        if metrics["round"] < rounds and not self._live:
            fields.append(self._left())
        self.note("  ".join(fields))

    def _left(self) -> str:
        if not self._done or self._done == self._first or not self._total:
            return ""
        seconds = (monotonic() - self._began) / (self._done - self._first) * max(0, self._total - self._done)
        return f"{timedelta(seconds=round(seconds))} left"
