"""What sites say of their data before training, and the one description of it that the coordinator makes of that."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from fedco.config import MAX_SITES, Config
from fedco.data import columns, forms, labels, sheets
from fedco.data.assemble import scaling as of_columns
from fedco.data.raw import MAX_CHANNELS, MAX_CLASSES, MAX_PIXELS, by, listed
from fedco.data.samples import Moments
from fedco.engine import suiting
from fedco.engine.census import Census
from fedco.errors import UserError
from fedco.protect import scaling
from fedco.sites.messages import Strict, Unsound

Count = Annotated[int, Field(ge=0, le=10**10)]
Text = Annotated[str, Field(max_length=1000)]
DECODED = ("files", "folders")
"""The kinds of data whose images a site can decode to any size."""


class Column(Strict):
    name: Text
    holds: Literal["numbers", "categories", "nothing", "withheld"]
    categories: list[Text] = Field(default_factory=list)


class Offer(Strict):
    """Names and shapes: one site's, or those that all are to use."""

    kind: Literal["arrays", "files", "folders", "table"]
    classes: list[Text] = Field(min_length=1, max_length=MAX_CLASSES)
    shape: list[Annotated[int, Field(ge=1)]] = Field(default_factory=list)
    """Of a sample, unless it is a table's row."""
    dtype: Literal["uint8", "float32"] = "float32"
    columns: list[Column] = Field(default_factory=list)

    @model_validator(mode="after")
    def _sound(self) -> Self:
        shaped = len(self.shape) in ((0,) if self.kind == "table" else (3,) if self.kind in DECODED else (1, 3))
        if not shaped or prod(self.shape) > MAX_PIXELS * 4 or max(self.shape[2:], default=0) > MAX_CHANNELS:
            raise ValueError("the samples cannot have this shape")
        return self

    def of(self, holds: str) -> list[Column]:
        return [column for column in self.columns if column.holds == holds]

    @property
    def form(self) -> forms.Form | None:
        if self.kind not in DECODED:
            return None
        height, width, channels = self.shape
        return forms.Form(height, width, channels, self.dtype == "float32")


class Spread(Strict):
    rows: Count
    mean: list[float]
    variance: list[Annotated[float, Field(ge=0)]]

    @classmethod
    def of(cls, moments: Moments) -> "Spread":
        return cls(rows=moments.rows, mean=moments.mean.tolist(), variance=moments.variance.tolist())

    def require(self, width: int) -> None:
        if not len(self.mean) == len(self.variance) == width:
            raise Unsound(f"It has not {width} means and variances")


class Tally(Strict):
    """One site's counts under the agreed names, or all sites' together. Under privacy it has only the histograms."""

    rows: Count = Field(ge=1)
    validation_rows: Count
    test_rows: Count = Field(ge=1)
    classes: list[Count] = Field(default_factory=list)
    spreads: list[Spread] = Field(default_factory=list)
    """Of the samples, or of each column of numbers."""
    categories: list[list[Count]] = Field(default_factory=list)
    histograms: list[list[float]] = Field(default_factory=list)

    def require(self, names: Offer, config: Config) -> None:
        numbers = len(names.of("numbers"))
        widths = [1] * numbers if names.kind == "table" else names.shape[-1:]
        wanted: tuple[object, ...] = (
            len(names.classes),
            len(widths),
            [len(column.categories) for column in names.of("categories")],
            [],
        )
        bins = [len(scaling.CENTRES)] * scaling.width(names.kind, names.dtype, numbers)
        found = len(self.classes), len(self.spreads), [*map(len, self.categories)], [*map(len, self.histograms)]
        if found != ((0, 0, [], bins) if config.private else wanted) or sum(self.classes) not in (0, self.rows):
            raise Unsound("Its counts do not fit the agreed classes and columns")
        for spread, width in zip(self.spreads, widths, strict=False):
            spread.require(width)


class Scale(Strict):
    mean: list[float]
    std: list[Annotated[float, Field(gt=0)]]

    @model_validator(mode="after")
    def _paired(self) -> Self:
        if len(self.mean) != len(self.std):
            raise ValueError("each mean needs a deviation")
        return self


class Encoding(Scale):
    """As `fedco.data.columns` describes a column."""

    name: Text
    flagged: bool | None = None
    categories: list[Text] | None = None


class Agreement(Strict):
    sites: list[Text] = Field(min_length=1, max_length=MAX_SITES)
    names: Offer
    scale: Scale | None = None
    encodings: list[Encoding] = Field(default_factory=list)
    features: Scale | None = None
    """Of a frozen model's outputs."""

    def columns(self) -> tuple[dict[str, Any], ...]:
        order = ("name", "flagged", "categories", "mean", "std")
        return tuple(
            {key: value for key in order if (value := getattr(one, key)) is not None} for one in self.encodings
        )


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
