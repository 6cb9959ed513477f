import numpy as np
import pytest
from data_files import PREPROCESSING, encode_image, make_texture
from hypothesis import given, settings
from hypothesis import strategies as st

from lookthem.data import (
    ImageSet,
    Preprocessing,
    decode_image,
    duplicates,
    open_dataset,
)
from lookthem.data.imageset import split_validation


def build_image_set(images, labels):
    pixels = np.stack([decode_image(image, Preprocessing(32, 32)) for image in images])
    return ImageSet(pixels, np.array(labels), ("a", "b", "c"), [*map(str, range(len(labels)))])


def make_copies(seed):
    image = make_texture(seed, 96)
    resaved = [encode_image(image, "JPEG", quality=quality) for quality in (90, 50)]
    return [image, *resaved, image.resize((200, 150)), image.resize((24, 24))]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 5), max_size=200), st.floats(0, 0.99), st.integers())
def test_hold_out_is_a_seeded_stratified_partition(labels, fraction, seed):
    labels = np.array(labels, np.int64)
    training, validation = split_validation(labels, fraction, seed)
    assert sorted([*training, *validation]) == list(range(len(labels)))
    assert set(labels[training]) == set(labels)
    assert np.array_equal(validation, split_validation(labels, fraction, seed)[1])
    counts, held_out = (
        np.bincount(labels, minlength=6),
        np.bincount(labels[validation], minlength=6),
    )
    assert (np.abs(held_out - fraction * counts) <= 1).all()
    assert ((held_out > 0) == ((counts > 1) & (fraction > 0))).all()


def test_subsets_stay_aligned():
    digits = open_dataset().train.load(PREPROCESSING)
    training, validation = digits.split_validation(0.1, seed=0)
    inner = training.split_validation(0.1, seed=0)[1]
    rows = [int(name.rpartition("#")[2]) for name in inner.names]
    assert np.array_equal(inner.images[:], digits.images[rows])
    assert np.array_equal(inner.labels, digits.labels[rows])
    assert not set(inner.names) & set(validation.names)
    assert validation.fingerprint != digits.split_validation(0.1, seed=1)[1].fingerprint


def test_copies_of_an_image_are_held_out_together():
    originals = np.arange(40, dtype=np.uint8).reshape(40, 1, 1, 1)
    images, labels = np.concatenate([originals] * 3), np.tile(np.arange(40) % 2, 3)
    training, validation = ImageSet(images, labels, ("a", "b"), [""] * 120).split_validation(
        0.25, seed=0
    )
    assert (len(training), len(validation)) == (90, 30)
    assert not set(training.images[:].flat) & set(validation.images[:].flat)


@pytest.mark.parametrize("original_count", [4, 60])
def test_near_duplicates_stay_on_one_side_under_any_labels(original_count):
    images = [image for seed in range(original_count) for image in make_copies(seed)]
    training, validation = build_image_set(images, np.arange(len(images)) % 2).split_validation(
        0.2, 0
    )
    originals = [{int(name) // 5 for name in part.names} for part in (training, validation)]
    assert originals[0].isdisjoint(originals[1])
    assert len(originals[1]) == max(2, original_count // 5)


def test_exact_only_separates_near_duplicates():
    images = build_image_set([image for seed in range(10) for image in make_copies(seed)], [0] * 50)
    _, validation = images.split_validation(0.2, 3, exact_only=True)
    assert [*map(int, validation.names)] == split_validation(images.labels, 0.2, 3)[1].tolist()


@pytest.mark.parametrize("seed", range(4))
def test_a_class_that_only_duplicates_another_stays_in_training(seed):
    images = build_image_set([make_texture(index) for index in (0, 1, 0)], [0, 0, 1])
    assert set(images.split_validation(0.5, seed)[0].labels) == {0, 1}


def test_a_huge_group_is_not_held_out():
    images = build_image_set([make_texture(max(index, 56)) for index in range(60)], [0] * 60)
    assert {len(images.split_validation(0.1, seed)[1]) for seed in range(10)} == {1}


def test_duplicates_of_reference_images_are_found():
    reference = build_image_set([make_texture(seed, 96) for seed in range(50)], [0] * 50)
    images = build_image_set([image for seed in (3, 70) for image in make_copies(seed)], [1] * 10)
    assert images.find_duplicates(reference.signatures).tolist() == [True] * 5 + [False] * 5


def test_distinct_digits_are_not_duplicates():
    digits = open_dataset().train.load(Preprocessing(28, 28, 1))
    assert np.array_equal(duplicates.group_duplicates(digits.signatures), np.arange(5000))


def test_frames_of_a_fixed_camera_are_not_duplicates():
    images = np.tile(np.asarray(make_texture(0)) // 2, (100, 1, 1, 1))
    for index, image in enumerate(images):
        row, column = 3 * (index // 10), 3 * (index % 10)
        image[row : row + 2, column : column + 2] += 30
    assert len(set(duplicates.group_duplicates(duplicates.compute_signatures(images)))) == 100


def test_the_number_of_comparisons_is_linear(monkeypatch):
    counts, compare = [], duplicates._compare_signatures
    monkeypatch.setattr(
        duplicates, "_compare_signatures", lambda *a: counts.append(len(a[0])) or compare(*a)
    )
    rng = np.random.default_rng(0)
    originals = rng.integers(0, 250, (100, duplicates.SIGNATURE_SIZE), np.uint8)
    signatures = originals.repeat(20, axis=0) + rng.integers(
        0, 2, (2000, originals.shape[1]), np.uint8
    )
    assert np.array_equal(duplicates.group_duplicates(signatures), np.arange(2000) // 20 * 20)
    assert sum(counts) <= 36 * len(signatures)


def test_the_signature_definition_is_stable():
    image = np.zeros((1, 24, 24, 3), np.uint8)
    image[:, :, 12:] = 200, 100, 0
    row = [0] * 5 + [15, 104] + [119] * 5  # The luma of (200, 100, 0) is 118.5.
    signature = duplicates.compute_signatures(image)[0].astype(int)
    assert np.abs(signature - (row * 12 + [127, 129, 63, 185] * 2)).max() <= 1
