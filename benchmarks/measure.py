"""Runs a contender in its own process, and watches its rounds and its memory from outside."""

import json
import os
import subprocess
import tempfile
import time
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import psutil
from contenders import Contender


class Measured(NamedTuple):
    rate: float
    """Training images a second in the median round, the first left out."""
    round_seconds: float
    start_up: float
    """From launch until the first training step begins."""
    megabytes: float
    """The peak over all of its processes, with shared pages counted once."""


def measure(contender: Contender, settings: dict[str, Any]) -> Measured:
    with tempfile.TemporaryDirectory() as folder:
        log, peak, began = Path(folder) / "rounds", 0, time.time()
        told = {"BENCHMARK_SETTINGS": json.dumps(settings | contender.settings), "BENCHMARK_LOG": str(log)}
        told["FEDCO_CACHE"] = folder  # or each temporary file would stay in the user's cache
        place, output = {"cwd": folder, "env": os.environ | contender.environment | told}, Path(folder) / "output"
        with (
            output.open("w") as sink,
            subprocess.Popen(contender.command, stdout=sink, stderr=sink, **place) as process,
        ):
            while process.poll() is None:
                with suppress(psutil.Error):
                    root = psutil.Process(process.pid)
                    peak = max(peak, sum(one.memory_full_info().pss for one in [root, *root.children(recursive=True)]))
                time.sleep(2)  # reading a process's memory map costs it some milliseconds
        if process.returncode:
            raise SystemExit(f"{output.read_text()}\n{contender.name} failed")
        events = [json.loads(line) for line in log.read_text().splitlines()]
    rounds = [(end, images) for end, images in events if images]
    later = [(end - start, images) for (start, _), (end, images) in pairwise(rounds)]
    seconds = median(duration for duration, _ in later)
    rate = median(images / duration for duration, images in later)
    return Measured(rate, seconds, events[0][0] - began, peak / 1e6)
