"""Real worker processes: their number, their death, and their parent's."""

import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from support import Awkward, Heard, Witness, awkward_clients, model_bytes, untimed, wait_until

import fedco

# Stalls both processes in round 2 for as long as the file `stall` exists.
STALL = """
import os, time
from pathlib import Path
from fedco.methods import Part

class Stall(Part):
    def send(self, client):
        if client.round == 2 and Path("stall").exists():
            Path(f"pid-{os.getpid()}").touch()
            while Path("stall").exists():
                time.sleep(0.02)
        return {}
"""


@pytest.mark.parametrize("workers", [2, 4])
def test_more_workers_give_the_same_bytes(train, tmp_path, workers):
    common = {**awkward_clients(), "model": Awkward, "augment": "crop-flip", "rounds": 5}
    (tmp_path / "pids").mkdir()
    witness = Witness(folder=str(tmp_path / "pids"), processes=workers)
    alone = train(**common, method="fedco+scaffold+moon")
    shared = train(**common, method=["fedco+scaffold+moon", witness], workers=workers)
    assert model_bytes(shared) == model_bytes(alone)
    assert untimed(shared) == untimed(alone)
    assert [pid for path in (tmp_path / "pids").iterdir() if alive(pid := int(path.name))] == [os.getpid()]


def alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


@pytest.mark.parametrize("fault", ["kill the run", "kill a worker", "ctrl-c"])
def test_a_broken_run_leaves_no_child_and_resumes_to_the_same_bytes(train, vectors, tmp_path, monkeypatch, fault):
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", **vectors)
    Path("parts.py").write_text(STALL)
    Path("stall").touch()
    flags = "--data data.npz --method scaffold+fedavgm+parts.py:Stall --rounds 3 --workers 2 --set engine.threads=1"
    command = [sys.executable, "-m", "fedco", "run", "--out", "broken", "--device", "cpu", *flags.split()]
    # A shell that starts the tests in the background has them ignore SIGINT, and a child would inherit that.
    heed = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=heed) as run:
        try:
            wait_until(lambda: len(list(Path().glob("pid-*"))) == 2 or run.poll() is not None)
            (worker,) = {int(path.name[4:]) for path in Path().glob("pid-*")} - {run.pid}
            os.kill(worker if "worker" in fault else run.pid, signal.SIGINT if fault == "ctrl-c" else signal.SIGKILL)
            wait_until(lambda: not alive(worker))
            Path("stall").unlink()
            said = run.communicate(timeout=60)[1]
        finally:
            run.kill()
    assert run.returncode == {"kill the run": -9, "kill a worker": 1, "ctrl-c": 130}[fault]
    assert "Traceback" not in said
    assert fault == "kill the run" or "fedco resume broken" in said
    result = fedco.resume("broken", workers=1, progress=False, report=False)
    expected = train(data="data.npz", method="scaffold+fedavgm", rounds=3, epochs=2)
    assert model_bytes(result) == model_bytes(expected)
    assert untimed(result) == untimed(expected)


def test_a_kill_while_the_checkpoint_is_half_written(train, vectors, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", **vectors)
    program = """
import os, pathlib, fedco
replace = pathlib.Path.replace
def dying(partial, path):
    if path.name == "checkpoint.safetensors" and len((path.parent / "metrics.jsonl").read_text().splitlines()) == 2:
        os.truncate(partial, 100)
        os.kill(os.getpid(), 9)
    return replace(partial, path)
pathlib.Path.replace = dying
fedco.run(data="data.npz", method="fedadam", out="broken", rounds=3, epochs=1, workers=1, engine={"threads": 1})
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == -9
    result = fedco.resume("broken", progress=False, report=False)
    assert model_bytes(result) == model_bytes(train(data="data.npz", method="fedadam", rounds=3))
    assert [line["round"] for line in result.metrics] == [1, 2, 3]


def test_a_script_with_no_main_guard_and_its_own_classes(tmp_path):
    (tmp_path / "pids").mkdir()
    (tmp_path / "script.py").write_text("""
import torch, fedco, support
from fedco.methods import Part
print("began")
class Own(torch.nn.Linear):
    def __init__(self, classes):
        super().__init__(6, classes)
class Even(Part):
    share: float = 1.0
    def weighting(self, client):
        return self.share
method = [Even(share=2), support.Witness(folder="pids", processes=2)]
result = fedco.run(data=support.make_vectors(), model=Own, method=method, workers=2, report=False)
print(result.metrics[-1]["weights"]["0"])
""")
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parent)}
    assert subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, env=env, text=True) == "began\n0.1\n"


def test_a_model_that_cannot_be_sent_trains_in_one_process(train):
    lock, heard = threading.Lock(), Heard()

    def guarded(classes):
        with lock:
            return Awkward(classes)

    result = train(**awkward_clients(), model=guarded, workers=2, progress=heard)
    assert model_bytes(result) == model_bytes(train(**awkward_clients(), model=Awkward))
    assert sum("in one process" in note for note in heard.notes) == 1
