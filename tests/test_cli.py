"""The command line, and the one configuration behind flags, TOML and Python."""

import os
import pty
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from support import METHODS, model_bytes
from typer.testing import CliRunner

import fedco
from fedco.cli.main import app

MODELS = """
from torch import nn
from neighbour import WIDTH

def good(classes):
    return nn.Linear(WIDTH, classes)

def narrow(classes):
    return nn.Linear(WIDTH, 2)

def misfit(classes):
    return nn.Linear(5, classes)

def nothing(classes):
    pass

def broken(classes):
    return 1 / 0
"""


@pytest.fixture
def cli(tmp_path, monkeypatch, vectors):
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", **vectors)
    Path("models.py").write_text(MODELS)
    Path("neighbour.py").write_text("WIDTH = 6")
    return lambda line: CliRunner().invoke(app, line.split(), catch_exceptions=False)


def test_flags_toml_and_python_describe_the_same_run(cli, train):
    Path("run.toml").write_text(
        '\ufeffdata = "data.npz"\r\nBatch-Size = 16\nrounds = 9\npartition = "IID"\n[lasa]\ntemperature = 2\n'
    )
    shared = "--model models.py:good --rounds 2 --epochs 1 --workers 1 --device cpu --set engine.threads=1"
    flags = cli(f"run --data data.npz --batch-size 16 --partition iid --set lasa.temperature=2 {shared} --out flags")
    assert cli(f"run run.toml {shared} --out toml").exit_code == flags.exit_code == 0
    python = train(data="data.npz", batch_size=16, partition="iid", lasa={"temperature": 2}, model="models.py:good")
    for folder in ("flags", "toml"):
        assert fedco.Result.read(Path(folder)).config == python.config
        assert model_bytes(fedco.Result.read(Path(folder))) == model_bytes(python)
    assert "Round 2/2" in flags.stderr and "\x1b" not in flags.stderr
    assert f"{python.test_accuracy:.2%}" in flags.stdout
    assert "Round 3/3" in cli("resume flags --rounds 3").stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--method fedavgg", "Did you mean 'fedavg'?"),
        ("--method lasa+", "Unknown method ''"),
        ("--model mobilenet", "Did you mean 'mobilenetv2'?"),
        ("--data cifar-10x", "cifar10"),
        ("--partition dirichelt", "Did you mean 'dirichlet'?"),
        ("--set lasa.temprature=1", "Did you mean 'lasa.temperature'?"),
        ("--set fast=false", "Did you mean 'engine.fast'?"),
        ("--set epocs=1", "Did you mean 'epochs'?"),
        ("--set engine=1", "is a section"),
        ("--set lasa=1", "lasa."),
        ("--set lr", "KEY=VALUE"),
        ("--set out=x", "no setting"),
        ("--set model=3", "model cannot be 3"),
        ("--set method=3", "method cannot be 3"),
        ("--set rounds=true", "rounds cannot be True"),
        ("--rounds 0", "rounds cannot be"),
        ("--rounds ten", "rounds cannot be 'ten'"),
        ("--lr nan", "lr cannot be"),
        ("--per-round 11", "only 10 clients"),
        ("--clients 1000", "too few"),
        ("--augment crop-flip", "augment"),
        ("--model cnn", "takes images"),
        ("--model absent.py:good", "no file"),
        ("--model models.py", "models.py:NAME"),
        ("--model models.py:god", "Did you mean 'good'?"),
        ("--model models.py:narrow", "4 classes need"),
        ("--model models.py:misfit", "fails on a batch of shape 4×6"),
        ("--model models.py:nothing", "returned NoneType"),
        ("--model models.py:broken", "models.py, line 18"),
        ("--method models.py:good", "subclass of fedco.methods.Part"),
        ("--method scaffold --optimizer adamw", "--optimizer sgd"),
        ("absent.toml", "Cannot read"),
        ("models.py", "not valid TOML"),
        ("--out data.npz", "is a file"),
    ],
)
def test_a_mistake_exits_with_2_and_names_its_cause(cli, flags, message):
    result = cli(f"run --data data.npz --workers 1 {flags}")
    assert result.exit_code == 2
    assert message in result.stderr
    assert len(result.stderr.splitlines()) <= 4
    assert not Path("runs").exists()


def test_resuming_what_is_no_run(cli):
    result = cli("resume .")
    assert (result.exit_code, "no run folder" in result.stderr) == (2, True)


def test_methods_lists_every_name_and_shows_equations(cli):
    listed = {line.split(" ")[0] for line in cli("methods").stdout.splitlines()}
    assert listed >= set(METHODS)
    assert "(μ/2) ‖y − x‖²" in cli("methods fedprox").stdout


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "fedco", "--help"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "numpy", "numba", "pydantic", "pyarrow", "matplotlib", "scipy"}


def test_a_terminal_gets_a_bar_with_the_time_left():
    program = """
import time
from fedco.display import Display
with Display() as display:
    display.begin("Training", 100)
    for _ in range(4):
        display.advance(1)
        time.sleep(0.3)
    display.note("[red]a\\x07")
"""
    ours, theirs = pty.openpty()
    env = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen([sys.executable, "-c", program], stderr=theirs, env=env):
        os.close(theirs)
        shown = b""
        with suppress(OSError):
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    assert all(piece in shown.decode() for piece in ("Training", "━", " left", "[red]a\\x07"))
