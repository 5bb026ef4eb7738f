"""Faults at every step of storing a run, and what resuming refuses."""

import errno
import os
import shutil
from contextlib import suppress
from itertools import count

import numpy as np
import pytest
from support import model_bytes, normed, untimed

import fedco
from fedco.events import Listener

QUIET = {"progress": False, "report": False}


@pytest.fixture
def common(vectors, tmp_path):
    np.savez(tmp_path / "data.npz", **vectors)
    return {"data": tmp_path / "data.npz", "method": "scaffold+fedavgm", "clients": 3, "per_round": 2, "rounds": 3}


def test_a_full_disk_at_any_write_loses_nothing(train, common, tmp_path, monkeypatch):
    expected, sync = train(**common), os.fsync
    for allowed in count():
        calls, folder = count(), tmp_path / f"full{allowed}"

        def failing(descriptor, calls=calls, allowed=allowed):
            if next(calls) >= allowed:
                raise OSError(errno.ENOSPC, "No space left on device")
            sync(descriptor)

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", failing)
            try:
                train(**common, out=folder)
                break
            except fedco.RunError as error:
                assert "No space left" in str(error)
        result = fedco.resume(folder, **QUIET) if (folder / "config.toml").exists() else train(**common, out=folder)
        assert model_bytes(result) == model_bytes(expected)
        assert untimed(result) == untimed(expected)
    assert allowed > 25


def test_more_rounds_after_a_torn_line_in_a_moved_folder(train, common, tmp_path):
    folder = shutil.move(train(**common | {"rounds": 2}).folder, tmp_path / "moved")
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"round": 3, "seco')
    result, expected = fedco.resume(folder, rounds=3, **QUIET), train(**common)
    assert model_bytes(result) == model_bytes(expected)
    assert untimed(result) == untimed(expected)
    assert result.summary["rounds"] == result.config["rounds"] == 3


def test_a_checkpoint_writes_only_the_clients_that_trained(train, common):
    folder = train(**common | {"clients": 12, "rounds": 6}).folder
    before = {path: path.stat().st_mtime_ns for path in folder.glob("client-state/*/*")}
    fedco.resume(folder, rounds=7, **QUIET)
    after = {path: path.stat().st_mtime_ns for path in folder.glob("client-state/*/*")}
    assert len([path for path in after if after[path] != before.get(path)]) == 2
    assert 2 < len(after) == len({path.parent for path in after})


def test_what_a_run_began_with_must_not_change(train, common, vectors):
    folder = train(**common).folder
    config = (folder / "config.toml").read_text()

    def refused(message, **settings):
        files = {path: path.read_bytes() for path in folder.glob("*.*")}
        with pytest.raises(fedco.UserError, match=message):
            fedco.resume(folder, **{"rounds": 4} | settings, **QUIET)
        assert {path: path.read_bytes() for path in folder.glob("*.*")} == files

    refused("cannot change its lr", lr=0.1)
    refused("cannot end at 2", rounds=2)
    refused("not the data", data=vectors | {"x_train": vectors["x_train"] + 1})
    refused("does not have the tensors", model=normed)
    for old, new in [("lr = 0.01", "lr = 0.02"), ("beta = 0.9", "beta = 0.5")]:
        (folder / "config.toml").write_text(config.replace(old, new))
        refused(f"began with .*{old}, and now has")
    (folder / "config.toml").write_text(config)
    (folder / "checkpoint.safetensors").write_bytes(b"not a checkpoint")
    refused("damaged")
    (folder / "checkpoint.safetensors").unlink()
    refused("lost its checkpoint")


def test_python_objects_must_be_passed_again(train, vectors):
    with pytest.raises(fedco.UserError, match="data was a Python object"):
        fedco.resume(train(data=vectors).folder, rounds=3, **QUIET)


def test_a_folder_in_use_is_locked(train, common, tmp_path):
    class Intruder(Listener):
        def round(self, metrics, rounds):
            with pytest.raises(fedco.UserError, match="Another process"):
                fedco.resume(tmp_path / "busy", **QUIET)
            raise KeyboardInterrupt

    with suppress(KeyboardInterrupt):
        train(**common, out=tmp_path / "busy", progress=Intruder())
    assert len(fedco.Result.read(tmp_path / "busy").metrics) == 1


def test_tensor_files_are_as_readable_as_the_others_and_leave_nothing_behind(train, common):
    folder = train(**common | {"rounds": 1}).folder
    (folder / ".checkpoint.safetensors.partial").mkdir()
    (folder / ".checkpoint.safetensors.partial" / ".tmpKILLED").touch()
    fedco.resume(folder, rounds=2, **QUIET)
    assert len({file.stat().st_mode for file in [folder / "config.toml", *folder.rglob("*.safetensors")]}) == 1
    assert not list(folder.rglob("*.partial"))
