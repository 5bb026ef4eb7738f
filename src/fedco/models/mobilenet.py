"""MobileNetV2 for small images, as the FedCO paper uses it."""

from torch import Tensor, nn

from fedco.models.layers import conv_norm, pooled_classifier

# expansion, channels, blocks, stride of the first block
STAGES = [(1, 16, 1, 1), (6, 24, 2, 1), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)]


class InvertedResidual(nn.Module):
    def __init__(self, inputs: int, outputs: int, expansion: int, stride: int) -> None:
        super().__init__()
        wide = inputs * expansion
        self.body = nn.Sequential(
            *conv_norm(inputs, wide, 1),
            nn.ReLU(),
            *conv_norm(wide, wide, 3, stride, groups=wide),
            nn.ReLU(),
            *conv_norm(wide, outputs, 1),
        )
        self.shortcut: nn.Module | None = None
        if stride == 1:
            self.shortcut = nn.Identity() if inputs == outputs else nn.Sequential(*conv_norm(inputs, outputs, 1))
            # The block starts as its shortcut. Otherwise the first rounds' clients end too far apart to be averaged.
            nn.init.zeros_(self.body.get_parameter("7.weight"))

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x) if self.shortcut is None else self.body(x) + self.shortcut(x)


def mobilenetv2(classes: int, shape: tuple[int, ...] = (3, 32, 32), projection: int = 0) -> nn.Module:
    width = 32
    layers = [*conv_norm(shape[0], width, 3), nn.ReLU()]
    for expansion, channels, blocks, stride in STAGES:
        for block in range(blocks):
            layers.append(InvertedResidual(width, channels, expansion, 1 if block else stride))
            width = channels
    return nn.Sequential(*layers, *conv_norm(width, 1280, 1), nn.ReLU(), *pooled_classifier(1280, classes, projection))
