"""The files under a folder, found in one walk."""

import hashlib
import os
from collections.abc import Collection, Iterable
from pathlib import Path

from fedco.errors import UserError

MAX_DEPTH, MAX_FILES = 8, 5_000_000
_NOT_DATA = ("__MACOSX", "__pycache__", "@eaDir")

Folder = tuple[str, ...]
"""The names that lead from the root to a folder."""


class Tree:
    """Leaves out hidden files and folders, and follows links."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.folders: dict[Folder, list[str]] = {}
        """Each folder's files. Both are sorted."""
        self._count = 0
        self._walk((), ())

    def _walk(self, folder: Folder, above: tuple[str, ...]) -> None:
        path = self.root.joinpath(*folder)
        if (real := os.path.realpath(path)) in above or len(folder) > MAX_DEPTH:
            return
        with os.scandir(path) as found:
            entries = {e.name: e.is_dir() for e in found if e.name[0] != "." and e.name not in _NOT_DATA}
        self._count += len(entries)
        if self._count > MAX_FILES:
            raise UserError(f"{self.root} holds over {MAX_FILES:,} files, which is the limit.")
        self.folders[folder] = sorted(name for name, is_folder in entries.items() if not is_folder)
        for name in sorted(name for name, is_folder in entries.items() if is_folder):
            self._walk((*folder, name), (*above, real))

    def ending_in(self, suffixes: Collection[str]) -> dict[Folder, list[str]]:
        """The folders that have such files, with those files."""
        endings = tuple(suffixes)
        found = {at: [name for name in names if name.lower().endswith(endings)] for at, names in self.folders.items()}
        return {at: names for at, names in found.items() if names}

    def paths(self, files: dict[Folder, list[str]]) -> list[str]:
        prefixes = {folder: f"{self.root.joinpath(*folder)}/" for folder in files}
        return [prefixes[folder] + name for folder, names in files.items() for name in names]


def version(paths: Iterable[str]) -> str:
    """Changes when one of many files does. A copy keeps the size and the time of modification, but not of change."""
    stats = ((path, os.stat(path)) for path in paths)  # noqa: PTH116
    text = "\0".join([f"{path}\0{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}" for path, stat in stats])
    return hashlib.sha256(os.fsencode(text)).hexdigest()
