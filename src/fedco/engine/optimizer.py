"""The local optimiser, on PyTorch's functional steps: its optimiser classes take a second to import a compiler."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from fedco.config import Config
from fedco.models.weights import Binding


class Optimizer:
    """SGD with momentum, or AdamW with β₁ = momentum. It stays with a worker, and is reset for each client."""

    def __init__(self, binding: Binding, config: Config) -> None:
        self._binding, self._config = binding, config
        moments = 2 if config.optimizer == "adamw" else int(config.momentum > 0)
        self._moments = binding.parameters.new_zeros(moments, len(binding.parameters))
        self._steps = binding.parameters.new_zeros(len(binding.trained))
        self._state = [*map(binding.layout.parameter_views, self._moments), list(self._steps)]

    def reset(self) -> None:
        self._moments.zero_()
        self._steps.zero_()

    @torch.no_grad()
    def step(self, corrections: list[Tensor]) -> None:
        """Use up the gradients. A parameter that has none does not move."""
        config, trained = self._config, self._binding.trained
        live = {i: parameter.grad for i, parameter in enumerate(trained) if parameter.grad is not None}
        for correction in corrections:
            views = self._binding.layout.parameter_views(correction)
            torch._foreach_add_([*live.values()], [views[i] for i in live])
        parameters: list[Tensor] = [trained[i] for i in live]
        state: list[Any] = [[tensors[i] for i in live] for tensors in self._state]
        options: dict[str, Any] = {
            "fused": True,
            "lr": config.lr,
            "weight_decay": config.weight_decay,
            "maximize": False,
        }
        if config.optimizer == "sgd":
            options |= {"momentum": config.momentum, "dampening": 0.0, "nesterov": False}
            sgd(parameters, [*live.values()], state[0] if config.momentum else [], **options)
        else:
            options |= {"beta1": config.momentum, "beta2": 0.999, "eps": 1e-8, "amsgrad": False}
            adamw(parameters, [*live.values()], state[0], state[1], [], state[2], **options)
        for parameter in parameters:
            parameter.grad = None
