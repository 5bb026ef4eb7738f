"""Folders of any size with known numbers, made without training, and ways to read a page."""

import html
import json
import re

import numpy as np

from fedco.config import Config
from fedco.study.results import Entry, Plan

NAMES = [
    "<b>x</b>",
    "=1+1",
    "a_b%$",
    "$x$",
    "_hidden",
    "猫と犬",
    r"$\oops{$",
    "[red]y[/]",
    "\x1b[2J\nz",
    "long " * 200 + "end",
]


def split_of(counts, names=None, classes=None):
    counts = np.asarray(counts)
    return {
        "names": names or [str(client) for client in range(len(counts))],
        "classes": classes or [f"c{label}" for label in range(counts.shape[1])],
        "counts": counts.tolist(),
    }


def awkward_split():
    return split_of(1 + np.arange(100).reshape(10, 10) % 7, NAMES, NAMES)


def make_run(folder, accuracies, split=None, *, finished=True, weights=None, summary=None, **settings):
    """A round for each accuracy, which is None where the round was not evaluated. `weights` gives a round's."""
    split = split or split_of([[3, 1], [0, 4]])
    folder.mkdir(parents=True)
    config = Config(**{"model": "mlp", "rounds": len(accuracies), "clients": len(split["names"]), **settings})
    (folder / "config.toml").write_text(config.to_toml())
    (folder / "clients.json").write_text(json.dumps(split))
    with (folder / "metrics.jsonl").open("w") as file:
        for number, accuracy in enumerate(accuracies, 1):
            line = {"round": number, "seconds": 2, "train_loss": 1 / number, "bytes_down": 3000, "bytes_up": 1000}
            line |= {} if accuracy is None else {"test_accuracy": accuracy, "eval_seconds": 0.5}
            print(json.dumps(line | ({"weights": weights(number)} if weights else {})), file=file)
    if finished:
        ending = {
            "rounds": len(accuracies),
            "test_accuracy": accuracies[-1],
            "classes": split["classes"],
            "class_accuracy": np.linspace(0.9, 0.1, len(split["classes"])).tolist(),
            "client_accuracy": np.linspace(0.2, 0.8, len(split["names"])).tolist(),
        }
        (folder / "summary.json").write_text(json.dumps(ending | (summary or {})))
    return folder


def make_comparison(folder, outcomes, split=None):
    """`outcomes` maps (method, alpha, seed) to a last accuracy, "diverged", "running" or "pending"."""
    methods, alphas, seeds = (list(dict.fromkeys(column)) for column in zip(*outcomes, strict=True))
    folder.mkdir(parents=True)
    cells = []
    for index, ((method, alpha, seed), outcome) in enumerate(outcomes.items()):
        point = {"alpha": alpha} if len(alphas) > 1 else {}
        cells.append(Entry(method=method, seed=seed, point=point, folder=f"cells/{index}"))
        cell, settings = folder / cells[-1].folder, {"alpha": alpha, "seed": seed, "rounds": 3}
        if isinstance(outcome, float):
            make_run(cell, [0.2, 0.95, outcome], split, **settings)
        elif outcome != "pending":
            make_run(cell, [0.1, 0.15], split, finished=False, **settings)
        if outcome == "diverged":
            (cell / "failure.json").write_text(json.dumps({"status": "diverged", "error": "The step is <i>NaN</i>."}))
    sweep = {"alpha": alphas} if len(alphas) > 1 else {}
    plan = Plan(methods={name: name for name in methods}, seeds=seeds, sweep=sweep, baseline=methods[0], cells=cells)
    (folder / "comparison.json").write_text(plan.model_dump_json())
    return folder


def words(markup):
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", markup)).split())


def figures(path):
    """The text of each figure on a page, by its name."""
    found = re.findall(r'<figure id="([^"]*)"(.*?)</figure>', path.read_text(), re.DOTALL)
    return {name: words(markup) for name, markup in found}


def plates(page):
    return {plate.name: plate.figure for section in page.sections for plate in section.plates}
