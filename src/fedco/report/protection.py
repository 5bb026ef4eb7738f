"""What a run's protections did: whom a robust rule left out, and how the privacy budget was spent."""

import numpy as np

from fedco.records import Result
from fedco.report.charts import by_round, curves, how_to_read, profile
from fedco.report.clients import CLIENT, LISTED
from fedco.report.page import Listing, Plate, Section


def protection_section(run: Result, names: list[str]) -> Section:
    plates, listings = [], []
    if lines := [line["left_out"] for line in run.metrics if "left_out" in line]:
        shares, whole = np.zeros(len(names)), np.zeros(len(names), int)
        for line in lines:
            for client, share in line.items():
                shares[int(client)] += 100 * share / len(lines)
                whole[int(client)] += share == 1
        caption = (
            "The share of a client's update that was dropped as extreme, as a mean over all rounds. "
            "multi-krum drops whole updates, and the other rules single numbers."
        )
        axes = profile(names, {"": shares}, of=CLIENT, label="Left out (%)", most=100)
        plates.append(Plate("left-out", axes, "Who was left out", caption + how_to_read(len(names), "clients")))
        faults = dict.fromkeys(run.summary.get("faulty", []), run.config["faulty"].partition(":")[2])
        rows = [
            [names[client], f"{shares[client]:.1f}%", f"{whole[client]:,}", faults.get(client, "")]
            for client in np.argsort(-shares, kind="stable")[:LISTED].tolist()
        ]
        headings = ["Client", "Left out", "Rounds left out whole", "Simulated fault"]
        listings.append(Listing("Who was left out, most first", headings, rows))
    if spent := by_round(run, "epsilon"):
        axes = curves({"ε": spent}, run.config["rounds"], "ε spent")
        axes.set_ylim(0)
        plates.append(Plate("epsilon", axes, "Privacy", "What all releases up to each round have cost together."))
    return Section("Protections", plates, listings)
