"""Images in Parquet, as the Hugging Face Hub keeps them."""

import json
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fedco.data import labels
from fedco.data.layout import Layout, missing_shards
from fedco.data.raw import LABEL_COLUMNS, Encoded, Raw, Reading, Rows, check_size, listed
from fedco.errors import UserError

IMAGE_COLUMNS = ("image", "img")
OWNER_COLUMN = "client"


@dataclass(frozen=True)
class _Shard:
    path: Path
    image_column: str
    classes: tuple[str, ...]
    y: np.ndarray | None
    """None where no row is labelled, as in the test set of a competition."""
    owner: np.ndarray | None
    group: np.ndarray | None
    rows: int
    size: int


def holds_images(path: Path) -> bool:
    with opened(path) as file:
        return any(_holds_bytes(column.type) for column in file.schema_arrow)


def read(layout: Layout, origin: str, reading: Reading) -> Raw:
    def shards_of(paths: list[Path]) -> list[_Shard]:
        return [shard for path in paths if (shard := _shard(path, reading)).rows]

    train = shards_of(layout.train)
    if not train:
        raise UserError(f"{origin} has no training rows.")
    notes = []
    test = shards_of(layout.test)
    if all(shard.y is None for shard in test):
        test = [shard for shard in shards_of(layout.validation) if shard.y is not None]
        if test:
            notes.append(f"{origin} has no labelled test files, so its validation files are the test set.")
    shards = train + test
    used = {shard.path for shard in shards}
    if unused := [file.name for file in layout.files if file not in used]:
        notes.append(f"Not used from {origin}: {listed(unused)}.")
    notes += missing_shards(sorted(used))
    check_size(origin, sum(shard.size for shard in shards))
    starts = [0, *accumulate(shard.rows for shard in shards)]

    def where(index: int) -> str:
        shard = bisect_right(starts, index) - 1
        return f"row {index - starts[shard]} of {shards[shard].path}"

    train_labels, test_labels = _labels(train), _labels(test) if test else None
    files = [file for shard in shards for file in _encoded(shard.path, shard.image_column)]
    x = Encoded(np.arange(len(files)), files.__getitem__, where)
    cut = starts[len(train)]
    classes = tuple(dict.fromkeys(name for shard in shards for name in shard.classes))
    test_rows = Rows(x[cut:], *test_labels) if test_labels else None
    return Raw(origin, Rows(x[:cut], *train_labels), test_rows, classes, notes, "files")


@contextmanager
def opened(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(path) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        raise UserError(
            f"Cannot read {path} as Parquet: {str(error).splitlines()[0]}\n"
            "Copy or download it again. A clone made without Git LFS holds only pointers to such files."
        ) from None


def _shard(path: Path, reading: Reading) -> _Shard:
    """All of a file but its images, so that a mistake is found before the long work."""
    with opened(path) as file:
        schema, rows = file.schema_arrow, file.metadata.num_rows
        size = sum(file.metadata.row_group(group).total_byte_size for group in range(file.num_row_groups))
        check_size(str(path), size)
        names = class_names(schema, path)
        image = _image_column(path, schema)
        label, owner, group = (
            name and _choose(path, role, (name.lower(),), schema.names, [], schema.names)
            for role, name in (("label", reading.label), ("site", reading.site), ("group", reading.group))
        )
        label = label or _choose(path, "label", LABEL_COLUMNS, schema.names, list(names), schema.names)
        owner = owner or next((name for name in schema.names if name.lower() == OWNER_COLUMN), None)
        table = file.read(columns=list({name for name in (label, owner, group) if name}))

    def values(name: str) -> np.ndarray:
        what = f"{path}: the values of {name!r}"
        found = labels.column(np.array(table[name].to_pylist(), dtype=object), rows, what)
        return np.array(found.names)[found.codes]

    classes, y = names.get(label, ()), None
    if table[label].null_count < rows:
        y = values(label)
        if (y == "-1").all() and classes:
            y = None
        elif classes and (pa.types.is_integer(table[label].type) or pa.types.is_floating(table[label].type)):
            y = labels.named(table[label].to_numpy(), classes, str(path))
    return _Shard(
        path, image, classes, y, values(owner) if owner else None, values(group) if group else None, rows, size
    )


def class_names(schema: pa.Schema, path: Path) -> dict[str, tuple[str, ...]]:
    """The names that each class column's numbers stand for."""
    try:
        described = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
        features = described.get("info", {}).get("features", {})
        return {
            column: labels.declared(feature["names"])
            for column, feature in features.items()
            if column in schema.names and "names" in feature and feature.get("_type") == "ClassLabel"
        }
    except (ValueError, AttributeError, TypeError):
        raise UserError(f"{path} has damaged 'huggingface' metadata in its schema. Export the file again.") from None


def _image_column(path: Path, schema: pa.Schema) -> str:
    encoded = [column.name for column in schema if _holds_bytes(column.type)]
    return _choose(path, "image", IMAGE_COLUMNS, encoded, encoded, schema.names)


def _holds_bytes(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return any(child.name == "bytes" for child in kind)
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_binary_view(kind))


def _choose(path: Path, role: str, usual: tuple[str, ...], able: list[str], likely: list[str], all_: list[str]) -> str:
    """The column among `able` with a usual name, or else the only `likely` one."""
    choices = [column for name in usual for column in able if column.lower() == name][:1] or likely
    if len(choices) != 1:
        content = "PNG, JPEG or WebP bytes" if role == "image" else f"each row's {role}"
        raise UserError(
            f"{path} has no clear {role} column among {listed(all_)}. It needs one named {usual[0]!r}, with {content}."
        )
    return choices[0]


def _labels(shards: list[_Shard]) -> tuple[np.ndarray, np.ndarray | None, np.ndarray | None]:
    ys, owners = [], []
    for shard in shards:
        if shard.y is None:
            raise UserError(f"{shard.path} has no labelled rows. Label them, or move the file away.")
        if (shard.owner is None) != (shards[0].owner is None) or bool(shard.classes) != bool(shards[0].classes):
            raise UserError(
                f"Only one of {shards[0].path} and {shard.path} has class names or a {OWNER_COLUMN!r} column. "
                "Export both in the same way."
            )
        ys.append(shard.y)
        owners += [] if shard.owner is None else [shard.owner]
    groups = [shard.group for shard in shards if shard.group is not None]
    return np.concatenate(ys), np.concatenate(owners) if owners else None, np.concatenate(groups) if groups else None


def images_of(path: Path) -> Encoded:
    with opened(path) as file:
        files = _encoded(path, _image_column(path, file.schema_arrow))
    if not files:
        raise UserError(f"{path} has no rows.")
    return Encoded(np.arange(len(files)), files.__getitem__, lambda row: f"row {row} of {path}")


def _encoded(path: Path, column: str) -> list[bytes]:
    with opened(path) as file:
        cells = file.read(columns=[column]).column(0).to_pylist()
    files = [cell["bytes"] if isinstance(cell, dict) else cell for cell in cells]
    if None in files:
        raise UserError(
            f"Row {files.index(None)} of {path} has no image bytes. Embed the images: a path is not followed."
        )
    return files
