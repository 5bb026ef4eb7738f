import os

import numpy as np
import pytest
from PIL import Image

from fedco.data import sources
from fedco.data.raw import Reading
from fedco.errors import UserError


@pytest.fixture
def put(tmp_path):
    """Five images in each of these folders. An image's pixels are its folder's position."""

    def put(*folders, size=(8, 6)):
        for value, folder in enumerate(folders):
            (tmp_path / folder).mkdir(parents=True, exist_ok=True)
            for number in range(5):
                Image.new("L", size, value).save(tmp_path / folder / f"_{number}.PNG")
        return tmp_path

    return put


def understood(data, split):
    """For each folder's position, its class and its site."""
    owners = [None] * len(split.y) if split.owner is None else [data.owners[index] for index in split.owner]
    return {int(x[0, 0, 0]): (data.classes[y], owner) for x, y, owner in zip(split.x, split.y, owners, strict=True)}


CAT, DOG = ("cat", None), ("dog", None)
SITES = {0: ("cat", "a"), 1: ("dog", "a"), 2: ("cat", "b")}


@pytest.mark.parametrize(
    ("folders", "train", "test"),
    [
        (["cat", "dog"], {0: CAT, 1: DOG}, {0: CAT, 1: DOG}),
        (["pets/all/cat", "pets/all/dog"], {0: CAT, 1: DOG}, {0: CAT, 1: DOG}),
        (["cat/images", "dog/images"], {0: CAT, 1: DOG}, {0: CAT, 1: DOG}),
        (["cat/tom", "dog/rex"], {0: CAT, 1: DOG}, {0: CAT, 1: DOG}),
        (["train", "tram"], {0: ("train", None), 1: ("tram", None)}, {0: ("train", None), 1: ("tram", None)}),
        (["Train/cat", "Train/dog", "val/cat", "test/dog"], {0: CAT, 1: DOG}, {3: DOG}),
        (["train/cat", "train/dog", "val/CAT", "test"], {0: CAT, 1: DOG}, {2: CAT}),
        (["seg_train/seg_train/cat", "seg_train/seg_train/dog", "seg_test/seg_test/dog"], {0: CAT, 1: DOG}, {2: DOG}),
        (["trainset/cat", "trainset/dog", "TestData/dog"], {0: CAT, 1: DOG}, {2: DOG}),
        (["images/cat", "images/dog", "test/dog"], {0: CAT, 1: DOG}, {2: DOG}),
        (["cat", "dog", "test/dog"], {0: CAT, 1: DOG}, {2: DOG}),
        (["cat/train", "dog/train", "dog/test"], {0: CAT, 1: DOG}, {2: DOG}),
        (["train/cat", "train/dog", "val/dog", "test/unknown"], {0: CAT, 1: DOG}, {2: DOG}),
        (["cat/images", "dog/images", "cat/masks", "dog/masks"], {0: CAT, 1: DOG}, {0: CAT, 1: DOG}),
        (["a/cat", "a/dog", "b/cat"], SITES, SITES),
        (["a/export/cat", "a/export/dog", "b/cat"], SITES, SITES),
        (["train/a/cat", "train/a/dog", "train/b/cat", "test/dog"], SITES, {3: DOG}),
        (["train/a/cat", "train/a/dog", "train/b/cat", "test/b/dog"], SITES, {3: ("dog", "b")}),
        (
            ["a/train/cat", "a/train/dog", "b/train/cat", "a/test/dog", "a/test/cat"],
            SITES,
            {3: ("dog", "a"), 4: SITES[0]},
        ),
    ],
)
def test_layouts(put, heard, folders, train, test):
    data = sources.load(put(*folders), heard)
    assert (understood(data, data.train), understood(data, data.test)) == (train, test)


def test_sites_that_share_no_class_need_the_natural_partition(put, heard):
    data = sources.load(put("a/cat", "b/dog"), heard, Reading(sites=True))
    assert understood(data, data.train) == {0: ("cat", "a"), 1: ("dog", "b")}


def test_a_site_may_have_training_in_its_name_and_the_user_may_deny_sites(put, heard):
    root = put("Army Training Hospital/x", "Army Training Hospital/y", "Bern/x", "Bern/y")
    assert sources.load(root, heard).owners == ("Army Training Hospital", "Bern")
    assert sources.load(root, heard, Reading(sites=False)).classes == ("Army Training Hospital", "Bern")


@pytest.mark.parametrize(
    ("folders", "cause"),
    [
        (["train_images/cat", "train_images/dog", "train_masks/cat"], "several train folders"),
        (["a_train/cat", "a_test/cat", "b_train/dog", "b_test/dog"], "several t.* folders"),
        (["train/cat", "more/cat", "more/dog"], "Most images .* are in no split"),
    ],
)
def test_a_doubtful_layout_is_refused(put, heard, folders, cause):
    with pytest.raises(UserError, match=cause):
        sources.load(put(*folders), heard)


def test_a_patients_folder_is_held_out_whole(put, heard):
    data = sources.load(put(*(f"{'ab'[number % 2]}/patient{number}" for number in range(10))), heard)
    trained, tested = (understood(data, split).keys() for split in (data.train, data.test))
    assert (len(trained), len(tested), trained & tested) == (8, 2, set())


def test_strays_are_named_and_change_nothing(put, heard):
    clean = sources.load(root := put("cat", "dog"), heard)
    put("__MACOSX/cat", ".thumbnails", ".")
    for name in ("cat/Thumbs.db", "cat/._0.png", "labels.csv", "meta"):
        (root / name).write_text("a,b")
    (root / "dog" / "loop").symlink_to(root)
    assert sources.load(root, heard).fingerprint == clean.fingerprint
    assert "Not used" in heard.notes[-2] and "and 5 more" in heard.notes[-2]


def test_images_of_all_kinds_become_one_array(put, heard):
    root, exif = put("train/cat", "train/dog", size=(400, 300)), Image.Exif()
    exif[0x0112] = 6  # to be shown a quarter turn clockwise
    left_dark = Image.fromarray(np.repeat([[0, 250]], 40, 1).repeat(50, 0).astype(np.uint8))
    (folder := root / "test" / "cat").mkdir(parents=True)
    Image.new("RGB", (900, 70), (200, 0, 0)).quantize().save(folder / "0.gif")
    Image.new("RGBA", (5, 5), (0, 0, 0, 0)).save(folder / "1.png")
    Image.new("I;16", (70, 70), 257 * 90).save(folder / "2.TIF")
    left_dark.save(folder / "3.JPG", exif=exif)
    x = sources.load(root, heard).test.x
    assert x.shape == (4, 64, 64, 3)
    assert [np.unique(image.reshape(-1, 3), axis=0).tolist() for image in x[:3]] == [
        [[200, 0, 0]],
        [[255] * 3],
        [[90] * 3],
    ]
    assert x[3, :28].max() < 5 and x[3, 36:].min() > 245


def test_scans_keep_their_sixteen_bits(tmp_path, heard):
    for number in range(10):
        (folder := tmp_path / str(number % 2)).mkdir(exist_ok=True)
        Image.new("I;16", (4, 4), 1000 + number).save(folder / f"{number}.png")
    data = sources.load(tmp_path, heard)
    assert sorted(round(x.mean() * 65535) for x in [*data.train.x, *data.test.x]) == list(range(1000, 1010))


@pytest.mark.parametrize(
    ("size", "reading", "shape"),
    [
        ((200, 100), Reading(), (100, 200)),
        ((400, 300), Reading(), (64, 64)),
        ((90, 90), Reading(side=32, kept_side=32), (32, 32)),
    ],
)
def test_images_of_one_size_are_kept_unless_they_are_large(put, heard, size, reading, shape):
    assert sources.load(put("cat", "dog", size=size), heard, reading).train.x.shape[1:3] == shape


def test_the_cache_notices_a_file_that_is_changed_moved_or_removed(put, heard):
    root = put("train/cat", "train/dog", "test/cat")
    path, _ = root / "test/cat/_0.PNG", sources.load(root, heard)
    assert sources.load(root, heard).test.x.filename and len(heard.stages) == 1
    stat = path.stat()
    Image.new("L", (8, 6), 7).save(path)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert sources.load(root, heard).test.x[0].max() == 7
    path = path.rename(root / "train/dog/moved.png")
    assert sources.load(root, heard).train.y.tolist() == [0] * 5 + [1] * 6
    path.unlink()
    assert len(sources.load(root, heard).train.y) == 10


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda root: (root / "cat/bad.jpg").write_text("<html>"), r"cat/bad\.jpg: it is none of PNG"),
        (lambda root: os.truncate(root / "dog/_3.PNG", 50), r"dog/_3\.PNG: .*truncated"),
        (lambda root: Image.new("1", (9000, 9000)).save(root / "cat/big.png"), r"big\.png: .*limit is 80,000,000"),
        (lambda root: (root / "emu").mkdir(), "class folder .*emu holds no images"),
        (lambda root: (root / "dog").rename(root / ".dog"), "every training row has the class 'cat'"),
    ],
)
def test_a_fault_is_named_with_its_file(put, heard, spoil, cause, cache_folder):
    spoil(root := put("cat", "dog"))
    with pytest.raises(UserError, match=cause):
        sources.load(root, heard)
    assert not list(cache_folder.rglob("*.npy"))


def test_images_with_no_class_folders_are_explained(put, heard):
    with pytest.raises(UserError, match="no folder for each class"):
        sources.load(put("."), heard)
