"""A run's settings as they go to the sites, and the job that each party builds from them.

They name no path. A model or a part of the user's is named by its file's hash, and each site brings that file itself.
"""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field

from fedco import userfile
from fedco.config import AT_SITES, PLACEMENT, Config, merge
from fedco.data.dataset import Data, Split
from fedco.engine import suiting
from fedco.engine.job import Job, check, configure, equip, validation_split
from fedco.errors import UserError
from fedco.events import Listener
from fedco.methods import registry
from fedco.models import factory, pretrained
from fedco.sites.agreement import Agreement
from fedco.sites.messages import Strict, Unsound

SIMULATED = ("data", "partition", "clients", "alpha", "split", "folders", "faulty")
"""Settings that make up the clients of a simulation. Real sites have no use for them."""
_NOT_SENT = (*SIMULATED, *PLACEMENT, "per_round", "tensorboard")
_HASHED = r"[0-9a-f]{64}\.py:\w+"
FIXED = {"data": AT_SITES, "partition": "natural", "workers": 1}


class Run(Strict):
    """What is settled when the coordinator first starts."""

    name: str
    threads: int | None = None
    """The user's own choice. Without one, a site uses all of its cores."""
    certificates: dict[str, str] = Field(default_factory=dict)


class Plan(Strict):
    run: str = Field(max_length=64)
    release: str = Field(max_length=64)
    settings: dict[str, bool | int | float | str]
    """Until the agreement has its scale, only those that the user has set."""
    agreement: Agreement | None = None
    certificates: dict[str, str] = Field(default_factory=dict)
    """Of all sites, for a secure sum."""

    @classmethod
    def of(cls, run: Run, config: Config, agreement: Agreement | None = None) -> "Plan":
        still_open = not (agreement and agreement.scale)
        settings = merge(config.model_dump(exclude_unset=still_open, exclude={*_NOT_SENT, "parts"}), config.parts)
        settings.pop("engine.threads", None)
        for key in settings.keys() & {"model", "method"}:
            names = registry.names(settings[key]) if key == "method" else [settings[key]]
            settings[key] = "+".join(hashed(name) if userfile.is_reference(name) else name for name in names)
        settings |= {"engine.threads": run.threads} if run.threads else {}
        fixed = {"run": run.name, "release": version("fedco"), "certificates": run.certificates}
        return cls.model_validate({**fixed, "settings": settings, "agreement": agreement})

    def config(self, code: Sequence[str], own: Mapping[str, Any]) -> Config:
        """At a site, with its own files of `code`, and its `own` settings."""
        if self.release != version("fedco"):
            raise UserError(f"The coordinator has fedco {self.release}, and this site {version('fedco')}. Match it.")
        settings, files = merge(self.settings), {hashed(name): userfile.absolute(name) for name in code}
        if strange := [key for key in settings if key.partition(".")[0] in _NOT_SENT]:
            raise Unsound(f"It sets {strange[0][:40]}, which is the site's own to set")
        for key in settings.keys() & {"model", "method"}:
            settings[key] = "+".join(_local(key, name, files) for name in str(settings[key]).split("+"))
        config = configure(settings, own, FIXED)[0]
        check(config)
        return config


def hashed(reference: str) -> str:
    file, _, name = userfile.absolute(reference).rpartition(":")
    return f"{hashlib.sha256(Path(file).read_bytes()).hexdigest()}.py:{name}"


def described(agreement: Agreement, train: Split, test: Split, digest: str, config: Config) -> Data:
    names, scale = agreement.names, agreement.scale
    if scale is None or len(scale.mean) != train.x.shape[-1]:
        raise Unsound("Its scale does not fit the samples")
    digest = hashlib.sha256((digest + agreement.model_dump_json(exclude={"features"})).encode()).hexdigest()[:32]
    labelled = tuple(names.classes), tuple(agreement.sites)
    data = Data(train, test, *labelled, tuple(scale.mean), tuple(scale.std), digest, names.kind, agreement.columns())
    return suiting.for_model(data, config)


def job_of(config: Config, agreement: Agreement, data: Data, index: int, listener: Listener) -> Job:
    """The simulation's job, with the rows of all other sites absent."""
    rows, validation = validation_split(data.train, config)
    parts = [rows if other == index else rows[:0] for other in range(len(agreement.sites))]
    job = equip(config, {}, data, parts, validation, listener)
    if not (scale := agreement.features):
        return job
    return replace(job, data=replace(job.data, mean=tuple(scale.mean), std=tuple(scale.std)))


def specimens(agreement: Agreement) -> Split:
    """Made-up rows, on which the coordinator finds the model's shape."""
    names, rng = agreement.names, np.random.default_rng(0)
    shape = 4, *(names.shape or [sum(len(column.mean) for column in agreement.encodings)])
    x = rng.integers(256, size=shape, dtype=np.uint8) if names.dtype == "uint8" else rng.random(shape, np.float32)
    return Split(x, np.zeros(4, np.int64), np.zeros(4, np.int64))


def _local(key: str, name: str, files: Mapping[str, str]) -> str:
    if re.fullmatch(_HASHED, name):
        if name not in files:
            raise UserError(
                f"The run's {key} is {name.partition(':')[2]} in a file with the SHA-256 {name[:64]}.\n"
                f"Get that file from the coordinator's operator, read it, and add --code FILE.py:{name[68:]}."
            )
        return files[name]
    known = name in factory.BUILT_IN or pretrained.is_named(name)
    if not (known if key == "model" else name in registry.PARTS | registry.COMBINATIONS) or userfile.is_reference(name):
        raise Unsound(f"Its {key} {name[:80]!r} is neither built in nor named by a hash")
    return name
