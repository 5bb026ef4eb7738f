"""New samples, read as a run's training samples were."""

from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from fedco.data import finding, folders, npz, objects, samples, tree
from fedco.data.forms import Form
from fedco.data.raw import Encoded, by, listed
from fedco.errors import UserError

Inputs = tuple[list[Any], Iterator[np.ndarray]]
"""The samples' names, and blocks of them in the stored shape and type."""
Summary = Mapping[str, Any]
Note = Callable[[str], None]


def read(source: Any, summary: Summary, decimal: str, note: Note) -> Inputs:
    items = list(source) if isinstance(source, list | tuple) else [source]
    if not items:
        raise UserError("There is nothing to predict.")
    if all(isinstance(item, str | PathLike) for item in items):
        try:
            return _paths([Path(item).expanduser() for item in items], summary, decimal, note)
        except OSError as error:
            raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from None
    if summary["columns"]:
        from fedco.data import sheets

        if isinstance(items[0], Mapping) and not any(map(np.ndim, items[0].values())):
            source = {name: [record.get(name) for record in items] for name in dict.fromkeys(chain(*items))}
        return _table(sheets.from_arrow(source, "The table", _names(summary)), summary, decimal, note)
    if all(hasattr(item, "getbands") for item in items):
        from fedco.data.images import pixels

        form = _form(summary, "an image")
        return list(range(len(items))), (pixels(item, form)[None] for item in items)
    return _array(objects.array(source, "the samples"), summary, "The samples")


def _paths(paths: list[Path], summary: Summary, decimal: str, note: Note) -> Inputs:
    for path in paths:
        path.stat()
    files = [file for path in paths for file in _within(path, summary)]
    if not summary["columns"] and not any(file.lower().endswith((".npz", ".npy", *finding.TABLES)) for file in files):
        return files, _images(Encoded.of_files(files), summary)
    parts = [_file(Path(file), summary, decimal, note) for file in files]
    names = [
        f"{file}:{name}" if len(files) > 1 else name
        for file, part in zip(files, parts, strict=True)
        for name in part[0]
    ]
    return names, chain.from_iterable(part[1] for part in parts)


def _within(path: Path, summary: Summary) -> list[str]:
    if not path.is_dir():
        return [str(path)]
    found, kind = tree.Tree(path), "tables" if summary["columns"] else "images"
    if files := found.paths(found.ending_in(finding.TABLES if summary["columns"] else folders.SUFFIXES)):
        return files
    raise UserError(f"{path} holds no {kind}.")


def _file(path: Path, summary: Summary, decimal: str, note: Note) -> Inputs:
    suffix = path.suffix.lower()
    if summary["columns"]:
        from fedco.data import sheets

        if suffix not in (*finding.TABLES, ".txt"):
            raise UserError(f"{path} is no table, and this model was trained on one.")
        return _table(sheets.read(path, _names(summary), others=False), summary, decimal, note)
    if suffix == ".npz":
        raw = npz.read(path)
        return _array(np.asarray((raw.test or raw.train).x), summary, f"The samples of {path}")
    if suffix in finding.layout.PARQUET and len(summary["sample_shape"]) == 3:
        from fedco.data import parquet

        files = parquet.images_of(path)
        return list(range(len(files))), _images(files, summary)
    raise UserError(f"This model was not trained on a table, and cannot read {path}. Give images, or an .npz.")


def _names(summary: Summary) -> list[str]:
    return [column["name"] for column in summary["columns"]]


def _table(sheet: Any, summary: Summary, decimal: str, note: Note) -> Inputs:
    from fedco.data import columns

    x, unseen = columns.encode(sheet, summary["columns"], decimal)
    for name, texts in unseen.items():
        note(f"The model does not know {listed(texts)} in {name!r}, and takes an average of the categories there.")
    return sheet.rows.tolist(), iter([x])


def _images(files: Encoded, summary: Summary) -> Iterator[np.ndarray]:
    from fedco.data.images import decoded

    return decoded(files, _form(summary, files.where(files.keys[0])))


def _form(summary: Summary, what: str) -> Form:
    shape, deep = summary["sample_shape"], summary["sample_type"] != "uint8"
    if len(shape) != 3 or shape[2] not in (1, 3) or (deep and summary["data_kind"] == "arrays"):
        raise UserError(f"This model was trained on arrays of {by(shape)} numbers, and cannot read {what}.")
    return Form._make([*shape, deep])


def _array(x: np.ndarray, summary: Summary, what: str) -> Inputs:
    x = samples.like(x, tuple(summary["sample_shape"]), summary["sample_type"], what)
    return list(range(len(x))), iter([x])
