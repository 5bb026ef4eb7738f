import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from fedco.data import sources
from fedco.errors import UserError

SHARED = Path(__file__).parents[3] / "shared" / "data" / "cifar10"
PETS = ["dog", "cat", "owl"]


@pytest.fixture
def write(tmp_path, arrays, encode):
    def write(name, x=arrays["x_train"], y=arrays["y_train"], classes=PETS, label="label", **columns):
        files = [{"bytes": encode(image) if isinstance(image, np.ndarray) else image, "path": None} for image in x]
        table = pa.table({"img": files, label: y} | columns)
        if classes:
            features = {"img": {"_type": "Image"}, label: {"names": classes, "_type": "ClassLabel"}}
            table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(table, tmp_path / name, row_group_size=7)
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    "files",
    [
        ("train-00000-of-00002.parquet", "train-00001-of-00002.parquet", "test-00000-of-00001.parquet"),
        ("data/train-0.parquet", "data/train-1.parquet", "data/validation-0.parquet"),
        ("default/train/0000.parquet", "default/train/0001.parquet", "default/test/0000.parquet"),
        ("Pets_Train_a.PARQUET", "Pets_Train_b.PARQUET", "Pets_Val.PARQUET"),
    ],
)
def test_the_usual_layouts(tmp_path, write, arrays, heard, files, monkeypatch):
    monkeypatch.setattr("fedco.data.images._BLOCK", 4)
    x, y = arrays["x_train"], arrays["y_train"]
    write(files[0], x[:11], y[:11])
    write(files[1], x[11:], y[11:])
    write(files[2], arrays["x_test"], 2 - arrays["y_test"], classes=PETS[::-1])
    (tmp_path / "README.md").write_text("Pets")
    (tmp_path / "._train.parquet").write_text("A Mac's resource fork")
    data = sources.load(tmp_path, heard)
    assert heard.stages == [[39, 39]]
    assert data.fingerprint == sources.load(arrays | {"classes": PETS}, heard).fingerprint


def test_an_unlabelled_test_set_gives_way_to_validation(tmp_path, write, arrays, heard):
    write("train.parquet")
    write("test.parquet", y=[-1] * 30)
    write("valid.parquet", arrays["x_test"], arrays["y_test"])
    np.testing.assert_array_equal(sources.load(tmp_path, heard).test.x, arrays["x_test"])
    assert "validation files are the test set" in heard.notes[0]
    assert "'test.parquet'" in heard.notes[1]


def test_one_file_with_text_labels_and_owners(write, heard):
    path = write("all.parquet", y=pa.array(PETS * 10).dictionary_encode(), classes=None, client=[7, 12] * 15)
    data = sources.load(path, heard)
    assert (data.classes, data.owners, len(data.test.y)) == (("cat", "dog", "owl"), ("7", "12"), 6)
    assert len(heard.notes) == 1


def test_a_missing_shard_is_mentioned(tmp_path, write, heard):
    for name in ("train-00000-of-00003", "train-00002-of-00003", "test-00000-of-00001"):
        write(f"{name}.parquet")
    sources.load(tmp_path, heard)
    assert len(heard.notes) == 1
    assert "2 of the 3 files" in heard.notes[0]


def test_grey_palette_transparent_and_turned_images_become_upright_rgb(tmp_path, write, encode, arrays, heard):
    colour = arrays["x_train"][0]
    grey, palette = colour[..., 0], Image.fromarray(colour).quantize()
    exif = Image.Exif()
    exif[0x0112] = 6  # to be shown a quarter turn clockwise
    files = [
        grey,
        encode(palette),
        np.dstack([colour, (grey > 99) * np.uint8(255)]),
        encode(np.rot90(colour), exif=exif),
    ]
    write("train.parquet", files, [0, 1, 2, 0])
    write("test.parquet", [grey], [0])
    expected = [np.dstack([grey] * 3), palette.convert("RGB"), np.where(grey[..., None] > 99, colour, 255), colour]
    np.testing.assert_array_equal(sources.load(tmp_path, heard).train.x, expected)
    write("train.parquet", [grey, grey], [0, 1])
    assert sources.load(tmp_path, heard).input_shape == (1, 6, 7)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda encode, image: b"<html>", "none of PNG"),
        (lambda encode, image: encode(image)[:80], "truncated"),
        (lambda encode, image: None, "no image bytes"),
        (lambda encode, image: encode(Image.new("1", (9000, 9000))), "limit is 80,000,000"),
    ],
)
def test_a_bad_image_is_named_by_file_and_row(tmp_path, write, encode, arrays, heard, make, cause):
    write("train.parquet")
    write("test.parquet", [arrays["x_test"][0], make(encode, arrays["x_test"][1])], [0, 1])
    with pytest.raises(UserError, match=rf"ow 1 of .*test\.parquet.*{cause}"):
        sources.load(tmp_path, heard)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"y": [0, 1, 3] * 10}, "label 3 in row 2"),
        ({"y": [0, -1, 2] * 10}, "label -1 in row 1"),
        ({"y": [0, None, 2] * 10}, "no value in row 1"),
        ({"y": [-1] * 30}, "no labelled rows"),
        ({"y": [[0, 1], [2]] * 15}, "one for each sample"),
        ({"label": "species", "classes": None}, "no clear label column among 'img', 'species'"),
    ],
)
def test_a_bad_column_is_named(write, heard, options, cause):
    with pytest.raises(UserError, match=rf"pets\.parquet.*{cause}"):
        sources.load(write("pets.parquet", **options), heard)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ([], "no images and no tables"),
        (["test.parquet"], "no training files"),
        (["a/train.pq", "b/train.pq"], "'a', 'b'"),
    ],
)
def test_a_bad_folder_is_explained(tmp_path, write, heard, files, cause):
    for name in files:
        write(name)
    with pytest.raises(UserError, match=cause):
        sources.load(tmp_path, heard)


@pytest.mark.parametrize("keep", [0, 4, 500])
def test_a_file_that_is_cut_short_is_named(write, heard, keep):
    path = write("pets.parquet")
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(UserError, match=r"pets\.parquet as Parquet"):
        sources.load(path, heard)


@pytest.mark.skipif(not SHARED.is_dir(), reason="needs CIFAR-10 as Parquet beside the checkout")
def test_real_cifar10_rows(heard):
    data = sources.load(SHARED / "test-00000-of-00001.parquet", heard)
    assert (data.classes[0], data.classes[9], data.input_shape) == ("airplane", "truck", (3, 32, 32))
    assert np.bincount(data.train.y).tolist() == [800] * 10
    # The training set's published channel means, which its test set nearly shares.
    np.testing.assert_allclose(np.multiply(data.mean, 255), [125.3, 123.0, 113.9], atol=1.5)
