"""What sites say of their data before training, and the form of what they agree on."""

from math import prod
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from fedco.config import MAX_SITES, Config
from fedco.data import forms
from fedco.data.raw import MAX_CHANNELS, MAX_CLASSES, MAX_PIXELS
from fedco.data.samples import Moments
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
