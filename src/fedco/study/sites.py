"""A run's results for each site, as a table."""

from collections.abc import Mapping
from typing import Any

from fedco.study.formats import Table

MODELS = {"federated": "Federated", "alone": "Alone"}
_MEASURES = {"accuracy": ("accuracy", ".1%"), "balanced_accuracy": ("balanced", ".1%"), "auc": ("AUC", ".3f")}


def sites_table(sites: list[Mapping[str, Any]]) -> Table:
    columns = [(model, measure) for measure in _MEASURES for model in MODELS if model in sites[0]]

    def cell(site: Mapping[str, Any], model: str, measure: str) -> str:
        value = (site[model] or {}).get(measure)
        return "–" if value is None else format(value, _MEASURES[measure][1])

    named = [_MEASURES[measure][0] if model == "federated" else "alone" for model, measure in columns]
    headings = ["Site", "Train", "Test", *(name[0].upper() + name[1:] if name != "alone" else name for name in named)]
    rows = [
        [
            site["name"],
            f"{site['train_rows']:,}",
            f"{site['test_rows']:,}",
            *(cell(site, *column) for column in columns),
        ]
        for site in sites
    ]
    notes = ["After each figure of the federated model stands that of the site training alone."] * ("alone" in sites[0])
    if (fewest := min(site["test_rows"] or 100 for site in sites)) < 100:
        notes.append(f"With {fewest} test rows, one row is {100 / fewest:.1f} points of accuracy.")
    return Table("Sites", headings, [False] + [True] * (len(headings) - 1), rows, notes)
