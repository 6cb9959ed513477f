"""Models saved by earlier releases must keep their predictions. Never rewrite `format-1`."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import lookthem
from lookthem.checkpoint.sources import list_published_models

FORMAT_1 = Path(__file__).with_name("format-1")
# The top five classes that release 0.2.0 predicts.
PUBLISHED = json.loads(Path(__file__).with_name("published-predictions.json").read_text())
EXPECTED = json.loads((FORMAT_1 / "expected.json").read_text())


def generate_patterns(shape):
    image, row, column, channel = np.indices((3, *shape))
    return ((row * (7 + 11 * image) + column * (13 + 5 * channel) + 90 * image) % 256).astype("u1")


@pytest.mark.parametrize("name", EXPECTED)
def test_a_format_1_model_keeps_its_predictions(name):
    classifier = lookthem.load(FORMAT_1 / name, device="cpu")
    assert classifier.classes == ("a", "b", "c")
    preprocessing = classifier.preprocessing
    assert (preprocessing.white_level, preprocessing.background) == (65535, 255)
    assert classifier.config.polarity is None
    actual = classifier.probabilities(generate_patterns(classifier.preprocessing.shape))
    np.testing.assert_allclose(actual, EXPECTED[name], rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", list_published_models())
def test_a_published_model_is_within_the_size_limit(name):
    directory = list_published_models()[name]
    assert sorted(file.name for file in directory.iterdir()) == [
        "README.md",
        "config.json",
        "model.safetensors",
        "statistics.safetensors",
    ]
    assert sum(file.stat().st_size for file in directory.iterdir()) <= 5_720_000
    if name == "mnist":
        assert lookthem.evaluate(name).accuracy > 0.98


@pytest.mark.parametrize("library", ["lookthem", "timm"])
@pytest.mark.parametrize("name", list_published_models())
def test_a_published_model_keeps_its_predictions(name, library):
    classifier = lookthem.load(name, device="cpu")
    pixels = generate_patterns(classifier.preprocessing.shape)
    if name == "mnist":  # A digit has a black border.
        pixels = np.pad(pixels[:, 4:-4, 4:-4], [(0, 0), (4, 4), (4, 4), (0, 0)])
    if library == "timm":
        timm = pytest.importorskip("timm")
        pytest.importorskip("lookthem.timm")
        model = timm.create_model(f"lookthem_{name.replace('-', '_')}", pretrained=True).eval()
        probabilities = model(classifier.preprocessing.normalize(torch.tensor(pixels))).softmax(1)
    else:  # Release 0.2.0 had no temperature.
        logits = classifier.compute_logits(pixels) * classifier.config.temperature
        probabilities = logits.softmax(1)
    for row, expected in zip(probabilities.tolist(), PUBLISHED[name], strict=True):
        actual = {label: row[classifier.classes.index(label)] for label in expected}
        assert actual == pytest.approx(expected, abs=1e-4)
