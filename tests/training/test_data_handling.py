"""What a run reads from its data, and what it reports about that."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import lookthem
from lookthem.cli.main import main
from lookthem.data import open_dataset
from lookthem.training import outputs
from lookthem.training.config import TrainConfig
from lookthem.training.plan import build_plan


@pytest.fixture
def data(photos, tmp_path):
    return shutil.copytree(photos, tmp_path / "data")


def generate_image(seed, size=32):
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 5, 3), np.uint8)
    return Image.fromarray(coarse).resize((size, size), Image.Resampling.BICUBIC)


def test_data_options_reach_the_reader(photos, small_flags):
    paths = sorted(path.relative_to(photos / "train") for path in photos.glob("train/*/*.png"))
    rows = "".join(f"{path},{path.parent}\n" for path in paths)
    Path("table.csv").write_text(f"where,what\n{rows}", encoding="cp1252")
    columns = ["--path-column", "where", "--label-column", "what", "--split-column", "none"]
    options = ["--encoding", "cp1252", "--image-root", str(photos / "train"), *columns]
    assert main(["train", "table.csv", *options, *small_flags]) == 0
    assert lookthem.load("runs/table").classes == ("blue", "green é", "red")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [([], "Mirroring is o"), (["--set", "flip=true"], "Mirroring is on: the option flip is set.")],
)
def test_the_layout_and_the_mirroring_are_printed(photos, small_flags, capsys, arguments, expected):
    assert main(["train", str(photos), *small_flags, *arguments]) == 0
    log = capsys.readouterr().err
    assert "train: 33 images, 3 classes" in log and "test: 7 images" in log
    assert log.count(expected) == 1
    flip = json.loads(Path("runs/photos/run.json").read_text())["settings"]["flip"]
    assert ("Mirroring is on" in log) == flip


def test_skipped_files_are_counted_in_every_output(data, small_options):
    for name in ("train/red/a.png", "train/blue/b.png", "test/red/c.png"):
        (data / name).write_bytes(b"not an image")
    shutil.copytree(data / "test/blue", data / "test/unknown")
    result = lookthem.train(data, **small_options)
    assert result.skipped == json.loads((result.path / "run.json").read_text())["skipped"] == 6
    assert "Skipped files: 6" in str(result)
    assert "skipped files, all splits<td>6" in (result.path / "report.html").read_text("utf-8")
    assert lookthem.train(data, resume=True, **small_options) == result


@pytest.mark.parametrize(("directory", "split"), [("test", "test"), ("val", "validation")])
def test_the_score_without_duplicates_is_reported(data, small_options, directory, split):
    (data / "test").rename(data / directory)
    clean = lookthem.train(data, validation=0, **small_options)
    assert "duplicate" not in str(clean)
    for label in ("blue", "green é"):  # At least one of the two copies is misclassified.
        shutil.copy(data / "train/red/0.png", data / directory / label / "copy.png")
    result = lookthem.train(data, validation=0, **small_options)
    score = result.scores[split]
    assert (score["count"], score["duplicate_count"]) == (9, 2)
    assert score["accuracy_without_duplicates"] == clean.accuracy != result.accuracy
    assert f"Without 2 that duplicate training images: {clean.accuracy:.2%} of 7" in str(result)


def test_a_test_split_of_only_duplicates_is_named(data, small_options):
    shutil.rmtree(data / "test")
    shutil.copytree(data / "train", data / "test")
    result = lookthem.train(data, validation=0, **small_options)
    assert "All of them duplicate" in str(result) and result.accuracy is None


def test_a_fine_tuned_model_inherits_the_training_images(photos, small_options):
    initial = lookthem.train(photos / "train", validation=0, **small_options).path
    options = {"init": initial, "epochs": 1, "device": "cpu", "report": False}
    same_data = lookthem.train(photos / "train", **options)
    assert same_data.scores["validation"]["duplicate_count"] == 3 and same_data.accuracy is None
    other_data = lookthem.train(photos / "test", **options)
    assert other_data.accuracy is not None
    evaluation = lookthem.evaluate(other_data.path, photos / "train", include_training=True)
    assert evaluation.duplicate_count == evaluation.count == 33


def test_near_duplicates_stay_on_one_side_of_the_validation_split():
    for seed in range(20):
        (directory := Path("copies", "ab"[seed % 2])).mkdir(parents=True, exist_ok=True)
        generate_image(seed).save(directory / f"{seed}.png")
        generate_image(seed).resize((48, 48)).save(directory / f"{seed}.jpg", quality=85)
    splits = build_plan(open_dataset("copies"), TrainConfig(validation=0.3), None).splits
    train, validation = ({Path(n).stem for n in s.names} for s in (splits.train, splits.validation))
    assert validation and not train & validation


def test_accuracy_is_never_training_accuracy(photos, small_options):
    result = lookthem.train(photos, validation=0, test=False, **small_options)
    assert result.accuracy is None
    assert list(result.scores) == ["training"] and "none was held out" in str(result)


def test_eval_excludes_the_training_images(photos, small_options):
    result = lookthem.train(photos / "train", **small_options)
    evaluation = lookthem.evaluate(result.path, photos / "train")
    assert (evaluation.count, evaluation.excluded_training_count) == (3, 30)
    assert evaluation.accuracy == result.accuracy


def test_a_mislabelled_image_has_the_highest_mean_loss(data, small_options, monkeypatch):
    (data / "train/red/0.png").rename(data / "train/blue/mislabelled.png")
    reports = []
    monkeypatch.setattr(
        outputs, "write_report", lambda *_, training, **__: reports.append(training)
    )
    lookthem.train(data, validation=0, **small_options | {"epochs": 15})
    assert Path(reports[0].images.names[reports[0].losses.argmax()]).stem == "mislabelled"
