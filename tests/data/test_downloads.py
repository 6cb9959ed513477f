import gzip
import hashlib
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import pytest
from data_files import encode_cifar_batch, encode_idx, encode_tar, write_images, write_tiny_imagenet

from lookthem.data import open_dataset
from lookthem.data.sources import downloads
from lookthem.utils.errors import LookThemError


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Stand in for every mirror, with small files color_layer the published names."""
    zipped = shutil.make_archive(
        tmp_path / "zip", "zip", write_tiny_imagenet(tmp_path / "z/t").parent
    )
    batch = encode_cifar_batch(np.zeros((2, 32, 32, 3)), [0, 1])
    files = {
        "cifar-10-binary.tar.gz": gzip.compress(encode_tar({"c/test_batch.bin": batch})),
        "tiny-imagenet-200.zip": (tmp_path / zipped).read_bytes(),
    }
    for name in downloads.DOWNLOADS["mnist"].checksums:
        files[name] = gzip.compress(encode_idx(np.zeros((2, 3, 3) if "images" in name else 2)))
    requests, finished = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            _, behavior, name = self.path.split("/")
            requests.append(behavior)
            if behavior == "silent":
                finished.wait()
                return
            self.send_response(404 if behavior == "missing" else 200)
            self.send_header("Content-Length", str(len(files[name])))
            self.end_headers()
            bodies = {"wrong": files[name][::-1], "cut": files[name][:9]}
            self.wfile.write(bodies.get(behavior, files[name]))

        def log_message(self, *args):
            pass

    def use_mirrors(*behaviors):
        mirrors = tuple(f"http://127.0.0.1:{httpd.server_port}/{b}/" for b in behaviors)
        for name, download in downloads.DOWNLOADS.items():
            sums = {f: f"md5:{hashlib.md5(files[f]).hexdigest()}" for f in download.checksums}
            monkeypatch.setitem(downloads.DOWNLOADS, name, downloads.Download(mirrors, sums))

    monkeypatch.setenv("LOOKTHEM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.chdir(tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        use_mirrors("good")
        yield SimpleNamespace(use_mirrors=use_mirrors, requests=requests)
        finished.set()
        httpd.shutdown()


@pytest.mark.parametrize(("name", "files"), [("mnist", 4), ("cifar10", 1), ("tiny-imagenet", 1)])
def test_a_name_is_downloaded_once_under_concurrent_calls(server, name, files):
    with ThreadPoolExecutor(3) as pool:
        assert [len(data.test) for data in pool.map(open_dataset, [name] * 3)] == [2] * 3
    assert len(open_dataset(name.upper()).test) == 2
    assert len(server.requests) == files


@pytest.mark.parametrize(
    ("failure", "message"),
    [("missing", "404"), ("wrong", "checksum"), ("cut", "no complete"), ("silent", "Timeout")],
)
def test_a_failing_mirror(server, monkeypatch, failure, message):
    monkeypatch.setattr(downloads, "TIMEOUT_SECONDS", 1 if failure == "silent" else 30)
    server.use_mirrors(failure)
    with pytest.raises(LookThemError, match=f"/{failure}/cifar-10-binary.tar.gz: .*{message}"):
        open_dataset("cifar10")
    server.use_mirrors(failure, "good")
    assert len(open_dataset("cifar10").test) == 2


def test_a_local_data_set_takes_precedence_over_the_name(server, tmp_path):
    write_images(tmp_path / "mnist", {"a/1.png": 1, "b/2.png": 2})
    assert open_dataset("mnist").classes == ("a", "b")
    assert not server.requests


def test_a_model_directory_does_not_hide_the_name(server, tmp_path):
    (tmp_path / "mnist").mkdir()
    (tmp_path / "mnist/config.json").write_text("{}")
    assert len(open_dataset("mnist").train) == 2
