"""`.npz` files and Python objects."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset
from torchvision import datasets, transforms

from fedco.data import sources
from fedco.errors import UserError


@pytest.fixture
def load(tmp_path, heard):
    def load(arrays):
        np.savez(tmp_path / "mine.npz", **{key: value for key, value in arrays.items() if value is not None})
        return sources.load(tmp_path / "mine.npz", heard)

    return load


def changed(arrays, prefix, change):
    return {key: change(value) if key.startswith(prefix) else value for key, value in arrays.items()}


def names(data, split):
    return [data.classes[label] for label in split.y]


def test_the_sample_is_small_balanced_and_credited(heard):
    data = sources.load("sample", heard)
    assert data.input_shape == (1, 28, 28)
    assert np.bincount(data.train.y).tolist() == [500] * 10
    assert np.bincount(data.test.y).tolist() == [100] * 10
    assert names(data, data.train)[:2] == ["Ankle boot", "T-shirt/top"]
    assert sources.SAMPLE.stat().st_size < 3_000_000
    assert "Zalando" in sources.SAMPLE.with_name("LICENSE").read_text()


def test_statistics_come_from_the_training_rows(load, arrays):
    arrays["x_train"][..., 1] = 200
    data = load(arrays)
    pixels = arrays["x_train"].reshape(-1, 3) / 255
    np.testing.assert_allclose(data.mean, pixels.mean(axis=0))
    np.testing.assert_allclose(data.std, [pixels[:, 0].std(), 1, pixels[:, 2].std()])
    np.testing.assert_array_equal(data.train.x, arrays["x_train"])
    np.testing.assert_array_equal(data.test.x, arrays["x_test"])


@pytest.mark.parametrize(
    ("prefix", "change"),
    [
        ("x", lambda x: x.transpose(0, 3, 1, 2)),
        ("x", np.asfortranarray),
        ("x", lambda x: x.astype(">i4")),
        ("x", lambda x: x.astype(np.float64)),
        ("x", lambda x: x.astype(np.float32) / 255),
        ("x_test", lambda x: x / 255),
        ("y", lambda y: y[:, None]),
        ("y", lambda y: y.astype(np.float32)),
        ("y", lambda y: np.eye(3)[y]),
        ("y_test", lambda y: y.astype(str)),
        ("y_test", lambda y: y.astype("S")),
    ],
)
def test_other_ways_to_save_the_same_data_give_the_same_data(load, arrays, prefix, change):
    assert load(changed(arrays, prefix, change)).fingerprint == load(arrays).fingerprint


@pytest.mark.parametrize("key", ["x_train", "y_train", "x_test", "y_test", "client_train"])
def test_the_fingerprint_notices_any_change(load, arrays, key):
    arrays["client_train"] = np.arange(30) % 2
    before = load(arrays).fingerprint
    arrays[key].flat[-1] ^= 1 if key != "y_train" and key != "y_test" else 2
    assert load(arrays).fingerprint != before


def test_grey_images_floats_and_vectors(load, arrays):
    assert load(changed(arrays, "x", lambda x: x[..., 0])).input_shape == (1, 6, 7)
    floats = load(changed(arrays, "x", lambda x: x / 7 - 3))
    np.testing.assert_allclose(floats.train.x, arrays["x_train"] / 7 - 3, rtol=1e-6)
    table = changed(arrays, "x", lambda x: np.stack([x[:, 0, 0, 0] + 1e6, np.full(len(x), 0.1)], axis=1))
    data = load(table)
    assert (data.input_shape, data.train.x.dtype) == ((2,), np.float32)
    np.testing.assert_allclose(data.std, [table["x_train"][:, 0].std(), 1])


def test_faint_floats_and_binary_masks_keep_their_scale(load, arrays):
    faint = load(changed(arrays, "x", lambda x: x * 1e-12))
    np.testing.assert_allclose(faint.train.x, arrays["x_train"] * 1e-12, rtol=1e-6)
    masks = load(arrays | {"x_train": arrays["x_train"] % 2, "x_test": arrays["x_test"] % 2.0})
    assert masks.train.x.max() == masks.test.x.max() == 1


def test_labels_and_owners_are_matched_by_name(load, arrays, heard):
    y_train, y_test = np.array([10, -1, 2] * 10), np.array([10, 7, 2] * 3)
    owners = {"client_train": np.array(["oslo", "bern"] * 15), "client_test": np.array(["oslo "] * 9)}
    data = load(arrays | {"y_train": y_train, "y_test": y_test} | owners)
    assert (data.classes, data.owners) == (("-1", "2", "7", "10"), ("bern", "oslo"))
    assert (names(data, data.train)[:3], names(data, data.test)[:3]) == (["10", "-1", "2"], ["10", "7", "2"])
    assert (data.train.owner.tolist(), data.test.owner.tolist()) == ([1, 0] * 15, [1] * 9)
    assert "no training rows of '7'" in heard.notes[0]


def test_test_rows_of_unknown_owners_lose_their_owners(load, arrays, heard):
    assert load(arrays | {"client_train": np.arange(30) % 2, "client_test": np.arange(9) % 3}).test.owner is None
    assert "'2', who own no training rows" in heard.notes[0]


def test_classes_name_the_numbers_or_order_the_labels(load, arrays):
    data = load(arrays | {"classes": np.array(["z", "crane", "crane"])})
    assert names(data, data.train)[:3] == list(data.classes) == ["z", "crane (1)", "crane (2)"]
    data = load(changed(arrays, "y", lambda y: y + 1) | {"classes": np.array([3, 2, 1])})
    assert (data.classes, names(data, data.train)[:3]) == (("3", "2", "1"), ["1", "2", "3"])


def test_classes_mean_the_same_in_both_parts(load, arrays):
    data = load(arrays | {"classes": np.array([1, 2, 3]), "y_test": np.array([1, 2, 2] * 3)})
    assert (data.train.y[:3].tolist(), data.test.y[:3].tolist()) == ([0, 1, 2], [1, 2, 2])


def with_value(array, row, value):
    array = array.astype(float)
    array[row] = value
    return array


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda a: {"y_test": None}, "lacks y_test"),
        (lambda a: {"x_test": None, "y_test": None, "test_x": a["x_test"]}, "lacks x_test and y_test.*'test_x'"),
        (lambda a: {"X_train": a["x_train"]}, "both x_train and X_train"),
        (lambda a: {"y_train": a["y_train"][1:]}, "shape 29, but there are 30"),
        (lambda a: {"y_train": np.ones((30, 3))}, "shape 30×3"),
        (lambda a: {"y_train": a["y_train"] * 0}, "every training row has the class '0'"),
        (lambda a: {"y_train": a["y_train"] / 2}, "0.5 in row 1"),
        (lambda a: {"y_train": with_value(a["y_train"], 4, np.nan)}, "no value in row 4"),
        (lambda a: {"y_test": np.array(list("abc") * 3)}, "no class in common"),
        (lambda a: {"y_test": a["y_test"].astype(object)}, "y_test holds Python objects"),
        (lambda a: {"x_train": a["x_train"] / 7, "x_test": with_value(a["x_test"], 5, np.nan)}, "test .* nan in row 5"),
        (lambda a: {"x_train": with_value(a["x_train"], 2, 1e300), "x_test": a["x_test"] / 7}, "row 2"),
        (lambda a: {"x_test": a["x_test"] / 7}, "another scale"),
        (lambda a: {"x_test": a["x_test"][:, :5]}, "6×7×3 and a test sample is 5×7×3"),
        (lambda a: {"x_test": a["x_test"][:0], "y_test": a["y_test"][:0]}, "shape 0×6×7×3"),
        (lambda a: {"x_train": a["x_train"][None]}, "N×H×W×C"),
        (lambda a: {"x_train": np.array(3)}, "a single value"),
        (lambda a: {"x_train": np.array(["a.png"] * 30)}, "must be numbers"),
        (lambda a: {"x_train": np.zeros((1, 70, 70, 70), np.uint8)}, "64 channels"),
        (lambda a: {"client_test": a["y_test"]}, "test rows only"),
        (lambda a: {"client_train": a["y_test"]}, "owners have the shape 9"),
        (lambda a: {"classes": np.array(["a", "b"])}, "label 2 in row 2"),
    ],
)
def test_a_mistake_is_named_with_its_file(load, arrays, change, cause):
    with pytest.raises(UserError, match=f"mine.npz.*{cause}"):
        load(arrays | change(arrays))


@pytest.mark.parametrize(
    ("limit", "cause"), [("raw.MAX_BYTES", "limit is 0 GiB"), ("assemble.MAX_CLASSES", "3 classes")]
)
def test_limits_are_kept(load, arrays, monkeypatch, limit, cause):
    monkeypatch.setattr(f"fedco.data.{limit}", 2)
    with pytest.raises(UserError, match=cause):
        load(arrays)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_damaged_file_is_refused_or_read_rightly(tmp_path, arrays, heard, save):
    path, rng = tmp_path / "mine.npz", np.random.default_rng(0)
    save(path, **arrays)
    whole, right = path.read_bytes(), sources.load(arrays, heard).fingerprint
    for trial in range(150):
        place = rng.choice([rng.integers(200), rng.integers(len(whole)), len(whole) - rng.integers(1, 260)])
        path.write_bytes(whole[:place] + (rng.bytes(1) + whole[place + 1 :] if trial % 5 else b""))
        try:
            assert sources.load(path, heard).fingerprint == right
        except UserError as error:
            assert "mine.npz" in str(error)


def test_data_without_test_rows_gets_one_fixed_stratified_split(load, arrays, heard):
    x, y = np.arange(100.0), np.repeat([0, 1], [80, 20])
    data = load({"X_train": x, "Y_train": y})
    assert np.bincount(data.test.y).tolist() == [16, 4]
    assert sorted([*data.train.x[:, 0], *data.test.x[:, 0]]) == x.tolist()
    assert (data.test.y == (data.test.x[:, 0] >= 80)).all()
    assert data.mean[0] == pytest.approx(data.train.x.mean())
    assert len(heard.notes) == 1
    assert sources.load((x, y), heard).fingerprint == data.fingerprint


def test_a_made_test_split_leaves_every_owner_a_training_row(load):
    data = load({"x_train": np.arange(100.0), "y_train": np.arange(100) % 2, "client_train": np.arange(100).clip(50)})
    assert len(set(data.train.owner)) == len(data.owners) == 50


class Stream(IterableDataset):
    def __init__(self, x, y):
        self.pairs = list(zip(map(Image.fromarray, x), y.tolist(), strict=True))

    def __iter__(self):
        return iter(self.pairs)


def as_dataset(x, y):
    return TensorDataset(torch.from_numpy(x).permute(0, 3, 1, 2) / 255, torch.from_numpy(y))


@pytest.mark.parametrize(
    "form",
    [
        lambda *parts: parts,
        lambda *parts: [torch.from_numpy(part).float().requires_grad_() for part in parts],
        lambda *parts: tuple(part.tolist() for part in parts),
        lambda x, y, u, v: ((x, y), (u, v)),
        lambda x, y, u, v: {"x_train": x, "y_train": y.astype(object), "x_test": u, "y_test": v, "client_train": None},
        lambda x, y, u, v: (as_dataset(x, y), as_dataset(u, v)),
        lambda x, y, u, v: (Stream(x, y), Stream(u, v)),
    ],
)
def test_python_objects_give_what_the_file_gives(load, arrays, heard, form):
    assert sources.load(form(*arrays.values()), heard).fingerprint == load(arrays).fingerprint


def test_image_folders_are_matched_by_name_and_read_alike_each_time(tmp_path, arrays, heard):
    for index, name in enumerate(["train/ant", "train/bee", "train/cow", "test/bee", "test/cow"]):
        (tmp_path / name).mkdir(parents=True)
        Image.fromarray(arrays["x_train"][index]).save(tmp_path / name / "0.png")
    train, test = (datasets.ImageFolder(tmp_path / part, transforms.RandomCrop(3)) for part in ("train", "test"))
    state = torch.get_rng_state()
    data = sources.load((train, Subset(test, [1, 0])), heard)
    assert names(data, data.test) == ["cow", "bee"]
    assert torch.equal(torch.get_rng_state(), state)
    torch.rand(1)
    assert sources.load((train, Subset(test, [1, 0])), heard).fingerprint == data.fingerprint
    assert heard.stages[:2] == [[3, 3], [2, 2]]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (7, "this int"),
        (np.zeros((4, 3)), "this ndarray"),
        (DataLoader(TensorDataset(torch.zeros(4))), "pass its .dataset"),
        (TensorDataset(torch.zeros(4)), "item 0 .* not a pair"),
        (TensorDataset(torch.zeros(0), torch.zeros(0)), "empty"),
        (Subset([(np.zeros(2), 0), (np.zeros(3), 1)], [0, 1]), "item 1 .* shape 3 where the first has 2"),
        (([[1, 2], [3]], [0, 1]), "x_train is not one array"),
        (([1, 2], ["a", None]), "no value in row 1"),
        (([1, 2], ["a", "b"]), "no class has a second row"),
    ],
)
def test_an_unusable_object_is_explained(heard, source, cause):
    with pytest.raises(UserError, match=cause):
        sources.load(source, heard)
