"""Seconds until `fedco --help` ends, and from `import torch` having ended until training begins."""

import os
import subprocess
import sys
import tempfile
from statistics import median
from time import perf_counter

from workloads import parser, print_heading, print_row

FIRST_STEP = """
import sys, time, torch
began = time.perf_counter()
import fedco, fedco.events

class Clock(fedco.events.Listener):
    def begin(self, stage, total):
        self.training = time.perf_counter() if stage == "Training" else None

    def advance(self, amount):
        if self.training:
            print(self.training - began, time.perf_counter() - began)
            raise SystemExit

fedco.run(data=sys.argv[1], model=sys.argv[2], method=sys.argv[3], device=sys.argv[4], progress=Clock())
"""


def first_step(*arguments: str, cold: bool = False) -> list[float]:
    """When the first step begins, and when it ends."""
    with tempfile.TemporaryDirectory() as folder:
        caches = dict.fromkeys(["NUMBA_CACHE_DIR", "TRITON_CACHE_DIR", "FEDCO_CACHE"] if cold else [], folder)
        command = [sys.executable, "-c", FIRST_STEP, *arguments, options.device]
        return [*map(float, subprocess.check_output(command, cwd=folder, env=os.environ | caches).split())]


def help_seconds() -> float:
    began = perf_counter()
    subprocess.check_output([sys.executable, "-m", "fedco", "--help"])
    return perf_counter() - began


options = parser(__doc__).parse_args()
print(f"fedco --help: {median(help_seconds() for _ in range(5)):.2f} s\n")
print_heading("Data", "Model", "Method", "First step begins, s", "It ends, s", "With empty caches, s")
for case in ("sample", "cnn", "fedco"), (options.data, "cnn", "fedavg"), (options.data, "mobilenetv2", "fedavg"):
    warm = map(median, zip(*[first_step(*case) for _ in range(4)][1:], strict=True))
    print_row(*case, *(f"{seconds:.1f}" for seconds in warm), f"{first_step(*case, cold=True)[1]:.0f}")
