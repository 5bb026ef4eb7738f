"""Real sites give the simulation's model, with every method and every kind of data."""

import json

import numpy as np
import pytest
import support
from PIL import Image
from site_support import HOSPITALS, by_owner, finished, in_thread, write_hospitals
from support import METHODS, Heard, awkward_clients, model_bytes, wait_until

import fedco

AWKWARD = f"{support.__file__}:Awkward"


def owned_tests():
    data = awkward_clients()["data"]
    return data | {"client_test": np.arange(40) // 10}


@pytest.mark.parametrize("method", [name for name in METHODS if name != "central"])
def test_every_method_gives_the_simulations_bytes(method, network, train, unguarded):
    data = owned_tests()
    settings = {"model": AWKWARD, "method": method, "rounds": 3, "per_round": 3, "augment": "crop-flip"}
    simulated = train(data=data, partition="natural", **settings)
    real, sites = network("0123").run(by_owner(data), simulated.folder / "config.toml", [AWKWARD])
    assert {model_bytes(result) for result in (real, *sites.values())} == {model_bytes(simulated)}
    for key in "test_accuracy", "class_accuracy", "client_accuracy", "own_accuracy", "confusion", "auc", "sites":
        assert real.summary.get(key) == simulated.summary.get(key), key
    assert [line["train_loss"] for line in real.metrics] == [line["train_loss"] for line in simulated.metrics]


@pytest.mark.parametrize("settings", [{}, {"validation": 0.2, "seed": 3}])
def test_hospitals_agree_by_name_on_their_classes_and_columns(settings, network, tmp_path):
    files, same = write_hospitals(tmp_path), {"label": "label", "site": "site", "engine": {"threads": 1}, **settings}
    simulated = fedco.run(
        data=tmp_path / "all.csv", out=tmp_path / "sim", workers=1, progress=False, report=False, **same
    )
    real, sites = network(HOSPITALS).run(files, **same)
    assert [column["name"] for column in real.summary["columns"]] == ["age", "chol", "pain"]
    assert real.clients() == simulated.clients() and real.summary["classes"] == ["ill", "stent", "well"]
    assert model_bytes(real) == model_bytes(simulated)
    assert real.summary["sites"] == simulated.summary["sites"] and "alone" in real.summary["sites"][0]
    assert real.summary.get("validation_accuracy") == simulated.summary.get("validation_accuracy")
    there, here = (fedco.load(one.folder).predict(files["graz"]).probabilities for one in (simulated, sites["graz"]))
    np.testing.assert_allclose(here, there, atol=1e-6)
    assert sites["graz"].summary["site_accuracy"] == real.summary["client_accuracy"][1]


def write_photos(folder, sides):
    rng = np.random.default_rng(0)
    for site, side in sides.items():
        for number in range(24):
            label = "cat" if site == "south" else ("cat", "dog")[number % 2]
            (folder / site / label).mkdir(parents=True, exist_ok=True)
            pixels = rng.integers(100, size=(side, side, 3), dtype=np.uint8) + 100 * (label == "dog")
            Image.fromarray(pixels.astype(np.uint8)).save(folder / site / label / f"{number}.png")
    return {site: folder / site for site in sides}


@pytest.mark.parametrize("settings", [{}, {"model": "timm/resnet18.a1_in1k", "freeze": True, "image_size": 32}])
def test_images_of_two_sizes_and_a_site_with_one_class(settings, network, train, tmp_path, request):
    if settings:
        request.getfixturevalue("pretrained_weights")
    folders = write_photos(tmp_path / "photos", {"north": 20, "south": 12})
    simulated = train(data=tmp_path / "photos", folders="site/class", **settings)
    real, _ = network(folders).run(folders, rounds=2, epochs=1, engine={"threads": 1}, **settings)
    assert real.summary["sample_shape"] == simulated.summary["sample_shape"]
    for name, value in simulated.state_dict().items():
        # A frozen model's features are computed in other batches, which round otherwise.
        np.testing.assert_allclose(real.state_dict()[name], value, atol=1e-4 * bool(settings), rtol=0)


def test_the_operator_sees_what_is_sent_and_the_log_has_it(network, tmp_path):
    files, made, heard = write_hospitals(tmp_path), network(["bern", "graz"]), Heard()
    served = made.serve(label="label", rounds=2, method="scaffold")
    real, bern, _ = finished(served, made.join("bern", files["bern"], progress=heard), made.join("graz", files["graz"]))
    first, second = (note for note in heard.notes if "will send" in note)
    assert "variance of 'age', 'chol'" in first and "no more than the name of 'patient_id'" in first
    assert "for scaffold, the change of its control variate" in second
    text = (bern.folder / "sent.jsonl").read_text()
    lines = list(map(json.loads, text.splitlines()))
    assert [line["task"] for line in lines] == ["offer", "tally", *["train", "evaluate"] * 2, "judge", "deliver"]
    assert lines[1]["json"]["classes"] == real.clients()["counts"][0] and "P0" not in text
    assert lines[2]["tensors"]["parameters"] == {"shape": [real.summary["parameters"]]}
    other = json.loads((tmp_path / "graz/run/sent.jsonl").read_text().splitlines()[2])
    assert real.metrics[0]["bytes_up"] == lines[2]["bytes"] + other["bytes"]
    assert "sites" not in bern.summary


def test_nothing_leaves_a_site_whose_operator_says_no(network, tmp_path, monkeypatch):
    files, made = write_hospitals(tmp_path), network(["bern"])
    monkeypatch.setattr("builtins.input", lambda _: "n")
    served = made.serve(label="label", rounds=1)
    with pytest.raises(fedco.UserError, match="did not agree"):
        finished(made.join("bern", files["bern"], yes=False))
    assert not (tmp_path / "bern/run/sent.jsonl").exists() and not (tmp_path / "real").exists()
    answers = iter("yy")
    monkeypatch.setattr("builtins.input", lambda _: next(answers))
    assert finished(served, made.join("bern", files["bern"], yes=False))[0].summary["rounds"] == 1
    assert next(answers, None) is None


def test_a_finished_run_takes_more_rounds_and_no_other_change(network, train):
    data, made = owned_tests(), network("0123")
    settings = {"model": "linear", "method": "scaffold", "epochs": 1, "engine": {"threads": 1}}
    real, _ = made.run(by_owner(data), rounds=2, **settings)
    with pytest.raises(fedco.UserError, match=r"began with lr = 0\.01"):
        finished(made.serve(lr=0.5))
    resumed, own = in_thread(fedco.resume, real.folder, rounds=4, progress=False), by_owner(data)
    with pytest.raises(fedco.UserError, match="not the folder with which this site joined"):
        finished(made.join("2", own["2"], out=made.folder / "elsewhere"))
    with pytest.raises(fedco.UserError, match="not the data on which this run began"):
        finished(made.join("2", own["2"] | {"x_train": own["2"]["x_train"][::-1]}))
    sites = [made.join(name, rows) for name, rows in own.items()]
    longer = finished(resumed)[0]
    expected = model_bytes(train(data=data, partition="natural", rounds=4, **settings))
    assert {model_bytes(one) for one in (longer, *finished(*sites))} == {expected}
    with pytest.raises(fedco.UserError, match="simulate it with --data"):
        fedco.run(real.folder / "config.toml", progress=False)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (("chol", "cholesterol"), "bern has the column 'chol', and 'graz' has not"),
        (("mg", "5"), "'unit' holds numbers at graz and words at bern"),
    ],
)
def test_columns_that_do_not_match_are_named(change, message, network, tmp_path):
    files, made = write_hospitals(tmp_path), network(["bern", "graz"])
    heard = Heard()
    files["graz"].write_text(files["graz"].read_text().replace(*change))
    served, sites = (
        made.serve(label="label"),
        [made.join(name, files[name], progress=heard) for name in made.certificates],
    )
    with pytest.raises(fedco.UserError, match=message):
        finished(served)
    wait_until(lambda: any(message in note for note in heard.notes), 5)
    finished(made.serve(label="label", rounds=1, table={"drop": "unit,chol,cholesterol"}), *sites)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "central"}, "only be simulated"),
        ({"model": support.normed}, "name it as FILE.py:NAME"),
        ({"quorum": 3}, "only 2 sites"),
        ({"listen": "nowhere:port"}, "is no address"),
    ],
)
def test_a_mistake_is_refused_before_any_site_is_waited_for(settings, message, network):
    with pytest.raises(fedco.UserError, match=message):
        finished(network("ab").serve(**settings))
