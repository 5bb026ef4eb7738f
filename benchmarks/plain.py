"""The plain loop: FedAvg as research code writes it, one client after another on stock PyTorch with all cores.

It has its data in the memory of its device and augments whole batches, which such code often does not.
"""

import copy
import runpy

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


def train(model: nn.Module, x: Tensor, y: Tensor, settings: dict) -> None:
    optimizer = torch.optim.SGD(model.parameters(), settings["lr"], settings["momentum"], weight_decay=1e-5)
    for rows in torch.randperm(len(y), device=y.device).split(settings["batch_size"]):
        images = crop_flip(x[rows]) if settings["augment"] == "crop-flip" else x[rows]
        optimizer.zero_grad()
        logits = model((images.permute(0, 3, 1, 2).contiguous() / 255 - 0.47) / 0.25)
        nn.functional.cross_entropy(logits, y[rows]).backward()
        optimizer.step()


def main(settings: dict) -> None:
    arrays, (file, _, function) = np.load(settings["data"]), settings["model"].rpartition(":")
    device = settings["device"]
    x, y, owners = (torch.tensor(arrays[key], device=device) for key in ("x_train", "y_train", "client_train"))
    clients = [(x[owners == client], y[owners == client]) for client in owners.unique()]
    server = runpy.run_path(file)[function](10).to(device)
    local = copy.deepcopy(server)
    for _ in range(settings["rounds"]):
        chosen = [clients[index] for index in torch.randperm(len(clients))[: settings["per_round"]]]
        images, mean = sum(len(labels) for _, labels in chosen), {}
        for client_x, client_y in chosen:
            local.load_state_dict(server.state_dict())
            train(local, client_x, client_y, settings)
            for name, value in local.state_dict().items():
                mean[name] = mean.get(name, 0) + value * (len(client_y) / images)
        server.load_state_dict(mean)
        torch.get_device_module(device).synchronize()
        contender.round_ended(images)


if __name__ == "__main__":
    main(contender.settings())
