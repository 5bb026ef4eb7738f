"""The numbers in a table's cells, with either decimal mark."""

import re
from contextlib import suppress
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedco.data.pages import THREE_PLACES
from fedco.data.sheets import Sheet, mask
from fedco.errors import UserError

UNKNOWN = ("?", "n/a", "#n/a", "nan", "null", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!")
"""Stand for no value in any column, in any case."""
_NO_NUMBER = pa.array([*UNKNOWN, "na", "n.a.", "none", "missing", "unknown", "-", "–", "—", "."])
_SPACES = r" '’\x{a0}\x{202f}\x{2009}"


class Numbers:
    """A cell such as 1,234 is read as the other cells of its column are, or else as those of its sheet."""

    def __init__(self, sheet: Sheet, decimal: str) -> None:
        self._sheet, self._decimal = sheet, decimal

    def read(self, name: str) -> np.ndarray:
        """NaN where a cell has no value, and infinity where it has another than a number."""
        point, comma = self._readings(name)
        if (doubtful := np.isfinite(point) & np.isfinite(comma) & (point != comma)).any():
            marks = _shown(point, comma)
            marks = marks if len(marks) == 1 else {self._decimal} - {"auto"} or marks or self._marks
            commas = pc.any(pc.match_substring(self._sheet.columns[name].filter(doubtful), ",")).as_py()
            if not marks and commas == self._sheet.semicolons:
                marks = {"comma" if commas else "point"}
            if len(marks) != 1:
                row = int(doubtful.argmax())
                raise UserError(
                    f"{self._sheet.where(name, row)}: {self._sheet.columns[name][row]} may be {point[row]:g} or "
                    f"{comma[row]:g}. Name the decimal mark as point or comma, "
                    "with --set table.decimal or with predict's --decimal."
                )
            point = np.where(doubtful & ("comma" in marks), comma, point)
        return np.where(np.isinf(point), comma, point)

    def _readings(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        cells = self._sheet.columns[name]
        cells = pc.if_else(pc.is_in(pc.utf8_lower(cells), _NO_NUMBER), None, cells)
        with suppress(pa.ArrowInvalid):  # the usual column needs none of the work below
            plain = cells.cast(pa.float64()).to_numpy(zero_copy_only=False)
            dotted = mask(pc.match_substring(cells, "."))
            if not dotted.any() or not pc.all(pc.match_substring_regex(cells.filter(dotted), THREE_PLACES)).as_py():
                return plain, np.where(dotted, np.inf, plain)
        coded = cells.dictionary_encode()
        codes = coded.indices.fill_null(len(coded.dictionary)).to_numpy()
        point, comma = (np.append(_parse(coded.dictionary, *marks), np.nan)[codes] for marks in (".,", ",."))
        return point, comma

    @cached_property
    def _marks(self) -> set[str]:
        readings = map(self._readings, self._sheet.columns)
        return {
            mark for pair in readings if not (np.isinf(pair[0]) & np.isinf(pair[1])).any() for mark in _shown(*pair)
        }


def _shown(point: np.ndarray, comma: np.ndarray) -> set[str]:
    """The marks that some cell needs."""
    pairs = {"point": (point, comma), "comma": (comma, point)}
    return {mark for mark, (own, other) in pairs.items() if (np.isfinite(own) & np.isinf(other)).any()}


def _parse(texts: pa.Array, decimal: str, grouping: str) -> np.ndarray:
    # Full-width digits alone, since the same folding would make 102 of 10².
    texts = pc.if_else(pc.match_substring_regex(texts, "[０-９]"), pc.utf8_normalize(texts, "NFKC"), texts)
    percent = mask(pc.ends_with(texts, "%"))
    for pattern, replacement in (
        (r"\s*%$|\x{a0}%$|[\s\x{a0}]*[$€£¥][\s\x{a0}]*", ""),
        ("−", "-"),
        (r"^\((.+)\)$", r"-\1"),
        (r"^[<>≤≥]=? ?", ""),  # a laboratory's limit stands for the value
    ):
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    between, mark = f"[{grouping}{_SPACES}]", re.escape(decimal)
    whole = rf"(\d+|[1-9]\d{{0,2}}({between}\d{{3}})+)"
    valid = pc.match_substring_regex(texts, rf"^[+-]?({whole}({mark}\d*)?|{mark}\d+)([eE][+-]?\d+)?$")
    plain = pc.replace_substring(pc.replace_substring_regex(texts, between, ""), decimal, ".")
    values = pc.if_else(valid, plain, "inf").cast(pa.float64()).to_numpy()
    return np.where(percent, values / 100, values)
