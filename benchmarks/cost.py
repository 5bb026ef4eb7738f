"""Each method's time for a round, beside FedAvg's.

A shared machine's speed changes by the second. So every run has a thread, and they take turns of a few batches.
"""

import tempfile
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier, Semaphore
from time import perf_counter

from workloads import WORKLOADS, parser, print_heading, print_row

import fedco
from fedco.events import Listener
from fedco.methods.registry import COMBINATIONS, PARTS

arguments = parser(__doc__)
arguments.add_argument("--workload", choices=WORKLOADS, default="cnn")
arguments.add_argument("--images", type=int, default=6000)
arguments.add_argument("--epochs", type=int, default=2)
arguments.add_argument("--rounds", type=int, default=1, help="timed rounds, after one that is not")
arguments.add_argument("--turn", type=int, default=512, help="images")
arguments.add_argument("--methods", nargs="+", default=[*COMBINATIONS, *PARTS])
options = arguments.parse_args()


class Timed(BaseException):
    """Ends a run before its last round, which would be evaluated."""


class Clock(Listener):
    """Counts the seconds for which it has the turn, checkpoints included. Some methods do less in the first round."""

    def __init__(self, waiting: deque["Clock"], finish: Barrier) -> None:
        self.waiting, self.finish, self.turn = waiting, finish, Semaphore(0)
        self.seconds = self.images = self.bytes = 0

    def time(self, settings: dict) -> None:
        self.wait()
        try:
            fedco.run(**settings, progress=self)
        except Timed:
            return
        except BaseException:
            self.finish.abort()
            self.hand_over()
            raise

    def advance(self, amount: int) -> None:
        self.images += amount
        if self.images >= options.turn:
            self.images -= options.turn
            self.waiting.append(self)
            self.hand_over()
            self.wait()

    def round(self, metrics: dict, rounds: int) -> None:
        if metrics["round"] == 1:
            self.seconds, self.began = 0, perf_counter()
        if metrics["round"] > options.rounds:
            self.bytes = metrics["bytes_up"] + metrics["bytes_down"]
            self.hand_over()
            self.finish.wait()  # a run that ends gives the process its usual allocator back
            raise Timed

    def wait(self) -> None:
        self.turn.acquire()
        self.began = perf_counter()

    def hand_over(self) -> None:
        self.seconds += perf_counter() - self.began
        if self.waiting:
            self.waiting.popleft().turn.release()


methods = list(dict.fromkeys(["fedavg", *options.methods]))
# All read the same images, and the first to do so waits for memory. That falls to a run which is not reported.
lanes = ["fedavg", *methods]
waiting, finish = deque(), Barrier(len(lanes))
clocks = [Clock(waiting, finish) for _ in lanes]
with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(lanes)) as threads:
    # Skewed, since a client that has every class spares some methods their work.
    workload = WORKLOADS[options.workload]._replace(images=options.images, alpha=0.05)
    settings = workload.settings(workload.save(options.data, Path(folder) / "data.npz"), options.device)
    settings |= {"epochs": options.epochs, "rounds": options.rounds + 2, "workers": 1, "engine": {"threads": 1}}
    waiting.extend(clocks)
    runs = [
        threads.submit(clocks[lane].time, settings | {"method": method, "out": Path(folder) / str(lane)})
        for lane, method in enumerate(lanes)
    ]
    waiting.popleft().turn.release()
    for run in runs:
        run.result()

print_heading("Method", "Seconds a round", "× fedavg", "Bytes, × fedavg")
for method, clock in zip(methods, clocks[1:], strict=True):
    ratios = clock.seconds / clocks[1].seconds, clock.bytes / clocks[1].bytes
    print_row(f"`{method}`", *(f"{value:.2f}" for value in (clock.seconds / options.rounds, *ratios)))
