import errno
import math
import os
import shutil
import signal
import subprocess
import sys
import time
from itertools import count, islice

import psutil
import pytest
from data_files import (
    PREPROCESSING,
    encode_image,
    load_contents,
    make_photo,
    write_grey_image,
    write_images,
)

from lookthem.data import Preprocessing, decode_batches, open_dataset, parallel
from lookthem.data.decoding import decode_with_statistics
from lookthem.utils.errors import LookThemError
from lookthem.utils.files import get_cache_directory

EXPECTED = [(i, "ab"[i % 2]) for i in range(20)]


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("LOOKTHEM_CACHE", str(tmp_path / "cache"))
    return write_images(tmp_path / "data", {f"{label}/{i:02}.png": i for i, label in EXPECTED})


@pytest.fixture
def decoded_files(monkeypatch):
    """The files that have been decoded."""
    files, decode_with_statistics = [], parallel.decode_with_statistics
    monkeypatch.setattr(
        parallel,
        "decode_with_statistics",
        lambda f, s: files.append(f) or decode_with_statistics(f, s),
    )
    return files


def load_training_contents(root):
    return load_contents(open_dataset(root).train)


def get_cache_file(name):
    (file,) = get_cache_directory().glob(f"decoded/*/{name}")
    return file


def prepare_script(root, body):
    """Start a user's script that has no `__main__` guard."""
    path = root.parent / "script.py"
    path.write_text(
        "import os, signal, sys, time\nfrom lookthem.data import *\n"
        "from lookthem.data import cache, parallel\nimport joblib\njoblib.cpu_count = lambda: 2\n"
        f"split = open_dataset({str(root)!r}).train\nsize = Preprocessing(4, 4)\n{body}"
    )
    return lambda: subprocess.Popen(
        [sys.executable, path], cwd=root, stdout=subprocess.PIPE, text=True
    )


def test_damaged_rows_are_decoded_again(root, decoded_files):
    load_training_contents(root)
    with get_cache_file("pixels").open("r+b") as file:
        file.seek(5 * math.prod(PREPROCESSING.shape))
        file.write(b"\xff" * 2 * math.prod(PREPROCESSING.shape))
    assert load_training_contents(root) == load_training_contents(root) == EXPECTED
    assert len(decoded_files) == 22


def test_a_damaged_row_that_cannot_be_decoded_again_is_skipped(root, monkeypatch):
    load_training_contents(root)
    get_cache_file("pixels").write_bytes(b"\xff" + get_cache_file("pixels").read_bytes()[1:])
    monkeypatch.setattr(
        parallel, "decode_with_statistics", lambda _, shape: decode_with_statistics(b"", shape)
    )
    assert load_training_contents(root) == EXPECTED[1:]


def test_only_new_and_changed_files_are_decoded(root, decoded_files):
    assert load_training_contents(root) == load_training_contents(root) == EXPECTED
    assert len(decoded_files) == 20
    changed = root / "a/00.png"
    before = changed.stat()
    time.sleep(0.02)  # A tick of the file system's clock.
    changed.write_bytes((root / "a/02.png").read_bytes().ljust(before.st_size, b"\0"))
    os.utime(changed, ns=(before.st_atime_ns, before.st_mtime_ns))
    write_grey_image(root / "b/new.png", 50)
    (root / "b/01.png").unlink()
    assert load_training_contents(root) == [(2, "a"), *EXPECTED[2:], (50, "b")]
    assert len(decoded_files) == 22


def test_the_fingerprint_depends_only_on_content(root):
    def compute_fingerprint(directory):
        return open_dataset(directory).train.load(PREPROCESSING).fingerprint

    copy = shutil.copytree(root, root.parent / "copy")
    assert compute_fingerprint(copy) == compute_fingerprint(root)
    (copy / "a/18.png").rename(copy / "b/00.png")  # The same order, with another label.
    write_grey_image(root / "a/00.png", 77)
    assert len({compute_fingerprint(root), compute_fingerprint(copy)}) == 2
    (copy / "b/00.png").rename(copy / "a/18.png")
    assert compute_fingerprint(copy) != compute_fingerprint(root)


@pytest.mark.parametrize("name", ["pixels", "index"])
@pytest.mark.parametrize("change", [-1, -100, 7, None])
def test_a_truncated_or_missing_cache_file_is_repaired(root, name, change):
    load_training_contents(root)
    file = get_cache_file(name)
    file.unlink() if change is None else os.truncate(file, file.stat().st_size + change)
    assert load_training_contents(root) == EXPECTED


def test_the_cache_stays_bounded_and_open_sets_stay_valid(root):
    first = open_dataset(root).train.load(PREPROCESSING)
    pixels = first.images[:]
    for shift in range(1, 6):
        write_images(root, {f"{label}/{i:02}.png": i + shift for i, label in EXPECTED})
        assert load_training_contents(root) == [(i + shift, label) for i, label in EXPECTED]
    assert get_cache_file("pixels").stat().st_size <= 2 * pixels.nbytes
    assert (first.images[:] == pixels).all()


def test_a_killed_run_keeps_what_it_had_decoded(root, decoded_files):
    body = """
cache._COMMIT_INTERVAL_SECONDS, digest, calls = -1, cache.compute_digest, []
def digest_or_kill(part):
    calls.append(part)
    if len(calls) == 12:
        os.kill(os.getpid(), signal.SIGKILL)
    return digest(part)
cache.compute_digest = digest_or_kill
split.load(size)
"""
    with prepare_script(root, body)() as process:
        assert process.wait() == -signal.SIGKILL
    assert load_training_contents(root) == EXPECTED
    assert len(decoded_files) == 10


def test_a_full_disk_raises_and_leaves_the_cache_valid(root, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raise_disk_full)
        with pytest.raises(LookThemError, match=r"No space left.*LOOKTHEM_CACHE"):
            load_training_contents(root)
    assert load_training_contents(root) == EXPECTED


def test_one_of_several_processes_decodes(root):
    start = prepare_script(
        root,
        """
decode, calls = parallel.decode_with_statistics, []
parallel.decode_with_statistics = lambda *args: calls.append(time.sleep(0.05)) or decode(*args)
print(split.load(size).fingerprint, len(calls))
""",
    )
    outputs = [process.communicate()[0].split() for process in [start() for _ in range(3)]]
    assert len({fingerprint for fingerprint, _ in outputs}) == 1
    assert sorted(calls for _, calls in outputs) == ["0", "0", "20"]


def test_worker_processes_do_not_run_the_users_script_again(root):
    (root / "a/broken.png").touch()
    body = """
print("started", flush=True)
parallel.MIN_IMAGES_FOR_PROCESSES = 0
parallel.decode_with_statistics = None  # Only a worker can decode.
print(sorted(split.load(size).images[:][:, 0, 0, 0].tolist()), "torch" in sys.modules)
"""
    assert prepare_script(root, body)().communicate()[0] == f"started\n{list(range(20))} False\n"


def test_worker_processes_import_nothing_from_the_data(root):
    for module in ("joblib", "multiprocessing", "numpy", "random", "signal"):
        (root / f"{module}.py").write_text("open('ran', 'w')")
    body = """
parallel.MIN_IMAGES_FOR_PROCESSES = 0
print(len(split.load(size)), os.getenv("PYTHONSAFEPATH"))
"""
    assert prepare_script(root, body)().communicate()[0] == "20 None\n"
    assert not (root / "ran").exists()


def test_workers_exit_with_a_killed_parent(root):
    body = """
parallel.MIN_IMAGES_FOR_PROCESSES = 0
batches = decode_batches(split.names * 100, size, 4)
print(len(next(batches)[0]), flush=True)
time.sleep(60)
"""
    with prepare_script(root, body)() as process:
        assert process.stdout.readline() == "4\n"
        workers = psutil.Process(process.pid).children()
        process.kill()
        assert workers
        process.communicate(timeout=30)  # They hold the pipe open for as long as they live.


def test_streaming_keeps_order_across_the_switch_to_processes(root, monkeypatch):
    monkeypatch.setattr(parallel, "MIN_IMAGES_FOR_PROCESSES", 30)
    files = [root / f"{label}/{i:02}.png" for i, label in EXPECTED] + [root / "missing.png"]
    errors = []
    batches = list(decode_batches(iter(files * 5), PREPROCESSING, 7, errors.append))
    assert [file for names, _ in batches for file in names] == files[:20] * 5
    assert [level for _, pixels in batches for level in pixels[:, 0, 0, 0]] == [*range(20)] * 5
    assert [error.name for error in errors] == [str(files[20])] * 5


def test_streaming_has_bounded_read_ahead():
    counter, data = count(), encode_image(make_photo())
    infinite_stream = (data for _ in counter)
    assert len(list(islice(decode_batches(infinite_stream, Preprocessing(512, 512), 4), 3))) == 3
    assert next(counter) < 600
