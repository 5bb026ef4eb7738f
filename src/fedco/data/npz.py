"""NumPy's `.npz`, and mappings with the same keys."""

import zipfile
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path
from tokenize import TokenError

import numpy as np

from fedco.data import labels
from fedco.data.raw import Raw, Rows, check_size, listed
from fedco.errors import UserError

KEYS = ("x_train", "y_train", "x_test", "y_test", "client_train", "client_test", "classes")
_DAMAGE = (ValueError, EOFError, RuntimeError, SyntaxError, TokenError, zipfile.BadZipFile, zlib.error)


def read(path: Path) -> Raw:
    arrays = {}
    try:
        with zipfile.ZipFile(path) as archive:
            members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
            keys = match_keys(members, str(path))
            check_size(str(path), sum(members[spelt].file_size for spelt in keys.values()))
            for key, spelt in keys.items():
                with archive.open(members[spelt]) as stream:
                    arrays[key] = np.lib.format.read_array(stream, allow_pickle=False)
                    # The archive's checksum is compared only at the end of a member.
                    stream.read()
    except UserError:
        raise
    except _DAMAGE as error:
        if "allow_pickle" in str(error):
            raise UserError(
                f"{path}: {spelt} holds Python objects, and unpickling them could run code.\n"
                "Save it as numbers or text, as with array.astype(str) or array.astype('float32')."
            ) from None
        raise UserError(f"{path} is damaged, or is no .npz file ({error}). Save it with numpy.savez.") from None
    return from_arrays(arrays, str(path))


def match_keys(found: Collection[str], origin: str) -> dict[str, str]:
    """How `found` spells each of the keys that it has. `X_train` is as common as `x_train`."""
    keys: dict[str, str] = {}
    for spelt in found:
        key = str(spelt).lower()
        if key in keys:
            raise UserError(f"{origin} has both {keys[key]} and {spelt}. Keep one.")
        if key in KEYS:
            keys[key] = spelt
    # A key such as test_x shows that test rows were meant, and making others would hide the mistake.
    has_test = any("test" in str(spelt).lower() for spelt in found)
    if missing := [key for key in KEYS[: 4 if has_test else 2] if key not in keys]:
        raise UserError(
            f"{origin} lacks {' and '.join(missing)}; it has {listed(found)}.\n"
            "The keys are x_train, y_train, x_test and y_test, with client_train and client_test for owners."
        )
    return keys


def from_arrays(arrays: Mapping[str, np.ndarray], origin: str) -> Raw:
    parts = [part for part in ("train", "test") if f"x_{part}" in arrays]
    ys = [arrays[f"y_{part}"] for part in parts]
    classes = labels.declared(arrays["classes"].ravel().tolist()) if "classes" in arrays else ()
    if classes and all(y.ndim and y.dtype.kind in "biuf" for y in ys):
        whats = [f"{origin}: the labels y_{part}" for part in parts]
        columns = [labels.column(y, len(y), what) for y, what in zip(ys, whats, strict=True)]
        # scikit-learn's `classes_` lists the labels themselves, and torchvision's `classes` names their numbers.
        if not {name for column in columns for name in column.names} <= set(classes):
            numbers = [np.array([int(name) for name in column.names])[column.codes] for column in columns]
            ys = [labels.named(y, classes, f"{origin}: y_{part}") for y, part in zip(numbers, parts, strict=True)]
    train, *test = (Rows(arrays[f"x_{p}"], y, arrays.get(f"client_{p}")) for p, y in zip(parts, ys, strict=True))
    return Raw(origin, train, test[0] if test else None, classes)
