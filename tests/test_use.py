"""From a user's own files to predictions, with ONNX Runtime as the second opinion."""

import csv
import io
import json

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from support import Heard, model_bytes, normed
from torch import nn
from typer.testing import CliRunner

import fedco
from fedco.cli.main import app


def command(*words, status=0):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def predicted(*words):
    header, *rows = csv.reader(io.StringIO(command("predict", *words).stdout))
    return header, rows, np.array([row[2:] for row in rows], float)


def exported(folder):
    command("export", folder)
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    assert (
        str(folder.parent).encode() not in (content := (folder / "model.onnx").read_bytes())
        and b"site-pack" not in content
    )
    return lambda x: session.run(None, {"samples": x})[0], session.get_modelmeta().custom_metadata_map


@pytest.fixture
def patients(tmp_path):
    """train.csv and test.csv. The label follows from a number and a category, with noise."""
    rng, folder = np.random.default_rng(0), tmp_path / "patients"
    folder.mkdir()
    for name, size in ("train", 200), ("test", 60):
        rows = [["age", "blood", "site", "label"]]
        for age, blood, site in zip(
            rng.integers(20, 80, size), rng.choice(["A", "B"], size), "nss" * size, strict=False
        ):
            ill = age + 20 * (blood == "A") + rng.normal(0, 12) > 60
            rows.append([age if age % 9 else "", blood, site, "=ill" if ill else "well"])
        with (folder / f"{name}.csv").open("w") as file:
            csv.writer(file).writerows(rows)
    return folder


@pytest.fixture
def pictures(tmp_path):
    rng = np.random.default_rng(0)
    for number in range(90):
        folder = tmp_path / "pictures" / ("test" if number >= 60 else "train") / "abc"[number % 3]
        folder.mkdir(parents=True, exist_ok=True)
        pixels = rng.normal(100 + 30 * np.eye(3)[number % 3], 60, (*rng.integers(12, 24, 2), 3))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{number}.png")
    return tmp_path / "pictures"


def test_onnx_predict_and_the_log_agree_on_a_table(train, patients):
    result = train(data=patients, site="site")
    header, rows, probabilities = predicted(result.folder, patients / "test.csv")
    truth = list(csv.DictReader((patients / "test.csv").read_text().splitlines()))
    assert header == ["row", "class", "p(=ill)", "p(well)"] and {row[1] for row in rows} == {"'=ill", "well"}
    assert (
        np.mean([row[1].lstrip("'") == true["label"] for row, true in zip(rows, truth, strict=True)])
        == result.test_accuracy
    )
    run, stated = exported(result.folder)
    age, blood = json.loads(stated["columns"])
    x = [
        [t["age"] or age["mean"][0], not t["age"], *(t["blood"].lower() == c for c in blood["categories"])]
        for t in truth
    ]
    np.testing.assert_allclose(run(np.array([[*map(float, row)] for row in x], np.float32)), probabilities, atol=1e-5)
    assert json.loads(stated["classes"]) == ["=ill", "well"]


@pytest.mark.parametrize("size", [None, 32])
def test_onnx_predict_and_the_log_agree_on_images(train, pictures, size):
    result = train(data=pictures, clients=2, rounds=4, batch_size=4, **({"image_size": size} if size else {}))
    _, rows, probabilities = predicted(result.folder, pictures / "test")
    assert np.mean([row[1] == row[0].split("/")[-2] for row in rows]) == result.test_accuracy > 0.4
    side = result.summary["sample_shape"][:2]
    x = np.stack([Image.open(row[0]).resize(side, Image.Resampling.BILINEAR) for row in rows])
    np.testing.assert_allclose(exported(result.folder)[0](x), probabilities, atol=1e-4)
    model = fedco.load(result.folder)
    for samples in (x, x.transpose(0, 3, 1, 2) / 255, [Image.open(row[0]) for row in rows]):
        np.testing.assert_allclose(model.predict(samples).probabilities, probabilities, atol=1e-5)
    assert model.predict(rows[3][0]).labels == [rows[3][1]]


def test_the_fast_path_predicts_what_stock_pytorch_does(train, pictures, monkeypatch):
    model = fedco.load(train(data=pictures, clients=2).folder)
    expected = model.predict(pictures).probabilities
    monkeypatch.setattr("fedco.use.model.WORTH_REWRITING", 0)
    np.testing.assert_allclose(model.predict(pictures).probabilities, expected, atol=1e-5)


def test_columns_are_matched_by_name_and_a_new_category_is_the_average_one(train, patients, tmp_path):
    result, heard = train(data=patients, site="site", model="linear"), Heard()
    model = fedco.load(result.folder)
    (tmp_path / "new.csv").write_text("Blood;note;AGE\na;x;50,0\nB;y;50\nAB;z;50\n")
    found = model.predict(tmp_path / "new.csv", heard).probabilities
    np.testing.assert_array_equal(found[:2], model.predict({"age": [50, 50], "blood": ["A", "B"]}).probabilities)
    np.testing.assert_allclose(found[0], model.predict({"blood": "A", "age": 50}).probabilities[0], rtol=1e-6)
    odds = np.log(found[:, 0] / found[:, 1])
    assert odds[2] == pytest.approx(odds[:2] @ result.summary["columns"][1]["mean"], abs=1e-5)
    assert ["'ab' in 'Blood'" in note for note in heard.notes] == [True]


def test_predictions_keep_their_rows(train, patients, tmp_path):
    model = fedco.load(train(data=patients, site="site").folder)
    (tmp_path / "gaps.csv").write_text("age,blood\n30,A\n,\n70,B\n")
    assert model.predict(tmp_path / "gaps.csv").names == [1, 3]
    assert model.predict({"age": [30, None, 70], "blood": ["A", None, "B"], "id": [1, "x", []]}).names == [1, 2, 3]


def test_all_cells_of_a_comparison_train_alike(patients, tmp_path):
    quiet = {"progress": False, "report": False, "workers": 1, "out": tmp_path / "c", "device": "cpu"}
    found = fedco.compare(data=patients, methods=["fedavg"], seeds=1, clients=[1, 4], epochs=3, model="linear", **quiet)
    assert len({(cell.result.config["rounds"], cell.result.config["batch_size"]) for cell in found.cells}) == 1


def test_mistakes_in_use_are_named(train, patients, pictures, vectors, tmp_path):
    folder = train(data=patients, site="site").folder
    (tmp_path / "few.csv").write_text("age,bloods\n1,2\n")
    for words, cause in [
        (["predict", folder, tmp_path / "few.csv"], "few.csv: Unknown column 'blood'"),
        (["predict", folder, tmp_path / "absent.csv"], "absent.csv: No such file"),
        (["predict", folder, pictures], "pictures holds no tables"),
        (["predict", folder, patients, "--out", tmp_path / "few.csv"], "few.csv exists"),
        (["export", folder, "--out", tmp_path / "m.pt"], "m.pt does not end in .onnx"),
        (["predict", pictures, pictures], "no run folder"),
        (["run", "--data", pictures, "--label", "x"], "pictures is no table"),
        (["run", "--data", patients, "--freeze"], "--freeze needs a pretrained model"),
        (["run", "--data", patients, "--image-size", 8], "image_size needs images"),
    ]:
        assert cause in command(*words, status=2).output
    folder = train(data=vectors, model=normed).folder
    with pytest.raises(fedco.UserError, match="Pass it again"):
        fedco.load(folder)
    with pytest.raises(fedco.UserError, match="does not hold this model's weights"):
        fedco.load(folder, model=lambda classes: nn.Linear(6, classes))
    with pytest.raises(fedco.UserError, match="are 5 each, and the model takes a batch of 6"):
        fedco.load(folder, model=normed).predict(np.zeros((3, 5)))


def test_a_site_alone_is_the_local_method_and_the_measures_follow_their_definitions(train, patients):
    result = train(data=patients, site="site", method="fedco", rounds=3)
    sites = result.summary["sites"]
    local = train(data=patients, site="site", method="local", rounds=3, alone=False).summary
    assert [site["alone"]["accuracy"] for site in sites] == local["own_accuracy"] and "alone" not in local["sites"][0]
    truth = list(csv.DictReader((patients / "test.csv").read_text().splitlines()))
    y, owners = np.array([row["label"] == "well" for row in truth]), np.array([row["site"] for row in truth])
    p = fedco.load(result.folder).predict(patients / "test.csv").probabilities[:, 1]
    for found, rows in [(result.summary, owners != ""), *((s["federated"], owners == s["name"]) for s in sites)]:
        well, ill = p[rows & y], p[rows & ~y]
        assert found["confusion"] == [[(one < 0.5).sum(), (one > 0.5).sum()] for one in (ill, well)]
        assert found["balanced_accuracy"] == pytest.approx(((well > 0.5).mean() + (ill < 0.5).mean()) / 2)
        assert found["auc"] == pytest.approx((np.sign(well[:, None] - ill).mean() + 1) / 2, abs=2e-3)


def test_defaults_suit_the_data_and_the_recorded_ones_repeat_the_run(train, patients, pictures, tmp_path):
    quiet = {"progress": False, "workers": 1, "device": "cpu"}
    table = fedco.run(data=patients, site="site", out=tmp_path / "a", **quiet)
    assert {key: table.config[key] for key in ("partition", "method", "batch_size", "alone", "augment")} == {
        "method": "fedavg",
        "partition": "natural",
        "batch_size": 16,
        "alone": True,
        "augment": "none",
    }
    assert "Each site on its test rows" in (table.folder / "report.html").read_text()
    images = train(data=pictures, clients=2, batch_size=7)
    assert (images.config["augment"], images.config["batch_size"], images.config["alone"]) == ("crop", 7, False)
    for first in table, images:
        again = fedco.run(first.folder / "config.toml", out=first.folder / "again", report=False, **quiet)
        assert model_bytes(again) == model_bytes(first)


def test_a_callback_and_tensorboard_hear_each_round_once(train, vectors):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    heard = []
    folder = train(data=vectors, tensorboard=True, on_round=heard.append).folder
    result = fedco.resume(folder, data=vectors, rounds=3, on_round=heard.append, progress=False, report=False)
    assert heard == result.metrics
    logged = EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("train_loss")
    assert [(event.step, event.value) for event in logged] == [
        (m["round"], pytest.approx(m["train_loss"])) for m in heard
    ]
