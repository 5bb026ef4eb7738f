"""Labels and owners as names, so that 3, 3.0 and "3" are one class wherever they occur."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import repeat

import numpy as np

from fedco.data.raw import by
from fedco.errors import UserError


@dataclass(frozen=True)
class Column:
    """Row i is called `names[codes[i]]`."""

    names: list[str]
    codes: np.ndarray

    def indices(self, order: Sequence[str]) -> np.ndarray:
        """Each row's position in `order`."""
        position = {name: index for index, name in enumerate(order)}
        return np.array([position[name] for name in self.names], dtype=np.int64)[self.codes]

    def counts(self) -> dict[str, int]:
        return dict(zip(self.names, np.bincount(self.codes, minlength=len(self.names)).tolist(), strict=True))


def column(values: np.ndarray, rows: int, what: str) -> Column:
    """Read one value for each of `rows` rows: N, N×1 or one-hot N×C. Messages begin with `what`."""
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    elif values.ndim == 2 and _is_one_hot(values):
        values = values.argmax(axis=1)
    if values.shape != (rows,):
        raise UserError(
            f"{what} have the shape {by(values.shape)}, but there are {rows:,} samples. Give one for each sample."
        )
    if values.dtype.kind == "O":
        if any(isinstance(value, list | dict) for value in values):
            raise UserError(f"{what} hold several values in a row. Give one for each sample.")
        numeric = all(isinstance(value, int | float) for value in values)
        values = np.array([value if numeric else _name(value) for value in values])
    if values.dtype.kind not in "biufSU":
        raise UserError(f"{what} are of type {values.dtype}. Use whole numbers or text.")
    if values.dtype.kind == "f" and (fractions := np.isfinite(values) & (values != np.rint(values))).any():
        row = fractions.argmax()
        raise UserError(f"{what} hold {values[row]:g} in row {row}. Use whole numbers or text: each names a group.")
    distinct, codes = np.unique(values, return_inverse=True)
    names = [_name(value) for value in distinct.tolist()]
    if "" in names:
        row = (codes == names.index("")).argmax()
        raise UserError(f"{what} have no value in row {row}. Fill it in, or remove the row.")
    return Column(names, codes)


def ordered(names: Iterable[str]) -> tuple[str, ...]:
    """The distinct names: by value if all are whole numbers, else as Python sorts text."""
    distinct = sorted(set(names))
    if all(re.fullmatch(r"-?[0-9]{1,100}", name) for name in distinct):
        distinct.sort(key=int)
    return tuple(distinct)


def folded(name: str) -> str:
    """What two spellings of one word have in common."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split()).removesuffix(".")


def unified(names: Sequence[str], counts: Iterable[int] | None = None) -> list[str]:
    """Each name in its commonest spelling. Single letters stay apart, as the classes of handwriting must."""
    uses = Counter[str]()
    clean = [unicodedata.normalize("NFC", name.strip()) for name in names]
    for name, count in zip(clean, repeat(1) if counts is None else counts, strict=False):
        uses[name] += count
    spelling = {folded(name): name for name in sorted(uses, key=lambda name: (uses[name], name))}
    return [spelling[folded(name)] if len(name) > 1 else name for name in clean]


def declared(names: Iterable[object]) -> tuple[str, ...]:
    """A source's list of class names. Two classes of one name, as ImageNet's cranes are, get their numbers added."""
    texts = [_name(name) or str(index) for index, name in enumerate(names)]
    uses = Counter(texts)
    return tuple(text if uses[text] == 1 else f"{text} ({index})" for index, text in enumerate(texts))


def named(numbers: np.ndarray, classes: Sequence[str], what: str) -> np.ndarray:
    """Replace class numbers by their names."""
    if (outside := (numbers < 0) | (numbers >= len(classes))).any():
        row = outside.argmax()
        raise UserError(
            f"{what} has the label {numbers[row]} in row {row}, but its classes are numbered 0 to {len(classes) - 1}. "
            "Correct the label, or remove the row."
        )
    return np.array(classes)[numbers.astype(np.int64)]


def _is_one_hot(values: np.ndarray) -> bool:
    return values.dtype.kind in "biuf" and bool(np.isin(values, (0, 1)).all() and (values.sum(axis=1) == 1).all())


def _name(value: object) -> str:
    """Empty for a missing value."""
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    elif value is None or (isinstance(value, float) and not np.isfinite(value)):
        return ""
    elif isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        value = int(value)
    return str(value).strip()
