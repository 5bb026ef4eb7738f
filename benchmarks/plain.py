"""The plain loop: FedAvg as research code writes it, one client after another with all cores."""

import copy

import contender
import stock
import torch

settings = contender.settings()
clients = stock.clients(settings["data"], settings["device"])
server = stock.Learner(settings)
local = copy.deepcopy(server)
for _ in range(settings["rounds"]):
    chosen = [clients[index] for index in torch.randperm(len(clients))[: settings["per_round"]]]
    images, mean = sum(len(labels) for _, labels in chosen), {}
    for x, y in chosen:
        local.load_state_dict(server.state_dict())
        local.epoch(x, y)
        for name, value in local.state_dict().items():
            mean[name] = mean.get(name, 0) + value * (len(y) / images)
    server.load_state_dict(mean)
    torch.get_device_module(settings["device"]).synchronize()
    contender.round_ended(images)
