"""The noise that (ε, δ) calls for, by dp-accounting's Rényi accountant, and the ledger of what has been released."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from fedco.config import Config
from fedco.errors import extra
from fedco.records import PRIVACY, read_json, write_whole

SCALE_SHARE, TEST_SHARE = 0.5, 0.25
"""Of ε: what each of these releases would cost alone. Among others it costs about the square of that."""


@dataclass(frozen=True)
class Budget:
    """A run is `rounds` × `steps` Gaussian releases, each over a Poisson sample, and some `others` over all."""

    epsilon: float
    delta: float
    rate: float
    steps: int
    rounds: int
    others: tuple[float, ...]
    """Their noise, as a multiple of their sensitivity."""

    @classmethod
    def of(cls, config: Config, rows: int, scaled: bool, tested: bool) -> Self:
        """`scaled` and `tested` say whether the inputs' scale and the test accuracy come from private rows."""
        assert config.dp_epsilon and config.dp_delta and config.clients
        others = [scale_noise(config)] * scaled
        if config.private == "client":
            rate, steps = (config.per_round or config.clients) / config.clients, 1
            others += [test_noise(config)] * tested
        else:
            # One rate for all clients. A record is in training or in the test, so those do not add up.
            batches = max(1, round(rows / config.clients / config.batch_size))
            rate, steps = 1 / batches, batches * config.epochs
        return cls(config.dp_epsilon, config.dp_delta, rate, steps, config.rounds, tuple(others))

    @property
    def noise(self) -> float:
        """Of a step, as a multiple of its sensitivity."""
        return _noise_of(self)

    def spent(self, rounds: int) -> float:
        # Rényi divergences add up, and the accountant takes a tenth of a second over each new one.
        none, one = (_accounted(self, count) for count in (0, 1))
        divergences = none.rdp + rounds * (one.rdp - none.rdp) if rounds else none.rdp
        return float(_accounting().rdp.compute_epsilon(one.orders, divergences, self.delta)[0])

    def event(self, noise: float, rounds: int) -> Any:
        library = _accounting()
        step = library.PoissonSampledDpEvent(self.rate, library.GaussianDpEvent(noise))
        training = [library.SelfComposedDpEvent(step, self.steps * rounds)] * bool(rounds)
        return library.ComposedDpEvent([*training, *map(library.GaussianDpEvent, self.others)])


def scale_noise(config: Config) -> float:
    return _single(SCALE_SHARE, config.dp_epsilon, config.dp_delta)


def test_noise(config: Config) -> float:
    return _single(TEST_SHARE if config.private == "client" else 1, config.dp_epsilon, config.dp_delta)


class Ledger(BaseModel):
    """A release is entered here first. One that may be asked for again is kept, and given again as it was."""

    rounds: int = 0
    """Those that were begun, whether or not they were stored."""
    population: int | None = None
    clips: list[float] | None = None
    scale: list[list[float]] | None = None
    test: list[float] | None = None

    @classmethod
    def read(cls, folder: Path | None) -> Self:
        return cls.model_validate(read_json(folder / PRIVACY) if folder and (folder / PRIVACY).exists() else {})

    def write(self, folder: Path) -> None:
        write_whole(folder / PRIVACY, self.model_dump_json().encode())


@cache
def _accounted(budget: Budget, rounds: int) -> Any:
    return _accounting().rdp.RdpAccountant().compose(budget.event(budget.noise, rounds))


@cache
def _noise_of(budget: Budget) -> float:
    return _calibrated(lambda noise: budget.event(noise, budget.rounds), budget.epsilon, budget.delta)


@cache
def _single(share: float, epsilon: float, delta: float) -> float:
    return _calibrated(_accounting().GaussianDpEvent, share * epsilon, delta)


def _calibrated(event: Callable[[float], Any], epsilon: float, delta: float) -> float:
    library = _accounting()
    start = library.LowerEndpointAndGuess(0.01, 1.0)
    return float(library.calibrate_dp_mechanism(library.rdp.RdpAccountant, event, epsilon, delta, start, tol=1e-4))


def _accounting() -> Any:
    logging.getLogger("absl").setLevel(logging.ERROR)  # it names each order that it leaves out
    return extra("dp_accounting", "privacy")
