"""Training images a second over whole rounds, for fedco and for the plain loop."""

import tempfile
from pathlib import Path

from measure import measure
from workloads import WORKLOADS, parser, print_heading, print_row

from fedco.engine.machine import has_bf16

arguments = parser(__doc__)
arguments.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
arguments.add_argument(
    "--rounds", type=int, default=4, help="for the plain loop; fedco's are shorter, and it gets twice as many"
)
options = arguments.parse_args()
contenders = {"plain loop": ("plain.py", {}), "fedco, fp32": ("ours.py", {"precision": "fp32"})}
if has_bf16(options.device):
    contenders["fedco, bf16"] = "ours.py", {"precision": "bf16"}

print_heading("Workload", "Contender", "Images a second", "× plain loop", "Start-up, s", "Peak memory, MB")
for name in options.workloads:
    with tempfile.TemporaryDirectory() as folder:
        settings = WORKLOADS[name].settings(
            WORKLOADS[name].save(options.data, Path(folder) / "data.npz"), options.device
        )
        rates = []
        for contender, (script, more) in contenders.items():
            rounds = options.rounds * (2 if script == "ours.py" else 1)
            found = measure(script, settings | more | {"rounds": rounds})
            rates.append(found.rate)
            ratio = f"{found.rate / rates[0]:.1f}"
            print_row(name, contender, f"{found.rate:,.0f}", ratio, f"{found.start_up:.1f}", f"{found.megabytes:,.0f}")
