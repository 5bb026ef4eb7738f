"""How long work tells its caller what is happening."""

from typing import Any


class Listener:
    """Hears of a run's progress. This one ignores it; a display overrides what it shows."""

    def note(self, text: str) -> None:
        """One line for the user."""

    def begin(self, label: str, total: int) -> None:
        """A stage of `total` units of work starts, and the one before it is over."""

    def advance(self, amount: int) -> None:
        """`amount` more units of the stage are done. Any thread may call this."""

    def round(self, metrics: dict[str, Any], rounds: int) -> None:
        """A round has ended and is stored."""
