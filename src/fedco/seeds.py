"""Every random choice comes from the run's seed, a purpose and a position such as (round, client)."""

import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from enum import IntEnum

import numpy as np
import torch


class Purpose(IntEnum):
    """Keeps the streams apart. The numbers decide every run's result, so they never change."""

    VALIDATION = 1
    PARTITION = 2
    WEIGHTS = 3
    SAMPLING = 4
    TRAINING = 5
    EVALUATION = 6
    FINISHING = 7
    FEATURES = 8
    FAULTS = 9


def stream(seed: int, purpose: Purpose, *position: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(int(purpose), *position)))


def unseen_draws() -> AbstractContextManager[None]:
    """For code that runs once in a process, such as an import: what it draws or seeds must reach no run."""
    return global_generators(np.random.default_rng(0))


@contextmanager
def global_generators(source: np.random.Generator, device: str = "cpu") -> Iterator[None]:
    """Seed the global generators, on which a model's own code draws, and put them back afterwards."""
    seed = int(source.integers(2**32))
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    on_gpu = device == "cuda"
    with torch.random.fork_rng(devices=[torch.cuda.current_device()] if on_gpu else [], device_type="cuda"):
        random.seed(seed)
        np.random.seed(seed)  # noqa: NPY002
        torch.default_generator.manual_seed(seed)
        if on_gpu:
            torch.cuda.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)  # noqa: NPY002
