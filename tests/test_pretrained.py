import os

import numpy as np
import pytest
import timm
import torch
import torchvision
from support import normed
from torch.nn import functional

import fedco
from fedco.data.sources import SAMPLE
from fedco.models import pretrained

NAME = "timm/resnet18.a1_in1k"


@pytest.fixture(scope="module")
def clothes():
    arrays = np.load(SAMPLE)
    rows = {part: np.flatnonzero(arrays[f"y_{part}"] < 3)[:size] for part, size in (("train", 90), ("test", 45))}
    return {f"{kind}_{part}": arrays[f"{kind}_{part}"][rows[part]] for kind in "xy" for part in rows}


@pytest.mark.parametrize("freeze", [False, True])
def test_the_delivered_model_is_timms_own_and_gives_the_logged_accuracy(train, clothes, pretrained_weights, freeze):
    settings = {"data": clothes, "model": NAME, "image_size": 64, "clients": 2, "partition": "iid"}
    result = train(**settings, freeze=freeze, rounds=10 if freeze else 1, batch_size=16)
    model = timm.create_model("resnet18.a1_in1k", num_classes=3).eval()
    model.load_state_dict(result.state_dict())
    mean, std = (torch.tensor(model.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    x = functional.interpolate(torch.tensor(clothes["x_test"])[:, None] / 255, 64, mode="bilinear")
    with torch.no_grad():
        expected = model((x - mean) / std).softmax(1).numpy()
    assert (expected.argmax(1) == clothes["y_test"]).mean() == result.test_accuracy > 0.8
    np.testing.assert_allclose(fedco.load(result.folder).predict(clothes["x_test"]).probabilities, expected, atol=1e-4)
    moved = [name for name, value in result.state_dict().items() if not value.equal(pretrained_weights[name])]
    assert set(moved) == ({"fc.bias", "fc.weight"} if freeze else dict(model.named_parameters()).keys())


def test_features_are_computed_once(train, clothes, pretrained_weights, monkeypatch):
    settings = {"data": clothes, "model": NAME, "image_size": 32, "clients": 2, "freeze": True}
    train(**settings)
    monkeypatch.delattr("fedco.engine.frozen.accelerate")
    assert train(**settings, seed=1).summary["parameters"] == 513 * 3


class Command:
    def __reduce__(self):
        return os.getpid, ()


def test_torchvisions_weights_come_from_its_cache_and_are_only_tensors(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    weights = torchvision.models.ShuffleNet_V2_X0_5_Weights.DEFAULT
    path, name = tmp_path / "hub/checkpoints" / weights.url.rpartition("/")[2], "torchvision/shufflenet_v2_x0_5"
    path.parent.mkdir(parents=True)
    torch.save(Command(), path)
    with pytest.raises(fedco.UserError, match=r"Cannot get the weights.*Unpickling"):
        pretrained.build(name, 3)
    torch.save(expected := torchvision.models.shufflenet_v2_x0_5().state_dict(), path)
    found = pretrained.build(name, 3).state_dict()
    assert [key for key in expected if not found[key].equal(expected[key])] == ["fc.weight", "fc.bias"]
    assert pretrained.backbone(name) == ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225), 224, 128)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model": "timm/resnet18.a1_in1"}, "Did you mean 'resnet18.a1_in1k'"),
        ({"model": "timm/hf-hub:someone/net"}, "Unknown model"),
        ({"model": "torchvision/resnet18.v9"}, "Unknown version of resnet18"),
        ({"model": NAME, "freeze": True, "augment": "crop"}, "cannot go with augment"),
    ],
)
def test_mistakes_are_named_before_any_download(train, clothes, settings, cause):
    with pytest.raises(fedco.UserError, match=cause):
        train(data=clothes, **settings)


def test_fesa_sets_its_own_weight_for_a_model_that_comes_trained(train, vectors):
    trained = normed(4)
    trained[1].running_mean += 1e4
    assert train(data=vectors, model=trained).metrics[0]["train_loss"] < 5
    assert train(data=vectors, model=trained, fesa={"weight": 0.005}, lr=1e-6).metrics[0]["train_loss"] > 100
    assert train(data=vectors, model=normed).config["fesa"] == {"weight": 0.005, "share": 0}
