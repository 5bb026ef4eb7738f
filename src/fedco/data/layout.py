"""Which files of a folder hold the training rows, and which the test rows."""

import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from fedco.data.raw import listed
from fedco.errors import UserError

PARQUET = (".parquet", ".parq", ".pq")
TEXT, WORKBOOKS = (".csv", ".tsv", ".tab"), (".xlsx", ".xlsm", ".xls", ".ods")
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


def split_named(name: str) -> str | None:
    """The split that a file's or a folder's name mentions, or "other" if it mentions two."""
    splits = {_SPLITS[word] for word in _words(name) if word in _SPLITS}
    return "other" if len(splits) > 1 else next(iter(splits), None)


def words_beside_split(name: str) -> bool:
    return any(word not in _SPLITS for word in _words(name))


def _words(name: str) -> list[str]:
    """Without those that say nothing, as in TrainData or testset."""
    words = (word.lower() for word in re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name))
    return [stem for word in words if (stem := re.sub("(data)?(set|data|images?|imgs?)$", "", word))]


def find(path: Path, files: list[Path]) -> Layout:
    """Sort the files by the words in their names, such as `data/train-00000-of-00002.parquet` or `test/0.parquet`."""
    layout, subsets = Layout(), set()
    for file in files:
        parts = file.relative_to(path).parts
        for depth, part in enumerate(parts):
            if split := split_named(part):
                getattr(layout, split).append(file)
                subsets.add(Path(*parts[:depth]))
                break
        else:
            layout.other.append(file)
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
