import numpy as np
import pytest
import torch

from fedco.engine.sums import Sum, on_grid
from fedco.errors import Diverged


@pytest.mark.parametrize("seed", range(10))
def test_any_order_and_grouping_gives_the_same_sum_close_to_float64(seed):
    rng = np.random.default_rng(seed)
    before = torch.from_numpy(rng.normal(size=37)).float()
    updates = [(before + torch.from_numpy(rng.normal(size=37) * 10.0 ** rng.integers(-6, 4)).float()) for _ in range(9)]
    factors = rng.random(9)
    straight, groups, merged = Sum(), [Sum() for _ in range(3)], Sum()
    for update, factor in zip(updates, factors, strict=True):
        straight.add("x", update, before, factor)
    for i in rng.permutation(9):
        groups[rng.integers(3)].add("x", updates[i], before, factors[i])
    for group in groups:
        merged.merge(group)
    assert np.array_equal(merged.values["x"], straight.values["x"])
    exact = sum(factor * (update.double() - before.double()) for update, factor in zip(updates, factors, strict=True))
    torch.testing.assert_close(straight.read("x"), exact, rtol=0, atol=9 * 2.0**-36)


@pytest.mark.parametrize("seed", range(10))
def test_a_mean_of_variances_near_zero_is_not_negative(seed):
    rng, total = np.random.default_rng(seed), Sum()
    before = torch.from_numpy(rng.random(100)).float()
    weights = [on_grid(share) for share in rng.dirichlet(np.ones(7))]
    for weight in weights:
        total.add("variance", torch.full((100,), 1e-20), before, weight)
    assert (before + total.read("variance", sum(weights)) >= 0).all()


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf"), 7e7, -7e7])
def test_what_cannot_be_summed_is_refused(value):
    with pytest.raises(OverflowError):
        Sum().add("x", torch.tensor([1.0] * 40 + [value] + [1.0] * 40))


def test_a_sum_that_wraps_around_is_refused():
    total = Sum()
    for _ in range(5):
        total.add("x", 6e7)
    with pytest.raises(Diverged):
        total.read("x")
