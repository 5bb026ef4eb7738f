"""MobileNetV2's training loss by round, on the fast path and on stock PyTorch, from the same weights and batches."""

import tempfile
from pathlib import Path

from workloads import WORKLOADS, parser, print_heading, print_row

import fedco
from fedco.engine.machine import has_bf16

PATHS = [("stock", "fp32"), ("fast", "fp32"), ("fast", "bf16")]
ROUNDS = 5

options = parser(__doc__).parse_args()
with tempfile.TemporaryDirectory() as folder:
    workload = WORKLOADS["silo"]._replace(images=1600, clients=4, per_round=4)
    settings = workload.settings(workload.save(options.data, Path(folder) / "data.npz"), options.device)
    settings |= {"method": "fedco", "rounds": ROUNDS, "progress": False, "report": False}
    print_heading("Path", *(f"Round {number + 1}" for number in range(ROUNDS)))
    for path, precision in PATHS if has_bf16(options.device) else PATHS[:2]:
        name, engine = f"{path}, {precision}", {"fast": path == "fast"}
        result = fedco.run(**settings, precision=precision, engine=engine, out=Path(folder) / name)
        print_row(name, *(f"{line['train_loss']:.3f}" for line in result.metrics))
