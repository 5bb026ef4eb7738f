"""How a table's columns become a model's inputs. A column's description is a dict that `summary.json` holds.

    name         as the training file spelt it
    categories   for text: one input for each, which is 1 or 0. "" stands for a cell with no value
    flagged      for numbers: whether a second input is 1 where the value is missing
    mean, std    of each input. An unknown input takes its mean

All of it follows from counts, means and variances of the training rows, which real sites pool.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedco.data import labels, samples
from fedco.data.labels import Column
from fedco.data.numbers import UNKNOWN, Numbers
from fedco.data.raw import check_size, listed
from fedco.data.sheets import Sheet
from fedco.errors import UserError

MOST_CATEGORIES, LEAST_ROWS = 100, 2
Description = Mapping[str, Any]


def texts(cells: pa.Array, folded: bool = False) -> Column:
    """With "" for no value, and 3.0 as 3."""
    cells = pc.replace_substring_regex(pc.utf8_normalize(cells.fill_null(""), "NFC"), r"^(-?\d+)[.,]00?$", r"\1")
    coded = pc.if_else(pc.is_in(pc.utf8_lower(cells), pa.array(UNKNOWN)), "", cells).dictionary_encode()
    if not folded:
        return Column(coded.dictionary.to_pylist(), coded.indices.to_numpy())
    merged = pa.array(map(labels.folded, coded.dictionary.to_pylist()), pa.string()).dictionary_encode()
    return Column(merged.dictionary.to_pylist(), merged.indices.take(coded.indices).to_numpy())


def of_numbers(name: str, known: samples.Moments, rows: int) -> dict[str, Any]:
    [mean], [std] = known.scale()
    missing = [1 - known.rows / rows] if known.rows < rows else []
    return {"name": name, "flagged": bool(missing), "mean": [mean, *missing], "std": [std] + [1.0] * len(missing)}


def of_categories(name: str, counts: Mapping[str, int], rows: int) -> dict[str, Any]:
    common = sorted((text for text in counts if counts[text] >= LEAST_ROWS), key=lambda text: (-counts[text], text))
    kept = sorted(common[:MOST_CATEGORIES])
    shares = [counts[text] / rows for text in kept]
    # Dividing by a rare category's deviation would make its input huge.
    return {"name": name, "categories": kept, "mean": shares, "std": [1.0] * len(kept)}


def kinds(columns: Sequence[Description]) -> list[str]:
    """Lines for the user."""
    names = {"Numbers": list[str](), "Categories": []}
    for column in columns:
        names["Categories" if "categories" in column else "Numbers"].append(column["name"])
    return [f"{kind}: {listed(found, 20)}." for kind, found in names.items() if found]


def encode(sheet: Sheet, columns: Sequence[Description], decimal: str) -> tuple[np.ndarray, dict[str, list[str]]]:
    """Rows × inputs in float32, and by column the texts that are none of its categories."""
    width = sum(len(column["mean"]) for column in columns)
    check_size(sheet.origin, 4 * width * len(sheet.rows))
    out, start, numbers, unseen = np.empty((width, len(sheet.rows)), np.float32), 0, Numbers(sheet, decimal), {}
    for column in columns:
        name, own = sheet.find(column["name"]), out[start : (start := start + len(column["mean"]))]
        if "categories" in column:
            found, places = texts(sheet.columns[name], folded=True), {c: i for i, c in enumerate(column["categories"])}
            chosen = np.array([places.get(text, -1) for text in found.names])[found.codes]
            own[:] = chosen == np.arange(len(own))[:, None]
            own[:, chosen < 0] = np.array(column["mean"])[:, None]
            if strangers := [text for text in found.names if text and text not in places]:
                unseen[name] = strangers
        else:
            values = numbers.read(name)
            require_numbers(sheet, name, values)
            own[0], own[1:] = np.where(np.isnan(values), column["mean"][0], values), np.isnan(values)
    return np.ascontiguousarray(out.T), unseen


def require_numbers(sheet: Sheet, name: str, values: np.ndarray, advice: str = "") -> None:
    if (wrong := np.abs(values) > np.finfo(np.float32).max).any():
        row = int(wrong.argmax())
        cell = sheet.columns[name][row].as_py()[:40]
        raise UserError(f"{sheet.where(name, row)}: {cell!r} is no number. Correct it, or empty the cell.{advice}")
