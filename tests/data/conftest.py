import io

import numpy as np
import pytest
from PIL import Image

from fedco.data.dataset import Data, Split
from fedco.events import Listener


class Recorder(Listener):
    def __init__(self):
        self.notes, self.stages = [], []

    def note(self, text):
        self.notes.append(text)

    def begin(self, label, total):
        self.stages.append([total, 0])

    def advance(self, amount):
        self.stages[-1][1] += amount


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("FEDCO_CACHE", str(folder))
    return folder


@pytest.fixture
def heard():
    return Recorder()


@pytest.fixture
def arrays():
    rng = np.random.default_rng(0)
    return {
        "x_train": rng.integers(256, size=(30, 6, 7, 3), dtype=np.uint8),
        "y_train": np.arange(30) % 3,
        "x_test": rng.integers(256, size=(9, 6, 7, 3), dtype=np.uint8),
        "y_test": np.arange(9) % 3,
    }


@pytest.fixture(scope="session")
def encode():
    def encode(pixels, kind="PNG", **options):
        stream = io.BytesIO()
        (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(stream, kind, **options)
        return stream.getvalue()

    return encode


@pytest.fixture(scope="session")
def as_data():
    """`Data` around given arrays, with no reader in between."""

    def as_data(x=None, y=None, owner=None, owners=(), mean=(0.0,), std=(1.0,)):
        x = np.zeros((len(y), 1), np.float32) if x is None else x
        y = np.zeros(len(x), np.int64) if y is None else y
        split = Split(x, y, owner)
        return Data(split, split, tuple(map(str, range(y.max() + 1))), owners, tuple(mean), tuple(std), "")

    return as_data
