"""What a run calls as each round ends."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fedco.errors import extra

Callback = Callable[[dict[str, Any]], object]
"""Takes the round's line of `metrics.jsonl`, once the round is stored."""
LOGS = "tensorboard"


@contextmanager
def tensorboard(folder: Path, earlier: list[dict[str, Any]]) -> Iterator[Callback]:
    """Logs every number of a round, beginning with the `earlier` rounds."""
    extra("tensorboard")
    from torch.utils.tensorboard import SummaryWriter

    # TensorBoard drops what older files say from the purged step on, so a resumed run shows each round once.
    with SummaryWriter(folder / LOGS, purge_step=0) as writer:

        def log(metrics: dict[str, Any]) -> None:
            for key, value in metrics.items():
                if key != "round" and isinstance(value, int | float):
                    writer.add_scalar(key, value, metrics["round"])
            writer.flush()

        for line in earlier:
            log(line)
        yield log
