"""Which reader a file or a folder needs, and what tells whether it has changed."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from fedco.data import cache, folders, layout, npz, official, tree
from fedco.data.raw import Raw, Reading
from fedco.errors import UserError

if TYPE_CHECKING:
    from fedco.data.cells import Cells

TABLES = (*layout.PARQUET, *layout.TEXT, *layout.WORKBOOKS)
SUFFIXES = (".npz", ".txt", *TABLES, *official.ARCHIVES)
KINDS = "Give a folder of images, a table (CSV, TSV, Excel or Parquet), an .npz, or an official download."


class Found(NamedTuple):
    version: object
    read: Callable[[], Raw]
    variant: object = None
    """The settings on which the result depends."""
    may_be_encoded: bool = True
    cells: Callable[[], "Cells | None"] = lambda: None
    """Reads a table without encoding it."""


def find(path: Path, reading: Reading) -> Found:
    name = path.name.lower()
    if path.is_dir():
        return _in_folder(tree.Tree(path), reading)
    if not name.endswith((".npz", *official.ARCHIVES)):
        return _in_columns(path, layout.Layout(train=[path]), reading)
    refuse_columns(path, reading)
    if name.endswith(".npz"):
        return Found(cache.stamp(path), lambda: npz.read(path), may_be_encoded=False)
    return Found(cache.stamp(path), lambda: official.read(str(path), [path]))


def refuse_columns(origin: object, reading: Reading) -> None:
    for flag in ("label", "site", "group"):
        if getattr(reading, flag):
            raise UserError(f"--{flag} names a column, and {origin} is no table. Leave it out.")


def _in_folder(found: tree.Tree, reading: Reading) -> Found:
    root = found.root
    if any(map(official.marks, found.folders.values())):
        refuse_columns(root, reading)
        files = found.paths(found.folders)
        return Found(tree.version(files), lambda: official.read(str(root), list(map(Path, files))))
    # Spark and Excel leave such files beside the data.
    parquet, sheets = (
        [path for path in map(Path, found.paths(found.ending_in(suffixes))) if not _is_scratch(path.relative_to(root))]
        for suffixes in (layout.PARQUET, layout.TEXT + layout.WORKBOOKS)
    )
    images = found.ending_in(folders.SUFFIXES)
    # Images often come with a table about them, and a table with a few figures.
    if parquet and sum(map(os.path.getsize, parquet)) > sum(map(os.path.getsize, found.paths(images))):
        return _in_columns(root, layout.find(root, parquet), reading)
    if sheets and (reading.label or not images):
        return _in_columns(root, layout.find(root, sheets), reading)
    if not images:
        raise UserError(f"{root} holds no images and no tables. {KINDS}")
    refuse_columns(root, reading)
    kept = folders.ImageFolders(found, reading.sites)
    return Found(
        [tree.version(kept.files), sum(map(len, found.folders.values())), len(found.folders)], kept.read, kept.sites
    )


def _is_scratch(path: Path) -> bool:
    return any(part.startswith(("_", "~$")) for part in path.parts)


def _in_columns(path: Path, files: layout.Layout, reading: Reading) -> Found:
    in_parquet = files.train[0].name.lower().endswith(layout.PARQUET)

    def cells() -> "Cells | None":
        from fedco.data import parquet, table

        return None if in_parquet and parquet.holds_images(files.train[0]) else table.read(files, str(path), reading)

    def read() -> Raw:
        from fedco.data import parquet

        return found.encoded() if (found := cells()) else parquet.read(files, str(path), reading)

    variant = reading.label, reading.site, reading.group, reading.table.model_dump()
    return Found([cache.stamp(file) for file in files.files], read, variant, in_parquet, cells)
