"""The Triton kernels: on a GPU where there is one, and otherwise in Triton's interpreter."""

import os

import pytest
import torch
from torch import nn

from fedco.accel.check import disagreement
from fedco.accel.network import FastNetwork
from fedco.models.network import Network, Outputs

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"
pytest.importorskip("triton")

from fedco.accel.gpu.norm import GpuRewrite, _Norm  # noqa: E402
from fedco.engine.machine import tuned  # noqa: E402


class OnDevice(Network):
    """Takes and gives tensors on the CPU, where the judge works."""

    def __init__(self, model, head, bf16):
        self.model, self.inner = model.to(DEVICE), FastNetwork(model, head, bf16, GpuRewrite)

    def train(self, x, moments=False):
        logits, _, found = self.inner.train(x.to(DEVICE), moments)
        return Outputs(logits.cpu(), None, {name: (mean.cpu(), var.cpu()) for name, (mean, var) in found.items()})

    def frozen(self, exact=False):
        return lambda x: self.inner.frozen(exact)(x.to(DEVICE))


@pytest.fixture(autouse=True)
def _exact():
    with tuned(1, DEVICE):
        yield


@pytest.mark.parametrize("moments", [False, True])
@pytest.mark.parametrize("activation", [nn.Identity(), nn.ReLU(inplace=True), nn.ReLU6(), nn.SiLU()])
@pytest.mark.parametrize("shape", [(7, 5, 3, 3), (2, 33, 1, 1), (3, 48, 15, 13)])
def test_batchnorm_agrees_with_float64(shape, activation, moments, judge):
    model = nn.Sequential(nn.BatchNorm2d(shape[1], momentum=0.3), activation, nn.Flatten())
    network = judge(model, 3 * torch.randn(shape) + 1, moments=moments, make=OnDevice)
    assert network.model[0] not in network.inner.programs[True].stock


@pytest.mark.skipif(DEVICE == "cpu", reason="the interpreter is too slow for it, and does not round to bfloat16")
@pytest.mark.parametrize("bf16", [False, True])
def test_a_large_batch_after_a_convolution(bf16, judge):
    model = nn.Sequential(nn.Conv2d(3, 24, 3, bias=False), nn.BatchNorm2d(24), nn.ReLU(), nn.AdaptiveAvgPool2d(1))
    judge(model, torch.randn(37, 3, 32, 32), bf16, make=OnDevice)


def test_a_large_mean_costs_the_variance_no_digits():
    x = torch.randn(8, 3, 9, 9) + 3000
    variance = OnDevice(nn.Sequential(nn.BatchNorm2d(3)), None, False).train(x, True).moments["0"][1]
    torch.testing.assert_close(variance.double(), x.double().var((0, 2, 3), correction=0), rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.BatchNorm2d(4), (1, 4, 1, 1)),
        (nn.BatchNorm2d(4, momentum=None), (3, 4, 2, 2)),
        (nn.BatchNorm2d(4, affine=False), (3, 4, 2, 2)),
        (nn.BatchNorm2d(4, track_running_stats=False), (3, 4, 2, 2)),
    ],
)
def test_unusual_layers_and_a_single_value_stay_right(layer, shape, judge):
    judge(nn.Sequential(layer, nn.ReLU()), torch.randn(shape), make=OnDevice)


def test_the_start_up_check_sees_a_wrong_gradient(monkeypatch):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(36, 3))
    network, x = FastNetwork(model.to(DEVICE), "4", False, GpuRewrite), torch.randn(4, 3, 5, 5).to(DEVICE)
    assert disagreement(network, x, gradients=True) is None
    right = _Norm.backward
    monkeypatch.setattr(_Norm, "backward", lambda ctx, dy, *rest: right(ctx, -dy, *rest))
    assert disagreement(network, x, gradients=False) is None
    assert "differ" in disagreement(network, x, gradients=True)
