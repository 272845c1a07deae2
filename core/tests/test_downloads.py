"""`fetch` and the datasets, against a server on loopback."""

import gzip
import hashlib
import http.server
import io
import struct
import tarfile
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from loomgrad import Context, Tensor, fetch
from loomgrad.extend import FileFormatError
from loomgrad.nn import datasets


@pytest.fixture
def site(tmp_path, monkeypatch):
    files, requests = {}, []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.headers)
            if (data := files.get(self.path[1:])) is None:
                self.send_error(404)
                return
            self.send_response(200)
            self.send_header("Content-Length", str(len(data) + 9 * ("cut" in self.path)))
            self.end_headers()
            self.wfile.write(data)

        def log_message(self, *args):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server, Context(CACHE_DIR=tmp_path):
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}/"
        yield SimpleNamespace(url=url, files=files, requests=requests)
        server.shutdown()


def packed(files):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return data.getvalue()


def test_a_download_is_cached(site):
    site.files["a"] = b"one"
    assert fetch(site.url + "a", headers={"X-Key": "k"}).read_bytes() == b"one"
    site.files["a"] = b"two"
    assert Tensor.from_url(site.url + "a").tolist() == list(b"one")
    assert [each["X-Key"] for each in site.requests] == ["k"]
    assert fetch(site.url + "a", allow_caching=False).read_bytes() == b"two"


def test_names_and_local_paths(site, tmp_path):
    site.files["a"] = gzip.compress(b"plain")
    assert fetch(site.url + "a", "n", "sub") == tmp_path / "downloads" / "sub" / "n"
    assert fetch(site.url + "a", path := tmp_path / "here") == fetch(str(path)) == path
    assert fetch(site.url + "a", gunzip=True).read_bytes() == b"plain"
    assert fetch(path, gunzip=True).read_bytes() == b"plain"


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("absent", {}, "404"),
        ("cut", {}, "ended after 4 of 13"),
        ("whole", {"sha256": "00"}, "SHA-256"),
        ("whole", {"gunzip": True}, "gzip"),
    ],
)
def test_a_failed_download_is_named_and_not_cached(site, tmp_path, name, options, message):
    site.files.update(cut=b"data", whole=b"data")
    with pytest.raises((OSError, FileFormatError), match=f"{name}.*{message}"):
        fetch(site.url + name, **options)
    assert not list((tmp_path / "downloads").iterdir())


def test_a_digest_replaces_a_stale_copy(site):
    site.files["a"] = b"old"
    fetch(site.url + "a")
    site.files["a"] = b"new"
    assert fetch(site.url + "a", sha256=hashlib.sha256(b"new").hexdigest()).read_bytes() == b"new"


def test_extracting_stays_inside_its_folder(site, tmp_path):
    site.files.update(good=packed({"in/a": b"1"}), bad=packed({"../../outside": b"1"}))
    assert (fetch(site.url + "good", extract=True) / "in" / "a").read_bytes() == b"1"
    with pytest.raises(FileFormatError, match="cannot unpack"):
        fetch(site.url + "bad", extract=True)
    assert not list(tmp_path.rglob("outside"))


@pytest.mark.parametrize("fashion", [False, True])
def test_mnist(site, monkeypatch, fashion):
    monkeypatch.setattr(datasets, "MNIST_URL", f"{site.url}False/")
    monkeypatch.setattr(datasets, "FASHION_MNIST_URL", f"{site.url}True/")
    want = []
    for split, count in (("train", 5), ("t10k", 2)):
        for name, shape in (("images-idx3", (count, 28, 28)), ("labels-idx1", (count,))):
            array = np.random.default_rng(count).integers(0, 255, shape, np.uint8)
            header = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *shape)
            site.files[f"{fashion}/{split}-{name}-ubyte.gz"] = gzip.compress(
                header + array.tobytes()
            )
            want.append(array[:, None] if array.ndim > 1 else array)
    for got, array in zip(datasets.mnist(fashion=fashion), want, strict=True):
        assert_array_equal(got.numpy(), array, strict=True)
    site.files[f"{not fashion}/train-images-idx3-ubyte.gz"] = gzip.compress(b"<html>")
    with pytest.raises(FileFormatError, match="IDX"):
        datasets.mnist(fashion=not fashion)


def test_cifar(site, monkeypatch):
    monkeypatch.setattr(datasets, "CIFAR_URL", site.url + "cifar")
    rows = np.random.default_rng(0).integers(0, 255, (6, 2, 3073), np.uint8)
    names = [f"data_batch_{n}" for n in range(1, 6)] + ["test_batch"]
    site.files["cifar"] = packed(
        {f"cifar-10-batches-bin/{name}.bin": rows[at].tobytes() for at, name in enumerate(names)}
    )
    images, labels, test_images, test_labels = datasets.cifar("CPU:1")
    assert (images.device, test_images.shape) == ("CPU:1", (2, 3, 32, 32))
    assert_array_equal(images.numpy(), rows[:5, :, 1:].reshape(10, 3, 32, 32))
    assert labels.tolist() + test_labels.tolist() == rows[..., 0].ravel().tolist()
