import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from saved_models import (
    generate_pixels,
    make_classifier,
    make_evaluation,
    save_classifier,
    write_image,
)

import lookthem
from lookthem.checkpoint.training_images import write_training_signatures
from lookthem.data import ImageSet, open_dataset
from lookthem.inference.evaluation import score_images
from lookthem.inference.metrics import compute_accuracy_interval


def test_eval_agrees_with_predict_and_maps_labels_by_name(run_cli, tmp_path):
    model = save_classifier(tmp_path / "model", make_classifier(classes=["zebra", "ant", "moth"]))
    # The model's first class has no directory, and the others are in another order.
    for i, label in enumerate(["moth"] * 9 + ["ant"] * 3):
        write_image(tmp_path / "data" / label / f"{i}.png", i)
    predictions = lookthem.load(model).predict("data")
    correct = {
        label: [p.label == label for p in predictions if label in p.path]
        for label in ("ant", "moth")
    }
    write_image(tmp_path / "data" / "unicorn" / "0.png")
    (tmp_path / "data" / "ant" / "broken.png").write_bytes(b"?")

    status, out, err = run_cli("eval", model, "data", "--json")
    result = json.loads(out)
    assert (status, result["count"], result["skipped"]) == (0, 12, 2)
    assert 0 < result["accuracy"] == np.mean(correct["ant"] + correct["moth"])
    for label, hits in correct.items():
        score = result["by_class"][label]
        assert (score["accuracy"], score["count"]) == (np.mean(hits), len(hits))
    assert "unicorn" in err
    assert "broken.png" in err
    text = run_cli("eval", model, "data")[1]
    assert f"Accuracy: {result['accuracy']:.2%} of 12 images (95% CI" in text
    assert "Skipped 2 files" in text
    assert "{label} predicted as {predicted}".format(**result["confusions"][0]) in text

    shutil.copytree("data", "split/train")
    shutil.copytree("data/ant", "split/test/ant")
    assert lookthem.evaluate(model, "split").count == 3


def test_scores_by_class_and_confusions():
    result = make_evaluation("abc", [0, 0, 0, 0, 2], [0, 2, 1, 1, 2])
    assert (result.accuracy, result.mean_class_accuracy) == (0.4, 0.625)
    assert result.by_class == {"a": (0.25, 4, 1.0, 0.4), "c": (1.0, 1, 0.5, 2 / 3)}
    assert result.confusions() == [("a", "b", 2), ("a", "c", 1)]


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1))
def test_correct_and_confused_counts_sum_to_the_total(pairs):
    result = make_evaluation("abcde", *zip(*pairs, strict=True))
    correct = sum(score.accuracy * score.count for score in result.by_class.values())
    assert correct + sum(c.count for c in result.confusions(None)) == pytest.approx(len(pairs))


def test_scoring_spans_batches():
    classifier = make_classifier()
    count = classifier.batch_size + 1
    pixels = np.stack([generate_pixels(i, (24, 32, 3)) for i in range(count)])
    labels = np.arange(count) % 5
    result = score_images(classifier, ImageSet(pixels, labels, classifier.classes, [""] * count))
    expected = classifier.probabilities(pixels).numpy()
    assert result.predicted.tolist() == expected.argmax(1).tolist()
    assert result.confidence == pytest.approx(expected.max(1), abs=1e-5)
    assert result.loss == pytest.approx(-np.log(expected[range(count), labels]).mean(), rel=1e-5)


@pytest.fixture
def trained_model(tmp_path):
    """A model that records the first 8 of the 12 images in `data` as its training images."""
    classifier = make_classifier(classes=["ant", "moth"])
    for i in range(12):
        write_image(tmp_path / "data" / ("ant", "moth")[i >= 6] / f"{i:02}.png", i)
    images = open_dataset("data").train.load(classifier.preprocessing)
    directory = save_classifier(tmp_path / "model", classifier)
    write_training_signatures(directory, images.signatures[:8])
    return directory


def test_eval_excludes_training_images_from_unsplit_data(run_cli, trained_model):
    classifier = lookthem.load(trained_model)
    held_out = classifier.predict([f"data/moth/{i:02}.png" for i in range(8, 12)])
    result = lookthem.evaluate(classifier, "data")
    assert (result.count, result.excluded_training_count) == (4, 8)
    assert result.confidence == pytest.approx([p.probability for p in held_out], abs=1e-4)
    assert "Excluded 8 training images" in run_cli("eval", trained_model, "data")[1]

    for prediction in held_out:
        Path(prediction.path).unlink()
    status, out, err = run_cli("eval", trained_model, "data")
    assert (status, out) == (1, "")
    assert "all 8 images in data are training images" in err
    out = run_cli("eval", trained_model, "data", "--include-training")[1]
    assert "8 of 8 images are training images" in out


def test_a_test_split_is_scored_with_and_without_training_images(run_cli, trained_model):
    unseen = lookthem.evaluate(trained_model, "data")
    shutil.copytree("data", "split/train")
    shutil.copytree("data", "split/test")
    Image.open("data/ant/00.png").save("split/test/moth/resaved.jpg", quality=90)
    result = json.loads(run_cli("eval", trained_model, "split", "--json")[1])
    assert (result["count"], result["duplicate_count"]) == (13, 9)
    assert result["without_training_images"]["count"] == 4
    assert result["without_training_images"]["accuracy"] == unseen.accuracy
    text = run_cli("eval", trained_model, "split")[1]
    assert f"Without training images: {unseen.accuracy:.2%} of 4 images" in text


def test_eval_writes_a_report_and_requires_overwrite(run_cli, trained_model):
    Path("data/ant/corrupt.png").write_bytes(b"?")
    command = ("eval", trained_model, Path("data").absolute(), "--report", "out/report.html")
    assert run_cli(*command)[0] == 0
    report = Path("out/report.html").read_text(encoding="utf-8")
    assert "8</span>training images excluded" in report
    assert "ant/corrupt.png" in report
    assert str(Path.cwd()) not in report
    assert "--overwrite" in run_cli(*command)[2]
    assert run_cli(*command, "--overwrite")[0] == 0


@given(st.integers(1, 10**6), st.floats(0, 1))
def test_the_interval_bounds_solve_the_score_equation(count, fraction):
    accuracy = round(fraction * count) / count
    low, high = compute_accuracy_interval(accuracy, count)
    assert 0 <= low < high <= 1
    for bound in (low, high):
        expected = 1.959964**2 * bound * (1 - bound) / count
        assert (accuracy - bound) ** 2 == pytest.approx(expected, rel=1e-5, abs=1e-15)


def test_calibration_bins_group_images_by_confidence():
    result = make_evaluation("ab", [0] * 16, [1] * 6 + [0] * 10)
    low, high = result.compute_calibration()
    assert low == (pytest.approx(result.confidence[:8].mean()), 0.25, 8)
    assert high == (pytest.approx(result.confidence[8:].mean()), 1.0, 8)


def test_eval_takes_an_encoding_and_an_image_root(run_cli, tmp_path):
    model = save_classifier(tmp_path / "model", make_classifier(classes=["кот", "пёс"]))
    for i in range(2):
        write_image(tmp_path / "elsewhere" / "images" / f"{i}.png", i)
    Path("tables").mkdir()
    Path("tables/labels.csv").write_bytes("path,label\n0.png,кот\n1.png,пёс\n".encode("cp1251"))
    options = ("--encoding", "cp1251", "--image-root", "elsewhere/images", "--json")
    result = json.loads(run_cli("eval", model, "tables/labels.csv", *options)[1])
    assert list(result["by_class"]) == ["кот", "пёс"]
