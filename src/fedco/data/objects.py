"""Data that Python code passes in: arrays, tensors and Datasets."""

from collections.abc import Iterable, Mapping, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset

from fedco.data import labels, npz
from fedco.data.raw import Raw, Rows, by, check_size
from fedco.errors import UserError
from fedco.events import Listener
from fedco.seeds import global_generators

ORIGIN = "The data"


def read(source: Any, listener: Listener) -> Raw:
    if isinstance(source, Mapping):
        keys = npz.match_keys([key for key, value in source.items() if value is not None], ORIGIN)
        return npz.from_arrays({key: array(source[spelt], key) for key, spelt in keys.items()}, ORIGIN)
    parts = list(source) if isinstance(source, tuple | list) else [source]
    if len(parts) in (1, 2) and all(map(_is_dataset, parts)):
        # A Dataset's random transforms draw on the global generators, and a resumed run must find the same data.
        with global_generators(np.random.default_rng(0)):
            rows = [_rows(dataset, part, listener) for dataset, part in zip(parts, ("training", "test"), strict=False)]
        return _with_names(rows, [_class_names(dataset) for dataset in parts])
    if len(parts) == 2 and all(isinstance(part, tuple) and len(part) == 2 for part in parts):
        parts = [*parts[0], *parts[1]]
    if len(parts) in (2, 4) and not any(_is_dataset(part) or isinstance(part, DataLoader) for part in parts):
        return read(dict(zip(npz.KEYS, parts, strict=False)), listener)
    raise UserError(
        f"Cannot use this {type(source).__name__} as data. Pass a name, a path, (x_train, y_train, x_test, y_test), "
        "(x, y), a mapping with those four keys, a Dataset, or (train, test) Datasets.\n"
        "For a DataLoader, pass its .dataset."
    )


def _is_dataset(value: object) -> bool:
    if isinstance(value, tuple | list | str | Mapping) or hasattr(value, "__array__"):
        return False
    return isinstance(value, IterableDataset) or (isinstance(value, Sized) and hasattr(value, "__getitem__"))


def array(value: Any, what: str) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    try:
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise UserError(f"{ORIGIN}: {what} is not one array ({error}). Give every sample the same shape.") from None


def _rows(dataset: Any, part: str, listener: Listener) -> Rows:
    length = len(dataset) if isinstance(dataset, Sized) else 0
    items: Iterable[Any] = dataset if isinstance(dataset, IterableDataset) else (dataset[i] for i in range(length))
    if length:
        listener.begin(f"Reading the {part} Dataset", length)
    xs: list[np.ndarray] = []
    ys: list[np.ndarray] = []
    for index, item in enumerate(items):
        what = f"item {index} of the {part} Dataset"
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise UserError(f"{ORIGIN}: {what} is not a pair. Make the Dataset return (sample, label).")
        # A Dataset may hand out the same buffer again.
        xs.append(_sample(item[0], what).copy())
        ys.append(array(item[1], what).copy())
        check_size(ORIGIN, xs[0].nbytes * max(length, len(xs)))
        for found in (xs, ys):
            if found[-1].shape != found[0].shape:
                raise UserError(
                    f"{ORIGIN}: {what} has the shape {by(found[-1].shape)} where the first has {by(found[0].shape)}. "
                    "Give all items one shape, as with a Resize transform."
                )
        if length:
            listener.advance(1)
    if not xs:
        raise UserError(f"{ORIGIN}: the {part} Dataset is empty.")
    return Rows(np.stack(xs), np.stack(ys))


def _sample(value: Any, what: str) -> np.ndarray:
    if not hasattr(value, "getbands"):
        return array(value, what)
    from fedco.data.images import pixels

    try:
        return pixels(value)
    except (OSError, ValueError) as error:
        raise UserError(f"{ORIGIN}: cannot use the image in {what}: {error}.") from None


def _class_names(dataset: Any) -> tuple[str, ...]:
    """torchvision's `classes`, unless a `target_transform` has changed what the numbers mean."""
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    names = getattr(dataset, "classes", None)
    usable = isinstance(names, list | tuple) and getattr(dataset, "target_transform", None) is None
    return labels.declared(names or ()) if usable else ()


def _with_names(parts: list[Rows], names: list[tuple[str, ...]]) -> Raw:
    """Two ImageFolders number their classes separately, so a number is replaced by its name where all have one."""
    pairs = list(zip(parts, names, strict=True))
    classes: tuple[str, ...] = ()
    if all(
        rows.y.dtype.kind in "iu" and rows.y.ndim == 1 and 0 <= rows.y.min() <= rows.y.max() < len(own)
        for rows, own in pairs
    ):
        parts = [Rows(rows.x, labels.named(rows.y, own, ORIGIN)) for rows, own in pairs]
        classes = names[0]
    return Raw(ORIGIN, parts[0], parts[1] if len(parts) == 2 else None, classes)
