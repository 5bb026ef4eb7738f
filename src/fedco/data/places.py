"""Which names on the way to a folder of images are its split, and which may be its site and its class."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from fedco.data.labels import folded
from fedco.data.layout import split_named, words_beside_split
from fedco.data.raw import listed
from fedco.data.tree import Folder
from fedco.errors import UserError

SHAPES = "Keep images as CLASS/ or SITE/CLASS/, with train/ and test/ at one level if you have them."


class Place(NamedTuple):
    folder: Folder
    split: str
    depths: tuple[int, ...]
    """Those of the folder's names that tell it from others."""

    @property
    def levels(self) -> Folder:
        return tuple(self.folder[depth] for depth in self.depths)


def places(root: Path, counts: Mapping[Folder, int]) -> list[Place]:
    """Of the folders that have so many images. Strays get none."""
    folders = _without_masks(list(counts))
    found = {folder: Place(folder, "train", tuple(range(len(folder)))) for folder in folders}
    for depth in range(max(map(len, folders))):
        if splits := _splits(root, [folder for folder in folders if len(folder) > depth], depth):
            # Where only the test images have a folder of their own, the others are for training.
            if "train" in splits.values():
                outside, found = [folder for folder in folders if folder not in splits and len(folder) > depth], {}
                if sum(map(counts.__getitem__, outside)) > sum(map(counts.__getitem__, splits)):
                    raise UserError(f"Most images of {root}, as in {Path(*outside[0])}, are in no split. {SHAPES}")
            found |= {f: Place(f, split, (*range(depth), *range(depth + 1, len(f)))) for f, split in splits.items()}
            break
    return _unwrapped(list(found.values()))


def _without_masks(folders: list[Folder]) -> list[Folder]:
    """Beside a folder called images, these are no class."""
    homes = {folder[:depth] for folder in folders for depth, name in enumerate(folder) if name.lower() == "images"}

    def masks(folder: Folder) -> bool:
        return any(
            folder[:d] in homes and re.fullmatch("(?i)(mask|label|annotation)s?", n) for d, n in enumerate(folder)
        )

    return [folder for folder in folders if not masks(folder)]


def _splits(root: Path, folders: list[Folder], depth: int) -> dict[Folder, str]:
    """Empty unless the names at this depth are splits."""
    splits = {folder: split for folder in folders if (split := split_named(folder[depth]))}
    # A class may be called "train", and a site "Army Training Hospital".
    plain = {
        split for folder, split in splits.items() if len(folder) > depth + 1 and not words_beside_split(folder[depth])
    }
    paired = (
        {"train"} < set(splits.values()) - {"other"} and max(map(len, splits)) > 1 and len(splits) > len(folders) / 2
    )
    if not (paired or plain - {"other"}):
        return {}
    names = defaultdict(set)
    for folder, split in splits.items():
        names[folder[:depth], split].add(folder[depth])
    for (parent, split), own in names.items():
        if len(own) > 1:
            raise UserError(f"{root.joinpath(*parent)} has several {split} folders, {listed(sorted(own))}. {SHAPES}")
    return splits


def _unwrapped(found: list[Place]) -> list[Place]:
    """Without the folders that only wrap others, as an unpacked archive's do."""
    children = defaultdict(set)
    for place in found:
        for index, name in enumerate(levels := place.levels):
            children[place.split, levels[:index]].add(name)
    telling = {folded(name) for names in children.values() if len(names) > 1 for name in names}

    def tells(place: Place, index: int) -> bool:
        return folded(place.levels[index]) in telling or (place.split, place.levels[: index + 1]) not in children

    return [p._replace(depths=tuple(depth for index, depth in enumerate(p.depths) if tells(p, index))) for p in found]
