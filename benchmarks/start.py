"""Seconds until `fedco --help` ends, and from `import torch` having ended until the first training step has."""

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
        self.training = stage == "Training"

    def advance(self, amount):
        if self.training:
            print(time.perf_counter() - began)
            raise SystemExit

fedco.run(data=sys.argv[1], model=sys.argv[2], method=sys.argv[3], device=sys.argv[4], progress=Clock())
"""


def first_step(*arguments: str, cold: bool = False) -> float:
    with tempfile.TemporaryDirectory() as folder:
        caches = dict.fromkeys(["NUMBA_CACHE_DIR", "TRITON_CACHE_DIR", "FEDCO_CACHE"] if cold else [], folder)
        command = [sys.executable, "-c", FIRST_STEP, *arguments, options.device]
        return float(subprocess.check_output(command, cwd=folder, env=os.environ | caches))


def help_seconds() -> float:
    began = perf_counter()
    subprocess.check_output([sys.executable, "-m", "fedco", "--help"])
    return perf_counter() - began


options = parser(__doc__).parse_args()
print(f"fedco --help: {median(help_seconds() for _ in range(5)):.2f} s\n")
print_heading("Data", "Model", "Method", "Warm caches, s", "Empty caches, s")
for case in ("sample", "cnn", "fedco"), (options.data, "cnn", "fedavg"), (options.data, "mobilenetv2", "fedavg"):
    warm = median([first_step(*case) for _ in range(4)][1:])
    print_row(*case, f"{warm:.1f}", f"{first_step(*case, cold=True):.0f}")
