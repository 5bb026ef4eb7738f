"""Training images a second over whole rounds, for the plain loop, Flower, pfl and fedco."""

import tempfile
from pathlib import Path

import contenders
from environments import PEERS
from measure import measure
from workloads import WORKLOADS, parser, print_heading, print_row

ROUNDS = {"silo": 3, "cnn": 4, "devices": 8}
"""The first is not timed."""

arguments = parser(__doc__)
arguments.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
arguments.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS), help="each installs 6 GB at first")
arguments.add_argument("--peer-python", default="python3.12", help="the newest that both peers support")
arguments.add_argument("--rounds", type=int, help="in place of each workload's own number")
options = arguments.parse_args()

columns = "Images a second", "× plain loop", "× best peer", "Start-up, s", "Peak memory, MB"
print_heading("Workload", "Contender", *columns)
for name in options.workloads:
    with tempfile.TemporaryDirectory() as temporary:
        workload, folder, device = WORKLOADS[name], Path(temporary), options.device
        settings = workload.settings(workload.save(options.data, folder / "data.npz"), device)
        peers = [one for peer in options.peers for one in contenders.peer(peer, options.peer_python, device, folder)]
        field = [contenders.plain(), *peers, *map(contenders.ours, contenders.precisions(device))]
        found = [measure(contender, settings | {"rounds": options.rounds or ROUNDS[name]}) for contender in field]
    best = max((one.rate for one in found[1 : 1 + len(peers)]), default=None)
    for contender, one in zip(field, found, strict=True):
        ratios = f"{one.rate / found[0].rate:.1f}", f"{one.rate / best:.2f}" if best else ""
        print_row(name, contender.name, f"{one.rate:,.0f}", *ratios, f"{one.start_up:.1f}", f"{one.megabytes:,.0f}")
