import gzip
import pickle
import tracemalloc
from contextlib import contextmanager, suppress

import numpy as np
import pytest
from data_files import (
    PREPROCESSING,
    encode_cifar_batch,
    encode_idx,
    encode_tar,
    write_tiny_imagenet,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from lookthem.data import Preprocessing, decode_image, open_dataset
from lookthem.utils.errors import LookThemError

RNG = np.random.default_rng(0)
DIGITS, COLOR_IMAGES = (
    RNG.integers(0, 256, (3, 5, 4), np.uint8),
    RNG.integers(0, 256, (3, 32, 32, 3)),
)
LABELS = np.array([9, 0, 9])
IMAGES_FILE, LABELS_FILE = "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"
BATCH = encode_cifar_batch(COLOR_IMAGES, LABELS)
ARCHIVE = encode_tar({"cifar-10-batches-bin/test_batch.bin": BATCH})


@contextmanager
def assert_memory_below(megabytes):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < megabytes * 2**20
    finally:
        tracemalloc.stop()


def write_idx_files(directory, images):
    (directory / IMAGES_FILE).write_bytes(images)
    (directory / LABELS_FILE).write_bytes(encode_idx(LABELS))
    return directory


def test_the_bundled_digits():
    data = open_dataset()
    assert (data.evaluation.image_size, data.classes) == ((28, 28), tuple("0123456789"))
    train, test = (split.load(Preprocessing(28, 28, 1)) for split in (data.train, data.test))
    assert np.bincount(train.labels).tolist() == [500] * 10
    assert not {x.tobytes() for x in train.images} & {x.tobytes() for x in test.images}


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_idx(tmp_path, compress):
    split = open_dataset(write_idx_files(tmp_path, compress(encode_idx(DIGITS)))).test
    loaded = split.load(Preprocessing(5, 4, 1), list("0123456789"))
    assert np.array_equal(loaded.images[:], DIGITS[..., None])
    assert np.array_equal(loaded.labels, LABELS)
    assert np.array_equal(
        split.load(PREPROCESSING).images[1], decode_image(Image.fromarray(DIGITS[1]), PREPROCESSING)
    )


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not a 3-dimensional"),
        (encode_idx(LABELS), "not a 3-dimensional"),
        (encode_idx(DIGITS)[:-1], "fewer than"),
        (encode_idx(DIGITS) + b"0", "more than"),
        (encode_idx(DIGITS[:2]), "2 images for 3 labels"),
        (encode_idx(DIGITS, (3, 0, 4)), "declares a size"),
        (encode_idx(DIGITS, (3, 2**32 - 1, 2**32 - 1)), "declares a size"),
        (encode_idx(DIGITS, (3, 18_000, 18_000)), "fewer than"),
        (gzip.compress(encode_idx(DIGITS))[:-12], "Cannot read"),
        (gzip.compress(encode_idx(DIGITS))[:-8] + bytes(8), "CRC"),
        (gzip.compress(encode_idx(DIGITS)) + gzip.compress(bytes(2**20)) * 4000, "more than"),
    ],
    ids=range(11),
)
def test_damaged_idx_is_reported(tmp_path, data, message):
    write_idx_files(tmp_path, data)
    with assert_memory_below(16), pytest.raises(LookThemError, match=f"{IMAGES_FILE}") as error:
        open_dataset(tmp_path)
    assert message in str(error.value)


def test_idx_without_labels(tmp_path):
    (tmp_path / IMAGES_FILE).write_bytes(encode_idx(DIGITS))
    with pytest.raises(LookThemError, match="no file of labels"):
        open_dataset(tmp_path)


@pytest.mark.parametrize("form", ["directory", "parent", "archive", "directory of archive"])
def test_cifar(tmp_path, form):
    names = [f"data_batch_{i}.bin" for i in range(1, 6)] + ["test_batch.bin"]
    directory, archive = tmp_path / "cifar-10-batches-bin", tmp_path / "cifar-10-binary.tar.gz"
    if "archive" in form:
        archive.write_bytes(
            gzip.compress(encode_tar({f"{directory.name}/{n}": BATCH for n in names}))
        )
    else:
        directory.mkdir()
        for name in names:
            (directory / name).write_bytes(BATCH)
    data = open_dataset({"directory": directory, "archive": archive}.get(form, tmp_path))
    loaded = data.train.load(Preprocessing(32, 32))
    assert np.array_equal(loaded.images[:], np.tile(COLOR_IMAGES, (5, 1, 1, 1)))
    assert [loaded.classes[i] for i in loaded.labels[:2]] == ["truck", "airplane"]
    assert len(data.test) == 3


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"data_batch_1": pickle.dumps({})}, "pickled"),
        ({"test_batch.bin": BATCH[:-1]}, "test_batch.bin.*record size"),
        ({"test_batch.bin": b""}, "test_batch.bin.*record size"),
        ({"test_batch.bin": b"\x0a" + BATCH[1:]}, "label 10"),
    ],
)
def test_damaged_cifar_is_reported(tmp_path, members, message):
    (tmp_path / "a.tar.gz").write_bytes(gzip.compress(encode_tar(members)))
    for name, data in members.items():
        (tmp_path / name).write_bytes(data)
    for path in (tmp_path, tmp_path / "a.tar.gz"):
        with pytest.raises(LookThemError, match=message):
            open_dataset(path)


def build_mutation_strategy(data, max_offset):
    """`data` with some of its first `max_offset` bytes replaced, and perhaps cut short."""

    def mutate(edits, length):
        result = bytearray(data)
        for position, new in edits:
            result[position : position + len(new)] = new
        return bytes(result[:length])

    edit = st.tuples(st.integers(0, max_offset), st.binary(min_size=1, max_size=4))
    return st.builds(mutate, st.lists(edit, max_size=4), st.none() | st.integers(0, len(data)))


ANNOTATIONS = b"val_0.JPEG\tn00000002\t0\t0\nval_1.JPEG\tn00000001\t0\t0\n"
FUZZED = {
    IMAGES_FILE: build_mutation_strategy(encode_idx(DIGITS), 16)
    | build_mutation_strategy(gzip.compress(encode_idx(DIGITS), mtime=0), 90),
    LABELS_FILE: build_mutation_strategy(encode_idx(LABELS), 11),
    "test_batch.bin": build_mutation_strategy(BATCH, 4),
    "cifar-10-binary.tar.gz": build_mutation_strategy(ARCHIVE, 512).map(gzip.compress),
    "val/val_annotations.txt": build_mutation_strategy(ANNOTATIONS, 50) | st.text().map(str.encode),
    "words.txt": st.binary() | st.text().map(str.encode),
}


@pytest.mark.parametrize("name", FUZZED)
def test_fuzzed_files_load_or_are_refused_within_the_memory_limit(tmp_path, name):
    if name.endswith("ubyte"):
        write_idx_files(tmp_path, encode_idx(DIGITS))
    elif name.endswith(".txt"):
        write_tiny_imagenet(tmp_path)
    open_dataset().test.load(PREPROCESSING)  # Imports do not count against the cap.

    @settings(max_examples=60, derandomize=True, deadline=20_000)
    @given(FUZZED[name])
    def check_example(data):
        (tmp_path / name).write_bytes(data)
        with assert_memory_below(32), suppress(LookThemError):
            loaded = open_dataset(tmp_path).evaluation.load(PREPROCESSING)
            assert len(loaded.images) == len(loaded.names) == len(loaded.labels) > 0

    check_example()


@pytest.mark.parametrize(
    ("text", "message"),
    [("val_0.JPEG\n", "line 1"), ("val_0.JPEG a\n\nval_0.JPEG b\n", "line 3.*second class")],
)
def test_damaged_annotations_are_reported(tmp_path, text, message):
    (write_tiny_imagenet(tmp_path) / "val/val_annotations.txt").write_text(text)
    with pytest.raises(LookThemError, match=f"val_annotations.txt, {message}"):
        open_dataset(tmp_path)


def test_emnist_is_transposed_to_upright(tmp_path):
    stored = DIGITS.transpose(0, 2, 1)
    (tmp_path / "emnist-letters-test-images-idx3-ubyte").write_bytes(encode_idx(stored))
    (tmp_path / "emnist-letters-test-labels-idx1-ubyte").write_bytes(encode_idx(LABELS))
    loaded = open_dataset(tmp_path).test.load(Preprocessing(5, 4, 1))
    assert np.array_equal(loaded.images[:], DIGITS[..., None])
