import os
import unicodedata

import pytest
from data_files import (
    PREPROCESSING,
    load_contents,
    write_grey_image,
    write_images,
    write_tiny_imagenet,
)

from lookthem.data import find_images, open_dataset
from lookthem.utils.errors import LookThemError

PETS = {"cat/1.png": 1, "cat/more/2.PNG": 2, "dog/3.jpg": 3}
PET_CONTENTS = [(1, "cat"), (2, "cat"), (3, "dog")]


@pytest.mark.parametrize("wrapper", ["", "photos", "a/b"])
def test_class_directories_with_no_split(tmp_path, wrapper):
    write_images(tmp_path / wrapper, PETS)
    data = open_dataset(tmp_path)
    assert (data.val, data.test, data.evaluation.image_size) == (None, None, (6, 8))
    assert load_contents(data.evaluation) == PET_CONTENTS


@pytest.mark.parametrize("spelling", [".", "./", "cat/..", "../{}/"])
def test_relative_paths(tmp_path, monkeypatch, spelling):
    write_images(tmp_path / "train", PETS)
    (tmp_path / "cat").mkdir()
    monkeypatch.chdir(tmp_path)
    assert load_contents(open_dataset(spelling.format(tmp_path.name)).train) == PET_CONTENTS


@pytest.mark.parametrize(
    "names",
    [
        ("train", "val", "test"),
        ("TRAIN", "Valid", "Test"),
        ("trainingSet", "valset", "TestData"),
        ("traindataset", "ValidationImages", "testdir"),
        ("trainingdata_train", "trainingdata_val", "trainingdata_test"),
        ("Training Set", "validation_data", "testing"),
        ("seg_train/seg_train", "seg_val/seg_val", "seg_test/seg_test"),
    ],
)
def test_split_directories_map_labels_by_name(tmp_path, names):
    write_images(tmp_path / names[0], PETS)
    write_images(tmp_path / names[1], {"dog/4.png": 4})
    write_images(tmp_path / names[2], {"Dog/5.png": 5})
    data = open_dataset(tmp_path)
    assert load_contents(data.train) == PET_CONTENTS
    assert data.val.load(PREPROCESSING, data.classes).labels.tolist() == [1]
    assert load_contents(data.evaluation, data.classes) == [(5, "dog")]


def test_a_class_can_be_called_train_or_test(tmp_path):
    write_images(tmp_path, {"train/1.png": 1, "car/2.png": 2, "test tube/3.png": 3})
    assert open_dataset(tmp_path).classes == ("car", "test tube", "train")


@pytest.mark.parametrize("name", ["", "no-such-directory"])
def test_a_missing_path(name):
    with pytest.raises(LookThemError, match="no file or directory"):
        open_dataset(name)


def test_hidden_and_system_files_are_never_data(tmp_path):
    system_files = [
        ".git/a/1.png",
        "__MACOSX/cat/1.png",
        "cat/._1.png",
        "cat/Thumbs.db",
        "@eaDir/1.png",
    ]
    write_images(
        tmp_path, PETS | dict.fromkeys([*system_files, "dog/.ipynb_checkpoints/3.png"], 99)
    )
    assert load_contents(open_dataset(tmp_path).train) == PET_CONTENTS
    assert len(list(find_images([tmp_path]))) == 3


def test_every_skipped_file_is_reported(tmp_path, caplog):
    write_images(tmp_path, PETS | {"dog/no extension": 4, "dog/5.txt": 5, "loose.png": 6})
    (tmp_path / "cat/notes.txt").write_text("notes")
    (tmp_path / "cat/broken.jpg").write_text("<html>")
    (tmp_path / "cat/empty.jpg").touch()
    (tmp_path / "cat/gone.jpg").symlink_to("nowhere")
    (tmp_path / "cat/itself.jpg").symlink_to("itself.jpg")
    os.mkfifo(tmp_path / "cat/pipe.jpg")
    for _ in ("decoded", "cached"):
        caplog.clear()
        data = open_dataset(tmp_path)
        assert load_contents(data.train) == [*PET_CONTENTS, (4, "dog"), (5, "dog")]
        for name in ("broken.jpg", "empty.jpg", "gone", "itself"):
            assert name in caplog.text
        for name in ("notes.txt", "pipe", "loose"):
            assert name in data.format_summary()


def test_links_are_followed_without_cycles(tmp_path):
    write_images(tmp_path / "elsewhere", PETS)
    root = tmp_path / "data"
    write_grey_image(root / "dog/3.png", 3)
    (root / "cat").symlink_to(tmp_path / "elsewhere/cat")
    (root / "dog/up").symlink_to(root)
    assert load_contents(open_dataset(root).train) == PET_CONTENTS


def test_names_are_text_in_any_unicode_form(tmp_path):
    decomposed = unicodedata.normalize("NFD", "crème brûlée")
    write_images(
        tmp_path, {f"{decomposed}/1.png": 1, os.fsdecode(b"caf\xe9/\xff.png"): 2, "007/3.png": 3}
    )
    expected = [(1, "crème brûlée"), (2, "caf\\xe9"), (3, "007")]
    assert load_contents(open_dataset(tmp_path).train) == expected


def test_unknown_classes_are_reported_and_skipped(tmp_path, caplog):
    split = open_dataset(write_images(tmp_path, PETS)).train
    assert load_contents(split, ["ant", "dog"]) == [(3, "dog")]
    assert "cat" in caplog.text
    assert split.load(PREPROCESSING, ["dog"]).skipped == 2
    with pytest.raises(LookThemError, match=r"has none.*cat, dog"):
        split.load(PREPROCESSING, ["ant"])


def test_classes_that_differ_in_case_stay_distinct(tmp_path):
    split = open_dataset(write_images(tmp_path, {"a/1.png": 1, "A/2.png": 2})).train
    assert load_contents(split, ["a", "b"]) == [(1, "a")]


def test_tiny_imagenet(tmp_path):
    root = write_tiny_imagenet(tmp_path / "tiny-imagenet-200")
    bird, machine = "crane (n00000001)", "crane (n00000002)"
    for data in (open_dataset(root), open_dataset(tmp_path)):
        assert load_contents(data.train) == [(10, bird), (20, machine)]
        assert load_contents(data.test) == [(11, bird), (21, machine)]
    assert load_contents(open_dataset(root / "val").evaluation) == [(11, bird), (21, machine)]
    by_id = open_dataset(root / "train").train
    assert load_contents(by_id, [machine, bird]) == [(10, bird), (20, machine)]


def test_a_column_given_for_class_directories_is_reported_as_the_cause(tmp_path):
    with pytest.raises(LookThemError, match="omit --path-column, --label-column"):
        open_dataset(write_images(tmp_path, PETS), label_column="species")
