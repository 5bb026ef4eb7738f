"""Builds the model that a run names, and checks that it fits the data."""

from collections.abc import Callable
from contextlib import ExitStack
from copy import deepcopy

import torch
from torch import Tensor, nn

from fedco import userfile
from fedco.errors import UserError, describe, unknown
from fedco.models import pretrained
from fedco.models.mobilenet import mobilenetv2
from fedco.models.network import BatchNorm, watch_norms
from fedco.models.resnet import resnet18
from fedco.models.small import cnn, linear, mlp
from fedco.seeds import unseen_draws

BUILT_IN = {"cnn": cnn, "linear": linear, "mlp": mlp, "mobilenetv2": mobilenetv2, "resnet18": resnet18}
ModelSource = str | nn.Module | Callable[[int], nn.Module]


def locate(name: str) -> str:
    """The model's name as a configuration records it."""
    if userfile.is_reference(name):
        return userfile.absolute(name)
    if name.strip().lower() not in BUILT_IN and not pretrained.is_named(name.strip().lower()):
        raise UserError(
            f"{unknown('model', name, BUILT_IN)}\n"
            "A pretrained model is timm/NAME or torchvision/NAME, and your own is FILE.py:FUNCTION."
        )
    return name.strip().lower()


def default_for(shape: tuple[int, ...]) -> str:
    # The CNN halves an image three times.
    return "cnn" if len(shape) == 3 and min(shape[1:]) >= 8 else "mlp"


def build(
    source: ModelSource, classes: int, example: Tensor, projection: int, by_row: bool = False
) -> tuple[nn.Module, str | None]:
    """A float32 model that maps `example` to logits, and the name of its final linear layer if it has one."""
    label = f"The model {source}" if isinstance(source, str) else "The model"
    shape, guards = tuple(example.shape[1:]), ExitStack()
    if isinstance(source, str) and source in BUILT_IN:
        if len(shape) != 3 and source not in ("linear", "mlp"):
            raise UserError(f"{label} takes images, and this data has vectors. Use --model mlp.")
        model = BUILT_IN[source](classes, shape, projection)
    elif projection:
        raise UserError("projection adds a head to the built-in models only. Put the head in your own model.")
    elif pretrained.is_named(source):
        model = pretrained.build(str(source), classes)
    else:
        model = _call(userfile.load(source) if isinstance(source, str) else source, classes, label, guards)
    model = model.to("cpu", torch.float32)
    if by_row:
        _part_rows(model)
    try:
        with guards:
            head = _try_out(model, example.contiguous(), classes, label)
    except UserError:
        raise
    except Exception as error:
        size = "×".join(map(str, example.shape))
        raise UserError(f"{label} fails on a batch of shape {size}. {describe(error)}") from error
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError(f"{label} has no parameter to train.")
    return model, head


def _part_rows(model: nn.Module) -> None:
    """For privacy by record. BatchNorm that trains becomes GroupNorm, and one that keeps its statistics is frozen."""
    for name, layer in list(model.train().named_modules(remove_duplicate=False)):
        if isinstance(layer, BatchNorm) and layer.training:
            width = layer.num_features
            groups = max(count for count in range(1, 33) if width % count == 0 and (count == 1 or width >= 8 * count))
            model.set_submodule(name, nn.GroupNorm(groups, width, layer.eps, layer.affine))
            model.get_submodule(name).load_state_dict(dict(layer.named_parameters()))
        elif isinstance(layer, BatchNorm):
            layer.requires_grad_(False)
        elif getattr(layer, "inplace", False):  # which Opacus's hooks cannot follow
            layer.inplace = False


def _call(factory: nn.Module | Callable[[int], nn.Module], classes: int, label: str, guards: ExitStack) -> nn.Module:
    """A model that shares no layer with the caller's objects."""
    if isinstance(factory, nn.Module):
        return _copy(factory, guards)
    try:
        # The first call may import code that seeds or draws. The second is the same in every process.
        with unseen_draws():
            first = factory(classes)
        model = factory(classes)
    except Exception as error:
        raise UserError(f"{label} cannot be built by FUNCTION(num_classes). {describe(error)}") from error
    if not isinstance(model, nn.Module):
        raise UserError(f"{label} must be a torch.nn.Module, and its function returned {type(model).__name__}.")
    shares = {*first.parameters(), *first.buffers()} & {*model.parameters(), *model.buffers()}
    return _copy(model, guards) if shares else model


def _copy(model: nn.Module, guards: ExitStack) -> nn.Module:
    """While `guards` is open, a copy that still calls the original's layers, which would never train, is refused."""
    advice = "Pass a function that builds all of it anew at each call."

    def refuse(*_: object) -> None:
        raise UserError(f"The model cannot be copied, since a lambda or a hook in it holds on to its layers. {advice}")

    try:
        copy = deepcopy(model)
    except Exception as error:
        raise UserError(f"The model cannot be copied. {advice} {describe(error)}") from error
    for layer in model.modules():
        guards.enter_context(layer.register_forward_pre_hook(refuse))
    return copy


@torch.no_grad()
def _try_out(model: nn.Module, example: Tensor, classes: int, label: str) -> str | None:
    """Run the model in both modes, leaving its buffers as they were, and find the layer that makes its logits."""
    wanted = (len(example), classes)

    def check(output: object) -> None:
        if not isinstance(output, Tensor):
            raise UserError(f"{label} must return a tensor of logits, and returns {type(output).__name__}.")
        if output.shape != wanted:
            raise UserError(f"{label} returns shape {tuple(output.shape)}, where {classes} classes need {wanted}.")
        if (output >= 0).all() and ((output.sum(1) - 1).abs() < 1e-5).all():
            raise UserError(f"{label} returns probabilities, and must return logits. Remove its last softmax.")

    calls: list[tuple[str, torch.Size]] = []
    hooks = [
        layer.register_forward_hook(lambda _layer, _inputs, output, name=name: calls.append((name, output.shape)))
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear)
    ]
    check(model.eval()(example))
    for hook in hooks:
        hook.remove()
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    model.train()
    with watch_norms({name: layer for name, layer in model.named_modules() if isinstance(layer, BatchNorm)}, None):
        check(model(example))
    for name, buffer in buffers.items():
        model.get_buffer(name).copy_(buffer)
    return calls[-1][0] if calls and calls[-1][1] == wanted else None
