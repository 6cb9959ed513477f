import csv
import io
import json
import shutil
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from saved_models import add_statistics, generate_pixels, make_classifier, save_classifier

import lookthem
from lookthem.checkpoint.config import STATISTICS_FILE
from lookthem.checkpoint.sources import list_published_models
from lookthem.checkpoint.tensors import read_tensors, write_tensors
from lookthem.data import open_dataset
from lookthem.utils.errors import LookThemError

SHAPE = (24, 32, 3)


@pytest.fixture(scope="module")
def flagging_model(tmp_path_factory):
    return save_classifier(tmp_path_factory.mktemp("model"), add_statistics(make_classifier()))


@pytest.fixture
def paths():
    Image.fromarray(generate_pixels(0, SHAPE)).save("familiar.png")
    Image.new("RGB", (50, 50), "white").save("blank.png")
    return "familiar.png", "blank.png"


def test_few_new_images_and_all_unrelated_ones_are_flagged(flagging_model):
    def compute_flagged_fraction(images):
        predictions = lookthem.load(flagging_model).predict(map(Image.fromarray, images))
        return np.mean([prediction.unfamiliar for prediction in predictions])

    assert 0 < compute_flagged_fraction([generate_pixels(i, SHAPE) for i in range(200, 500)]) < 0.1
    noise = np.random.default_rng(0).integers(0, 256, (20, *SHAPE), np.uint8)
    assert compute_flagged_fraction(noise) == 1


@pytest.mark.parametrize("name", list_published_models())
def test_a_published_model_flags_blank_images(name):
    images = [Image.new("RGB", (99, 70), color) for color in ("white", "black", "gray", "skyblue")]
    paper = np.random.default_rng(0).normal(240, 2, (200, 200)).astype(np.uint8)
    assert all(p.unfamiliar for p in lookthem.load(name).predict([*images, Image.fromarray(paper)]))


def test_digits_of_either_polarity_are_familiar():
    classifier = lookthem.load("mnist")
    digits = open_dataset().test.load(classifier.preprocessing).images[:100][..., 0]
    for images in (digits, 255 - digits):
        assert sum(p.unfamiliar for p in classifier.predict(map(Image.fromarray, images))) <= 10


def test_json_and_csv_have_the_flag(run_cli, flagging_model, paths):
    scores = [p.unfamiliarity for p in lookthem.load(flagging_model).predict(paths)]
    lines = [*map(json.loads, run_cli("predict", flagging_model, *paths, "--json")[1].splitlines())]
    assert [line["unfamiliar"] for line in lines] == [False, True]
    assert [line["unfamiliarity"] for line in lines] == pytest.approx(scores, rel=1e-3)
    out = run_cli("predict", flagging_model, *paths, "--csv", "--top-k", 2)[1]
    header, *rows = csv.reader(io.StringIO(out))
    assert header[3:] == ["label_2", "probability_2", "unfamiliar", "unfamiliarity"]
    assert [row[5] for row in rows] == ["0", "1"]


def test_text_has_the_flag_and_keeps_its_fields_in_a_pipe(
    run_cli, flagging_model, paths, monkeypatch
):
    _, out, err = run_cli("predict", flagging_model, *paths)
    assert [line.count("\t") for line in out.splitlines()] == [2, 2]
    assert err.startswith("blank.png is unfamiliar")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert run_cli("predict", flagging_model, *paths)[1:] == (out[:-1] + "\tunfamiliar\n", "")


def test_predict_applies_a_hook_and_a_new_head(flagging_model, paths):
    classifier = lookthem.load(flagging_model)
    (expected,) = classifier.predict(paths[0])
    with classifier.model.register_forward_hook(lambda _, inputs, logits: 0 * logits):
        assert classifier.predict(paths[0])[0].probability == pytest.approx(1 / 5)
    classifier.model.head = torch.nn.Sequential(torch.nn.Identity(), classifier.model.head)
    assert classifier.predict(paths[0])[0].top_k == pytest.approx(expected.top_k, abs=1e-4)


def test_statistics_of_other_weights_are_ignored(flagging_model, paths, tmp_path, caplog):
    directory = save_classifier(tmp_path / "other", make_classifier(seed=1))
    shutil.copy(flagging_model / STATISTICS_FILE, directory)
    assert [p.unfamiliar for p in lookthem.load(directory).predict(paths)] == [None, None]
    assert "other weights" in caplog.text


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("feature_basis", torch.zeros(3, 2)),
        ("pixel_basis", torch.zeros(12)),
        ("threshold", torch.tensor(0.0)),
        ("term_scale", torch.full((3,), torch.nan)),
        ("pixel_mean", None),
    ],
)
def test_damaged_statistics_are_reported(flagging_model, tmp_path, name, value):
    path = shutil.copytree(flagging_model, tmp_path / "model") / STATISTICS_FILE
    tensors = read_tensors(flagging_model / STATISTICS_FILE)[0] | {name: value}
    write_tensors(path, {key: tensor for key, tensor in tensors.items() if tensor is not None})
    with pytest.raises(LookThemError, match=f"{STATISTICS_FILE} is damaged: .*{name}"):
        lookthem.load(path.parent)
