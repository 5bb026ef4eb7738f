"""Two Ray nodes on this machine, which keep to loopback."""

import os
import signal
import socket
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import pytest
import ray
import torch
from ray.cluster_utils import Cluster
from support import Heard, make_vectors, model_bytes, untimed, wait_until
from torch import nn

import fedco
from fedco.engine.sums import Sum
from fedco.executors.ray import cluster, executor

QUIET = {"progress": False, "report": False}
pytestmark = pytest.mark.xdist_group("ray")


class Doomed(nn.Sequential):
    """Kills its node in the midst of training, if that is the second and the `fuse` is there."""

    def __init__(self, fuse):
        super().__init__(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.1), nn.Linear(8, 4))
        self.fuse, self.calls = fuse, 0

    def forward(self, x):
        if "SECOND_NODE" in os.environ and torch.is_grad_enabled() and self.fuse.exists():
            self.calls += 1
            if self.calls == 5:  # by when a client has finished
                self.fuse.unlink()
                for process in os.getppid(), os.getpid():
                    os.kill(process, signal.SIGKILL)
        return super().forward(x)


@pytest.fixture(scope="class")
def head():
    with TemporaryDirectory(dir="/tmp") as folder, cluster.on_one_host(Path(folder)):
        with cluster.private_home(Path(folder)):
            alert = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 200}
            head = {"num_cpus": 1, "include_dashboard": False, "_system_config": alert}
            nodes = Cluster(initialize_head=True, head_node_args=head)
        yield nodes
        nodes.shutdown()


@pytest.fixture
def address(head, monkeypatch):
    """Of the head and a second node, both free."""
    if len(head.worker_nodes) == 0:
        with monkeypatch.context() as patch:
            patch.setenv("SECOND_NODE", "1")
            head.add_node(num_cpus=1, wait=False)
    with cluster.connected(head.address):
        wait_until(lambda: ray.cluster_resources().get("CPU") == ray.available_resources().get("CPU") == 2)
    yield head.address
    for node in [node for node in head.worker_nodes if node.dead_processes()]:
        head.remove_node(node, allow_graceful=False)


class TestTwoNodes:
    @pytest.mark.parametrize("method", ["fedco", "scaffold", "fedco-plus"])
    def test_the_local_bytes_though_a_node_is_killed(self, method, address, train, tmp_path, monkeypatch):
        fuse, heard, merged = tmp_path / "fuse", Heard(), []
        settings = {"data": make_vectors(600), "model": Doomed(fuse), "method": method, "rounds": 3, "batch_size": 32}
        local = train(**settings)
        monkeypatch.setattr(executor, "Sum", type("Counted", (Sum,), {"merge": counting(merged)}))
        far = {"ray_address": address, "workers": 2, "progress": heard}
        result = train(**settings, **far, on_round=lambda line: line["round"] == 1 and fuse.touch())
        assert "Ray      2 nodes" in heard.notes and sum("node was lost" in note for note in heard.notes) == 1
        assert sorted(merged[0] + merged[1]) == list(range(10))  # the first round came as one sum from each node
        assert model_bytes(result) == model_bytes(local) and untimed(result) == untimed(local)

    def test_a_comparison_spreads_its_cells_and_ships_the_users_files(self, address, tmp_path, monkeypatch):
        (tmp_path / "width.py").write_text("WIDTH = 5")
        lines = ["import os, width", "from torch import nn", "def build(classes):"]
        lines += [f"    open(f'{tmp_path}/node-{{\"SECOND_NODE\" in os.environ}}', 'w')"]
        lines += ["    return nn.Sequential(nn.Linear(6, width.WIDTH), nn.Linear(width.WIDTH, classes))"]
        (tmp_path / "own.py").write_text("\n".join(lines))
        same = {"data": make_vectors(), "model": f"{tmp_path}/own.py:build", "methods": "fedavg,scaffold", **QUIET}
        local = fedco.compare(**same, seeds=2, rounds=2, workers=1, out=tmp_path / "local")
        far = fedco.compare(**same, seeds=2, rounds=2, ray_address=address, out=tmp_path / "far")
        assert [model_bytes(cell.result) for cell in far.cells] == [model_bytes(cell.result) for cell in local.cells]
        assert (tmp_path / "node-True").exists()
        last = [
            {str(f.relative_to(c.folder)) for f in c.folder.rglob("[!.]*")} for c in (far.cells[-1], local.cells[-1])
        ]
        assert last[0] == last[1]

    def test_a_mistake_on_a_node_reaches_the_user(self, address, train):
        with pytest.raises(fedco.Diverged, match="in round 1 on client"):
            train(data=make_vectors(), method="fedavg", lr=1e12, ray_address=address)
        with pytest.raises(fedco.UserError, match="no free GPU"):
            train(data=make_vectors(), device="cuda", ray_address=address)


def counting(merged):
    def merge(total, part):
        merged.append(list(part.records))
        Sum.merge(total, part)

    return merge


def test_a_cluster_of_its_own_is_ended_and_a_local_run_goes_on_there(train):
    settings, before = {"data": make_vectors(), "method": "scaffold"}, (dict(os.environ), psutil.Process().children())
    begun = train(**settings)
    longer = fedco.resume(begun.folder, data=settings["data"], rounds=3, executor="ray", **QUIET)
    assert model_bytes(longer) == model_bytes(train(**settings, rounds=3))
    assert not ray.is_initialized() and (dict(os.environ), psutil.Process().children()) == before


def test_a_wrong_address_is_refused_at_once(train):
    with socket.socket() as unused, pytest.raises(fedco.UserError, match="Cannot join the Ray cluster"):
        unused.bind(("127.0.0.1", 0))
        train(data=make_vectors(), ray_address=f"127.0.0.1:{unused.getsockname()[1]}")
