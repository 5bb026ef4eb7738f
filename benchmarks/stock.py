"""A client's training on stock PyTorch, which the plain loop and the peers share.

Data is in the memory of its device, and whole batches are augmented at once, which research code often does not do.
"""

import runpy
from functools import cache

import contender
import numpy as np
import torch
from torch import Tensor, nn


def crop_flip(x: Tensor) -> Tensor:
    count, size, here = len(x), x.shape[1], {"device": x.device}
    rows, columns = torch.randint(9, (2, count, 1), **here) + torch.arange(size, **here)
    columns = torch.where(torch.rand(count, 1, **here) < 0.5, columns.flip(1), columns)
    padded = nn.functional.pad(x, (0, 0, 4, 4, 4, 4))
    return padded[torch.arange(count, **here)[:, None, None], rows[:, :, None], columns[:, None, :]]


@cache
def clients(path: str, device: str) -> list[tuple[Tensor, Tensor]]:
    """Each client's images and labels."""
    arrays = np.load(path)
    sizes = np.bincount(arrays["client_train"]).tolist()
    x, y = (torch.from_numpy(arrays[key]).to(device).split(sizes) for key in ("x_train", "y_train"))
    return list(zip(x, y, strict=True))


class Learner(nn.Module):
    """The workload's model with its loss. `tuned` gives it channels-last tensors and fused SGD."""

    def __init__(self, settings: dict) -> None:
        super().__init__()
        file, _, function = settings["model"].rpartition(":")
        self.settings = settings
        self.layout = torch.channels_last if settings["tuned"] else torch.contiguous_format
        self.model = runpy.run_path(file)[function](10).to(settings["device"], memory_format=self.layout)

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        contender.training_begins()
        images = crop_flip(images) if self.settings["augment"] == "crop-flip" else images
        x = (images.permute(0, 3, 1, 2).contiguous(memory_format=self.layout) / 255 - 0.47) / 0.25
        with torch.autocast(self.settings["device"], torch.bfloat16, self.settings["precision"] == "bf16"):
            return nn.functional.cross_entropy(self.model(x), labels)

    def optimizer(self) -> torch.optim.SGD:
        lr, momentum, fused = (self.settings[key] for key in ("lr", "momentum", "tuned"))
        return torch.optim.SGD(self.parameters(), lr, momentum, weight_decay=1e-5, fused=fused or None)

    def epoch(self, x: Tensor, y: Tensor) -> None:
        optimizer = self.optimizer()
        for rows in torch.randperm(len(y), device=y.device).split(self.settings["batch_size"]):
            optimizer.zero_grad()
            self.loss(x[rows], y[rows]).backward()
            optimizer.step()
