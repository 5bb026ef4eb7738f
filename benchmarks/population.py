"""A round's time and the peak memory with more clients, each of 5 images, and 50 of them in every round."""

import tempfile
from pathlib import Path

from contenders import ours
from measure import measure
from workloads import WORKLOADS, parser, print_heading, print_row

options = parser(__doc__).parse_args()
print_heading("Method", "Clients", "Seconds a round", "Start-up, s", "Peak memory, MB")
for method in "fedavg", "scaffold":
    for clients in 1000, 10_000:
        with tempfile.TemporaryDirectory() as folder:
            workload = WORKLOADS["devices"]._replace(images=5 * clients, clients=clients, lr=0.01)
            settings = workload.settings(workload.save(options.data, Path(folder) / "data.npz"), options.device)
            found = measure(ours(), settings | {"method": method, "rounds": 12})
        print_row(
            f"`{method}`",
            f"{clients:,}",
            f"{found.round_seconds:.2f}",
            f"{found.start_up:.1f}",
            f"{found.megabytes:,.0f}",
        )
