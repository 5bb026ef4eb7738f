import copy
import os
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from fedco.accel import accelerate, shuffle
from fedco.accel.kernels.simd import AVX512
from fedco.accel.recording import Recording
from fedco.accel.shuffle import contiguous
from fedco.models.mobilenet import mobilenetv2
from fedco.models.network import Network
from fedco.models.resnet import resnet18
from fedco.models.small import cnn, mlp


def head_of(model):
    return [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear)][-1]


def kernel_layers(model):
    return {layer for layer in model.modules() if type(layer) in (nn.Conv2d, nn.BatchNorm2d)}


@pytest.fixture
def accelerated(judge):
    """Judges what `accelerate` makes of a model, and returns it with its notes."""

    def accelerated(model, x, bf16=False):
        notes = []

        def make(model, head, bf16):
            return accelerate(model, head, x, bf16, notes.append)

        return judge(model, x, bf16, head_of(model), make=make), notes

    return accelerated


@pytest.mark.parametrize(
    ("build", "shape"),
    [(cnn, (7, 3, 32, 32)), (cnn, (1, 1, 28, 27)), (mobilenetv2, (5, 3, 16, 16)), (resnet18, (3, 3, 17, 17))],
)
def test_whole_models_become_one_segment(accelerated, fused, bf16, build, shape):
    model = build(10, shape[1:])
    if build is not cnn:
        # Among so many values, one that rounding moves across ReLU's kink would decide the comparison.
        for parent in list(model.modules()):
            for name, layer in parent.named_children():
                setattr(parent, name, nn.SiLU() if isinstance(layer, nn.ReLU) else layer)
    network, notes = accelerated(model, torch.randn(shape), bf16)
    assert not notes
    assert fused(network) >= kernel_layers(network.model)
    assert len(network.programs[True].segments) == 1


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(3, 6, 3, padding=1), nn.BatchNorm2d(6), nn.ReLU(inplace=True))
        self.second = nn.Sequential(nn.Conv2d(6, 6, 3, padding=1), nn.BatchNorm2d(6))
        self.head = nn.Linear(6 * 16, 4)
        self.register_buffer("seen", torch.zeros(()))
        self.calls = []

    def forward(self, x):
        x = self.middle(self.first(x))
        return self.head(x.view(x.size(0), -1))


class Views(Base):
    def middle(self, x):
        return self.second(x)


class SharesValues(Base):
    def middle(self, x):
        y = self.second(x)
        return torch.sigmoid(y) + (y + y) + functional.relu(y) + x + x


class WorksInPlace(Base):
    def middle(self, x):
        y = self.second(x)
        y.relu_()
        return y + x


class Broadcasts(Base):
    def middle(self, x):
        y = self.second(x)
        return y + functional.adaptive_avg_pool2d(y, 1)


class Gates(Base):
    def middle(self, x):
        return self.second[1](x * self.second[0](functional.adaptive_avg_pool2d(x, 1)).sigmoid())


class ReusesLayers(Base):
    def middle(self, x):
        return self.second(self.second(x))


class DropsABranch(Base):
    def middle(self, x):
        self.second(x)
        return x


class ChangesAShuffle(Base):
    def middle(self, x):
        y = x.unflatten(1, (2, -1)).transpose(1, 2).contiguous()
        y.view(-1).relu_()
        return y.view_as(x)


class Shuffles(Base):
    def middle(self, x):
        batch, _, height, width = x.shape
        return self.second(x.view(batch, 2, -1, height, width).transpose(1, 2).contiguous().view_as(x))


class JoinsAndShuffles(Base):
    cut, groups = 3, 2

    def middle(self, x):
        kept, changed = x[:, : self.cut], self.second(x)[:, self.cut :]
        joined = torch.cat((kept, changed), dim=1)
        batch, channels, height, width = joined.size()
        grouped = self.meddle(joined, changed).view(batch, self.groups, channels // self.groups, height, width)
        return torch.transpose(grouped, 1, 2).contiguous().view(batch, channels, height, width)

    def meddle(self, joined, changed):
        return joined


class JoinsUnequalParts(JoinsAndShuffles):
    cut = 2


class JoinsThreeGroups(JoinsAndShuffles):
    groups = 3


class ChangesAJoinedPart(JoinsAndShuffles):
    def meddle(self, joined, changed):
        changed.zero_()
        return joined


@pytest.mark.parametrize("build", [JoinsAndShuffles, JoinsUnequalParts, JoinsThreeGroups, ChangesAJoinedPart])
def test_two_halves_are_joined_and_shuffled_in_one_pass(accelerated, monkeypatch, build):
    woven, weave = [], shuffle._weave
    monkeypatch.setattr(shuffle, "_weave", lambda *arguments: woven.append(weave(*arguments)))
    assert not accelerated(build(), torch.randn(5, 3, 4, 4))[1]
    assert bool(woven) == (build is JoinsAndShuffles)


@pytest.mark.parametrize(
    "build",
    [Views, SharesValues, WorksInPlace, Broadcasts, Gates, ReusesLayers, DropsABranch, Shuffles, ChangesAShuffle],
)
def test_traceable_models(accelerated, fused, build):
    network, notes = accelerated(build(), torch.randn(5, 3, 4, 4))
    assert not notes
    assert fused(network) or build is Broadcasts


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_channel_shuffle_stays_channels_last(dtype):
    x = torch.randn(2, 15, 3, 4).to(dtype, memory_format=torch.channels_last).requires_grad_()
    found, expected = contiguous(x.unflatten(1, (3, 5)).transpose(1, 2)).flatten(1, 2), functional.channel_shuffle(x, 3)
    assert found.equal(expected) and found.is_contiguous(memory_format=torch.channels_last)
    gradient = torch.randn_like(x)
    assert torch.autograd.grad(found, x, gradient)[0].equal(torch.autograd.grad(expected, x, gradient)[0])


class Branches(Base):
    def middle(self, x):
        return self.second(x) if x.sum() > 0 else x


class CountsInABuffer(Base):
    def middle(self, x):
        self.seen += 1
        return self.second(x) * self.seen


class CountsInAList(Base):
    def middle(self, x):
        self.calls.append(None)
        return self.second(x) * len(self.calls)


class StopsGradients(Base):
    def middle(self, x):
        with torch.no_grad():
            gate = x.sigmoid()
        return self.second(x) * gate


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


reverse = Reversal.apply


class ReversesGradients(Base):
    def middle(self, x):
        return self.second(reverse(x))


class Draws(Base):
    def middle(self, x):
        return self.second(x) * (random.random() < 2) * bool(torch.rand(1) < 2)


UNTRACEABLE = [Branches, CountsInABuffer, CountsInAList, StopsGradients, ReversesGradients, Draws]


@pytest.mark.parametrize("build", UNTRACEABLE)
def test_an_untraceable_model_keeps_its_fast_parts(accelerated, fused, build):
    network, notes = accelerated(build(), torch.randn(5, 3, 4, 4))
    assert len(notes) == 1
    assert f"{build.__name__} cannot be traced" in notes[0]
    assert fused(network) >= kernel_layers(network.model)
    assert all("forward" not in vars(module) for module in network.model.modules())


class Doubled(nn.Conv2d):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    "layer",
    [
        lambda: Doubled(6, 6, 1),
        lambda: nn.Conv2d(6, 6, 3, padding=1, groups=2),
        lambda: nn.Conv2d(6, 6, 3, padding=1, padding_mode="reflect"),
        lambda: nn.Conv2d(6, 6, 3, padding="same"),
        lambda: nn.utils.parametrizations.weight_norm(nn.Conv2d(6, 6, 1)),
        lambda: nn.GroupNorm(2, 6),
        lambda: nn.MaxPool2d(3, 1, 1),
    ],
)
def test_other_layers_run_on_stock(accelerated, fused, layer):
    model = Views()
    model.second[0] = layer()
    network, notes = accelerated(model, torch.randn(5, 3, 4, 4))
    assert not notes
    assert network.model.second[1] in fused(network)


@pytest.mark.parametrize("name", ["", "first", "first.0", "second.1"])
def test_hooks_still_run(accelerated, fused, name):
    model = Views()
    model.get_submodule(name).register_forward_hook(lambda layer, inputs, y: y.view(-1).tanh().view(y.shape))
    network, notes = accelerated(model, torch.randn(5, 3, 4, 4))
    assert not notes
    assert network.model.second[0] in fused(network)


def test_a_wrong_rewrite_is_caught(accelerated, fused, monkeypatch):
    monkeypatch.setattr(Recording, "activate", lambda self, x, activation: x)
    network, notes = accelerated(Views(), torch.randn(5, 3, 4, 4))
    assert len(notes) == 1
    assert "stock PyTorch" in notes[0]
    assert not fused(network)


class DropsOut(Base):
    def middle(self, x):
        return functional.dropout(self.second(x), 0.5, self.training)


def test_dropout_follows_the_mode():
    x = torch.randn(5, 3, 4, 4)
    network = accelerate(DropsOut(), "head", x, False, pytest.fail)
    assert not network.train(x).logits.equal(network.train(x).logits)
    assert network.frozen()(x).logits.equal(network.frozen()(x).logits)


@pytest.mark.parametrize("build", [DropsOut, *UNTRACEABLE])
def test_accelerate_changes_nothing(build):
    model, x = build(), torch.randn(5, 3, 4, 4)
    model.second.eval()

    def state():
        draws = random.getstate(), np.random.get_state()[1:3], torch.get_rng_state()  # noqa: NPY002
        modes = [module.training for module in model.modules()]
        gradients = [parameter.grad for parameter in model.parameters()]
        return copy.deepcopy((draws, dict(model.state_dict()), modes, gradients, model.calls, [*vars(model)], x))

    before = state()
    accelerate(model, "head", x, False, lambda line: None)
    np.testing.assert_equal(
        *(torch.utils._pytree.tree_map_only(torch.Tensor, np.asarray, s) for s in (state(), before))
    )


def test_weights_that_change_behind_torchs_back_are_seen():
    model, x = cnn(10), torch.randn(4, 3, 16, 16)
    network = accelerate(model, None, x, False, pytest.fail)
    network.train(x), network.frozen()(x)
    for tensor in model.state_dict().values():
        tensor.numpy()[...] *= 2
    stock = Network(copy.deepcopy(model), None)
    frozen = network.frozen()
    for batch in x, x[:3], 2 * x:
        torch.testing.assert_close(frozen(batch).logits, stock.frozen()(batch).logits)
    torch.testing.assert_close(network.train(x).logits, stock.train(x).logits)


def test_passes_may_overlap_and_repeat():
    model, batches = Views(), torch.randn(2, 5, 3, 4, 4)
    networks = Network(copy.deepcopy(model), None), accelerate(model, None, batches[0], False, pytest.fail)
    for network in networks:
        loss = sum(network.train(x).logits.square().mean() for x in batches)
        loss.backward(retain_graph=True)
        loss.backward()
    torch.testing.assert_close(*([parameter.grad for parameter in network.model.parameters()] for network in networks))


def test_a_model_without_convolutions_is_left_alone():
    assert type(accelerate(mlp(3, (5,)), None, torch.randn(4, 5), False, pytest.fail)) is Network


SCRIPT = """
import sys, torch
from fedco.accel import accelerate
from fedco.accel.kernels.simd import LANES
from fedco.models.mobilenet import InvertedResidual
from fedco.models.network import Network
from fedco.models.small import cnn

def gradients(make):
    torch.manual_seed(0)
    model, x = torch.nn.Sequential(InvertedResidual(3, 3, 7, 1), cnn(10)), torch.randn(3, 3, 20, 20)
    torch.nn.init.ones_(model[0].body[-1].weight)
    make(model, x).train(x).logits.square().sum().backward()
    return [parameter.grad for parameter in model.parameters()]

ours = gradients(lambda model, x: accelerate(model, None, x, True, sys.exit))
torch.testing.assert_close(ours, gradients(lambda model, x: Network(model, None)), rtol=1e-3, atol=1e-4)
assert LANES == 8 and not {"torch._dynamo", "torchvision"} & sys.modules.keys()
"""


@pytest.mark.skipif(not AVX512, reason="the other tests already use narrow vectors")
def test_a_processor_without_avx512():
    limits = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma", "ONEDNN_MAX_CPU_ISA": "AVX2"}
    subprocess.run([sys.executable, "-c", SCRIPT], env=os.environ | limits, check=True)


def test_a_frozen_model_ties_up_no_block_of_a_training_step(monkeypatch):
    idle = {}
    monkeypatch.setattr("fedco.accel.tape._idle", idle)
    model, x = nn.Sequential(nn.Conv2d(512, 1024, 1), nn.ReLU(), nn.Conv2d(1024, 8, 1)), torch.randn(16, 512, 8, 8)
    network = accelerate(model, None, x, False, pytest.fail)
    network.train(x).logits.sum().backward()
    frozen, before = network.frozen(), sum(block.size for block in idle.values())
    for size in 1, 2, 3:
        frozen(x[:size])
    assert sum(block.size for block in idle.values()) >= before > 4 << 20
