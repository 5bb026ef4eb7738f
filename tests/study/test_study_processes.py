"""Real child processes: their bytes, their death, and their parent's."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from threading import Lock

import numpy as np
import pytest
from study_support import TINY, Notes, blobs, weights

import fedco
from fedco.methods import Part
from fedco.study import pool
from fedco.study.results import Comparison

# No `__main__` guard, and data, a model and a part that exist only in this script. Each process waits in round 2.
SCRIPT = """
import os, pathlib, sys, time
import numpy, torch, fedco
from fedco.methods import Part

class Stall(Part):
    def send(self, client):
        if client.round == 2:
            pathlib.Path(f"pid-{os.getpid()}").touch()
            while pathlib.Path("stall").exists():
                time.sleep(0.02)
        return {}

def model(classes):
    return torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(5, classes))

def compare(out, workers):
    data = dict(numpy.load("data.npz"))
    settings = dict(rounds=3, epochs=1, clients=3, device="cpu", report=False, out=out, workers=workers)
    return fedco.compare(methods=[["scaffold", Stall]], seeds=2, data=data, model=model, **settings)

if sys.argv[1:] == ["go"]:
    compare("out", 2)
"""


def wait_until(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.02)


def alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return state.strip()[:1] not in ("", "Z")


@pytest.mark.parametrize("fault", ["none", "kill the child", "ctrl-c"])
def test_children_give_the_same_bytes_and_none_is_left(tmp_path, monkeypatch, fault):
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", **blobs())
    Path("stall").touch()
    # Tests that a shell starts in the background ignore SIGINT, and the script would inherit that.
    Path("script.py").write_text(f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n{SCRIPT}")
    with subprocess.Popen([sys.executable, "script.py", "go"], stderr=subprocess.PIPE, text=True) as run:
        try:
            wait_until(lambda: len(list(Path().glob("pid-*"))) == 2 or run.poll() is not None)
            (child,) = {int(path.name[4:]) for path in Path().glob("pid-*")} - {run.pid}
            if fault != "none":
                os.kill(*((run.pid, signal.SIGINT) if fault == "ctrl-c" else (child, signal.SIGKILL)))
                wait_until(lambda: not alive(child))
            Path("stall").unlink()
            said = run.communicate(timeout=120)[1]
        finally:
            run.kill()
    assert not alive(child)
    expected = {"none": ["finished"] * 2, "kill the child": ["failed", "finished"], "ctrl-c": ["pending"] * 2}
    assert sorted(cell.status for cell in Comparison.read("out").cells) == expected[fault]
    assert ("killed by signal 9" in said) == (fault == "kill the child")
    assert ("calling fedco.compare again" in said) == (fault != "none")
    script = {}
    exec(SCRIPT, script)
    resumed, unbroken = script["compare"]("out", 1), script["compare"]("unbroken", 1)
    assert list(map(weights, resumed.cells)) == list(map(weights, unbroken.cells))


def test_one_worker_starts_no_child(tmp_path, monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", None)
    comparison = fedco.compare(methods="fedavg", seeds=2, data=blobs(), out=tmp_path, **TINY)
    assert [cell.status for cell in comparison.cells] == ["finished"] * 2


def test_an_object_that_cannot_be_sent_stays_in_this_process(tmp_path, monkeypatch):
    lock, given, heard = Lock(), [], Notes()

    class Locked(Part):
        def send(self, client):
            with lock:
                return {}

    monkeypatch.setattr(pool, "execute", lambda config, *_, **__: given.append(config.workers) or 1 / 0)
    fedco.compare(methods=[Locked], seeds=2, data=blobs(), out=tmp_path, **TINY | {"workers": 8, "progress": heard})
    assert any("one cell at a time" in line for line in heard.lines)
    assert given == [3, 3]  # all the workers for which three clients have use
