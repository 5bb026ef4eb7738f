"""A frozen backbone: its features are computed once, and the run trains a linear layer on them."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from fedco.accel import accelerate
from fedco.config import Config
from fedco.data import cache, samples
from fedco.data.batches import Batcher
from fedco.data.dataset import Data
from fedco.engine import machine
from fedco.errors import UserError
from fedco.events import Listener
from fedco.models import factory, pretrained
from fedco.models.network import Network, example_of, inference_batch
from fedco.seeds import unseen_draws


def check(config: Config) -> None:
    if not pretrained.is_named(config.model):
        raise UserError(
            "--freeze needs a pretrained model, such as timm/resnet18.a1_in1k. "
            "In a model of your own, call requires_grad_(False) on what is to stay."
        )
    asked = {"augment": config.augment != "none", "projection": config.projection}
    for name, given in (asked | {"split.feature_skew": config.split.feature_skew}).items():
        if given:
            raise UserError(f"--freeze computes each image's features once, so it cannot go with {name}.")


def features(data: Data, config: Config, device: str, listener: Listener) -> Data:
    """`data`, with what the model's last layer would be given in place of each image."""

    def make(folder: Path) -> cache.Loaded:
        batcher, (model, head) = Batcher(data, "none"), _model(data.input_shape, len(data.classes), config)
        example, step = example_of(data.input_shape), inference_batch(data.input_shape, device)
        model.to(device)
        fast = config.engine.fast and device == "cpu"
        forward = (accelerate(model, head, example, False, listener.note) if fast else Network(model, head)).frozen(
            True
        )

        def blocks(x: np.ndarray) -> Iterator[np.ndarray]:
            for rows in np.array_split(np.arange(len(x)), -(-len(x) // step)):
                found = forward(batcher.plain(x, rows).to(device)).features
                assert found is not None
                yield found.flatten(1).cpu().numpy()
                listener.advance(len(rows))

        listener.begin("Computing features", len(data.train.x) + len(data.test.x))
        train, test = (
            replace(split, x=cache.stream(folder, name, len(split.x), blocks(split.x)))
            for name, split in (("train", data.train), ("test", data.test))
        )
        mean, std = scale(samples.moments(train.x))
        return replace(data, train=train, test=test, mean=mean, std=std, side=None), []

    with machine.tuned(machine.cores(), device):
        variant = config.model, data.side, data.mean, data.std
        return cache.Shelf(f"features-{data.fingerprint}", None).data(variant, make)[0]


def scale(features: samples.Moments) -> samples.Scale:
    """One deviation for all, since a feature that hardly varies is no more telling for that."""
    mean, std = features.scale()
    return mean, (float(np.sqrt(np.mean(np.square(std)))),) * len(std)


def whole(layer: nn.Module, vectors: Data, shape: tuple[int, ...], config: Config) -> dict[str, Tensor]:
    """The backbone's `state_dict` with the trained `layer` as its last, which takes the features unscaled."""
    model, head = _model(shape, len(vectors.classes), config)
    weight, bias = (tensor.detach().cpu().double() for tensor in layer.parameters())
    mean, std = (torch.tensor(values, dtype=torch.float64) for values in (vectors.mean, vectors.std))
    own = {f"{head}.weight": (weight / std).float(), f"{head}.bias": (bias - weight @ (mean / std)).float()}
    return model.state_dict() | own


def _model(shape: tuple[int, ...], classes: int, config: Config) -> tuple[nn.Module, str]:
    with unseen_draws():
        model, head = factory.build(str(config.model), classes, example_of(shape), 0)
        linear = [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear)]
    # A model that averages two heads would not give what the one was trained to.
    if head is None or sum(model.get_submodule(name).out_features == classes for name in linear[-2:]) > 1:
        raise UserError(f"{config.model} does not end in one linear layer, so it cannot be frozen.")
    return model, head
