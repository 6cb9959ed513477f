"""Temperature scaling, and the statistics that flag unfamiliar images."""

import numpy as np
import pytest
import torch
from PIL import Image

import lookthem
from lookthem.training.calibration import calibrate_saved_model, fit_temperature


@pytest.mark.parametrize("temperature", [0.4, 1.0, 2.5])
def test_the_fit_recovers_a_known_temperature(temperature):
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(2000, 4, generator=generator)
    labels = torch.multinomial(logits.softmax(1), 1, generator=generator)[:, 0]
    assert fit_temperature(logits * temperature, labels) == pytest.approx(temperature, rel=0.1)


def test_a_few_correct_images_do_not_give_certainty():
    logits = 2 * torch.eye(2).repeat(5, 1)
    temperature = fit_temperature(logits, logits.argmax(1))
    assert (logits / temperature).softmax(1).max() == pytest.approx(1 - 1 / 24, abs=0.005)


def test_the_saved_temperature_scales_the_logits(photos, small_options):
    classifier = lookthem.load(lookthem.train(photos, validation=0.4, **small_options).path)
    assert classifier.config.temperature != 1
    pixels = torch.arange(768).byte().view(1, 16, 16, 3)
    logits = classifier.model(classifier.preprocessing.normalize(pixels.to(classifier.device)))
    expected = (logits / classifier.config.temperature).softmax(1).cpu()
    torch.testing.assert_close(classifier.probabilities(pixels), expected)


def generate_noise(seed, color):
    pixels = np.random.default_rng(seed).normal(color, 30, (16, 16, 3))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


@pytest.mark.parametrize("validation", [0, 0.3])
def test_a_trained_model_flags_unfamiliar_images(write_photos, small_options, tmp_path, validation):
    data = write_photos(tmp_path / "data", {"blue": 60, "red": 60})
    path = lookthem.train(data, validation=validation, **small_options).path
    classifier = lookthem.load(path)
    new = classifier.predict(write_photos(tmp_path / "new", {"blue": 50, "red": 50}, seed=5))
    assert sum(prediction.unfamiliar for prediction in new) <= 15
    others = [generate_noise(0, (200, 200, 40)), Image.new("RGB", (9, 9), (200, 40, 40))]
    assert all(prediction.unfamiliar for prediction in classifier.predict(others))

    files = {file: file.read_bytes() for file in path.iterdir()}
    if validation:
        (path / "statistics.safetensors").unlink()
        calibrate_saved_model(path, data)
    else:
        (path / "statistics.safetensors").write_text("damaged")
        calibrate_saved_model(path / "config.json", data)
    assert all(prediction.unfamiliar for prediction in lookthem.load(path).predict(others))
    changed = {file.name for file, contents in files.items() if file.read_bytes() != contents}
    assert changed <= {"statistics.safetensors"}


def test_statistics_of_a_few_images_hold_nothing_of_them(write_photos, small_options, tmp_path):
    data = write_photos(tmp_path / "data", {"blue": 3, "red": 3})
    classifier = lookthem.load(lookthem.train(data, **small_options).path)
    assert not any(tensor.any() for tensor in classifier.statistics[:4])
    images = [generate_noise(0, (200, 200, 40)), Image.new("RGB", (9, 9))]
    assert [prediction.unfamiliar for prediction in classifier.predict(images)] == [False, True]
