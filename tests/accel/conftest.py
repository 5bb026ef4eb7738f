"""Judges the fast path against float64, relative to stock PyTorch's error at the same precision."""

import copy

import pytest
import torch
from torch import nn

from fedco.accel.kernels.simd import HAS_BF16
from fedco.accel.network import FastNetwork
from fedco.models.network import Network


@pytest.fixture(autouse=True)
def _seeded_on_one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(params=["fp32", "bf16"])
def bf16(request):
    if request.param == "bf16" and not HAS_BF16:
        pytest.skip("this processor has no bfloat16 products")
    return request.param == "bf16"


def _results(network, x, moments):
    """Everything that a training step and an evaluation produce, by name."""
    x = x.clone().requires_grad_()
    outputs = network.train(x, moments)
    noise = torch.Generator().manual_seed(1)
    terms = {"logits": outputs.logits}
    for name, (mean, variance) in sorted(outputs.moments.items()):
        terms |= {f"mean {name}": mean, f"variance {name}": variance}
    sum((term * torch.randn(term.shape, generator=noise)).sum() for term in terms.values()).backward()
    gradients = {
        name: torch.zeros_like(parameter) if parameter.grad is None and parameter.requires_grad else parameter.grad
        for name, parameter in network.model.named_parameters()
    }
    assert all(gradient.is_contiguous() for gradient in gradients.values() if gradient is not None)
    found = terms | gradients | dict(network.model.named_buffers())
    found |= {"input": x.grad, "features": outputs.features, "frozen": network.frozen()(x.detach()).logits}
    return {name: value.detach().cpu().double() for name, value in found.items() if value is not None}


@pytest.fixture
def results():
    return _results


@pytest.fixture
def fused():
    """The layers that kernels have computed in training mode."""

    def fused(network):
        segments = network.programs[True].segments if network.programs else []
        return {layer for segment in segments if any(segment.replays.values()) for layer in segment.layers}

    return fused


@pytest.fixture
def judge():
    def judge(model, x, bf16=False, head=None, moments=True, make=FastNetwork):
        with torch.no_grad():
            for layer in model.modules():
                if isinstance(layer, nn.BatchNorm2d) and layer.affine:
                    layer.weight.uniform_(0.5, 2).mul_(torch.randn_like(layer.weight).sign())
                    layer.bias.normal_()
        exact = _results(Network(copy.deepcopy(model).double(), head), x.double(), moments)
        stock = _results(Network(copy.deepcopy(model), head, bf16), x, moments)
        network = make(copy.deepcopy(model), head, bf16)
        ours = _results(network, x.contiguous(memory_format=torch.channels_last), moments)
        assert ours.keys() == exact.keys()
        for name, truth in exact.items():
            assert ours[name].shape == truth.shape, name
            # Behind BatchNorm, a gradient is a difference that nearly cancels.
            floor = 2e-2 if bf16 else 1e-4 if name.endswith(("weight", "bias", "input")) else 1e-5
            allowed = 4 * (stock[name] - truth).norm() + floor * truth.norm()
            assert (ours[name] - truth).norm() <= allowed, name
        return network

    return judge
