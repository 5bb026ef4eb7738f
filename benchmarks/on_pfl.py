"""FedAvg on pfl, with a process for each core. pfl balances them by the clients' sizes."""

import os

import contender
import numpy as np
import stock
import torch
from pfl.aggregate.base import get_num_datapoints_weight_name
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.common_types import Population
from pfl.data import FederatedDataset, get_user_sampler
from pfl.data.dataset import Dataset
from pfl.hyperparam import NNTrainHyperParams
from pfl.metrics import Metrics
from pfl.model.pytorch import PyTorchModel


class Learner(stock.Learner):
    def metrics(self, images: torch.Tensor, labels: torch.Tensor) -> dict:
        """pfl always evaluates in the first round, and the workloads have no evaluation."""
        return {}


class Clock(TrainingProcessCallback):
    def after_central_iteration(self, aggregate_metrics: Metrics, model: PyTorchModel, **_: int) -> tuple:
        if os.environ["RANK"] == "0":
            images = aggregate_metrics[get_num_datapoints_weight_name(Population.TRAIN)]
            contender.round_ended(int(images.weighted_value))
        return False, Metrics()


def shuffled(client: int) -> Dataset:
    x, y = clients[client]
    order = torch.randperm(len(y))
    return Dataset((x[order], y[order]))


settings = contender.settings()
np.random.seed(0)  # noqa: NPY002 - the processes must draw the same clients, from the same weights
torch.manual_seed(0)
clients, learner = stock.clients(settings["data"], settings["device"]), Learner(settings)
model = PyTorchModel(learner, lambda *_, **__: learner.optimizer(), torch.optim.SGD(learner.parameters(), 1.0))
sizes = {client: len(y) for client, (_, y) in enumerate(clients)}
federation = FederatedDataset(shuffled, get_user_sampler("minimize_reuse", list(sizes)), sizes)
FederatedAveraging().run(
    NNAlgorithmParams(settings["rounds"], settings["rounds"], settings["per_round"], None),
    SimulatedBackend(federation, federation, [WeightByDatapoints()]),
    model,
    NNTrainHyperParams(local_num_epochs=1, local_learning_rate=settings["lr"], local_batch_size=settings["batch_size"]),
    callbacks=[Clock()],
    send_metrics_to_platform=False,
)
