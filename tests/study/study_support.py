"""Tiny data, and comparison folders written by hand."""

import csv
import json

import numpy as np

from fedco.events import Listener
from fedco.study.results import FAILURE, PLAN, Comparison, Entry, Plan

TINY = {"rounds": 2, "epochs": 1, "clients": 3, "workers": 1, "device": "cpu", "progress": False, "report": False}


def blobs(seed=0):
    rng = np.random.default_rng(seed)
    centres, labels = 2 * rng.normal(size=(3, 5)), np.arange(180) % 3
    x = (centres[labels] + rng.normal(size=(180, 5))).astype(np.float32)
    return {"x_train": x[:120], "y_train": labels[:120], "x_test": x[120:], "y_test": labels[120:]}


def weights(cell):
    return (cell.folder / "model.safetensors").read_bytes()


def written(comparison):
    """When each finished run was written."""
    return {path: path.stat().st_mtime_ns for path in comparison.folder.glob("*/*/summary.json")}


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


class Notes(Listener):
    def __init__(self):
        self.lines, self.total, self.done = [], 0, 0

    def note(self, text):
        self.lines.append(text)

    def begin(self, label, total):
        self.total, self.done = total, 0

    def advance(self, amount):
        self.done += amount


def by_hand(folder, curves, target=None, classes=("a", "b"), clients=("0", "1"), **summary):
    """`curves` has, by method and then by seed, the accuracy of each round, or the status of an unfinished cell.

    A round takes 2 seconds and sends 300 bytes. A value of `summary` is a function of the method and the seed.
    """
    entries = []
    for method, seeds in curves.items():
        for seed, curve in enumerate(seeds):
            entries.append(Entry(method=method, seed=seed, point={}, folder=f"cells/{len(entries)}"))
            (cell := folder / entries[-1].folder).mkdir(parents=True)
            if isinstance(curve, str):
                if curve != "pending":
                    (cell / FAILURE).write_text(json.dumps({"status": curve, "error": "The loss is nan."}))
                continue
            lines = [{"seconds": 2, "bytes_down": 100, "bytes_up": 200, "test_accuracy": score} for score in curve]
            facts = {"test_accuracy": curve[-1], "classes": classes, "class_accuracy": [0.25, 0.5]}
            facts |= {"client_accuracy": [0.75, 0.125]} | {key: make(method, seed) for key, make in summary.items()}
            (cell / "config.toml").write_text("alpha = 0.5")
            (cell / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
            (cell / "clients.json").write_text(json.dumps({"names": clients}))
            (cell / "summary.json").write_text(json.dumps(facts))
    methods = {name: name for name in curves}
    plan = Plan(methods=methods, seeds=[0], baseline=next(iter(curves)), target=target, cells=entries)
    (folder / PLAN).write_text(plan.model_dump_json())
    return Comparison.read(folder)
