"""Runs a script once for each core, as torchrun does. Its ranks meet through a file.

torchrun's own store listens on every interface, and asks the name server about each connection.
"""

import os
import runpy
import subprocess
import sys
from functools import partial
from pathlib import Path

if "RANK" in os.environ:
    from torch import distributed

    place = {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
    distributed.init_process_group = partial(
        distributed.init_process_group, init_method=Path("store").resolve().as_uri(), **place
    )
    runpy.run_path(sys.argv[1], run_name="__main__")
else:
    shared = os.environ | {"TORCHELASTIC_RUN_ID": "benchmark"}
    count = int(shared["WORLD_SIZE"])
    ranks = [subprocess.Popen([sys.executable, *sys.argv], env=shared | {"RANK": str(rank)}) for rank in range(count)]
    sys.exit(any([rank.wait() for rank in ranks]))
