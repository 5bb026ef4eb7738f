"""ResNet-18 for small images: a 3×3 stem at stride 1, and no pooling after it."""

from torch import Tensor, nn

from fedco.models.layers import conv_norm, pooled_classifier


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(*conv_norm(inputs, outputs, 3, stride), nn.ReLU(), *conv_norm(outputs, outputs, 3))
        self.shortcut = nn.Identity() if stride == 1 else nn.Sequential(*conv_norm(inputs, outputs, 1, stride))

    def forward(self, x: Tensor) -> Tensor:
        return (self.body(x) + self.shortcut(x)).relu()


def resnet18(classes: int, shape: tuple[int, ...] = (3, 32, 32), projection: int = 0) -> nn.Module:
    width = 64
    layers = [*conv_norm(shape[0], width, 3), nn.ReLU()]
    for channels, stride in [(64, 1), (128, 2), (256, 2), (512, 2)]:
        layers += [Residual(width, channels, stride), Residual(channels, channels, 1)]
        width = channels
    return nn.Sequential(*layers, *pooled_classifier(width, classes, projection))
