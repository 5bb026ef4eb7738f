"""How the coordinator makes one description of the data from what the sites say."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fedco.config import Config
from fedco.data import columns, forms, labels, sheets
from fedco.data.assemble import scaling as of_columns
from fedco.data.raw import MAX_CLASSES, by, listed
from fedco.data.samples import Moments
from fedco.engine import suiting
from fedco.engine.census import Census
from fedco.errors import UserError
from fedco.protect import scaling
from fedco.sites.agreement import Agreement, Column, Encoding, Offer, Scale, Spread, Tally


def on_names(offers: Mapping[str, Offer], config: Config, note: Callable[[str], None]) -> Agreement:
    sites = labels.ordered(offers)
    offers = {site: offers[site] for site in sites}
    first = offers[sites[0]]
    if all(own := [offer.form for offer in offers.values()]):
        looks = [forms.Look(form.height, form.width, form.channels > 1, form.deep) for form in filter(None, own)]
        *shape, deep = forms.choose(looks, suiting.reading(config))
        first = first.model_copy(update={"shape": shape, "dtype": "float32" if deep else "uint8"})
    elif other := next((site for site in sites if _samples(offers[site]) != _samples(first)), None):
        raise UserError(
            f"{sites[0]} has {_samples(first)}, and {other} has {_samples(offers[other])}. Make them alike."
        )
    agreed = {"classes": _classes(offers, config, note), "columns": _columns(offers, note)}
    return Agreement(sites=list(sites), names=first.model_copy(update=agreed))


def census_of(agreement: Agreement, each: Sequence[Tally], config: Config) -> Census:
    """`each` has a tally for each site in order, or under a secure sum one for all."""
    sizes, tests, held = np.array([[tally.rows, tally.test_rows, tally.validation_rows] for tally in each]).T
    named, counts = (agreement.sites, tuple(agreement.names.classes)), np.array([tally.classes for tally in each])
    return Census(*named, sizes, counts, int(tests.sum()), int(held.sum()), tests).under(config)


def on_scale(agreement: Agreement, each: Sequence[Tally], config: Config, note: Callable[[str], None]) -> Agreement:
    names = agreement.names
    if config.private:
        total = np.sum([tally.histograms for tally in each], axis=0)
        scale = scaling.estimate(total, len(agreement.sites), config) if len(total) else []
        found: list[dict[str, Any]] = [{"name": one.name, "flagged": True} for one in names.of("numbers")]
        found += [
            {"name": one.name, "categories": one.categories[: columns.MOST_CATEGORIES]}
            for one in names.of("categories")
        ]
        kept = scaling.described(found, scale)
        whole = [[value] * sum(names.shape[-1:]) for value in (scale[0] if scale else scaling.PIXELS)]
    elif names.kind == "table":
        kept = _described(names, each, config, note)
    else:
        whole = [*map(list, pooled([tally.spreads[0] for tally in each]).scale())]
    if names.kind != "table":
        return agreement.model_copy(update={"scale": scale_of(*whole)})
    if not (kept := sorted(kept, key=_order)):
        raise UserError("The sites have no column in common from which to learn.")
    return agreement.model_copy(
        update={"scale": scale_of(*of_columns(kept)), "encodings": [Encoding(**one) for one in kept]}
    )


def _described(
    names: Offer, each: Sequence[Tally], config: Config, note: Callable[[str], None]
) -> list[dict[str, Any]]:
    spreads = [pooled(alike) for alike in zip(*(tally.spreads for tally in each), strict=True)]
    rows = sum(tally.rows + tally.validation_rows for tally in each)
    keep = {sheets.key(name) for name in config.table.keep.split(",")}
    described, constant = [], []
    for column, known in zip(names.of("numbers"), spreads, strict=True):
        described.append(columns.of_numbers(column.name, known, rows))
        constant += [column.name] * bool(known.constant[0] and known.rows == rows)
    for index, column in enumerate(names.of("categories")):
        found = np.sum([tally.categories[index] for tally in each], axis=0, dtype=np.int64).tolist()
        described.append(columns.of_categories(column.name, dict(zip(column.categories, found, strict=True)), rows))
        constant += [column.name] * (rows in found)
    if constant := [name for name in constant if sheets.key(name) not in keep]:
        note(f"Left out, unless table.keep names it: {listed(constant)}, since it has one value at every site.")
    return [one for one in described if one["mean"] and one["name"] not in constant]


def pooled(spreads: Sequence[Spread]) -> Moments:
    return Moments.pooled([Moments(one.rows, np.array(one.mean), np.array(one.variance)) for one in spreads])


def scale_of(mean: Sequence[float], std: Sequence[float]) -> Scale:
    return Scale(mean=list(mean), std=list(std))


def _order(column: Mapping[str, Any]) -> str:
    return sheets.key(column["name"])


def _samples(offer: Offer) -> str:
    return "a table" if offer.kind == "table" else f"samples of {by(offer.shape)} in {offer.dtype}"


def _classes(offers: Mapping[str, Offer], config: Config, note: Callable[[str], None]) -> list[str]:
    lists = [offer.classes for offer in offers.values()]
    spelt = iter(labels.unified([name for own in lists for name in own]))
    lists = [[next(spelt) for _ in own] for own in lists]
    classes = lists[0] if all(own == lists[0] for own in lists) else labels.ordered(n for own in lists for n in own)
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise UserError(f"The sites have the classes {listed(classes)}. They need from 2 to {MAX_CLASSES:,}.")
    groups: list[set[str]] = []
    for own in map(set, lists):
        groups = [group for group in groups if not group & own] + [own.union(*(one for one in groups if one & own))]
    if len(apart := [labels.ordered(group) for group in groups if len(group) > 1]) > 1 and not config.disjoint_classes:
        raise UserError(
            f"Some sites have the classes {listed(apart[0])}, and others only {listed(apart[1])}. "
            "Name them alike, or if they really differ add --set disjoint_classes=true."
        )
    holders = Counter(name for own in lists for name in {*own})
    if len(lists) > 1 and (lone := [name for name in classes if holders[name] == 1]):
        note(f"One site alone has the class {listed(lone)}. Is it spelt otherwise at the others?")
    return list(classes)


def _columns(offers: Mapping[str, Offer], note: Callable[[str], None]) -> list[Column]:
    by_name: dict[str, dict[str, Column]] = {}
    for site, offer in offers.items():
        for column in offer.columns:
            by_name.setdefault(sheets.key(column.name), {})[site] = column
    agreed = []
    for _, found in sorted(by_name.items()):
        name, having = next(iter(found.values())).name, {column.holds: site for site, column in found.items()}
        if "withheld" in having:
            cause = f"{having['withheld']} takes it for an identifier, a date or a copy of the label"
            note(f"Left out, unless table.keep names it: {name!r}, since {cause}.")
        elif lacking := [site for site in offers if site not in found]:
            raise UserError(
                f"{next(iter(found))} has the column {name!r}, and {listed(lacking)} has not. "
                "Name it alike at every site, or add it to table.drop."
            )
        elif "numbers" in having and "categories" in having:
            raise UserError(
                f"The column {name!r} holds numbers at {having['numbers']} and words at {having['categories']}. "
                "Correct it, or add it to table.categorical."
            )
        elif "categories" in having:
            categories = sorted({"", *(text for column in found.values() for text in column.categories)})
            agreed.append(Column(name=name, holds="categories", categories=categories))
        elif "numbers" in having:
            agreed.append(Column(name=name, holds="numbers"))
    return agreed
