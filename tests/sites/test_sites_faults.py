"""Sites that leave, come late or come back, a link that is cut, and a coordinator that is killed."""

import json
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from threading import Event

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from site_support import HOSPITALS, by_owner, finished, free_address, in_thread, write_hospitals
from support import Heard, make_vectors, model_bytes, wait_until
from typer.testing import CliRunner

import fedco
from fedco.cli.main import app
from fedco.records import read_metrics
from fedco.sites import link, post
from fedco.sites.member import Member

SETTINGS = {"model": "linear", "method": "scaffold", "rounds": 4, "epochs": 1, "engine": {"threads": 1}}


@pytest.fixture
def data():
    return make_vectors() | {"client_train": np.arange(240) // 80, "client_test": np.arange(80) % 3}


def hold(monkeypatch, site, when, until, miss_deadline=lambda: None):
    """Keep that site's result of the first task that is `when` back, `until` something has happened."""
    do, held = Member.do, Event()

    def late(member, task, *rest):
        result = do(member, task, *rest)
        if member._site.credentials.name == site and when(task) and not held.is_set():
            held.set()
            miss_deadline()
            wait_until(until)
        return result

    monkeypatch.setattr(Member, "do", late)


def test_a_late_update_is_in_no_round_and_its_site_forgets_it(network, data, monkeypatch, tmp_path, miss_deadline):
    made, heard = network("012"), Heard()
    training = lambda task: task.kind == "train" and task.values["round"] == 2  # noqa: E731
    hold(monkeypatch, "2", training, lambda: len(read_metrics(tmp_path / "real")) >= 2, miss_deadline)

    def wait_for_it(metrics):
        wait_until(lambda: metrics["round"] != 2 or "2 is back." in heard.notes)

    real, sites = made.run(by_owner(data), on_round=wait_for_it, progress=heard, **SETTINGS)
    assert [line["clients"] for line in real.metrics] == [[0, 1, 2], [0, 1], [0, 1, 2], [0, 1, 2]]
    assert [line["train_samples"] for line in real.metrics] == [240, 160, 240, 240]
    assert [line.get("test_rows") for line in real.metrics] == [None, 54, None, None]
    # SCAFFOLD's c is the mean of the sites' own only if each change is counted on both sides or on neither.
    own = [load_file(sites[name].folder / f"client-state/{name}/4.safetensors")["scaffold.c"] for name in "012"]
    shared = load_file(real.folder / "checkpoint.safetensors")["shared/scaffold.c"]
    torch.testing.assert_close(shared, sum(own) / 3, atol=1e-6, rtol=0)
    fedco.report.write(real.folder)
    assert "2 missed 1 of its 4 rounds" in (real.folder / "report.html").read_text()


def test_without_a_quorum_the_round_waits(network, data, train, monkeypatch):
    made, heard = network("012"), Heard()
    monkeypatch.setattr(post, "REMIND", 0.3)
    hold(monkeypatch, "1", lambda task: task.kind == "train", lambda: "Waiting for '1'." in heard.notes)
    real, _ = made.run(by_owner(data), deadline=0.01, quorum=3, progress=heard, **SETTINGS)
    assert model_bytes(real) == model_bytes(train(data=data, partition="natural", **SETTINGS))


def test_finishing_begins_again_when_a_site_leaves_it(network, data, monkeypatch, unguarded, miss_deadline):
    made, heard = network("012"), Heard()
    second = lambda task: task.kind == "question" and task.values["number"] == 2  # noqa: E731
    hold(monkeypatch, "0", second, lambda: any("did not get the model" in note for note in heard.notes), miss_deadline)
    served = made.serve(progress=heard, **SETTINGS | {"method": "polish", "rounds": 2})
    sites = [made.join(name, own) for name, own in by_owner(data).items()]
    real = finished(served, *sites[1:])[0]
    assert sum("begin again" in note for note in heard.notes) == 1 and real.metrics[-1]["finishing_exchanges"] == 6
    assert real.summary["client_accuracy"][0] is None
    fedco.resume(real.folder, deadline=60, progress=False, report=False)
    assert model_bytes(finished(sites[0])[0]) == model_bytes(real)


def test_a_revoked_site_is_out_at_once(network, data):
    made = network("012")
    served = made.serve(on_round=lambda line: line["round"] == 1 and made.federation.revoke("1"), **SETTINGS)
    sites = [made.join(name, own) for name, own in by_owner(data).items()]
    real = finished(served, sites[0], sites[2])[0]
    assert [line["clients"] for line in real.metrics] == [[0, 1, 2], [0, 2], [0, 2], [0, 2]]
    with pytest.raises(fedco.UserError, match="revoked"):
        finished(sites[1])


def test_a_site_that_diverges_stops_the_run(network, data, monkeypatch):
    made = network("0")
    served, site = made.serve(lr=1e12, **SETTINGS), made.join("0", by_owner(data)["0"])
    with pytest.raises(fedco.Diverged, match="in round 1 at 0"):
        finished(served)
    # It waits on, and its folder is not another run's.
    again = made.serve(out=made.folder / "again", **SETTINGS)
    with pytest.raises(fedco.UserError, match="another run"):
        finished(site)
    finished(again, made.join("0", by_owner(data)["0"], out=made.folder / "new"))


class Wire:
    """Passes bytes between a site and the coordinator. Once cut, its connections swallow them for ever."""

    def __init__(self, target):
        self.target, self.server = (target[:9], int(target[10:])), socket.create_server(("127.0.0.1", 0))
        self.address, self.generation, self.seen = f"127.0.0.1:{self.server.getsockname()[1]}", 0, bytearray()
        in_thread(self._accept)

    def _accept(self):
        while near := self.server.accept()[0]:
            try:
                far = socket.create_connection(self.target)
            except OSError:
                near.close()
                continue
            for ends in (near, far), (far, near):
                in_thread(self._pass, *ends, self.generation)

    def _pass(self, source, sink, generation):
        with suppress(OSError):
            while chunk := source.recv(1 << 16):
                self.seen += chunk
                if generation == self.generation:
                    sink.sendall(chunk)
        if generation == self.generation:
            sink.shutdown(socket.SHUT_WR)


def test_a_link_that_falls_silent_is_dialled_again_and_carries_no_plain_text(network, train, tmp_path, monkeypatch):
    monkeypatch.setattr(link, "TIMEOUT", 2.0)
    monkeypatch.setattr(post, "POLL", 0.5)
    files, made = write_hospitals(tmp_path), network(HOSPITALS)
    wire, settings = Wire(made.address), {**SETTINGS, "label": "label", "site": "site", "rounds": 2, "alone": False}

    def cut(metrics):
        wire.generation = 1

    monkeypatch.setattr(post, "PIECE", 500)
    served = made.serve(on_round=cut, **settings)
    sites = [made.join(name, file, wire.address if name == "turku" else None) for name, file in files.items()]
    assert model_bytes(finished(served, *sites)[0]) == model_bytes(train(data=tmp_path / "all.csv", **settings))
    assert len(wire.seen) > 10_000
    assert [word for word in (b"turku", b"stent", b"chol", b"parameters", b"fedco") if word in wire.seen] == []


def test_killed_processes_go_on_to_the_simulations_model(train, tmp_path, monkeypatch):
    """Through the command line, as the manual has it."""
    monkeypatch.chdir(tmp_path)
    files, address = write_hospitals(tmp_path), free_address()
    simulated = train(data=tmp_path / "all.csv", label="label", site="site", method="scaffold", rounds=40, alone=False)
    with ExitStack() as stack:

        def start(*words):
            command = [sys.executable, "-m", "fedco", *map(str, words)]
            process = stack.enter_context(subprocess.Popen(command, stdin=subprocess.DEVNULL))
            stack.callback(process.kill)
            return process

        def join(name):
            return start("join", address, "--certificate", f"{name}.crt", "--data", files[name], "--yes")

        def after(rounds):
            wait_until(lambda: len(read_metrics(tmp_path / "real")) >= rounds or coordinator.poll() is not None)
            assert len(read_metrics(tmp_path / "real")) < 40

        for words in (
            ["create", "fed"],
            *(["request", n] for n in files),
            *(["admit", "fed", f"{n}.csr"] for n in files),
        ):
            assert CliRunner().invoke(app, ["federation", *words]).exit_code == 0
        config = simulated.folder / "config.toml"
        coordinator = start("serve", config, "--federation", "fed", "--listen", address, "--out", "real")
        sites = {name: join(name) for name in files}
        after(3)
        sites["graz"].kill()
        sites["graz"] = join("graz")
        after(12)
        coordinator.kill()
        coordinator.wait()
        coordinator = start("resume", "real")
        assert [process.wait(240) for process in (coordinator, *sites.values())] == [0] * 5
    lines = read_metrics(tmp_path / "real")
    assert [(line["round"], line["clients"]) for line in lines] == [(n, [0, 1, 2, 3]) for n in range(1, 41)]
    models = [tmp_path / "real/model.safetensors", *tmp_path.glob("runs/*/model.safetensors")]
    assert [model.read_bytes() for model in models] == [model_bytes(simulated)] * 5
    assert json.loads((tmp_path / "real/summary.json").read_text())["test_accuracy"] == simulated.test_accuracy
    assert (tmp_path / "graz.key").stat().st_mode & 0o777 == 0o600


def test_a_site_that_misses_a_question_is_asked_no_other_and_still_gets_the_model(
    network, data, monkeypatch, unguarded, miss_deadline
):
    made, heard = network("012"), Heard()
    monkeypatch.setattr("fedco.sites.coordinator.GRACE", 60)
    second = lambda task: task.kind == "question" and task.values["number"] == 2  # noqa: E731
    hold(monkeypatch, "0", second, lambda: any("begin again" in note for note in heard.notes), miss_deadline)
    real, sites = made.run(by_owner(data), progress=heard, **SETTINGS | {"method": "polish", "rounds": 2})
    assert (sites["0"].folder / "sent.jsonl").read_text().count('"question"') == 2
    assert sum("begin again" in note for note in heard.notes) == 1 and model_bytes(sites["0"]) == model_bytes(real)
