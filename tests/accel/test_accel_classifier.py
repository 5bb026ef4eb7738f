import pytest
import torch
from torch import nn
from torch.nn import functional

from fedco.accel import accelerate
from fedco.accel.kernels import classifier


@pytest.fixture
def calls(monkeypatch):
    """The names of the kernels that have run."""
    names = set()
    for name in "forward", "backward", "fill_mask":
        kernel = getattr(classifier, name)
        monkeypatch.setattr(classifier, name, lambda *args, name=name, kernel=kernel: (names.add(name), kernel(*args)))
    return names


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 1101, 67), (7, 513, 130), (10, 40000, 2), (16, 9, 7301)])
def test_a_large_linear_layer_on_few_rows(judge, calls, bf16, rows, inputs, outputs):
    model = nn.Sequential(nn.Flatten(), nn.Linear(inputs, outputs, bias=rows > 1), nn.Tanh(), nn.Linear(outputs, 3))
    x = torch.randn(rows, inputs, 1, 1)
    judge(model, x, bf16, "3", make=lambda model, head, bf16: accelerate(model, head, x, bf16, pytest.fail))
    assert calls == {"forward", "backward"}


class Functional(nn.Module):
    def forward(self, x):
        return functional.dropout(x, 0.25, self.training)


@pytest.mark.parametrize("layer", [nn.Dropout(0.25), Functional()])
def test_dropout_is_random_repeatable_and_unbiased(calls, bf16, layer):
    model, x = nn.Sequential(nn.Conv2d(1, 16, 1, bias=False), layer), torch.ones(8, 1, 32, 32)
    nn.init.ones_(model[0].weight)
    network = accelerate(model, None, x, bf16, pytest.fail)
    torch.manual_seed(1)
    first, second = network.train(x).logits, network.train(x).logits
    torch.manual_seed(1)
    assert network.train(x).logits.equal(first)
    assert calls == {"fill_mask"}
    assert first.unique().tolist() == pytest.approx([0, 4 / 3], abs=0.01)
    for other in second, first.roll(1, 1), first.roll(1, 3):
        assert ((first == 0) & (other == 0)).float().mean() == pytest.approx(0.25**2, abs=0.004)
    first.sum().backward()
    torch.testing.assert_close(model[0].weight.grad.flatten(), first.sum((0, 2, 3)))
    assert (network.frozen()(x).logits == 1).all()
