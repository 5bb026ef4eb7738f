"""fedco as a contender. A round ends once its checkpoint is on disk."""

import contender

import fedco
from fedco.events import Listener


class Clock(Listener):
    def begin(self, label: str, total: int) -> None:
        if label == "Training":
            contender.training_begins()

    def round(self, metrics: dict, rounds: int) -> None:
        # The last round is always evaluated, and the workloads have no evaluation.
        contender.round_ended(metrics["train_samples"], less=metrics.get("eval_seconds", 0))


fedco.run(**contender.settings(), progress=Clock(), report=False)
