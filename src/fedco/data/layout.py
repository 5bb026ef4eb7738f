"""Which Parquet files of a folder hold the training rows, and which the test rows."""

import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from fedco.data.raw import listed
from fedco.errors import UserError

SUFFIXES = (".parquet", ".parq", ".pq")
MAX_DEPTH = 3
_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test", "eval": "test"} | dict.fromkeys(
    ("validation", "valid", "val", "dev"), "validation"
)


@dataclass
class Layout:
    train: list[Path] = field(default_factory=list)
    test: list[Path] = field(default_factory=list)
    validation: list[Path] = field(default_factory=list)
    other: list[Path] = field(default_factory=list)

    @property
    def files(self) -> list[Path]:
        return self.train + self.test + self.validation + self.other


def find(path: Path) -> Layout:
    """Sort the files by the words in their names, such as `data/train-00000-of-00002.parquet` or `test/0.parquet`."""
    if not path.is_dir():
        return Layout(train=[path])
    layout, subsets = Layout(), set()
    for file in _files(path, MAX_DEPTH):
        parts = file.relative_to(path).parts
        for depth, part in enumerate(parts):
            if splits := {_SPLITS[word] for word in re.findall("[a-z]+", part.lower()) if word in _SPLITS}:
                getattr(layout, splits.pop() if len(splits) == 1 else "other").append(file)
                subsets.add(Path(*parts[:depth]))
                break
        else:
            layout.other.append(file)
    if not layout.files:
        raise UserError(f"{path} holds no Parquet files. --data takes an .npz, a Parquet file, or a folder of Parquet.")
    if len(subsets) > 1:
        raise UserError(f"{path} holds several data sets, in {listed(sorted(subsets))}. Give --data one of them.")
    if not layout.train:
        if layout.test or layout.validation:
            raise UserError(
                f"{path} has no training files among {listed(file.name for file in layout.files)}. "
                "Put 'train' in their names."
            )
        return Layout(train=layout.other)
    return layout


def missing_shards(files: list[Path]) -> list[str]:
    """A note for each series such as `train-00002-of-00005` that has gaps, as a broken download leaves."""
    found = [(file.parent, re.match(r"(.*-)[0-9]+-of-([0-9]+)", file.name)) for file in files]
    series = Counter((folder / f"{match[1]}*", int(match[2])) for folder, match in found if match)
    return [
        f"Only {count} of the {total} files {pattern} are present."
        for (pattern, total), count in series.items()
        if count < total
    ]


def _files(folder: Path, depth: int) -> list[Path]:
    found = []
    for entry in sorted(folder.iterdir()):
        if entry.name.startswith((".", "_")):
            continue
        if entry.is_dir():
            found += _files(entry, depth - 1) if depth else []
        elif entry.suffix.lower() in SUFFIXES:
            found.append(entry)
    return found
