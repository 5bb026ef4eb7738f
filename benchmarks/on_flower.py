"""FedAvg on Flower's simulation engine, with an actor for each core that keeps its data and its model."""

import os
from functools import cache

import contender
import numpy as np
import stock
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation

server, client = ServerApp(), ClientApp()


@cache
def resident() -> stock.Learner:
    return stock.Learner(contender.settings())


@client.train()
def train(message: Message, context: Context) -> Message:
    learner = resident()
    x, y = stock.clients(learner.settings["data"], learner.settings["device"])[context.node_config["partition-id"]]
    learner.load_state_dict(message.content["arrays"].to_torch_state_dict())
    learner.epoch(x, y)
    content = {"arrays": ArrayRecord(learner.state_dict()), "metrics": MetricRecord({"num-examples": len(y)})}
    return Message(RecordDict(content), reply_to=message)


class Timed(FedAvg):
    def aggregate_train(self, server_round: int, replies: list[Message]) -> tuple:
        result = super().aggregate_train(server_round, replies)
        contender.round_ended(sum(reply.content["metrics"]["num-examples"] for reply in replies))
        return result


@server.main()
def coordinate(grid: Grid, context: Context) -> None:
    settings = contender.settings()
    count = settings["per_round"]
    strategy = Timed(1e-9, fraction_evaluate=0, min_train_nodes=count, min_available_nodes=count)
    strategy.start(grid, ArrayRecord(stock.Learner(settings).state_dict()), settings["rounds"])


def main() -> None:
    settings, cores = contender.settings(), len(os.sched_getaffinity(0))
    share = {"num_cpus": 1, "num_gpus": (settings["device"] == "cuda") / cores}
    nodes = int(np.load(settings["data"])["client_train"].max()) + 1
    run_simulation(server, client, nodes, backend_config={"client_resources": share, "init_args": {"num_cpus": cores}})


if __name__ == "__main__":
    # Ray sends the functions of `__main__` by value, and the actors' caches would then last for one message.
    import on_flower

    on_flower.main()
