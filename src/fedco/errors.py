"""The errors that are shown as a message, without a traceback."""

import traceback
from collections.abc import Iterable
from difflib import get_close_matches
from importlib import import_module
from pathlib import Path
from typing import Any


class FedcoError(Exception):
    """A failure whose message names its cause."""

    exit_code = 1


class UserError(FedcoError, ValueError):
    """A mistake in the settings, the data or the model."""

    exit_code = 2


class RunError(FedcoError, RuntimeError):
    """The run stopped part of the way, and its last checkpoint stands."""


class WorkerLost(RunError):
    """A process died, and its work may be done again by another."""


class Diverged(RunError):
    """Training produced numbers that are not finite, or too large to sum."""


def extra(module: str, name: str | None = None) -> Any:
    """A library that comes with fedco's extra of this `name`."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(f"This needs {error.name}. Install it with: pip install 'fedco[{name or module}]'") from None


def unknown(kind: str, name: str, known: Iterable[str], listing: str | None = None) -> str:
    """Say that `name` is no known `kind`, and offer the nearest name, or else all of them or their `listing`."""
    names = list(known)
    close = get_close_matches(name.lower(), names, n=1)
    advice = f"Did you mean {close[0]!r}?" if close else f"Choose from: {listing or ', '.join(names)}."
    return f"Unknown {kind} {name!r}. {advice}"


def describe(error: BaseException) -> str:
    """An error in one line, with the last place in the user's own code through which it passed."""
    ours = str(Path(__file__).parent)
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith((ours, "<")) and "site-packages" not in frame.filename
    ]
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}{place}"
