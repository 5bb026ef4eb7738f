import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from fedco.methods.context import Server
from fedco.methods.part import Part
from fedco.methods.safeguards import LEAST, better, fitted_rows
from fedco.methods.survey import Respondent, Survey
from fedco.models.weights import Weights

MOST_FEATURES = 8192


class Discriminant(Part):
    """Replace the final linear layer by the linear discriminant of its features, in closed form.

        w_c = S⁻¹μ_c,    b_c = log π_c − μ_c·w_c / 2,    S = (1 − s)Σ + s·tr(Σ)/d·I

    Clients sum each class's count and features, and the features' outer products. Those give the classes' shares π
    and means μ, and their common covariance Σ. With d features and n samples, s is at least d/(d + n).
    """

    source = "Fisher 1936; refitted as in Luo et al. 2021"
    sends = "its rows of each class, each class's mean feature, and the features' covariance"
    needs = ("features",)
    stage = 2

    shrinkage: float = Field(
        0.05, gt=0, description="s, the covariance's pull toward a sphere, which is whole from 1 on"
    )

    def answer(self, question: str, client: Respondent) -> dict[str, Tensor]:
        classes = client.model.layout.places[client.model.of_head("weight")].shape[0]
        rows, labels = fitted_rows(client), client.labels.cpu().numpy()
        rows = rows[np.bincount(labels[rows], minlength=classes)[labels[rows]] >= LEAST]
        rows = rows[labels[rows].argsort(stable=True)]
        counts = torch.bincount(client.labels[rows], minlength=classes)
        if not len(rows):
            return {"counts": counts}
        features = client.rows.infer(client.weights, rows).features
        assert features is not None
        features = features.double()
        sums, products = torch.segment_reduce(features, "sum", lengths=counts), features.T @ features
        upper = torch.ones_like(products, dtype=torch.bool).triu()
        return {"counts": counts, "sums": sums / client.population, "products": products[upper] / client.population}

    def finish(self, server: Server, weights: Weights, survey: Survey) -> Weights:
        layout, names = survey.model.layout, [survey.model.of_head(kind) for kind in ("weight", "bias")]
        place = layout.places.get(names[0])
        if not place or place.kind or place.shape[1] > MOST_FEATURES:
            survey.note(f"{self.name} is skipped: the last layer is frozen, tied, or over {MOST_FEATURES:,} features.")
            return weights
        total = survey.ask("moments", weights)
        if "sums" not in total or not total["counts"].any():
            survey.note(f"{self.name} is skipped: no client has {LEAST} samples of one class.")
            return weights
        if hidden := int((total["counts"] == 0).sum()):
            survey.note(f"{self.name} learns nothing of {hidden} of the classes: no client has {LEAST} samples of one.")
        fitted = weights._replace(parameters=weights.parameters.clone())
        for name, value in zip(
            names, self.solve(total["counts"], total["sums"], total["products"], survey), strict=True
        ):
            if name in layout.places and not layout.places[name].kind:
                layout.view(fitted, name).copy_(value)
        return better(self.name, survey, weights, fitted)

    def solve(self, counts: Tensor, sums: Tensor, products: Tensor, survey: Survey) -> tuple[Tensor, Tensor]:
        width, samples = sums.shape[1], float(counts.sum())
        shares, means = counts / samples, sums * survey.population / counts.clamp(min=1)[:, None]
        upper = torch.ones(width, width, dtype=torch.bool).triu()
        square = sums.new_zeros(upper.shape).masked_scatter(upper, products * survey.population / samples)
        covariance = square + square.triu(1).T - means.T @ (shares[:, None] * means)
        # A class that nobody sent stands as one sample at the centre.
        means = torch.where(counts[:, None] > 0, means, shares @ means)
        pull = min(max(self.shrinkage, width / (width + samples)), 1)
        sphere = (covariance.trace() / width).clamp(min=1e-8) * torch.eye(width)
        weight = torch.linalg.solve((1 - pull) * covariance + pull * sphere, means.T).T
        bias = shares.clamp(min=1 / samples).log() - (weight * means).sum(1) / 2
        # What all classes share changes no prediction, and is large enough to drown bfloat16 logits.
        return weight - weight.mean(0), bias - bias.mean()
