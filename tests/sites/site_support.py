"""Federations on loopback: sites in threads of the test's own process, and made-up hospitals."""

import socket
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from threading import Thread

import numpy as np

import fedco
from fedco.sites import trust

QUIET = {"progress": False}
HOSPITALS = {"bern": 90, "graz": 60, "lyon": 45, "turku": 70}


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def in_thread(function, *args, **kwargs):
    """A daemon, so that a site which waits for ever fails its test and does not hang the suite."""
    future = Future()

    def run():
        try:
            future.set_result(function(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    Thread(target=run, daemon=True).start()
    return future


class Network:
    def __init__(self, folder, names):
        self.folder, self.address = folder, free_address()
        self.federation = trust.Federation.create(folder / "federation")
        self.certificates = {name: self.admit(name) for name in names}

    def admit(self, name, folder=None):
        return self.federation.admit(trust.request(name, folder or self.folder / name)[0])[0]

    def credentials(self, name):
        return trust.Credentials.read(self.certificates[name])

    def join(self, name, data, address=None, **options):
        options = {"yes": True, "out": self.folder / name / "run", **QUIET, **options}
        return in_thread(fedco.join, address or self.address, certificate=self.certificates[name], data=data, **options)

    def serve(self, config=None, **settings):
        place = {"federation": self.federation.folder, "listen": self.address, "out": self.folder / "real"}
        return in_thread(fedco.serve, config, **{**place, **QUIET, "report": False, **settings})

    def run(self, parts, config=None, code=(), **settings):
        """The coordinator's result, and each site's."""
        served = self.serve(config, **settings)
        sites = {name: self.join(name, data, code=code) for name, data in parts.items()}
        return finished(served, *sites.values())[0], {name: site.result() for name, site in sites.items()}


def finished(*futures, seconds=240):
    """Their results, or the first error of any."""
    done, waiting = wait(futures, seconds, FIRST_EXCEPTION)
    for future in done:
        future.result()
    assert not waiting, "waited too long"
    return [future.result() for future in futures]


def by_owner(data):
    """The arrays of a simulation, as each owner would have them."""
    return {
        str(owner): {
            f"{axis}_{split}": data[f"{axis}_{split}"][data[f"client_{split}"] == owner]
            for split in ("train", "test")
            for axis in "xy"
        }
        for owner in np.unique(data["client_train"])
    }


def write_hospitals(folder):
    """`all.csv`, and each site's own file with its columns in another order. Returns the latter."""
    rng, everything, files = np.random.default_rng(0), [], {}
    for index, (site, count) in enumerate(HOSPITALS.items()):
        rows = []
        for number in range(count):
            ill = rng.random() < 0.25 + 0.15 * index
            row = {
                "patient_id": f"P{index}{number:04}",
                "age": round(rng.normal(50 + 9 * ill, 8)),
                # One hospital never measures it, and another leaves gaps.
                "chol": 0
                if site == "lyon"
                else ""
                if site == "graz" and number % 7 == 0
                else round(rng.normal(240, 40)),
                "pain": "rare" if number < 2 - index else rng.choice(["none at all", "mild", "severe"][ill:]),
                "unit": "mg",
                "label": "stent" if site == "turku" and number % 5 == 0 else ("well", "ill")[ill],
            }
            rows.append(row)
            everything.append({**row, "site": site})
        files[site] = _write(folder / f"{site}.csv", rows, rng.permutation(list(rows[0])), ";,"[index % 2])
    _write(folder / "all.csv", everything, list(everything[0]), ",")
    return files


def _write(path, rows, names, separator):
    lines = [names, *([str(row[name]) for name in names] for row in rows)]
    path.write_text("\n".join(map(separator.join, lines)))
    return path
