"""The finishing steps, against what the same rows give when they are pooled."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import Heard, model_bytes, normed, owned, standardised, untimed
from torch import nn
from torch.nn.functional import cross_entropy

import fedco
from fedco.errors import UserError
from fedco.events import Listener
from fedco.methods import Part, pooled_gradient, safeguards
from fedco.methods.discriminant import Discriminant
from fedco.methods.polish import Polish, orthogonalised
from fedco.methods.pooling import pooled


def skewed(shape=(6,)):
    """No two classes meet on a client but once, and each client is one batch."""
    labels = [np.zeros(60, int), np.ones(40, int), 2 + np.arange(50) % 2]
    return owned(labels, shape) | {"batch_size": 64, "precision": "fp32", "model": deep if len(shape) > 1 else normed}


def deep(classes):
    def block(inputs):
        return nn.Conv2d(inputs, 6, 3, padding=1, bias=False), nn.BatchNorm2d(6, eps=0.01), nn.SiLU()

    return nn.Sequential(*block(3), *block(6), *block(6), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, classes))


def loaded(result, build, classes=4):
    model = build(classes)
    model.load_state_dict(result.state_dict())
    return model


def fitted(size):
    return safeguards.fitted_rows(SimpleNamespace(size=size, population=size))


FITTED = np.concatenate([own[fitted(len(own))] for own in np.split(np.arange(150), [60, 100])])
"""The rows of `skewed` that are not kept for the check."""


@pytest.mark.parametrize("passes", [1, 2, 3])
def test_each_pass_makes_one_more_layer_exact(passes, train, unguarded):
    settings = skewed((4, 4, 3))
    result = train(**settings, method="pooledbn", pooledbn={"passes": passes})
    model, x, right = loaded(result, deep), standardised(result, settings["data"]["x_train"][FITTED]), []
    for layer in model:
        if isinstance(layer, nn.BatchNorm2d):
            exact = torch.stack(torch.var_mean(x, (0, 2, 3), correction=0))
            right.append(torch.stack([layer.running_var, layer.running_mean]).allclose(exact, 1e-4, 1e-6))
        x = layer(x)
    assert right == [layer < passes for layer in range(3)]


class Probe(Part):
    """Asks for the gradient with the weights held still, and delivers it in their place."""

    questions: int

    def answer(self, question, client):
        return pooled_gradient.answer(client, np.arange(client.size))

    def finish(self, server, weights, survey):
        given = None
        for _ in range(self.questions):
            total = survey.ask("gradient", weights, given)
            given = pooled_gradient.feedback(survey.model, total["gradient"].float())
            weights = pooled(survey.model, weights, total)
        return weights._replace(parameters=total["gradient"].float())


@pytest.mark.parametrize("fast", [False, True])
def test_the_clients_gradients_add_up_to_that_of_the_pooled_batch(fast, train):
    settings = skewed((4, 4, 3)) | {"engine": {"fast": fast, "threads": 1}}
    plain, data = train(**settings, method="fedavg"), settings["data"]
    model = loaded(plain, deep)
    cross_entropy(model(standardised(plain, data["x_train"])), torch.tensor(data["y_train"])).backward()
    exact = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])

    def error(questions):
        found = loaded(train(**settings, method=Probe(questions=questions)), deep)
        return (nn.utils.parameters_to_vector(found.parameters()) - exact).norm() / exact.norm()

    assert error(1) > 0.3
    assert error(7) < 1e-3


def test_the_discriminant_is_that_of_the_pooled_features(train, unguarded):
    settings = skewed()
    result, data = train(**settings, method="discriminant"), settings["data"]
    model = loaded(result, normed).eval()
    f, y = model[:-1](standardised(result, data["x_train"][FITTED])).detach().double().numpy(), data["y_train"][FITTED]
    means = np.array([f[y == c].mean(0) for c in range(4)])
    within, pull = np.cov((f - means[y]).T, bias=True), 8 / (8 + 135)
    weight = means @ np.linalg.inv((1 - pull) * within + pull * np.trace(within) / 8 * np.eye(8))
    bias = np.log(np.bincount(y) / 135) - (weight * means).sum(1) / 2
    np.testing.assert_allclose(model[-1].weight.detach(), weight - weight.mean(0), rtol=1e-3, atol=1e-3)
    np.testing.assert_allclose(model[-1].bias.detach(), bias - bias.mean(), rtol=1e-3, atol=1e-3)


def test_a_class_of_few_samples_is_in_no_sum(train, monkeypatch):
    sent, answer = [], Discriminant.answer

    def recorded(part, question, client):
        sent.append(answer(part, question, client))
        return sent[-1]

    monkeypatch.setattr(Discriminant, "answer", recorded)
    settings, heard = owned([[0] * 21 + [1] * 4, [2] * 3]), Heard()
    train(**settings, model=lambda classes: nn.Linear(6, classes), method="discriminant", progress=heard)
    large, small = sent
    rows = [row for row in fitted(25) if row < 21]
    assert large["counts"].tolist() == [len(rows), 0, 0] and not large["sums"][1:].any()
    assert small.keys() == {"counts"} and not small["counts"].any()
    x = settings["data"]["x_train"].astype(float)
    kept = ((x - x.mean(0)) / x.std(0))[rows]
    np.testing.assert_allclose(large["products"] * 28, (kept.T @ kept)[np.triu_indices(6)], rtol=1e-3, atol=1e-3)
    assert any("nothing of 2 of the classes" in note for note in heard.notes)


def test_orthogonalising_keeps_the_singular_vectors():
    noise = torch.Generator().manual_seed(0)
    for shape in (5, 9), (9, 5), (1, 4):
        matrix = torch.randn(shape, generator=noise)
        left, values, right = torch.linalg.svd(matrix, full_matrices=False)
        even = values / (values + values[0] / 50)
        torch.testing.assert_close(
            orthogonalised(matrix * 1e-9), left * (even / even.norm()) @ right, atol=1e-4, rtol=0
        )


def test_dead_units_do_not_stop_it():
    noise = torch.Generator().manual_seed(0)
    for _ in range(40):
        alive = torch.rand(200, 1, generator=noise) < 0.2
        matrix = torch.randn(200, 4, generator=noise) @ torch.randn(4, 300, generator=noise) * alive
        assert orthogonalised(matrix).norm() == pytest.approx(1, abs=1e-4)


def overlapping(classes, rows, width=24):
    """Classes that differ in several directions, so that a few rounds leave much to learn."""
    rng = np.random.default_rng(2)
    centres, data = rng.normal(size=(classes, width)), {}
    for split, each in ("train", rows), ("test", 1000 // classes):
        data[f"y_{split}"] = y = np.arange(classes * each) % classes
        data[f"x_{split}"] = (centres[y] + rng.normal(size=(len(y), width))).astype(np.float32)
    return data


def wide(classes):
    return nn.Sequential(nn.Linear(24, 32, bias=False), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, classes))


@pytest.mark.parametrize(("classes", "rows"), [(10, 200), (100, 20), (200, 12)])
@pytest.mark.parametrize("method", ["discriminant", "polish", "fedco-plus"])
def test_they_gain_under_skew_with_few_classes_or_many(method, classes, rows, train):
    settings = {"data": overlapping(classes, rows), "model": wide, "alpha": 0.05, "rounds": 8, "eval_every": 0}
    settings["lr"] = 0.01 if classes == 10 else 0.2
    assert train(**settings, method=method).test_accuracy > train(**settings, method="fedavg").test_accuracy + 0.03


def test_a_step_that_does_harm_is_undone(train, vectors, monkeypatch):
    settings, heard = {"data": vectors, "clients": 3, "rounds": 4, "lr": 0.1}, Heard()
    monkeypatch.setattr("fedco.methods.polish._Descent.direction", lambda self, gradient: -10 * gradient.sign())
    assert model_bytes(train(**settings, method="polish", progress=heard)) == model_bytes(
        train(**settings, method="fedavg")
    )
    assert any(note.startswith("polish is undone") for note in heard.notes)


def test_an_answer_that_is_no_number_costs_no_round(train, monkeypatch):
    settings, heard = skewed() | {"rounds": 4}, Heard()
    monkeypatch.setattr(Polish, "answer", lambda *_: {"gradient": torch.tensor(torch.nan)})
    assert model_bytes(train(**settings, method="polish", progress=heard)) == model_bytes(
        train(**settings, method="fedavg")
    )
    assert any("not a number" in note for note in heard.notes)


def test_the_last_round_is_charged_with_every_exchange(train):
    settings = skewed() | {"rounds": 3}
    plain, finished = (train(**settings, method=method).metrics for method in ("fedavg", "pooledbn"))
    extra = [
        [ours[key] - theirs[key] for key in ("bytes_down", "bytes_up")]
        for ours, theirs in zip(finished, plain, strict=True)
    ]
    # Three passes over three clients. Each gets the model, and sends three numbers for each of eight channels.
    # For the two checks it gets the model, and sends one number.
    assert extra == [[0, 0], [0, 0], [5 * plain[0]["bytes_down"], 3 * (3 * 3 * 8 + 2) * 4]]
    assert finished[-1]["finishing_exchanges"] == 5


def test_a_run_that_is_told_to_end_at_its_checkpoint_is_charged_too(train, tmp_path):
    class Stopping(Listener):
        def round(self, metrics, rounds):
            if metrics["round"] == 3:
                raise KeyboardInterrupt

    settings = skewed() | {"method": "fedco-plus"}
    with pytest.raises(KeyboardInterrupt):
        train(**settings, rounds=9, progress=Stopping(), out=tmp_path / "cut")
    cut = fedco.resume(tmp_path / "cut", rounds=3, data=settings["data"], model=normed, progress=False, report=False)
    assert untimed(cut) == untimed(train(**settings, rounds=3))


def test_no_class_is_lost_among_more_clients_than_a_sample_has(train, monkeypatch):
    monkeypatch.setattr("fedco.engine.finishing.SAMPLE", 3)
    settings = owned([[label] * 20 for label in range(10)]) | {"model": lambda classes: nn.Linear(6, classes)}
    assert min(train(**settings, method="discriminant", per_round=2).summary["class_accuracy"]) > 0


def test_drawn_rows_are_none_all_or_at_most_half():
    for size in range(1, 120):
        client = SimpleNamespace(size=size, population=size, rng=np.random.default_rng(0))
        rows, every = safeguards.drawn_rows(client, 30), fitted(size)
        assert {*rows} <= {*every}
        assert len(rows) == (0 if len(every) < 5 else len(every) if len(every) < 60 else 30)


def test_tuning_buys_no_accuracy_with_bytes(vectors, tmp_path):
    quiet = {"progress": False, "report": False, "workers": 1, "device": "cpu", "out": tmp_path}
    fedco.compare(methods=["fedco-plus"], data=vectors, model=normed, clients=2, rounds=2, seeds=1, tune=4, **quiet)
    trials = [fedco.Result.read(folder) for folder in (tmp_path / "trials").iterdir()]
    assert len(trials) == 4 and len({trial.summary["bytes_up"] for trial in trials}) == 1


def test_polish_keeps_to_its_budget_where_few_clients_train(train):
    settings = {"data": overlapping(10, 60), "model": wide, "partition": "iid", "clients": 20, "per_round": 5}
    result = train(**settings, rounds=12, method="polish")
    assert result.metrics[-1]["finishing_exchanges"] == 3 * 12 * 5 // 20 + 2


def test_a_finished_run_goes_on_from_before_its_finishing_steps(train, unguarded):
    settings = skewed() | {"method": "fedco-plus"}
    objects = {key: settings[key] for key in ("data", "model")} | {"progress": False, "report": False}
    short, expected = train(**settings, rounds=3), model_bytes(train(**settings, rounds=5))
    assert model_bytes(fedco.resume(short.folder, rounds=5, **objects)) == expected
    assert not (short.folder / "client-state").exists()
    # As if it was killed after its last checkpoint.
    for name in "summary.json", "model.safetensors":
        (short.folder / name).unlink()
    assert model_bytes(fedco.resume(short.folder, **objects)) == expected


def test_a_model_without_a_last_linear_layer_gets_one_line(train):
    def build(classes):
        return nn.Sequential(nn.Conv2d(3, 5, 1), nn.BatchNorm2d(5), nn.Conv2d(5, classes, 4), nn.Flatten())

    settings, heard = skewed((4, 4, 3)) | {"model": build}, Heard()
    train(**settings, method="fedco-plus", progress=heard)
    assert ["runs without discriminant" in note for note in heard.notes if "linear" in note] == [True]
    with pytest.raises(UserError, match="ends in a linear layer"):
        train(**settings, method="discriminant")


def test_a_frozen_last_layer_stays(train, unguarded):
    def build(classes):
        torch.manual_seed(0)
        return nn.Sequential(*normed(classes)[:-1], nn.Linear(8, classes).requires_grad_(False))

    result = train(**skewed() | {"model": build}, method="fedco-plus", rounds=4)
    assert result.state_dict()["3.weight"].equal(build(4)[-1].weight)


def test_clients_that_train_alone_are_not_pooled(train):
    with pytest.raises(UserError, match="stays alone"):
        train(**skewed(), method="local+discriminant")
