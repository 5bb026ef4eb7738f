"""Models and parts as users really write them."""

import numpy as np
import pytest
import torch
from support import make_vectors, model_bytes, normed, owned
from torch import nn

import fedco
from fedco.methods import Part


@pytest.mark.parametrize("lazy", [False, True])
def test_code_that_seeds_on_import_decides_no_weights(train, vectors, tmp_path, lazy):
    seeding = "import torch\ntorch.manual_seed(0)\n"
    (tmp_path / "seeding_neighbour.py").write_text(seeding)
    body = "def build(classes):\n" + "    import seeding_neighbour\n" * lazy + "    return nn.Linear(6, classes)\n"
    (tmp_path / "model.py").write_text("from torch import nn\n" + seeding * (not lazy) + body)
    first, second = (train(data=vectors, model=f"{tmp_path}/model.py:build") for _ in range(2))
    plain = train(data=vectors, model=lambda classes: nn.Linear(6, classes))
    assert model_bytes(first) == model_bytes(second) == model_bytes(plain)


class Closure(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.inner, self.head = nn.Linear(6, 5), nn.Linear(5, classes)
        nn.init.zeros_(self.inner.bias)
        self.body = lambda x: self.inner(x).relu()

    def forward(self, x):
        return self.head(self.body(x))


def test_layers_behind_a_lambda_train_or_are_refused(train, vectors):
    assert train(data=vectors, model=Closure).state_dict()["inner.bias"].any()
    with pytest.raises(fedco.UserError, match="Pass a function"):
        train(data=vectors, model=Closure(4))


def test_a_layer_that_a_function_shares_is_left_alone(train, vectors):
    backbone = nn.Linear(6, 5)
    before = backbone.weight.detach().clone()
    result = train(data=vectors, model=lambda classes: nn.Sequential(backbone, nn.Linear(5, classes)))
    assert torch.equal(backbone.weight, before)
    assert not torch.equal(result.state_dict()["0.weight"], before)


def test_a_model_that_squeezes_never_gets_a_lone_leftover(train):
    class Squeezing(nn.Linear):
        def forward(self, x):
            return super().forward(x).squeeze()

    data = make_vectors(rows=1025)
    data |= {"x_test": data["x_train"][:513], "y_test": data["y_train"][:513]}
    assert train(data=data, model=lambda classes: Squeezing(6, classes), clients=1).test_accuracy > 0.8


def test_probabilities_are_refused(train, vectors):
    with pytest.raises(fedco.UserError, match="Remove its last softmax"):
        train(data=vectors, model=lambda classes: nn.Sequential(nn.Linear(6, classes), nn.Softmax(1)))


def test_a_proximal_penalty_is_fedprox(train, vectors):
    class Proximal(Part):
        def penalty(self, batch, client):
            return 5 / 2 * (client.parameters - client.start.parameters).square().sum()

    common = {"data": vectors, "model": normed, "clients": 3, "batch_size": 8}
    own = train(**common, method=Proximal).state_dict()
    torch.testing.assert_close(own, train(**common, method="fedprox", fedprox={"mu": 5}).state_dict())


@pytest.mark.parametrize(("hook", "message"), [("penality", "Did you mean 'penalty'"), ("loss", "fills no hook")])
def test_a_hook_that_would_never_be_called_is_refused(train, vectors, hook, message):
    with pytest.raises(fedco.UserError, match=message):
        train(data=vectors, method=type("Own", (Part,), {hook: lambda *_: 0, "__module__": __name__}))


def test_plain_numbers_are_state_too(train, vectors):
    class Counting(Part):
        def send(self, client):
            client.state["counting.visits"] = int(client.state.get("counting.visits", 0)) + 1
            return {"counting.visits": client.state["counting.visits"]}

        def step(self, server, total):
            seen.append(float(total.sums["counting.visits"]))
            server.state["counting.rate"] = 0.3
            return total.delta

    seen = []
    train(data=vectors, method=Counting, clients=3, rounds=3)
    assert seen == [3, 6, 9]


@pytest.mark.parametrize("method", ["local+fedprox+fesa+lasa", "local+scaffold+fedproc+moon"])
def test_a_client_alone_learns_nothing_from_another_through_any_part(train, method):
    def small_clients_state(labels):
        clients = owned([np.arange(40) % 4, np.arange(8) % 2])
        clients["data"]["y_train"][:40] = labels
        result = train(**clients, model=normed, method=method, rounds=3, batch_size=4)
        return (result.folder / "client-state/1/3.safetensors").read_bytes()

    assert small_clients_state(np.arange(40) % 4) == small_clients_state(np.arange(40) // 10)


def test_a_clients_change_is_from_its_own_start_where_it_keeps_layers(train, vectors):
    class Watch(Part):
        def correction(self, client):
            seen.append(client.memo.setdefault("watch.first", float(client.delta.abs().max())))

    seen = []
    train(data=vectors, model=normed, method=["fedbn", Watch], clients=3, rounds=3)
    assert seen and not any(seen)
