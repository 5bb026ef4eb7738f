"""A run folder's model, with all that it needs to read new samples."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from torch import nn

from fedco.accel import accelerate
from fedco.config import TableSettings, validate
from fedco.data.preparation import Preparation
from fedco.engine import machine
from fedco.engine.job import configure
from fedco.errors import UserError
from fedco.events import Listener
from fedco.models import factory, pretrained
from fedco.models.network import Network, example_of, inference_batch
from fedco.records import MODEL, Result
from fedco.seeds import unseen_draws
from fedco.use import inputs

WORTH_REWRITING = 1 << 21
"""Input values from which the fast path repays its start."""


@dataclass(frozen=True, repr=False)
class Predictions:
    names: list[Any]
    """Each sample's file, its row in a table from 1, or its position in an array from 0."""
    classes: list[str]
    probabilities: np.ndarray
    """Samples × classes."""

    @property
    def labels(self) -> list[str]:
        return [self.classes[index] for index in self.probabilities.argmax(1)]

    def __repr__(self) -> str:
        return f"Predictions({len(self.names):,} samples, {len(self.classes):,} classes)"


class Model:
    """`module` is the stock model in eval mode, and `preparation` makes its input from stored samples."""

    def __init__(self, folder: Path, source: factory.ModelSource | None = None) -> None:
        run = Result.read(folder)
        if not run.summary:
            raise UserError(f"The run in {folder} has not finished, so it has no model. Use `fedco resume` first.")
        self.folder, self.summary, self.classes = folder, run.summary, list[str](run.summary["classes"])
        shape, normalize = run.summary["input_shape"], run.summary["normalize"]
        white = 255 if run.summary["sample_type"] == "uint8" else 1
        self.preparation = Preparation(normalize["mean"], normalize["std"], white, shape[1:])
        config, objects = configure({key: run.config[key] for key in ("model", "projection")}, {"model": source})
        chosen: Any = objects.get("model", config.model)
        with unseen_draws():
            if pretrained.is_named(chosen):  # whose own weights need not be fetched
                chosen = pretrained.build(chosen, len(self.classes), trained=False)
            by_row = run.config.get("dp_unit") == "record"
            self.module, _ = factory.build(chosen, len(self.classes), example_of(shape), config.projection, by_row)
        try:
            stored = run.state_dict()
            self.module.eval().load_state_dict(self.module.state_dict() | stored)
        except (OSError, SafetensorError, RuntimeError) as error:
            raise UserError(f"{folder / MODEL} does not hold this model's weights. {str(error)[:300]}") from None
        if missing := [k for k, v in self.module.state_dict().items() if torch.is_tensor(v) and k not in stored]:
            raise UserError(f"{folder / MODEL} does not hold this model's weights. It lacks {missing[0]}.")

    def predict(self, samples: object, listener: Listener | None = None, decimal: str = "auto") -> Predictions:
        """Of files, folders and tables by their paths, or of images, arrays, a data frame or a dict of columns."""
        listener, decimal = listener or Listener(), validate(TableSettings, {"decimal": decimal}).decimal
        names, blocks = inputs.read(samples, self.summary, decimal, listener.note)
        listener.begin("Predicting", len(names))
        with machine.tuned(machine.cores()), unseen_draws():
            found = list(self._probabilities(blocks, len(names), listener))
        return Predictions(names, self.classes, np.concatenate(found))

    def _probabilities(self, blocks: Iterator[np.ndarray], count: int, listener: Listener) -> Iterator[np.ndarray]:
        shape = self.summary["input_shape"]
        network = Network(self.module, None)
        if count * np.prod(shape) >= WORTH_REWRITING:
            network = accelerate(self.module, None, example_of(shape), False, lambda _: None)
        forward = network.frozen(exact=True)
        for block in blocks:
            for batch in np.array_split(block, -(-len(block) // inference_batch(shape, "cpu"))):
                yield forward(self.preparation(torch.tensor(batch))).logits.softmax(1).numpy()
                listener.advance(len(batch))

    def whole(self) -> nn.Module:
        """From stored samples to probabilities."""
        return nn.Sequential(self.preparation, self.module, nn.Softmax(1)).eval()

    def export(self, path: str | Path) -> Path:
        """Write it as ONNX."""
        from fedco.use.export import export

        return export(self, Path(path).expanduser())

    def __repr__(self) -> str:
        return f"Model(folder={str(self.folder)!r}, classes={len(self.classes)})"
