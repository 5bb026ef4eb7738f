"""Folders of images: class/, site/class/, and either with train/ and test/ or val/."""

from pathlib import Path

import numpy as np

from fedco.data import labels
from fedco.data.places import SHAPES, Place, places
from fedco.data.raw import Encoded, Raw, Rows, listed
from fedco.data.tree import Tree
from fedco.errors import UserError

SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".pgm", ".ppm")
LEAST_GROUPS = 5
"""The subfolders that a class has on average, from which each is taken for a patient or the like."""


class ImageFolders:
    """What each folder stands for. `sites` says whether two levels are SITE/CLASS, if the user has."""

    def __init__(self, tree: Tree, sites: bool | None) -> None:
        self._tree, self._images, self._notes = tree, tree.ending_in(SUFFIXES), list[str]()
        self._counts = {folder: len(names) for folder, names in self._images.items()}
        found = [place for place in places(tree.root, self._counts) if place.depths]
        train = [place for place in found if place.split == "train"]
        if not train:
            raise UserError(f"{tree.root} has images, but no folder for each class. {SHAPES}")
        self.sites = sites is not False and self._has_sites(train, bool(sites))
        self._train = [place for place in train if len(place.depths) > self.sites]
        self._test = self._test_places(found)
        # The test images may be pooled, though the training images are kept by site.
        self._test_sites = self.sites and any(len(place.depths) > 1 for place in self._test)
        self._test = [place for place in self._test if len(place.depths) > self._test_sites]
        self.files = tree.paths({place.folder: self._images[place.folder] for place in self._train + self._test})

    def read(self) -> Raw:
        used, cut = self._train + self._test, len(self._train)
        depths = [self.sites] * cut + [self._test_sites] * len(self._test)
        counts = [self._counts[place.folder] for place in used]
        classes = labels.unified([place.levels[depth] for place, depth in zip(used, depths, strict=True)], counts)
        self._refuse_empty_classes(classes[:cut])
        y, owners = (
            np.repeat(names, counts) for names in (classes, labels.unified([p.levels[0] for p in used], counts))
        )
        x, rows = Encoded.of_files(self.files), sum(counts[:cut])
        train = Rows(x[:rows], y[:rows], owners[:rows] if self.sites else None, self._groups(len(set(classes))))
        test = Rows(x[rows:], y[rows:], owners[rows:] if self._test_sites else None) if self._test else None
        return Raw(str(self._tree.root), train, test, notes=self._notes + self._unused(used), kind="folders")

    def _has_sites(self, train: list[Place], expected: bool) -> bool:
        deep = [place for place in train if len(place.depths) > 1]
        pairs = {place.levels[:2] for place in deep}
        inner = {labels.folded(name) for _, name in pairs}
        most = 2 * sum(self._counts[p.folder] for p in deep) > sum(self._counts[p.folder] for p in train)
        return most and len(inner) > 1 and (expected or len(inner) <= 0.8 * len(pairs))

    def _test_places(self, found: list[Place]) -> list[Place]:
        classes = {labels.folded(place.levels[self.sites]) for place in self._train}
        for split in "test", "validation":
            own = [place for place in found if place.split == split]
            # A competition's test images have no classes, and lie in one folder.
            if len(own) > 1 or any(labels.folded(name) in classes for place in own for name in place.levels):
                if split == "validation":
                    self._notes.append(
                        f"{self._tree.root} has no labelled test images, so it is tested on validation's."
                    )
                return own
        return []

    def _groups(self, classes: int) -> np.ndarray | None:
        """Each training image's subfolder, or else its own path."""
        depth = self.sites + 1
        names = {
            p.folder: "/".join([*p.levels[: self.sites], p.levels[depth]]) for p in self._train if p.levels[depth:]
        }
        if len(set(names.values())) < LEAST_GROUPS * classes:
            if names:
                self._notes.append(f"Subfolders such as {Path(*next(iter(names)))} count as their class's own images.")
            return None
        self._notes.append(f"Each subfolder of a class, such as {Path(*next(iter(names)))}, is a group.")
        folders = [place.folder for place in self._train for _ in range(self._counts[place.folder])]
        return np.array([names.get(folder, file) for folder, file in zip(folders, self.files, strict=False)], object)

    def _refuse_empty_classes(self, trained: list[str]) -> None:
        known, homes = set(map(labels.folded, trained)), {p.folder[: p.depths[self.sites]] for p in self._train}
        filled = {folder[:depth] for folder in self._images for depth in range(len(folder) + 1)}
        for folder in self._tree.folders:
            if folder not in filled and folder[:-1] in homes and labels.folded(folder[-1]) not in known:
                raise UserError(
                    f"The class folder {self._tree.root.joinpath(*folder)} holds no images. Add some, or remove it.\n"
                    f"Images end in {', '.join(SUFFIXES)}."
                )

    def _unused(self, used: list[Place]) -> list[str]:
        images = {place.folder: set(self._images[place.folder]) for place in used}
        files = ((at, name) for at, names in self._tree.folders.items() for name in names)
        unused = ["/".join((*at, name)) for at, name in files if name not in images.get(at, ())]
        return [f"Not used from {self._tree.root}: {listed(unused, 3)}."] if unused else []
