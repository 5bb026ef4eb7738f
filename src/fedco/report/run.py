"""The page of one run."""

from collections import Counter
from itertools import accumulate

import numpy as np
from rich.filesize import decimal

from fedco.records import Result
from fedco.report.canvas import INK
from fedco.report.charts import by_round, curves, how_to_read, profile
from fedco.report.clients import CLIENT, LISTED, data_name, split_section, split_words
from fedco.report.confusion import confusion_plate, sites_section
from fedco.report.page import Fact, Listing, Page, Plate, Section
from fedco.report.protection import protection_section
from fedco.report.skew import Split
from fedco.report.weights import weight_plates
from fedco.report.words import byte_unit, counted, duration, percent, shorten

_BY_CLIENT = {"client_accuracy": "Global model", "own_accuracy": "Own model"}


def run_page(run: Result) -> Page:
    config, described = run.config, run.clients()
    names, classes = described["names"], described["classes"]
    split = Split.of(described) if "counts" in described else None  # which privacy and a secure sum hide
    by_client = {label: run.summary[key] for key, label in _BY_CLIENT.items() if key in run.summary}
    sections = [
        Section("Training", _training(run)),
        protection_section(run, names),
        sites_section(run.summary.get("sites", []), classes),
        _who_is_served(run, names, split, by_client),
        *([split_section(split, by_client)] if split else []),
        Section("Aggregation", weight_plates(run.metrics, split, config["rounds"]) if split else []),
        Section("Cost", _cost(run)),
    ]
    notices = []
    if not run.summary:
        notices.append(f"This run has not finished: it has had {len(run.metrics):,} of {config['rounds']:,} rounds.")
    for client, missed in sorted(Counter(one for line in run.metrics for one in line.get("absent", [])).items()):
        drawn = sum(client in line["clients"] + line.get("absent", []) for line in run.metrics)
        notices.append(f"{shorten(names[client], 40)} missed {missed:,} of its {counted(drawn, 'round')}.")
    if "test_rows" in run.summary:
        notices.append(f"Not every site was there for the last test, which had {run.summary['test_rows']:,} rows.")
    versions = {"version": run.summary.get("versions", {})}
    return Page(
        f"{shorten(config['method'], 80)} on {data_name(config)}",
        f"{shorten(config['model'], 80)}, {counted(len(names), 'client')}, {split_words(config)}",
        _facts(run, names, classes),
        sections,
        config | versions,
        notices,
    )


def _facts(run: Result, clients: list[str], classes: list[str]) -> list[Fact]:
    facts = []
    for name in ("test", "validation"):
        key = f"{name}_accuracy"
        found = {run.summary["rounds"]: run.summary[key]} if key in run.summary else by_round(run, key)
        if found:
            last = max(found)
            when = f"after round {last:,} of {run.config['rounds']:,}"
            facts.append(Fact(f"{name.capitalize()} accuracy", percent(found[last]), when))
    if "balanced_accuracy" in run.summary:
        area = "" if run.summary["auc"] is None else f", AUC {run.summary['auc']:.3f}"
        facts.append(Fact("Balanced", percent(run.summary["balanced_accuracy"]), f"accuracy{area}"))
    for noun, names in (("class", classes), ("client", clients)):
        values = np.array(run.summary.get(f"{noun}_accuracy", []), float)
        if not np.isnan(values).all():
            worst = int(np.nanargmin(values))
            facts.append(Fact(f"Worst {noun}", percent(values[worst]), f"{noun} {shorten(names[worst], 40)}"))
    if privacy := run.summary.get("privacy"):
        facts.append(
            Fact("Privacy", f"ε = {privacy['epsilon']:.3g}", f"δ = {privacy['delta']:g}, for each {privacy['unit']}")
        )
    if run.metrics:
        seconds, down, up = (sum(by_round(run, key).values()) for key in ("seconds", "bytes_down", "bytes_up"))
        facts.append(Fact("Training time", duration(seconds), f"{duration(seconds / len(run.metrics))} a round"))
        facts.append(Fact("Traffic", decimal(int(down + up)), f"{decimal(int(up))} of it from clients"))
    return facts


def _training(run: Result) -> list[Plate]:
    plates, rounds = [], run.config["rounds"]
    accuracy = {name: by_round(run, f"{name.lower()}_accuracy", 100) for name in ("Test", "Validation")}
    if accuracy["Test"]:
        axes = curves(accuracy, rounds, "Accuracy (%)" if accuracy["Validation"] else "Test accuracy (%)")
        axes.plot(*max(accuracy["Test"].items()), "o", color=INK, clip_on=False, ms=3.5)
        caption = "Of the global model. The black dot is the headline: the last round evaluated, never the best."
        plates.append(Plate("accuracy", axes, "Accuracy", caption))
    if losses := by_round(run, "train_loss"):
        axes = curves({"Loss": losses}, rounds, "Training loss")
        caption = "The clients' mean while they train. It can be low merely because a client has few classes."
        plates.append(Plate("loss", axes, "Loss", caption))
    return plates


def _who_is_served(
    run: Result, names: list[str], split: Split | None, by_client: dict[str, list[float | None]]
) -> Section:
    title = "Classes and clients"
    if "class_accuracy" not in run.summary:
        return Section(title)
    by_class, known = run.summary["class_accuracy"], run.summary["classes"]
    overall = ("Overall", 100 * run.test_accuracy)
    classes = 100 * np.array(by_class, float)
    clients = {label: 100 * np.array(values, float) for label, values in by_client.items()}
    label = "Test accuracy (%)"
    judged = "On a client's own test rows or, if it has none, on each class weighted by the client's labels."
    if len(clients) > 1:
        judged += " Its own model has the tensors that the client keeps to itself."
    axes = profile(known, {"": classes}, of=("Class", "Classes"), label=label, mark=overall, most=100)
    caption = "Of the delivered model. A class near 0 is one that it has lost." + how_to_read(len(classes), "classes")
    plates = [Plate("class-accuracy", axes, "Accuracy by class", caption)]
    if clients:
        axes = profile(names, clients, of=CLIENT, label=label, mark=None if len(clients) > 1 else overall, most=100)
        plates.append(Plate("client-accuracy", axes, "Accuracy by client", judged + how_to_read(len(names), "clients")))
    if "confusion" in run.summary:
        plates.append(confusion_plate(run.summary["confusion"], known))
    if not split:
        return Section(title, plates)
    totals, holders = split.counts.sum(0), np.count_nonzero(split.counts, axis=0)
    rows = [
        [known[index], percent(by_class[index]), f"{totals[index]:,}", f"{holders[index]:,}"]
        for index in np.argsort(classes, kind="stable")[:LISTED]
    ]
    heading = "Each class in numbers, worst first" if len(classes) <= LISTED else f"The {LISTED} worst classes"
    return Section(title, plates, [Listing(heading, ["Class", "Accuracy", "Training rows", "Clients with it"], rows)])


def _cost(run: Result) -> list[Plate]:
    if not run.metrics:
        return []
    rounds = run.config["rounds"]
    axes = curves(
        {"Training": by_round(run, "seconds"), "Evaluation": by_round(run, "eval_seconds")}, rounds, "Seconds"
    )
    axes.set_ylim(0, 1.08 * axes.dataLim.ymax)
    plates = [Plate("seconds", axes, "Time of each round", "By the clock. A first round may also compile kernels.")]
    sent = {"To clients": by_round(run, "bytes_down"), "From clients": by_round(run, "bytes_up")}
    if most := max(sum(values.values()) for values in sent.values()):
        size, unit = byte_unit(most)
        sums = {
            name: dict(zip(values, accumulate(count / size for count in values.values()), strict=True))
            for name, values in sent.items()
        }
        axes = curves(sums, rounds, f"Sent so far ({unit})")
        axes.set_ylim(0)
        caption = "What a network would carry, over all clients. The lines coincide when only the model travels."
        plates.append(Plate("bytes", axes, "Traffic", caption))
    return plates
