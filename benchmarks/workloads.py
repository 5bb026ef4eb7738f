"""The timed workloads, as files of images with owners, so that every contender trains the same clients."""

import argparse
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

HERE = Path(__file__).resolve().parent


class Workload(NamedTuple):
    model: str
    images: int
    clients: int
    alpha: float | None
    """None for an even, IID split."""
    per_round: int
    batch_size: int = 64
    lr: float = 0.01
    momentum: float = 0.9
    augment: str = "crop-flip"
    pixels: int = 32

    def save(self, cifar10: str, path: Path) -> Path:
        from fedco.config import Config
        from fedco.data.partition import partition
        from fedco.data.sources import load
        from fedco.events import Listener

        data = load(cifar10, Listener())
        split = {"alpha": self.alpha} if self.alpha else {"partition": "iid"}
        parts = partition(data, np.arange(self.images), Config(clients=self.clients, **split), np.random.default_rng(0))
        rows, owners = np.concatenate(parts), np.repeat(np.arange(self.clients), list(map(len, parts)))
        lines = np.arange(self.pixels) * 32 // self.pixels
        x, x_test = (images[:, lines][:, :, lines] for images in (data.train.x[rows], data.test.x[:100]))
        np.savez(
            path, x_train=x, y_train=data.train.y[rows], client_train=owners, x_test=x_test, y_test=data.test.y[:100]
        )
        return path

    def settings(self, path: Path, device: str) -> dict[str, Any]:
        """For `fedco.run`: one local epoch of FedAvg, and no evaluation before the end."""
        same = {key: getattr(self, key) for key in ("per_round", "batch_size", "lr", "momentum", "augment")}
        fixed = {"method": "fedavg", "partition": "natural", "epochs": 1, "eval_every": 0, "device": device}
        return {"data": str(path), "model": f"{HERE / 'models.py'}:{self.model}", **same, **fixed}


WORKLOADS = {
    "silo": Workload("silo", 3200, 10, 0.5, 10),
    "cnn": Workload("cnn", 50_000, 10, 0.05, 10),
    "devices": Workload("devices", 50_000, 1000, None, 50, batch_size=10, lr=0.1, momentum=0, augment="none"),
}


def parser(description: str | None) -> argparse.ArgumentParser:
    found = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    found.add_argument("--data", default="cifar10", help="CIFAR-10, by name or as a path")
    found.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="for every contender")
    return found


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_heading(*cells: str) -> None:
    print_row(*cells)
    print("|---" * len(cells) + "|")
