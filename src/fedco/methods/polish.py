from math import ceil

import torch
from pydantic import Field
from torch import Tensor

from fedco.methods import pooled_gradient
from fedco.methods.context import Server, Total
from fedco.methods.part import Part
from fedco.methods.pooling import pooled
from fedco.methods.safeguards import better, drawn_rows
from fedco.methods.survey import Respondent, Survey
from fedco.models.weights import Weights

MOST_STEPS, LEAD_IN = 100, 2
"""The first questions only let the clients' offsets settle."""
MOMENTUM, SMALL_RATE = 0.7, 0.3
SPECTRAL_FLOOR = 0.02


class Polish(Part):
    """End with some large steps down the gradient of the cross-entropy on all clients' samples together.

        m = 0.7·m + g;    W −= rate · size(W) · O/‖O‖,    O = U·diag(s/(s + s_max/50))·Vᵀ for g + 0.7·m = U·diag(s)·Vᵀ

    Each step is one exchange, so no client drifts. size(W) is the lesser of ‖W‖ and the distance that W has moved in
    training. Vectors and the last layer take Adam's direction for O, at 0.3 of the rate. The rate rises over the
    first tenth of the steps, and falls to zero over the last seven tenths.
    """

    source = "fedco, after Hou et al. 2022 and Jordan et al. 2024"
    sends = "up to 100 gradients of 20 rows or more, or of all that it has. Those can be inverted to rows"
    stage = 3
    costs = ("budget", "samples")

    budget: float = Field(3.0, gt=0, description="The bytes that it may send, over those of training")
    rate: float = Field(0.15, gt=0, description="The largest step, over a tensor's size")
    samples: int = Field(4096, ge=1, description="Samples in a step, over all clients")

    def receive(self, server: Server, total: Total) -> None:
        server.state.setdefault("polish.initial", server.weights.parameters)

    def answer(self, question: str, client: Respondent) -> dict[str, Tensor]:
        rows = drawn_rows(client, ceil(client.share * min(self.samples, client.population / 4)))
        return pooled_gradient.answer(client, rows) if len(rows) else {}

    def finish(self, server: Server, weights: Weights, survey: Survey) -> Weights:
        steps = min(int(self.budget * survey.rounds), MOST_STEPS) - LEAD_IN
        if steps < 3:
            survey.note(f"{self.name} is skipped: so short a run leaves it too few steps. Raise {self.name}.budget.")
            return weights
        model, before, given = survey.model, weights, None
        descent = _Descent(survey, weights.parameters, server.state["polish.initial"])
        for step in range(-LEAD_IN, steps):
            if "gradient" not in (total := survey.ask("gradient", weights, given)):
                survey.note(f"{self.name} is skipped: no client has enough samples.")
                return before
            gradient = total["gradient"].float()
            weights, given = pooled(model, weights, total), pooled_gradient.feedback(model, gradient)
            # The last question only measures the statistics of the weights that are delivered.
            if step >= 0 and (rate := self.rate * min(10 * (step + 1), (steps - 1 - step) / 0.7, steps) / steps):
                weights = weights._replace(parameters=weights.parameters - rate * descent.direction(gradient))
        return better(self.name, survey, before, weights)


class _Descent:
    def __init__(self, survey: Survey, parameters: Tensor, initial: Tensor) -> None:
        places = {name: place for name, place in survey.model.layout.places.items() if not place.kind}
        self._tensors = [
            (
                place,
                len(place.shape) > 1 and name != survey.model.of_head("weight"),
                torch.minimum(place.view(parameters).norm(), (place.view(parameters) - place.view(initial)).norm()),
            )
            for name, place in places.items()
        ]
        self._momentum, self._squares, self._steps = torch.zeros_like(parameters), torch.zeros_like(parameters), 0

    def direction(self, gradient: Tensor) -> Tensor:
        self._steps += 1
        self._momentum.mul_(MOMENTUM).add_(gradient)
        self._squares.addcmul_(gradient, gradient)
        mean = self._momentum * ((1 - MOMENTUM) / (1 - MOMENTUM**self._steps))
        direction = mean / ((self._squares / self._steps).sqrt() + 1e-8)
        for place, is_matrix, size in self._tensors:
            own = place.view(direction)
            if is_matrix:
                ahead = place.view(gradient) + MOMENTUM * place.view(self._momentum)
                own.copy_(orthogonalised(ahead.flatten(1)).view_as(own) * size)
            else:
                own *= SMALL_RATE * size / own.numel() ** 0.5
        return direction


def orthogonalised(matrix: Tensor) -> Tensor:
    """Of norm 1, with its singular values made nearly equal, but for those that are as small as noise.

    >>> orthogonalised(torch.tensor([[4.0, 0.0], [0.0, 1.0]])).diagonal()  # 4/4.08 and 1/1.08, scaled
    tensor([0.7270, 0.6866])
    """
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    if not (norm := matrix.norm()):
        return matrix
    matrix = matrix / norm
    # In float32 it fails to converge on the many zero rows that dead units leave.
    squares, vectors = (one.float() for one in torch.linalg.eigh((matrix @ matrix.T).double()))
    values = squares.clamp(min=0).sqrt()
    even = (vectors / (values + SPECTRAL_FLOOR * values[-1])) @ vectors.T @ matrix
    return even / even.norm()
