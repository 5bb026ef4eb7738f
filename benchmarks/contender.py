"""The contender's side of `measure`. Any of its processes may call these."""

import json
import os
import time
from functools import cache
from pathlib import Path
from typing import Any


@cache
def settings() -> dict[str, Any]:
    return json.loads(os.environ["BENCHMARK_SETTINGS"])


@cache
def training_begins() -> None:
    round_ended(0)


def round_ended(images: int, less: float = 0) -> None:
    with Path(os.environ["BENCHMARK_LOG"]).open("a") as log:
        print(json.dumps([time.time() - less, images]), file=log)
