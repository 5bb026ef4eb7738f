"""Builds the model that a run names, and checks that it fits the data."""

from collections.abc import Callable
from copy import deepcopy

import torch
from torch import Tensor, nn

from fedco import userfile
from fedco.errors import UserError, describe, unknown
from fedco.models.mobilenet import mobilenetv2
from fedco.models.network import BatchNorm, watch_norms
from fedco.models.resnet import resnet18
from fedco.models.small import cnn, mlp

BUILT_IN = {"cnn": cnn, "mlp": mlp, "mobilenetv2": mobilenetv2, "resnet18": resnet18}
ModelSource = str | nn.Module | Callable[[int], nn.Module]


def locate(name: str) -> str:
    """The model's name as a configuration records it."""
    if userfile.is_reference(name):
        return userfile.absolute(name)
    if name.strip().lower() not in BUILT_IN:
        raise UserError(f"{unknown('model', name, BUILT_IN)} Your own model is FILE.py:FUNCTION.")
    return name.strip().lower()


def default_for(shape: tuple[int, ...]) -> str:
    # The CNN halves an image three times.
    return "cnn" if len(shape) == 3 and min(shape[1:]) >= 8 else "mlp"


def build(source: ModelSource, classes: int, example: Tensor, projection: int) -> tuple[nn.Module, str | None]:
    """A float32 model that maps `example` to logits, and the name of its final linear layer if it has one."""
    label = f"The model {source}" if isinstance(source, str) else "The model"
    shape = tuple(example.shape[1:])
    if isinstance(source, str) and source in BUILT_IN:
        if len(shape) != 3 and source != "mlp":
            raise UserError(f"{label} takes images, and this data has vectors. Use --model mlp.")
        model = BUILT_IN[source](classes, shape, projection)
    elif projection:
        raise UserError("projection adds a head to the built-in models only. Put the head in your own model.")
    else:
        model = _call(userfile.load(source) if isinstance(source, str) else source, classes, label)
    model = model.to("cpu", torch.float32)
    try:
        head = _try_out(model, example.contiguous(), classes, label)
    except UserError:
        raise
    except Exception as error:
        size = "×".join(map(str, example.shape))
        raise UserError(f"{label} fails on a batch of shape {size}. {describe(error)}") from error
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError(f"{label} has no parameter to train.")
    return model, head


def _call(factory: nn.Module | Callable[[int], nn.Module], classes: int, label: str) -> nn.Module:
    try:
        model = deepcopy(factory if isinstance(factory, nn.Module) else factory(classes))
    except Exception as error:
        raise UserError(f"{label} cannot be built by FUNCTION(num_classes). {describe(error)}") from error
    if not isinstance(model, nn.Module):
        raise UserError(f"{label} must be a torch.nn.Module, and its function returned {type(model).__name__}.")
    return model


@torch.no_grad()
def _try_out(model: nn.Module, example: Tensor, classes: int, label: str) -> str | None:
    """Run the model in both modes, leaving its buffers as they were, and find the layer that makes its logits."""
    wanted = (len(example), classes)

    def check(output: object) -> None:
        if not isinstance(output, Tensor):
            raise UserError(f"{label} must return a tensor of logits, and returns {type(output).__name__}.")
        if output.shape != wanted:
            raise UserError(f"{label} returns shape {tuple(output.shape)}, where {classes} classes need {wanted}.")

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
