"""Peak memory of the methods that keep a model-sized state for each of 1,000 clients. Needs 20 GB of disk."""

import tempfile
from pathlib import Path

from contenders import ours
from measure import measure
from workloads import WORKLOADS, parser, print_heading, print_row

options = parser(__doc__).parse_args()
with tempfile.TemporaryDirectory() as folder:
    workload = WORKLOADS["silo"]._replace(images=4000, clients=1000, alpha=None, per_round=1000)
    settings = workload.settings(workload.save(options.data, Path(folder) / "data.npz"), options.device)
    print_heading("Method", "Peak memory, MB", "Seconds a round")
    for method in ("scaffold", "moon"):
        found = measure(ours(), settings | {"method": method, "rounds": 2})
        print_row(f"`{method}`", f"{found.megabytes:,.0f}", f"{found.round_seconds:.0f}")
