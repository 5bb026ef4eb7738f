"""The contender's side of `measure`."""

import json
import sys
import time
from pathlib import Path
from typing import Any


def settings() -> dict[str, Any]:
    return json.loads(sys.argv[1])


def round_ended(images: int, less: float = 0) -> None:
    with Path(sys.argv[2]).open("a") as log:
        print(json.dumps([time.time() - less, images]), file=log)
