import itertools

import numpy as np
import pytest
import torch
from torchvision.transforms import AutoAugment, AutoAugmentPolicy
from torchvision.transforms import functional as F

from fedco.data import autoaugment, sources
from fedco.data.batches import Batcher
from fedco.errors import UserError
from fedco.events import Listener

MOVES = list(itertools.product(range(9), range(9), (False, True)))


def noise(shape, dtype=np.uint8):
    return np.random.default_rng(1).integers(1, 256, size=shape).astype(dtype)


def stats(channels):
    return {"mean": np.linspace(0.3, 0.6, channels), "std": np.linspace(0.2, 0.4, channels)}


def normalised(images, data):
    return F.normalize(F.convert_image_dtype(images), data.mean, data.std)


def every_crop(image):
    padded = F.pad(torch.from_numpy(image).permute(2, 0, 1), 4)
    crops = [(F.crop(padded, top, left, *image.shape[:2]), flip) for top, left, flip in MOVES]
    return torch.stack([F.hflip(crop) if flip else crop for crop, flip in crops])


SHAPES = [((8, 8, 3), np.uint8), ((5, 11, 1), np.uint8), ((2, 3, 3), np.uint8), ((7, 6, 2), np.float32)]


@pytest.mark.parametrize(("shape", "dtype"), SHAPES)
def test_plain_is_torchvisions_normalisation(as_data, shape, dtype):
    data = as_data(noise((9, *shape), dtype), **stats(shape[2]))
    rows = np.array([8, 0, 3, 3])
    batch = Batcher(data, "crop-flip").plain(data.train.x, rows)
    torch.testing.assert_close(batch, normalised(torch.from_numpy(data.train.x[rows]).permute(0, 3, 1, 2), data))
    assert batch.is_contiguous(memory_format=torch.channels_last)
    assert data.train.x.flags.writeable


@pytest.mark.parametrize(("shape", "dtype"), SHAPES)
def test_crop_flip_gives_all_of_torchvisions_crops_and_no_other(as_data, shape, dtype):
    data = as_data(noise((2, *shape), dtype), **stats(shape[2]))
    batch = Batcher(data, "crop-flip").augmented(data.train.x, np.ones(2000, np.int64), np.random.default_rng(0))
    expected = normalised(every_crop(data.train.x[1]), data)
    close = torch.cdist(batch.flatten(1), expected.flatten(1), p=torch.inf) < 1e-3
    assert close.any(dim=1).all()
    assert close.any(dim=0).all()
    if min(shape[:2]) > 4:
        # χ² with 161 degrees of freedom has mean 161 and deviation 18.
        even = 2000 / len(MOVES)
        assert ((close.sum(dim=0) - even) ** 2 / even).sum() < 161 + 4 * 18


def test_vectors_are_standardised_by_column(as_data):
    data = as_data(noise((6, 5), np.float32), **stats(5))
    batch = Batcher(data, "none").augmented(data.train.x, np.array([4, 1]), np.random.default_rng(0))
    np.testing.assert_allclose(batch, (data.train.x[[4, 1]] - data.mean) / data.std, rtol=1e-6)


@pytest.mark.parametrize(
    ("shape", "dtype", "augment", "cause"),
    [
        ((4, 5), np.float32, "crop-flip", "vectors"),
        ((4, 5), np.float32, "autoaugment", "vectors"),
        ((4, 5, 5, 3), np.float32, "autoaugment", "8-bit"),
        ((4, 5, 5, 2), np.uint8, "autoaugment", "2 channels"),
        ((4, 5, 5, 3), np.uint8, "cropflip", "Did you mean 'crop-flip'"),
    ],
)
def test_an_augmentation_that_cannot_apply_is_refused(as_data, shape, dtype, augment, cause):
    with pytest.raises(UserError, match=cause):
        Batcher(as_data(noise(shape, dtype)), augment)


def test_the_kernel_reads_nothing_outside_the_data(as_data):
    data = as_data(noise((4, 5, 6, 1)))
    batcher = Batcher(data, "none")
    for row in (-1, 4):
        with pytest.raises(IndexError):
            batcher.plain(data.train.x, np.array([row]))
    with pytest.raises(ValueError, match="shape"):
        batcher.plain(noise((4, 6, 5, 1)), np.array([0]))


@pytest.mark.parametrize("augment", ["crop-flip", "autoaugment"])
def test_a_batch_depends_on_its_generator_alone(as_data, augment):
    data = as_data(noise((16, 8, 8, 3)), **stats(3))
    batcher = Batcher(data, augment)
    first, other, again = (batcher.augmented(data.train.x, np.arange(16), np.random.default_rng(s)) for s in (0, 1, 0))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    np.testing.assert_array_equal(data.train.x, noise((16, 8, 8, 3)))


def test_autoaugment_comes_between_the_crop_and_the_normalisation(as_data, monkeypatch):
    monkeypatch.setattr("fedco.data.batches.autoaugment", lambda images, rng: np.invert(images, out=images))
    data = as_data(noise((1, 8, 8, 3)), **stats(3))
    batch = Batcher(data, "autoaugment").augmented(data.train.x, np.zeros(20, np.int64), np.random.default_rng(0))
    expected = normalised(F.invert(every_crop(data.train.x[0])), data)
    assert (torch.cdist(batch.flatten(1), expected.flatten(1), p=torch.inf) < 1e-4).any(dim=1).all()


def test_the_policy_is_torchvisions():
    theirs = [
        [(name.lower(), chance, level or 0) for name, chance, level in steps]
        for steps in AutoAugment(AutoAugmentPolicy.CIFAR10).policies
    ]
    assert [[(name.replace("_", ""), *rest) for name, *rest in steps] for steps in autoaugment.POLICY] == theirs


def pictures():
    clothes = sources.load("sample", Listener()).train.x
    return {
        "grey": clothes[0],
        "colour": np.concatenate(clothes[1:4], axis=2)[:, 2:25] // 2 + 30,
        "noise": noise((32, 32, 3)),
        "flat": np.full((20, 20, 3), 77, np.uint8),
        "thin": noise((2, 9, 3)),
    }


@pytest.mark.parametrize("kind", ["grey", "colour", "noise", "flat", "thin"])
def test_every_sub_policy_matches_torchvision(kind, monkeypatch):
    image = pictures()[kind]
    takes = [(0.0, 0.0), (0.0, 1.0), (1.0, 0.0), (0.45, 0.65)]
    cases = list(itertools.product(range(25), np.add(takes, 1e-6), [(0, 1), (1, 0)]))
    batch = np.repeat(image[None], len(cases), axis=0)
    autoaugment.apply(batch, *map(np.array, zip(*cases, strict=True)))
    oracle = AutoAugment(AutoAugmentPolicy.CIFAR10)
    for case, ours in zip(cases, batch, strict=True):
        monkeypatch.setattr(oracle, "get_params", lambda count, case=case: case)
        theirs = oracle(torch.from_numpy(image).permute(2, 0, 1)).permute(1, 2, 0).numpy()
        # Both truncate float32, so a value that is whole in exact arithmetic may fall one short at each step.
        errors = np.abs(ours.astype(int) - theirs)
        assert errors.max() <= 2, autoaugment.POLICY[case[0]]


def test_each_image_draws_its_own_sub_policy():
    image = pictures()["colour"]
    batch = np.repeat(image[None], 2000, axis=0)
    autoaugment.autoaugment(batch, np.random.default_rng(0))
    skipped = np.mean([(1 - first[1]) * (1 - second[1]) for first, second in autoaugment.POLICY])
    # One step, colour at level 0, is taken and changes nothing.
    assert (batch == image).all(axis=(1, 2, 3)).mean() == pytest.approx(skipped + 0.9 * 0.7 / 25, abs=0.03)
    assert len({picture.tobytes() for picture in batch}) > 50
