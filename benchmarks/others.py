"""Models beyond the workloads. Every contender gets them from here, and fedco as a user's own FILE.py:FUNCTION."""

from torch import nn
from torchvision import models


def resnet18(classes: int) -> nn.Module:
    return models.resnet18(num_classes=classes)


def resnet50(classes: int) -> nn.Module:
    return models.resnet50(num_classes=classes)


def mobilenet_v3_small(classes: int) -> nn.Module:
    return models.mobilenet_v3_small(num_classes=classes)


def mobilenet_v3_large(classes: int) -> nn.Module:
    return models.mobilenet_v3_large(num_classes=classes)


def efficientnet_b0(classes: int) -> nn.Module:
    return models.efficientnet_b0(num_classes=classes)


def shufflenet_v2(classes: int) -> nn.Module:
    return models.shufflenet_v2_x1_0(num_classes=classes)


def odd_widths(classes: int) -> nn.Module:
    """MobileNetV2 with 22, 11, 17, 22, 45, 67, 112 and 224 channels between its blocks."""
    return models.mobilenet_v2(num_classes=classes, width_mult=0.7, round_nearest=1)
