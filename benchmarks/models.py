"""The workloads' models. Every contender gets them from here, and fedco as a user's own FILE.py:FUNCTION."""

from torch import nn

from fedco.models.mobilenet import mobilenetv2 as silo
from fedco.models.small import cnn

__all__ = ["cnn", "devices", "silo"]


def devices(classes: int) -> nn.Module:
    """The shape of the CIFAR-10 network in pfl's benchmarks."""
    convolutions = nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(0.25)
    dense = nn.Flatten(), nn.Linear(64 * 14 * 14, 128), nn.ReLU(), nn.Dropout(0.5), nn.Linear(128, classes)
    return nn.Sequential(*convolutions, *dense)
