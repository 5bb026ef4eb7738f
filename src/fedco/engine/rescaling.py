"""A simulation's data under privacy, with a scale that tells nothing of it beyond what is accounted for."""

from dataclasses import replace

import numpy as np

from fedco.config import Config
from fedco.data.assemble import scaling as of_columns
from fedco.data.dataset import Data, Split
from fedco.protect import scaling

Scale = list[list[float]]


def estimated(data: Data, parts: list[np.ndarray], config: Config) -> Scale:
    starts, x = _starts(data), data.train.x
    numbers = [(start, column) for start, column in zip(starts, data.columns, strict=True) if "flagged" in column]
    if not scaling.width(data.kind, str(x.dtype), len(numbers)):
        return []

    def columns(own: np.ndarray) -> list[np.ndarray]:
        known = [np.where(c["flagged"] and own[:, start + 1] > 0, np.nan, own[:, start]) for start, c in numbers]
        return known or [own]

    total = sum((scaling.histograms(columns(x[rows]), config) for rows in parts), np.zeros(()))
    return scaling.estimate(total, len(parts), config)


def rescaled(data: Data, scale: Scale) -> Data:
    if data.kind != "table":
        mean, std = ((value,) * len(data.mean) for value in (scale[0] if scale else scaling.PIXELS))
        return replace(data, mean=mean, std=std)
    columns = tuple(scaling.described(data.columns, scale))

    def refilled(split: Split) -> Split:
        """An unknown input holds its mean, which was that of all rows."""
        x = np.array(split.x)
        for start, column, before in zip(_starts(data), columns, data.columns, strict=True):
            own = x[:, start : start + len(column["mean"])]
            if "categories" in column:
                own[own != 1] = 0
            elif column["flagged"]:
                own[own[:, 1] > 0, 0] = column["mean"][0]
            elif split is data.test:  # which may have gaps where the training rows have none
                own[own == np.float32(before["mean"][0])] = column["mean"][0]
        return replace(split, x=x)

    mean, std = of_columns(columns)
    return replace(data, train=refilled(data.train), test=refilled(data.test), mean=mean, std=std, columns=columns)


def _starts(data: Data) -> list[int]:
    return np.cumsum([0, *(len(column["mean"]) for column in data.columns)])[:-1].tolist()
