"""Downloads, from a loopback server that holds small files in the official formats."""

import dataclasses
import gzip
import hashlib
import io
import pickle
import shutil
import struct
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from torchvision import datasets

from fedco.data import named, official, sources
from fedco.errors import UserError

DEBIAN = Path("/usr/share/datasets/fashion-mnist")


@pytest.fixture
def serve(monkeypatch):
    """Point every name at the server, and offer `contents` as the files of one. Gives the served files by path."""
    served = {}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path not in served:
                return self.send_error(404)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(served[self.path])

        def log_message(self, *arguments):
            pass

    def serve(name, *contents):
        files = dict(zip(named.SOURCES[name].checksums, contents, strict=True))
        served.update({f"/{file}": content for file, content in files.items()})
        checksums = {file: hashlib.md5(content).hexdigest() for file, content in files.items()}
        monkeypatch.setitem(named.SOURCES, name, dataclasses.replace(named.SOURCES[name], checksums=checksums))
        return served

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for name, source in named.SOURCES.items():
            address = f"http://127.0.0.1:{server.server_port}/"
            monkeypatch.setitem(named.SOURCES, name, dataclasses.replace(source, address=address))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield serve
        server.shutdown()


def cifar_archive(kind, pickles):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w:gz") as archive:
        for name, value in pickles.items():
            # The real files were written when NumPy's core had no underscore.
            content = pickle.dumps(value, protocol=3).replace(b"numpy._core", b"numpy.core")
            member = tarfile.TarInfo(f"{kind.base_folder}/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return stream.getvalue()


def idx(array):
    return gzip.compress(struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes())


@pytest.fixture
def fashion(arrays):
    return [idx(array[..., 0] if array.ndim > 1 else array.astype(np.uint8)) for array in arrays.values()]


def test_addresses_and_checksums_are_torchvisions():
    def files(name):
        return [(named.SOURCES[name].address + file, md5) for file, md5 in named.SOURCES[name].checksums.items()]

    assert files("cifar10") == [(datasets.CIFAR10.url, datasets.CIFAR10.tgz_md5)]
    assert files("cifar100") == [(datasets.CIFAR100.url, datasets.CIFAR100.tgz_md5)]
    kind = datasets.FashionMNIST
    assert files("fashion-mnist") == [(kind.mirrors[0] + file, md5) for file, md5 in kind.resources]
    assert list(official.FASHION_CLASSES) == kind.classes
    assert set(sources.NAMES) == {"sample", *named.SOURCES}


@pytest.mark.filterwarnings("ignore:numpy.core")
@pytest.mark.parametrize(
    ("name", "kind", "key"), [("cifar10", datasets.CIFAR10, "labels"), ("cifar100", datasets.CIFAR100, "fine_labels")]
)
def test_cifar_is_read_as_torchvision_reads_it(serve, heard, tmp_path, monkeypatch, name, kind, key):
    rng = np.random.default_rng(0)
    pickles = {
        file: {"data": rng.integers(256, size=(3, 3072), dtype=np.uint8), key: rng.permutation(3).tolist()}
        for file, _ in reversed(kind.train_list + kind.test_list)
    }
    archive = cifar_archive(kind, pickles | {kind.meta["filename"]: {kind.meta["key"]: ["c", "a", "b"]}})
    serve(name, archive)
    data = sources.load(name, heard)
    with tarfile.open(fileobj=io.BytesIO(archive)) as opened:
        opened.extractall(tmp_path, filter="data")
    monkeypatch.setattr(datasets.cifar, "check_integrity", lambda *arguments: True)
    for split, oracle in ((data.train, kind(tmp_path)), (data.test, kind(tmp_path, train=False))):
        np.testing.assert_array_equal(split.x, oracle.data)
        assert (split.y.tolist(), list(data.classes)) == (oracle.targets, oracle.classes)


def test_a_cifar_archive_cannot_call_a_function(serve, heard):
    serve("cifar100", cifar_archive(datasets.CIFAR100, {"meta": Path("anything")}))
    with pytest.raises(UserError, match="asks to run pathlib"):
        sources.load("cifar100", heard)


def test_tiny_imagenet_is_tested_on_its_validation_images(serve, heard, arrays, encode, tmp_path):
    files = [encode(image, "JPEG") for image in (arrays["x_train"][0, ..., 0], *arrays["x_train"][1:4])]
    places = ["train/n01/images/n01_0", "train/n02/images/n02_0", "val/images/val_0", "val/images/val_1"]
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for place, content in zip([*places, "test/images/test_0"], [*files, files[0]], strict=True):
            archive.writestr(f"tiny-imagenet-200/{place}.JPEG", content)
        archive.writestr("tiny-imagenet-200/train/n01/n01_boxes.txt", "n01_0.JPEG\t0\t0\t5\t5\n")
        notes = "val_0.JPEG\tn02\t0\t0\t5\t5\nval_1.JPEG\tn01\t0\t0\t5\t5\n"
        archive.writestr("tiny-imagenet-200/val/val_annotations.txt", notes)
    serve("tiny-imagenet", stream.getvalue())
    data = sources.load("tiny-imagenet", heard)
    assert (data.classes, data.train.y.tolist(), data.test.y.tolist()) == (("n01", "n02"), [0, 1], [1, 0])
    expected = [Image.open(io.BytesIO(file)).convert("RGB") for file in files]
    np.testing.assert_array_equal([*data.train.x, *data.test.x], expected)
    zipfile.ZipFile(stream).extractall(tmp_path)
    assert sources.load(tmp_path, heard).fingerprint == data.fingerprint


def test_a_bad_download_is_explained_and_the_next_try_mends_it(serve, heard, arrays, fashion):
    served = serve("fashion-mnist", *fashion)
    last, content = served.popitem()
    with pytest.raises(UserError, match=f"404.*\n.*save it as .*{last}"):
        sources.load("fashion-mnist", heard)
    served[last] = content[:-5]
    with pytest.raises(UserError, match="checksum"):
        sources.load("fashion-mnist", heard)
    served.clear()
    served[last] = content
    data = sources.load("fashion-mnist", heard)
    np.testing.assert_array_equal(data.train.x, arrays["x_train"][..., :1])
    np.testing.assert_array_equal(data.test.y, arrays["y_test"])


def test_a_warm_load_needs_neither_the_server_nor_the_download(serve, heard, fashion, cache_folder):
    served = serve("fashion-mnist", *fashion)
    first = sources.load("fashion-mnist", heard)
    served.clear()
    (cache_folder / "downloads").rename(cache_folder / "gone")
    assert sources.load("Fashion_MNIST", heard).fingerprint == first.fingerprint


@pytest.mark.skipif(not DEBIAN.is_dir(), reason="needs Debian's package dataset-fashion-mnist")
def test_the_sample_is_the_start_of_each_class_of_fashion_mnist(heard):
    sample = sources.load("sample", heard).test
    x, y = (official.idx(gzip.decompress(path.read_bytes())) for path in sorted(DEBIAN.glob("t10k-*")))
    assert sources.load(DEBIAN, heard).classes == official.FASHION_CLASSES
    for label in range(10):
        np.testing.assert_array_equal(sample.x[sample.y == label, ..., 0], x[y == label][:100])


@pytest.mark.parametrize("unpacked", [False, True])
@pytest.mark.parametrize("hundred", [False, True])
def test_cifars_binary_version_opens_by_its_path(heard, tmp_path, hundred, unpacked):
    pixels = np.random.default_rng(0).integers(256, size=(2, 3, 32, 32), dtype=np.uint8)
    records = b"".join(b"\x07" * hundred + bytes([1 - row]) + pixels[row].tobytes() for row in range(2))
    names = ["train", "test"] if hundred else [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]
    folder = tmp_path / "download" / "cifar-bin"
    folder.mkdir(parents=True)
    for name in names:
        (folder / f"{name}.bin").write_bytes(records)
    (folder / ("fine_label_names.txt" if hundred else "batches.meta.txt")).write_text("owl\nant\n\n")
    data = sources.load(
        folder.parent if unpacked else shutil.make_archive(tmp_path / "c", "gztar", folder.parent), heard
    )
    assert (data.classes, data.test.y.tolist(), len(data.train.y)) == (("owl", "ant"), [1, 0], 2 * (len(names) - 1))
    np.testing.assert_array_equal(data.test.x, pixels.transpose(0, 2, 3, 1))


def test_mnist_opens_packed_or_not_and_a_missing_or_cut_file_is_named(heard, tmp_path, arrays, fashion):
    for index, (name, content) in enumerate(zip(named.SOURCES["fashion-mnist"].checksums, fashion, strict=True)):
        path = tmp_path / (name if index % 2 else name.removesuffix(".gz").replace("-idx", ".idx"))
        path.write_bytes(content if index % 2 else gzip.decompress(content))
    data = sources.load(tmp_path, heard)
    assert data.classes == ("0", "1", "2")
    np.testing.assert_array_equal(data.test.x, arrays["x_test"][..., :1])
    path.write_bytes(content[:-9])
    with pytest.raises(UserError, match="is damaged"):
        sources.load(tmp_path, heard)
    path.unlink()
    with pytest.raises(UserError, match="lacks the file t10k-labels"):
        sources.load(tmp_path, heard)
