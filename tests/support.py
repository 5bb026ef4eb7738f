"""Small data, awkward models and probes that several test files share."""

import os
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

from fedco.events import Listener
from fedco.methods import Part, registry

METHODS = [*registry.COMBINATIONS, *registry.PARTS]


def make_vectors(rows=240, classes=4, width=6):
    rng = np.random.default_rng(0)
    centres = 2 * rng.normal(size=(classes, width))
    data = {}
    for split, size in [("train", rows), ("test", 80)]:
        data[f"y_{split}"] = labels = np.arange(size) % classes
        data[f"x_{split}"] = (centres[labels] + rng.normal(size=(size, width))).astype(np.float32)
    return data


def owned(labels_by_client, shape=(6,)):
    """Settings for clients that hold exactly these labels. A row's values depend on its class."""
    rng = np.random.default_rng(1)
    labels = np.concatenate(labels_by_client)
    test = np.arange(40) % (labels.max() + 1)
    centres = rng.uniform(60, 190, size=(labels.max() + 1, *shape))

    def rows(y):
        x = centres[y] + rng.normal(0, 20, size=(len(y), *shape))
        return x.clip(0, 255).astype(np.uint8) if len(shape) > 1 else x.astype(np.float32)

    owners = np.repeat(np.arange(len(labels_by_client)), list(map(len, labels_by_client)))
    data = {"x_train": rows(labels), "y_train": labels, "client_train": owners, "x_test": rows(test), "y_test": test}
    return {"data": data, "partition": "natural"}


def awkward_clients():
    """Of 1, 3, 65 and 20 samples, with one class, one class, every class, and one class missing."""
    return owned([[0], [1, 1, 1], np.arange(65) % 4, np.arange(20) % 3], shape=(6, 6, 3))


class Awkward(nn.Module):
    """Dropout, a frozen layer, tied and unused weights, odd buffers, and BatchNorm on a 1×1 map and on a vector."""

    def __init__(self, classes):
        super().__init__()
        self.body = nn.Sequential(
            *(nn.Conv2d(3, 5, 3, bias=False), nn.BatchNorm2d(5), nn.ReLU()),
            *(nn.Conv2d(5, 8, 4), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Dropout(0.2)),
        )
        self.frozen = nn.Linear(8, 8).requires_grad_(False)
        self.first, self.second, self.unused = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(2, 2)
        self.second.weight = self.first.weight
        self.norm, self.head = nn.BatchNorm1d(8), nn.Linear(8, classes)
        self.register_buffer("mask", torch.tensor([True, False] * 4))
        self.register_buffer("serial", torch.tensor([2**60 + 1]))
        self.register_buffer("small", torch.tensor([3], dtype=torch.int16))
        self.register_buffer("floor", torch.tensor(-float("inf")))

    def forward(self, x):
        x = self.second(self.first(self.frozen(self.body(x))).tanh())
        return self.head(torch.maximum(self.norm(x) * self.mask, self.floor))


def normed(classes):
    return nn.Sequential(nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, classes))


def model_bytes(result):
    return (result.folder / "model.safetensors").read_bytes()


def untimed(result):
    return [{key: value for key, value in line.items() if "seconds" not in key} for line in result.metrics]


def standardised(result, x):
    """Rows as the summary tells a user to prepare them."""
    x = torch.as_tensor(np.array(x))
    mean, std = (torch.tensor(result.summary["normalize"][key]) for key in ("mean", "std"))
    if x.dtype == torch.uint8:
        return ((x / 255 - mean) / std).permute(0, 3, 1, 2).contiguous()
    return (x - mean) / std


class Heard(Listener):
    def __init__(self):
        self.notes = []

    def note(self, text):
        self.notes.append(text)


class Witness(Part):
    """Changes no number, and holds a client back until `processes` processes have each trained one."""

    folder: str
    processes: int

    def send(self, client):
        (Path(self.folder) / str(os.getpid())).touch()
        wait_until(lambda: len(list(Path(self.folder).iterdir())) >= self.processes)
        return {}


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.02)
