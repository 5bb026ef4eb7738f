import os
from itertools import count

import pytest
from support import make_vectors

import fedco
from fedco.models import pretrained

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime reports to its maker from its import on


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDCO_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def pretrained_weights():
    try:
        return pretrained.build("timm/resnet18.a1_in1k", 3).state_dict()
    except fedco.UserError as error:  # offline
        pytest.skip(str(error))


@pytest.fixture
def vectors():
    return make_vectors()


@pytest.fixture
def train(tmp_path):
    """`fedco.run` in a new folder: quiet, short and in this process, unless told otherwise."""
    numbers = count()

    def train(**settings):
        usual = {"rounds": 2, "epochs": 1, "workers": 1, "progress": False, "report": False, "device": "cpu"}
        return fedco.run(**{**usual, "out": tmp_path / f"run{next(numbers)}", "engine": {"threads": 1}, **settings})

    return train


@pytest.fixture
def unguarded(monkeypatch):
    """Finishing steps are kept whether or not they help."""
    for module in "pooledbn", "discriminant", "polish":
        monkeypatch.setattr(f"fedco.methods.{module}.better", lambda name, survey, old, new, margin=1: new)
