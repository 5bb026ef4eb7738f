"""What Ray and real sites add to a round, with every process on this machine and on loopback."""

import json
import socket
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from threading import Semaphore

import numpy as np
from ray.cluster_utils import Cluster
from workloads import WORKLOADS, Workload, parser, print_heading, print_row

import fedco
from fedco.executors.ray import cluster
from fedco.sites import trust

QUIET = {"progress": False, "report": False}


def pace(result: fedco.Result) -> float:
    """The median round, without the first."""
    return statistics.median(line["seconds"] for line in result.metrics[1:])


def on_ray(workload: Workload, cifar10: str, folder: Path, rounds: int) -> None:
    """The two runs take turns round by round, since a shared machine's speed wanders from minute to minute."""
    silo = workload.settings(workload.save(cifar10, folder / "silo.npz"), "cpu")
    turns = Semaphore(1), Semaphore(0)

    def run(own: int, address: str | None) -> list[float]:
        def hand_over(_: object) -> None:
            turns[1 - own].release()
            turns[own].acquire()

        turns[own].acquire()
        try:
            settings = {"rounds": rounds + 1, "workers": 2, "ray_address": address, "out": folder / str(own)}
            return [line["seconds"] for line in fedco.run(**silo, **settings, on_round=hand_over, **QUIET).metrics[1:]]
        finally:
            turns[1 - own].release(rounds + 2)

    with cluster.on_one_host(folder), ThreadPoolExecutor(1) as thread:
        with cluster.private_home(folder):
            nodes = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False})
        nodes.add_node(num_cpus=1)
        other = thread.submit(run, 0, None)
        far, local = run(1, nodes.address), other.result()
        nodes.shutdown()
    print_heading("silo", "Median", "Each round")
    ratios = np.divide(far, local)
    for name, values in ("Two local workers, s", local), ("Two Ray nodes, s", far), ("Ratio", ratios):
        print_row(name, f"{np.median(values):.3f}", ", ".join(f"{value:.2f}" for value in values))


def at_sites(count: int, secure: bool, folder: Path) -> None:
    """Each site has two images to train on, so a round is nearly all exchange."""
    rng, federation = np.random.default_rng(0), trust.Federation.create(folder / "federation")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with ExitStack() as stack:
        for site in range(count):
            x, y = rng.integers(256, size=(4, 32, 32, 3), dtype=np.uint8), np.arange(2)
            np.savez(folder / f"{site}.npz", x_train=x[:2], y_train=y, x_test=x[2:], y_test=y)
            certificate = federation.admit(trust.request(str(site), folder)[0])[0]
            words = ["join", address, "--certificate", certificate, "--data", folder / f"{site}.npz", "--yes"]
            silent = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            stack.callback(
                stack.enter_context(subprocess.Popen([sys.executable, "-m", "fedco", *words], **silent)).kill
            )
        settings = {"model": "mobilenetv2", "method": "fedavg", "rounds": 8, "epochs": 1, "eval_every": 0}
        place = {"federation": federation.folder, "listen": address, "out": folder / "run", "engine": {"threads": 1}}
        result = fedco.serve(**settings, **place, secure_sum=secure, **QUIET)
    sizes = (f"{result.metrics[-1][key] / count / 1e6:.1f}" for key in ("bytes_down", "bytes_up"))
    print_row(count, json.dumps(secure), f"{pace(result):.2f}", *sizes)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("what", choices=["ray", "ray-idle", "sites"], help="ray-idle has two images a client")
    options.add_argument("--rounds", type=int, default=10, help="on Ray")
    given = options.parse_args()
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        if given.what != "sites":
            idle = {"images": 20, "alpha": None} if given.what == "ray-idle" else {}
            return on_ray(WORKLOADS["silo"]._replace(**idle), given.data, Path(name), given.rounds)
        print_heading("Sites", "Secure sum", "Seconds a round", "MB to a site", "MB from a site")
        for count, secure in (1, False), (2, False), (10, False), (10, True):
            at_sites(count, secure, Path(name, f"{count}{secure}"))


if __name__ == "__main__":
    main()
