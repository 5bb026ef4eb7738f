"""Finding a source, and keeping it decoded."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from fedco.data import sources
from fedco.errors import UserError


@pytest.fixture
def path(tmp_path, arrays):
    np.savez(tmp_path / "mine.npz", **arrays)
    return tmp_path / "mine.npz"


def test_locate(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    monkeypatch.setenv("HOME", str(path.parent))
    Path("cifar10").mkdir()
    assert sources.locate("mine.npz") == sources.locate("~/mine.npz") == str(path)
    assert [sources.locate(name) for name in ("CIFAR-10", "FashionMNIST")] == ["cifar10", "fashion-mnist"]
    assert sources.locate("./cifar10") == str(path.parent / "cifar10")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("cifra10", "Did you mean 'cifar10'"),
        ("", "Choose from: sample"),
        ("absent.npz", "no file or folder .*absent.npz"),
        (__file__, "not a kind of file"),
        ("x" * 5000, "too long"),
    ],
)
def test_locate_explains_what_it_cannot_find(text, cause):
    with pytest.raises(UserError, match=cause):
        sources.locate(text)


def test_a_warm_load_maps_the_same_data_and_repeats_its_notes(path, arrays, heard, monkeypatch):
    content = {"x_train": arrays["x_train"], "y_train": arrays["y_train"], "client_train": np.arange(30) % 2}
    np.savez(path, **content)
    sources.load(path, heard)
    monkeypatch.delattr("fedco.data.npz.read")
    warm, direct = sources.load(path, heard), sources.load(content, heard)
    assert heard.notes[0] == heard.notes[1]
    np.testing.assert_array_equal(np.load(warm.train.x.filename), direct.train.x)
    assert not warm.train.x.flags.writeable
    for name, value in vars(direct).items():
        if name in ("train", "test"):
            np.testing.assert_equal(vars(getattr(warm, name)), vars(value))
        else:
            assert getattr(warm, name) == value


def test_a_changed_file_replaces_its_entry_even_with_its_size_and_date_kept(path, arrays, heard, cache_folder):
    before, stat = sources.load(path, heard), path.stat()
    np.savez(path, **arrays | {"x_train": ~arrays["x_train"]})
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    np.testing.assert_array_equal(sources.load(path, heard).train.x, ~arrays["x_train"])
    np.testing.assert_array_equal(before.train.x, arrays["x_train"])
    assert len(list(cache_folder.rglob("train_x.npy"))) == 1


@pytest.mark.parametrize("name", ["train_x.npy", "test_y.npy", "data.json"])
@pytest.mark.parametrize("keep", [0, 0.9])
def test_a_damaged_entry_is_made_again(path, arrays, heard, cache_folder, name, keep):
    sources.load(path, heard)
    file = next(cache_folder.rglob(name))
    size = file.stat().st_size
    os.truncate(file, int(size * keep))
    np.testing.assert_array_equal(sources.load(path, heard).train.x, arrays["x_train"])
    assert file.stat().st_size == size


def test_a_full_disk_leaves_no_entry(path, heard, cache_folder, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(UserError, match=r"No space left on device.\nSet FEDCO_CACHE"):
        sources.load(path, heard)
    assert not list(cache_folder.rglob("*.npy"))


def test_a_cache_that_cannot_be_made_is_explained(path, heard, monkeypatch):
    monkeypatch.setenv("FEDCO_CACHE", str(path))
    with pytest.raises(UserError, match="Set FEDCO_CACHE"):
        sources.load(path, heard)


SLOW_LOAD = """
import sys, time
from fedco.data import npz, sources
from fedco.events import Listener

def slow(path, read=npz.read):
    print("decoded")
    time.sleep(0.3)
    return read(path)

npz.read = slow
print("ready", flush=True)
input()
print(sources.load(sys.argv[1], Listener()).fingerprint)
import fedco.data.named
assert not {"torchvision", "pyarrow", "PIL"} & set(sys.modules)
"""


def test_two_processes_decode_once_and_import_no_decoder(path, arrays, heard):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    children = [subprocess.Popen([sys.executable, "-c", SLOW_LOAD, path], **pipes) for _ in range(2)]
    for child in children:
        child.stdout.readline()
    for child in children:
        print(file=child.stdin, flush=True)
    said = sorted((child.communicate(timeout=60)[0].split() for child in children), key=len)
    fingerprint = sources.load(arrays, heard).fingerprint
    assert said == [[fingerprint], ["decoded", fingerprint]]
    assert [child.returncode for child in children] == [0, 0]
