"""Each local part against its equation, with values worked out by hand."""

import doctest
import inspect
from math import e, log, sqrt
from types import SimpleNamespace

import pytest
import torch
from pytest import approx
from torch import nn, tensor
from torch.nn.functional import cross_entropy

from fedco.config import Config
from fedco.methods import Batch, Client, distill
from fedco.methods.registry import PARTS
from fedco.models.network import Outputs
from fedco.models.weights import Binding


def part(name, **settings):
    return PARTS[name](**settings)


def answering(logits=None, features=None):
    """What `Models` gives for a model whose outputs are fixed."""
    return lambda *_: lambda x: Outputs(logits, features, {})


def client(counts, models=None, **fields):
    labels = torch.repeat_interleave(tensor(counts))
    usual = {"index": 0, "round": 1, "rank": 0, "config": Config(), "population": len(labels), "steps": 1}
    empty = {"start": None, "shared": {}, "state": {}, "outputs": lambda model: model(None)}
    models = SimpleNamespace(**models or {})
    return Client(**usual | empty | fields, labels=labels, counts=tensor(counts).float(), models=models)


def batch(logits=None, labels=(0,), features=None, moments=None):
    return Batch(None, tensor(labels), torch.arange(len(labels)), logits, features, moments)


def logs(*rows):
    return tensor(rows, dtype=torch.float32).log()


def test_the_examples_in_docstrings_run():
    results = [doctest.testmod(module) for module in {distill, *map(inspect.getmodule, PARTS.values())}]
    assert sum(result.attempted for result in results) > 5
    assert not any(result.failed for result in results)


def test_prior():
    # At T = ½, e^{z/T} = (1, 4, 1, 9), and the prior (3, 2, 1, 1) makes it (3, 8, 1, 9).
    assert part("prior").objective(batch(logs([1, 2, 1, 3])), client([3, 2, 0, 0])) == approx(log(21 / 3))


def test_lasa():
    # At T = ½, e^{z/T} = (1, 4, 1, 9), and the prior (3, 1, 1, 1) makes it (3, 4, 1, 9): cross-entropy ln(17/3).
    # Over U = {2, 3} the global model says (½, ½) and the client (0.1, 0.9): KL = ½ ln 5 + ½ ln(5/9) = ln(5/3).
    holder = client([3, 1, 0, 0], {"broadcast": answering(logs([7, 1, 2, 2]))})
    assert part("lasa").objective(batch(logs([1, 2, 1, 3])), holder) == approx(log(17 / 3) + log(5 / 3))


def test_lasa_takes_each_samples_own_global_logits():
    teacher = logs([1, 1, 5], [1, 3, 1])
    drawn = batch(teacher[[1, 0]], [0, 0])._replace(rows=tensor([1, 0]))
    holder = client([2, 0, 0], {"broadcast": answering(teacher)})
    assert part("lasa").objective(drawn, holder) == approx(part("lasa", distillation=0).objective(drawn, holder))


def test_lasa_as_printed():
    printed = part("lasa", form="printed")
    assert printed.objective(batch(logs([1, 2, 1, 3])), client([3, 1, 0, 0])) == approx(log(1 + 1 + 3))
    assert printed.objective(batch(logs([1, 2, 1, 3])), client([3, 1, 1, 1])) == 0


def test_fesa():
    binding = Binding(nn.Sequential(nn.BatchNorm1d(2), nn.BatchNorm1d(1)))
    holder = client([1, 1], {"layout": binding.layout}, start=binding.read())
    mean, level = tensor([3.0, 4.0], requires_grad=True), tensor([1.0], requires_grad=True)
    moments = {"0": (mean, tensor([6.0, 13.0])), "1": (tensor([-2.0]), level)}
    penalty = part("fesa").penalty(batch(moments=moments), holder)
    assert penalty.item() == approx(0.005 * (5 + 13 + 2 + 0))  # against running means of 0 and variances of 1
    penalty.backward()
    assert mean.grad.tolist() == approx([0.005 * 3 / 5, 0.005 * 4 / 5])
    assert level.grad == 0


def test_fesas_weight_can_set_itself():
    binding = Binding(nn.Sequential(nn.BatchNorm1d(2)))
    holder = client([1, 1], {"layout": binding.layout}, start=binding.read())
    mean = tensor([300.0, 400.0], requires_grad=True)
    seen = batch(torch.zeros(1, 2), [0], moments={"0": (mean, torch.ones(2))})
    penalty = part("fesa", share=0.1).penalty(seen, holder)
    penalty.backward()
    assert penalty.item() == approx(0.1 * log(2))
    assert mean.grad.tolist() == approx([0.1 * log(2) / 500 * 0.6, 0.1 * log(2) / 500 * 0.8])


def test_aca():
    models = {"own": answering(torch.eye(4)[[0, 0, 1, 1]]), "broadcast": answering(torch.eye(4)[[0, 0, 1, 3]])}
    # Two even classes of four: H = ln 2. Three predictions of four agree.
    assert part("aca", balance=1, agreement=1).weighting(client([2, 2, 0, 0], models)) == approx(4 * 0.5 * 0.75)
    tempered = part("aca", balance=0.5, agreement=0.2)
    assert tempered.weighting(client([2, 2, 0, 0], models)) == approx(4 * sqrt(0.5) * (0.8 + 0.2 * 0.75))
    printed = part("aca", form="printed")
    assert printed.weighting(client([2, 2, 0, 0], models)) == approx(4 * (1 - 0.5) * 0.75)
    assert printed.weighting(client([4, 0, 0, 0], models)) == approx(4 * 0.75)
    assert printed.weighting(client([1, 1, 1, 1], models)) == 0


def test_fedlc():
    # Counts of 16 and 1 give margins τ/2 and τ, and the third class is out.
    drawn = batch(tensor([[0.0, 0.0, 50.0]]))
    assert part("fedlc", tau=2).objective(drawn, client([16, 1, 0])) == approx(log(1 + 1 / e))
    assert part("fedlc", tau=2).objective(drawn, client([1, 16, 0])) == approx(log(1 + e))


def test_fedlc_with_equal_counts_is_cross_entropy():
    drawn = batch(logs([1, 2, 5], [4, 1, 1]), [2, 1])
    assert part("fedlc").objective(drawn, client([7, 7, 7])) == approx(cross_entropy(drawn.logits, drawn.labels))


def test_fedrs():
    assert part("fedrs").objective(batch(logs([1, 4, 9])), client([1, 1, 0])) == approx(log(1 + 4 + 3))


def test_fedvls():
    # The prior (¾, ¼, 0, 0) turns e^z into (3, 1) and (6, 2), over 4: cross-entropies ln(4/3) and ln 4.
    # Over U the global model says (½, ½), and the client (¼, ¾) and (½, ½): KL ½ ln(4/3) and 0.
    # Class 0 is wrong for the second sample, mean e^z = 2/2, and class 1 for the first, mean e^z = 1/2.
    holder = client([3, 1, 0, 0], {"broadcast": answering(torch.zeros(2, 4))})
    loss = part("fedvls", suppression=1).objective(batch(logs([1, 1, 1, 3], [2, 2, 5, 5]), [0, 1]), holder)
    assert loss == approx((log(4 / 3) + log(4)) / 2 + 0.1 * log(4 / 3) / 4 + 0.75 * log(1) + 0.25 * log(0.5))


def test_fedvls_skips_a_class_that_fills_the_batch():
    loss = part("fedvls", suppression=1).objective(batch(logs([5, 5])), client([1, 1]))
    assert loss == approx(log(2) + 0.5 * log(5))


def test_fedntd():
    holder = client([1, 1, 1], {"broadcast": answering(logs([9, 1, 1]))})
    assert part("fedntd").penalty(batch(logs([2, 1, 3])), holder) == approx(0.5 * log(4 / 3))


def test_feddecorr():
    # The first two features have correlation −1 and the third none with either, so two entries of six are 1.
    features = tensor([[1.0, -2, 1], [-1, 2, 1], [1, -2, -1], [-1, 2, -1]]) + 5
    assert part("feddecorr").penalty(batch(features=features), None) == approx(0.1 * 9 / 4 * 2 / 6)
    assert part("feddecorr").penalty(batch(features=features[:1]), None) is None


def test_moon():
    models = {"broadcast": answering(features=tensor([[2.0, 0]])), "other": answering(features=tensor([[0, 7.0]]))}
    state = dict.fromkeys(["moon.parameters", "moon.statistics", "moon.counters"])
    drawn = batch(features=tensor([[4.0, 3.0]]))  # cosines 0.8 and 0.6
    expected = -log(e**1.6 / (e**1.6 + e**1.2))
    assert part("moon").penalty(drawn, client([1, 1], models, state=state)) == approx(expected)
    assert part("moon").penalty(drawn, client([1, 1], models)) is None


@pytest.mark.parametrize(("round", "share"), [(2, 0.25), (4, 0.75)])
def test_fedproc(round, share):
    drawn = batch(logs([1, 3]), features=tensor([[4.0, 3.0]]))
    holder = client([1, 1], round=round, config=Config(rounds=4), shared={"fedproc.prototypes": 2 * torch.eye(2)})
    assert part("fedproc").objective(drawn, holder) == approx(share * log(4) + (1 - share) * log(1 + e**-0.2))
    assert part("fedproc").objective(drawn, client([1, 1])) == approx(log(4))


def test_fedproc_weights_prototypes_by_count_and_keeps_absent_ones():
    fedproc = part("fedproc")
    first = client([2, 0, 0], {"own": answering(features=tensor([[1.0], [3.0]]))}, population=4)
    second = client([1, 1, 0], {"own": answering(features=tensor([[8.0], [5.0]]))}, population=4)
    sums = {key: value + fedproc.send(second)[key] for key, value in fedproc.send(first).items()}
    server = SimpleNamespace(shared={"fedproc.prototypes": torch.full((3, 1), 9.0)})
    fedproc.receive(server, SimpleNamespace(sums=sums))
    assert server.shared["fedproc.prototypes"].flatten().tolist() == approx([4, 5, 9])
