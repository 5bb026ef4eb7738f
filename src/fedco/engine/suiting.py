"""Fits the data to the model, and the settings that the user has left open to the data."""

from dataclasses import replace
from math import ceil, log2
from typing import Any

import numpy as np

from fedco.config import Config
from fedco.data import forms
from fedco.data.dataset import Data
from fedco.data.raw import Reading
from fedco.engine.measures import MOST_CLASSES
from fedco.errors import UserError
from fedco.models import factory, pretrained

OWN_MODEL_SIDE = 224
STEPS = {"table": 200, "frozen": 400, "folders": 1200, "pretrained": 100}
"""The steps that a client of mean size is to take in a run."""
MOST_ALONE = 50
TUNING_RATE = 1e-4


def reading(config: Config) -> Reading:
    sites = {"auto": config.partition == "natural" or None, "class": False, "site/class": True}[config.folders]
    found = Reading(config.label, config.site, config.group, config.table, sites)
    if config.image_size or pretrained.is_named(config.model):
        side = config.image_size or pretrained.backbone(str(config.model)).side
        return found._replace(side=side, kept_side=side)
    return found if config.model in (None, *factory.BUILT_IN) else found._replace(side=OWN_MODEL_SIDE)


def for_model(data: Data, config: Config) -> Data:
    """With the size and the normalisation in which the model takes it."""
    named = pretrained.is_named(config.model)
    if not (named or config.image_size):
        return data
    if not data.is_images:
        raise UserError(f"{config.model if named else 'image_size'} needs images, and this data has none.")
    if not named:
        return replace(data, side=config.image_size)
    backbone, (height, width, channels) = pretrained.backbone(str(config.model)), data.train.x.shape[1:]
    if channels not in (1, len(backbone.mean)):
        raise UserError(f"{config.model} takes {len(backbone.mean)} channels, and these images have {channels}.")
    side = config.image_size or min(max(forms.side(height, width), backbone.least_side), backbone.side)
    if data.train.x.dtype == np.uint8:
        return replace(data, side=side, mean=backbone.mean, std=backbone.std)
    # Scans and measurements are on no scale that the backbone knows.
    copies = len(backbone.mean) // channels
    return replace(data, side=side, mean=data.mean * copies, std=data.std * copies)


def with_partition(config: Config, data: Data) -> Config:
    """Sites are clients, unless the user asks for another split."""
    wanted = config.site or (
        data.kind == "folders" and data.owners and not config.model_fields_set & {"alpha", "clients"}
    )
    return _with_defaults(config, {"partition": "natural"} if wanted else {})


def with_training(config: Config, data: Data, clients: int, rows: int) -> Config:
    """Arrays and public data sets keep the usual settings, so that studies compare."""
    found: dict[str, Any] = {"model": factory.default_for(data.input_shape)}
    if data.is_images and data.input_shape[1] == data.input_shape[2]:
        found["image_size"] = data.input_shape[1]
    tuning = pretrained.is_named(config.model) and not config.freeze
    if data.kind in STEPS or tuning:
        size = rows / clients  # which neither a seed nor a validation split changes
        found["batch_size"] = min(max(2 ** int(log2(max(size / 8, 1))), 16), 64)
        batches = ceil(size / _with_defaults(config, found).batch_size)
        steps = STEPS["pretrained" if tuning else "frozen" if config.freeze else data.kind]
        found["rounds"] = min(max(ceil(steps / (batches * config.epochs)), 5), 30)
        found["alone"] = config.partition == "natural" and 1 < clients <= MOST_ALONE
        found["alone"] &= len(data.classes) <= MOST_CLASSES
    if tuning:
        # Adam's steps suit weights of any scale. Those that spare the features are too small for a new last layer.
        found |= {"optimizer": "adamw", "method": "prior+discriminant"}
        found |= {"lr": TUNING_RATE} if _with_defaults(config, found).optimizer == "adamw" else {}
    if data.kind == "table" and config.partition == "natural":
        # A table shows which site a row is from, so a site's mix of classes is worth learning, and not undoing.
        found["method"] = "fedavg"
    if data.kind == "folders" and not config.freeze:
        found["augment"] = "crop"  # a mirror would change a digit, a road sign, or the side of a lesion
    return _with_defaults(config, found | _protected(config, data, found))


def _protected(config: Config, data: Data, found: dict[str, Any]) -> dict[str, Any]:
    """What protections change in the defaults that were `found`."""
    changes: dict[str, Any] = {"alone": False} if config.hides_clients else {}
    if config.private == "client":  # which would otherwise tell of the clients' sizes
        changes |= {key: Config.model_fields[key].default for key in ("batch_size", "rounds")}
    if config.private == "record" or (config.private and "method" in found):
        changes["method"] = "fedavg"
    if config.private and data.kind == "table":
        changes["model"] = "linear"  # every parameter gets noise
    return changes


def _with_defaults(config: Config, defaults: dict[str, Any]) -> Config:
    return config.model_copy(update={key: defaults[key] for key in defaults.keys() - config.model_fields_set})
