"""Folders of images: class/, site/class/, and either within train/ and test/ or val/."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fedco.data import labels
from fedco.data.layout import split_named
from fedco.data.raw import Encoded, Raw, Rows, listed
from fedco.data.tree import Folder, Tree
from fedco.errors import UserError

SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".pgm", ".ppm")
_SHAPES = "Keep images as CLASS/, SITE/CLASS/, or either of those within train/ and test/."


@dataclass(frozen=True)
class _Place:
    folder: Folder
    split: str
    levels: Folder
    """The names below the common root, without that of the split."""


class ImageFolders:
    """What each folder stands for. With `sites`, two levels are SITE/CLASS even if no two sites share a class."""

    def __init__(self, tree: Tree, sites: bool) -> None:
        self._tree, self._images, self._notes = tree, tree.ending_in(SUFFIXES), list[str]()
        places = self._places()
        self._train = [place for place in places if place.split == "train" and place.levels]
        if not self._train:
            raise UserError(f"{tree.root} has images, but no folder for each class. {_SHAPES}")
        depths = Counter[int]()
        for place in self._train:
            depths[min(len(place.levels), 2)] += len(self._images[place.folder])
        pairs = {place.levels[:2] for place in self._train if len(place.levels) > 1}
        inner = Counter(labels.unified([pair[1] for pair in pairs]))
        self.sites = depths[2] > depths[1] and len(inner) > 1 and (sites or len(inner) < len(pairs))
        self._train = [place for place in self._train if len(place.levels) > self.sites]
        self._test = [place for place in places if place.split == "test" and place.levels]
        if not self._test:
            self._test = [place for place in places if place.split == "validation" and place.levels]
            self._notes += [f"{tree.root} has no test folder, so its validation images are the test set."] * bool(
                self._test
            )
        # The test images may be pooled, though the training images are kept by site.
        self._test_sites = self.sites and any(len(place.levels) > 1 for place in self._test)
        self._test = [place for place in self._test if len(place.levels) > self._test_sites]
        self.files = tree.paths({place.folder: self._images[place.folder] for place in self._train + self._test})

    def read(self) -> Raw:
        places, cut = self._train + self._test, len(self._train)
        depths = [self.sites] * cut + [self._test_sites] * len(self._test)
        classes = labels.unified([place.levels[depth] for place, depth in zip(places, depths, strict=True)])
        self._refuse_empty_classes(classes[:cut])
        counts = [len(self._images[place.folder]) for place in places]
        y, owners = (np.repeat(names, counts) for names in (classes, labels.unified([p.levels[0] for p in places])))
        x, rows = Encoded(np.array(self.files, object), lambda path: Path(path).read_bytes(), str), sum(counts[:cut])
        train = Rows(x[:rows], y[:rows], owners[:rows] if self.sites else None)
        test = Rows(x[rows:], y[rows:], owners[rows:] if self._test_sites else None) if self._test else None
        return Raw(str(self._tree.root), train, test, notes=self._notes + self._unused(places), kind="folders")

    def _places(self) -> list[_Place]:
        folders = list(self._images)
        for depth in range(max(map(len, folders))):
            # A class may be called "train", but then it has no folders within.
            if any(len(folder) > depth + 1 and split_named(folder[depth]) == "train" for folder in folders):
                splits = {f: split for f in folders if len(f) > depth and (split := split_named(f[depth]))}
                return _below_root([_Place(f, split, f[:depth] + f[depth + 1 :]) for f, split in splits.items()])
        return _below_root([_Place(folder, "train", folder) for folder in folders])

    def _refuse_empty_classes(self, trained: list[str]) -> None:
        known = set(map(labels.folded, trained))
        homes = {place.folder[: self.sites - len(place.levels)] for place in self._train}
        for folder in self._tree.folders:
            if folder and folder[:-1] in homes and labels.folded(folder[-1]) not in known:
                raise UserError(
                    f"The class folder {self._tree.root.joinpath(*folder)} holds no images. Add some, or remove it.\n"
                    f"Images end in {', '.join(SUFFIXES)}."
                )

    def _unused(self, places: list[_Place]) -> list[str]:
        used = {place.folder: set(self._images[place.folder]) for place in places}
        files = ((at, name) for at, names in self._tree.folders.items() for name in names)
        unused = ["/".join((*at, name)) for at, name in files if name not in used.get(at, ())]
        return [f"Not used from {self._tree.root}: {listed(unused, 3)}."] if unused else []


def _below_root(places: list[_Place]) -> list[_Place]:
    """Without the folders that only wrap the others, as an unpacked archive's do."""
    known: set[str] = set()
    for split in ("train", "test", "validation"):
        levels = [place.levels for place in places if place.split == split]
        # The first depth at which names differ, or are training's. Images that lie above it are strays.
        depths = range(max(map(len, levels), default=0))
        seen = ({labels.folded(names[depth]) for names in levels if len(names) > depth} for depth in depths)
        top = next((depth for depth, names in enumerate(seen) if len(names) > 1 or names & known), len(depths) - 1)
        places = [replace(p, levels=p.levels[max(top, 0) :]) if p.split == split else p for p in places]
        known |= {labels.folded(name) for place in places if place.split == "train" for name in place.levels[:2]}
    return places
