"""Runs of layers that several models share."""

from torch import nn


def conv(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> nn.Module:
    return nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, groups=groups, bias=False)


def conv_norm(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> list[nn.Module]:
    return [conv(inputs, outputs, size, stride, groups), nn.BatchNorm2d(outputs)]


def classifier(width: int, classes: int, projection: int) -> list[nn.Module]:
    """A linear layer, after MOON's projection head where `projection` gives that head's width."""
    if not projection:
        return [nn.Linear(width, classes)]
    return [nn.Linear(width, width), nn.ReLU(), nn.Linear(width, projection), nn.Linear(projection, classes)]


def pooled_classifier(width: int, classes: int, projection: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), *classifier(width, classes, projection)]
