"""Make the embedded sample: the first images of each class of Fashion-MNIST.

Usage: python tools/make_sample.py [FOLDER], where FOLDER holds the four IDX files.
The default is where Debian's package dataset-fashion-mnist puts them.
"""

import gzip
import sys
from pathlib import Path

import numpy as np

from fedco.data.official import FASHION_CLASSES, idx
from fedco.data.sources import SAMPLE

PER_CLASS = {"train": 500, "test": 100}


def main(folder: Path) -> None:
    arrays = {"classes": np.array(FASHION_CLASSES)}
    for part, prefix in (("train", "train"), ("test", "t10k")):
        x = idx(gzip.decompress((folder / f"{prefix}-images-idx3-ubyte.gz").read_bytes()))
        y = idx(gzip.decompress((folder / f"{prefix}-labels-idx1-ubyte.gz").read_bytes()))
        rows = np.sort(np.concatenate([np.flatnonzero(y == label)[: PER_CLASS[part]] for label in np.unique(y)]))
        arrays |= {f"x_{part}": x[rows], f"y_{part}": y[rows]}
    np.savez_compressed(SAMPLE, **arrays)
    print(f"{SAMPLE}: {SAMPLE.stat().st_size:,} bytes")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "/usr/share/datasets/fashion-mnist"))
