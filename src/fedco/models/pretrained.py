"""Pretrained networks by name: timm/NAME and torchvision/NAME."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import cache
from typing import Any, NamedTuple, Self

from torch import nn

from fedco.errors import UserError, describe, extra, unknown
from fedco.models.network import BatchNorm
from fedco.seeds import unseen_draws

SMALLEST = 128
"""Below this side, a network that was trained on larger images loses much of its accuracy."""


class Backbone(NamedTuple):
    """What a network was trained on."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    side: int
    least_side: int


def is_named(name: object) -> bool:
    return isinstance(name, str) and bool(re.fullmatch(r"(timm|torchvision)/[\w.-]+", name))


def backbone(name: str) -> Backbone:
    """Downloads nothing."""
    library, _, own = name.partition("/")
    if library == "timm":
        found = _timm_settings(own)
        mean, std, side, fixed = found.mean, found.std, found.input_size[-1], found.fixed_input_size
    else:
        found = _torchvision_weights(own).transforms()
        mean, std, side, fixed = found.mean, found.std, found.crop_size[0], own.startswith(("vit", "maxvit"))
    return Backbone(tuple(mean), tuple(std), side, side if fixed else min(side, SMALLEST))


class _KeepsStatistics(nn.Module):
    """BatchNorm stays in eval mode. The statistics of a client's small, skewed batch would spoil the features."""

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for layer in self.modules():
            if isinstance(layer, BatchNorm):
                layer.eval()
        return self


def build(name: str, classes: int, trained: bool = True) -> nn.Module:
    """With a new last layer, and under the `state_dict` keys of its library."""
    model: Any = deepcopy(_original(name, trained))
    model.__class__ = type(type(model).__name__, (_KeepsStatistics, type(model)), {})
    if name.startswith("timm/"):
        model.reset_classifier(classes)
        return model
    *_, (place, last) = model.named_modules()
    if not isinstance(last, nn.Linear):
        raise UserError(f"{name} does not end in a linear layer that fedco could replace. Choose another model.")
    model.set_submodule(place, nn.Linear(last.in_features, classes))
    return model


@cache
def _original(name: str, trained: bool) -> nn.Module:
    library, _, own = name.partition("/")
    with unseen_draws():
        if library == "timm":
            _timm_settings(own)
            with _downloading(name):
                return extra("timm").create_model(own, pretrained=trained)
        from torchvision.models import get_model

        weights = _torchvision_weights(own)
        model = get_model(own.partition(".")[0])
        if trained:
            with _downloading(name):
                # Given `weights`, torchvision would unpickle the download without restriction.
                model.load_state_dict(weights.get_state_dict(check_hash=True, weights_only=True))
        return model


def _timm_settings(own: str) -> Any:
    timm = extra("timm")
    if own not in (known := timm.list_pretrained()) and own not in {name.partition(".")[0] for name in known}:
        raise UserError(unknown("timm model", own, known, "timm.list_pretrained()"))
    return timm.get_pretrained_cfg(own)


def _torchvision_weights(own: str) -> Any:
    from torchvision import models

    architecture, _, version = own.partition(".")
    if architecture not in (known := models.list_models(models)):
        raise UserError(unknown("torchvision model", architecture, known, "torchvision.models.list_models()"))
    versions = models.get_model_weights(architecture).__members__
    if (version := version.upper() or "DEFAULT") not in versions:
        raise UserError(unknown(f"version of {architecture}", version, map(str.lower, versions)))
    return versions[version]


@contextmanager
def _downloading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each library's client has errors of its own
        raise UserError(f"Cannot get the weights of {name}. Check the connection. {describe(error)}") from error
