"""Names and numbers as a reader sees them."""

import re

# Controls, which XML forbids; lone surrogates, which UTF-8 does; and marks that turn the text around them.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def shorten(name: str, most: int = 200) -> str:
    """A name on one line, in at most `most` characters. Its middle goes, since names often differ at their ends."""
    name = _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], name)
    tail = (most - 1) // 3
    return name if len(name) <= most else f"{name[: most - 1 - tail]}…{name[len(name) - tail :]}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def percent(share: float | None) -> str:
    return "–" if share is None else f"{share:.2%}"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def byte_unit(count: float) -> tuple[float, str]:
    """The unit in which `count` bytes is a number under 1,000, with its size."""
    units = ("B", "kB", "MB", "GB", "TB")
    power = sum(count >= 1000**step for step in range(1, len(units)))
    return 1000.0**power, units[power]
