"""Loading and training on folders of images, which it first makes from CIFAR-10."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from PIL import Image
from workloads import parser, print_heading, print_row

from fedco.data.sources import load
from fedco.events import Listener

LOAD = """
import sys, time
began = time.perf_counter()
from fedco.data.sources import load
from fedco.events import Listener
load(sys.argv[1], Listener())
print(time.perf_counter() - began)
"""


def save(folder: Path, count: int, pixels: int, suffix: str) -> None:
    for name in cifar.classes:
        (folder / name).mkdir(parents=True)
    for number in range(count):
        row = number % len(cifar.train.y)
        image = Image.fromarray(cifar.train.x[row]).resize((pixels, pixels))
        image.save(folder / cifar.classes[cifar.train.y[row]] / f"{number}{suffix}")


def run(*words: object) -> tuple[str, float]:
    """Its output, and the peak in MB of its processes' memory that is not a mapped file's."""
    peak, environment = 0, os.environ | {"FEDCO_CACHE": f"{temporary}/cache"}
    with subprocess.Popen([sys.executable, *map(str, words)], stdout=subprocess.PIPE, env=environment) as process:
        while process.poll() is None:
            try:
                root = psutil.Process(process.pid)
                uses = [one.memory_info() for one in [root, *root.children(recursive=True)]]
                peak = max(peak, sum(use.rss - use.shared for use in uses))
            except psutil.Error:
                continue
            time.sleep(0.2)
        assert process.returncode == 0
        return process.stdout.read().decode(), peak / 1e6


cifar = load(parser(__doc__).parse_args().data, Listener())
print_heading(
    "Images", "First load, s", "Later load, s", "Peak memory of the first load, MB", "Of a round of training, MB"
)
for count, pixels, suffix in (60_000, 32, ".png"), (20_000, 224, ".jpg"):
    with tempfile.TemporaryDirectory() as temporary:
        save(folder := Path(temporary) / "images", count, pixels, suffix)
        (cold, loading), (warm, _) = run("-c", LOAD, folder), run("-c", LOAD, folder)
        flags = "--rounds", 1, "--epochs", 1, "--out", f"{temporary}/run"
        training = run("-m", "fedco", "run", "--data", folder, *flags)[1]
    name = f"{count:,} {suffix} of {pixels} pixels"
    print_row(name, f"{float(cold):.1f}", f"{float(warm):.2f}", f"{loading:,.0f}", f"{training:,.0f}")
