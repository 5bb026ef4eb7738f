"""Models that train in minutes on a laptop."""

from math import prod

from torch import nn

from fedco.models.layers import classifier, conv, conv_norm, pooled_classifier


def cnn(classes: int, shape: tuple[int, ...] = (3, 32, 32), projection: int = 0) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in [(shape[0], 16), (16, 32), (32, 64)]:
        layers += [conv(inputs, outputs, 3), nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, *conv_norm(64, 128, 3), nn.ReLU(), *pooled_classifier(128, classes, projection))


def linear(classes: int, shape: tuple[int, ...] = (3, 32, 32), projection: int = 0) -> nn.Module:
    return nn.Sequential(nn.Flatten(), *classifier(prod(shape), classes, projection))


def mlp(classes: int, shape: tuple[int, ...] = (3, 32, 32), projection: int = 0) -> nn.Module:
    hidden = [nn.Linear(prod(shape), 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU()]
    return nn.Sequential(nn.Flatten(), *hidden, *classifier(200, classes, projection))
