from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import lookthem
from lookthem.data import Preprocessing, open_dataset
from lookthem.inference.polarity import detect_polarity, match_polarity


@pytest.fixture(scope="module")
def digits():
    return open_dataset().test.load(Preprocessing(28, 28, 1)).subset(np.arange(0, 500, 10))


def scan_digit(pixels, margin):
    """Dark ink on gray paper, off center, at a higher resolution."""
    paper = Image.new("L", (28 + margin, 28 + margin), 215)
    paper.paste(Image.fromarray((215 - 0.7 * pixels[..., 0]).astype(np.uint8)), (margin, 0))
    return paper.resize((300, 300)).convert("RGB")


@pytest.mark.parametrize("margin", [0, 24])
def test_the_mnist_model_reads_dark_digits_on_paper(digits, margin):
    scans = [scan_digit(pixels, margin) for pixels in digits.images[:]]
    predicted = [int(prediction.label) for prediction in lookthem.load("mnist").predict(scans)]
    assert np.mean(predicted == digits.labels) >= 0.94


def test_polarity_is_recorded_only_for_characters_that_all_share_it(digits):
    pixels = digits.images[:]
    assert detect_polarity(digits) == "light_on_dark"
    assert detect_polarity(replace(digits, images=255 - pixels)) == "dark_on_light"
    assert detect_polarity(replace(digits, images=np.r_[pixels[:-1], 255 - pixels[-1:]])) is None
    assert detect_polarity(replace(digits, images=pixels.repeat(3, 3))) is None
    assert detect_polarity(replace(digits, classes=("healthy", *digits.classes[1:]))) is None


def test_only_images_of_the_opposite_polarity_change(digits):
    light = torch.tensor(np.r_[digits.images[:], np.zeros((1, 28, 28, 1))]).float()
    assert torch.equal(match_polarity(light, "light_on_dark"), light)
    assert torch.equal(match_polarity(255 - light, "dark_on_light"), 255 - light)
    inverted = match_polarity(light[:-1], "dark_on_light").flatten(1)
    assert (inverted.mode().values == 255).all()
    assert (inverted.amin(1) < 64).all()
