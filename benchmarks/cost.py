"""Each method's time for a round, beside FedAvg's. Methods take turns, so that a slow minute does not fall on one."""

import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median
from time import perf_counter

from workloads import WORKLOADS, parser, print_heading, print_row

import fedco
from fedco.events import Listener
from fedco.methods.registry import COMBINATIONS, PARTS

arguments = parser(__doc__)
arguments.add_argument("--workload", choices=WORKLOADS, default="cnn")
arguments.add_argument("--images", type=int, default=5000)
arguments.add_argument("--epochs", type=int, default=2)
arguments.add_argument("--turns", type=int, default=5)
arguments.add_argument("--methods", nargs="+", default=[*COMBINATIONS, *PARTS])
options = arguments.parse_args()


class Clock(Listener):
    """Keeps the length of the second round, with its checkpoint. Some methods do less in the first."""

    def round(self, metrics: dict, rounds: int) -> None:
        now = perf_counter()
        if metrics["round"] == 2:
            self.seconds = now - self.began - metrics["eval_seconds"]
            self.bytes = metrics["bytes_up"] + metrics["bytes_down"]
        self.began = now


with tempfile.TemporaryDirectory() as folder:
    # Skewed, since a client that has every class spares some methods their work.
    workload = WORKLOADS[options.workload]._replace(images=options.images, alpha=0.05)
    settings = workload.settings(workload.save(options.data, Path(folder) / "data.npz"))
    settings |= {"epochs": options.epochs, "rounds": 2, "workers": 1, "engine": {"threads": 1}, "report": False}
    seconds, sent = defaultdict(list), {}
    for turn in range(options.turns):
        for method in dict.fromkeys(["fedavg", *options.methods]):
            clock = Clock()
            fedco.run(**settings | {"method": method}, out=Path(folder) / f"{method}-{turn}", progress=clock)
            seconds[method].append(clock.seconds)
            sent[method] = clock.bytes

print_heading("Method", "Seconds: fastest turn", "× fedavg", "Seconds: median", "× fedavg", "Bytes, × fedavg")
for method, times in seconds.items():
    cells = [f"{value:.2f}" for pick in (min, median) for value in (pick(times), pick(times) / pick(seconds["fedavg"]))]
    print_row(f"`{method}`", *cells, f"{sent[method] / sent['fedavg']:.2f}")
