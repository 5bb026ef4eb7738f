import time

import numpy as np
import pytest

from fedco.config import Config
from fedco.data.partition import hold_out, partition
from fedco.errors import UserError


@pytest.fixture
def split(as_data, heard):
    def split(labels, seed=0, rows=None, **settings):
        rows = np.arange(len(labels)) if rows is None else rows
        parts = partition(as_data(y=labels), rows, Config(**settings), np.random.default_rng(seed), heard)
        np.testing.assert_array_equal(np.sort(np.concatenate(parts)), rows)
        assert all(part.dtype == np.int64 and len(part) for part in parts)
        return np.array([np.bincount(labels[part], minlength=labels.max() + 1) for part in parts])

    return split


def balanced(rows, classes=10):
    return np.arange(rows) % classes


@pytest.mark.parametrize("kind", ["dirichlet", "iid", "classes", "quantity"])
@pytest.mark.parametrize("seed", range(12))
def test_any_split_covers_its_rows_once(split, kind, seed):
    rng = np.random.default_rng(seed)
    classes, clients, least = rng.integers(2, 12), int(rng.integers(1, 25)), int(rng.integers(1, 5))
    labels = rng.permutation(np.repeat(rng.choice(20, classes, replace=False), rng.integers(70, 200, classes)))
    rows = np.flatnonzero(rng.random(len(labels)) < 0.8)
    each = int(rng.integers(-(-classes // clients), classes + 1))
    settings = {"alpha": 10 ** rng.uniform(-3, 3), "split": {"min_samples": least, "classes": each}}
    counts = split(labels, seed, rows, partition=kind, clients=clients, **settings)
    sizes = counts.sum(axis=1)
    assert len(sizes) == clients
    if kind == "iid":
        assert np.ptp(sizes) <= 1
    elif kind == "classes":
        assert ((counts > 0).sum(axis=1) == each).all()
        assert np.ptp((counts > 0).sum(axis=0)[np.unique(labels)]) <= 1
    else:
        assert sizes.min() >= least


@pytest.mark.parametrize("kind", ["dirichlet", "iid", "classes", "quantity"])
def test_the_seed_decides_the_split_among_ten_clients_by_default(split, kind):
    first, again, other = (split(balanced(1000), seed, partition=kind) for seed in (0, 0, 1))
    assert len(first) == 10
    assert (first == again).all()
    assert (first != other).any()


@pytest.mark.parametrize("alpha", [1e-320, 1e-4, 0.01, 100, 1e308])
def test_a_tight_dirichlet_split_is_topped_up_within_a_second(split, heard, alpha):
    start = time.process_time()
    counts = split(balanced(1000), clients=100, alpha=alpha)
    assert time.process_time() - start < 1
    assert (counts.sum(axis=1) == 10).all()
    if alpha < 1:
        assert "were moved" in heard.notes[0]
        assert (counts.max(axis=1) == 10).mean() > 0.6


def test_the_papers_split_needs_no_top_up_and_stops_at_the_even_share(split, heard):
    for seed in range(10):
        counts = split(balanced(5000), seed, alpha=0.05)
        held_before = counts.cumsum(axis=1) - counts
        assert not counts[held_before >= 500].any()
    assert not heard.notes


@pytest.mark.parametrize("alpha", [0.2, 1, 10])
@pytest.mark.parametrize("kind", ["dirichlet", "quantity"])
def test_shares_have_the_dirichlet_variance(split, kind, alpha):
    # With one class no client is ever full, and a share of K has the variance (K − 1) / (K² (Kα + 1)).
    settings = {"partition": kind, "clients": 3, "alpha": alpha, "split": {"min_samples": 1}}
    shares = np.array([split(np.zeros(3000, np.int64), seed, **settings) for seed in range(150)]) / 3000
    # At small α the draws that leave a client empty are rejected, which narrows the rest.
    assert shares.var() == pytest.approx(2 / (9 * (3 * alpha + 1)), rel=0.3 if alpha < 1 else 0.2)


def test_rounding_gives_no_client_a_stray_row_of_every_class(split):
    counts = np.array([split(balanced(5000, 50), seed, alpha=1e-3) for seed in range(10)])
    assert (counts == 1).sum(axis=(0, 2)).max() <= 3


@pytest.mark.parametrize("kind", ["dirichlet", "iid", "classes", "quantity"])
def test_ten_thousand_clients_are_quick(as_data, kind):
    data, config = as_data(y=balanced(200_000, 100)), Config(partition=kind, clients=10_000, alpha=0.05)
    start = time.process_time()
    parts = partition(data, np.arange(200_000), config, np.random.default_rng(0))
    assert time.process_time() - start < 1.5
    assert len(parts) == 10_000


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"clients": 11}, "--clients 10 or fewer, or add --set split.min_samples=9"),
        ({"clients": 101, "partition": "iid"}, "--clients 100 or fewer"),
        ({"clients": 1_000_000, "partition": "quantity"}, "too few"),
        ({"clients": 4, "partition": "classes"}, "from 3 to 10"),
        ({"clients": 2, "partition": "classes", "split": {"classes": 11}}, "from 5 to 10"),
        ({"partition": "natural"}, "client_train"),
    ],
)
def test_an_impossible_split_says_what_would_work(split, settings, advice):
    with pytest.raises(UserError, match=advice):
        split(balanced(100), **settings)


def test_a_rare_class_cannot_be_shared_by_more_clients_than_it_has_rows(split):
    with pytest.raises(UserError, match="3 training rows cannot be shared by 10"):
        split(np.repeat([0, 1], [97, 3]), partition="classes")


def test_natural_follows_the_owners(as_data):
    data = as_data(y=balanced(6, 2), owner=np.array([2, 0, 1, 0, 2, 2]), owners=("a", "b", "c"))

    def natural(rows, **settings):
        return partition(data, np.array(rows), Config(partition="natural", **settings), np.random.default_rng(0))

    assert [part.tolist() for part in natural([0, 1, 2, 3, 5], clients=3)] == [[1, 3], [2], [0, 5]]
    with pytest.raises(UserError, match="3 owners"):
        natural(range(6), clients=10)
    with pytest.raises(UserError, match="'b' has no training rows"):
        natural([0, 1])


@pytest.mark.parametrize("seed", range(20))
def test_hold_out_takes_its_fraction_of_each_class(seed):
    rng = np.random.default_rng(seed)
    sizes, fraction = rng.integers(3, 80, rng.integers(2, 30)), rng.uniform(0.05, 0.6)
    labels = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    kept, held = hold_out(labels, fraction, rng)
    assert sorted([*kept, *held]) == list(range(len(labels)))
    assert len(held) == round(fraction * len(labels))
    assert np.abs(np.bincount(labels[held], minlength=len(sizes)) - fraction * sizes).max() < 1


def test_hold_out_at_its_edges():
    rng, labels = np.random.default_rng(0), np.array([0, 1, 1, 1, 2, 2])
    kept, held = hold_out(labels, 0, rng)
    assert (kept.tolist(), held.tolist(), held.dtype) == (list(range(6)), [], np.int64)
    assert len(hold_out(labels, 1e-9, rng)[1]) == 1
    assert labels[hold_out(labels, 0.99, rng)[0]].tolist() == [0, 1, 2]
    with pytest.raises(UserError, match="single row"):
        hold_out(np.arange(5), 0.5, rng)
