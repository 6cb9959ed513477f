from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from saved_models import generate_pixels, make_classifier, write_image
from torch import nn

import lookthem
from lookthem.data import open_dataset
from lookthem.inference.classifier import Classifier
from lookthem.inference.explanation_figure import select_mixing_maps
from lookthem.layers.mixer import AttentionLayer
from lookthem.models.presets import PRESETS


class RegionBrightnessModel(nn.Module):
    def __init__(self, rows, columns):
        super().__init__()
        self.rows, self.columns, self.gain = rows, columns, nn.Parameter(torch.ones(1))

    def forward(self, images):
        brightness = images[:, :, self.rows, self.columns].mean((1, 2, 3)) * self.gain
        return torch.stack([brightness, -brightness], 1)


def test_evidence_is_where_the_model_reads_not_where_the_image_is_bright():
    pixels = np.zeros((24, 48, 3), np.uint8)
    pixels[:6, :12] = pixels[:6, -12:] = pixels[-6:, :12] = 255
    config = make_classifier(classes="ab", shape=pixels.shape).config
    for corner, peak in [
        ((slice(6), slice(-12, None)), (1, 10)),
        ((slice(-6, None), slice(12)), (10, 1)),
    ]:
        model = Classifier(RegionBrightnessModel(*corner), config)
        evidence = lookthem.explain(model, Image.fromarray(pixels)).evidence
        assert evidence[peak] == evidence.max() > 0
        assert evidence[:6, :6].max() < 0.2 * evidence.max()


def test_looks_match_the_mixing_map():
    classifier = make_classifier("pure-tiny")
    layer = next(m for m in classifier.model.modules() if isinstance(m, AttentionLayer))
    inputs = []
    layer.register_forward_pre_hook(
        lambda _, args, kw: inputs.extend([*args, kw]), with_kwargs=True
    )
    image = Image.fromarray(generate_pixels(0, (24, 32, 3)))
    result = lookthem.explain(classifier, image)

    weights = lookthem.mixing_map(layer, inputs[0], **inputs[1])[0]
    values = inputs[0][0].unflatten(1, (len(weights), -1))
    contributions = torch.einsum("hij,jhd->ijhd", weights, values).flatten(2).norm(dim=2).detach()
    grid = result.looks[0].shape[2:]
    assert grid[0] < grid[1]
    expected = (
        contributions.fill_diagonal_(0).view(*grid, *grid).numpy()[np.ix_(*result.query_indices[0])]
    )
    np.testing.assert_allclose(result.looks[0], expected, rtol=1e-4)

    # The maps depend on the mixer's weights, not only on its input.
    for parameter in layer.parameters():
        parameter.data = parameter.data.flip(0)
    after = lookthem.explain(classifier, image)
    assert not np.allclose(after.looks[0], result.looks[0], rtol=0.1)


@pytest.mark.parametrize("preset", PRESETS)
def test_explain_matches_predict_for_every_preset(preset, photos):
    classifier = make_classifier(preset, shape=(20, 28, 1), depth=1)
    result, (expected,) = lookthem.explain(classifier, photos[0]), classifier.predict(photos[0])
    assert result.label == expected.label
    assert result.probability == pytest.approx(expected.probability, abs=1e-5)
    assert result.looks
    assert result.picture().height > 200
    assert not any(module._forward_hooks for module in classifier.model.modules())


@pytest.mark.parametrize(
    "options", [{"mixer": "softmax"}, {"classes": ["only"]}, {"shape": (8, 8, 3)}]
)
def test_edge_case_models_produce_a_figure(options):
    result = lookthem.explain(make_classifier(**options), Image.new("RGB", (900, 3)))
    assert np.isfinite(result.evidence).all()
    assert result.picture().width > 512


def test_the_command_saves_a_figure_and_requires_overwrite(run_cli, saved_model, photos):
    assert run_cli("explain", saved_model, photos[0])[0] == 0
    assert Image.open("0-explained.png").format == "PNG"
    before = photos[0].read_bytes()
    status, _, err = run_cli("explain", saved_model, photos[0], "--out", photos[0])
    assert (status, photos[0].read_bytes()) == (1, before)
    assert "--overwrite" in err
    assert run_cli("explain", saved_model, photos[0], "--overwrite")[0] == 0
    assert "absent.png" in run_cli("explain", saved_model, "absent.png")[2]


@pytest.mark.parametrize("name", ["out.jpg", "out.png"])
def test_a_failed_write_names_the_file_and_preserves_it(saved_model, photos, tmp_path, name):
    resource = pytest.importorskip("resource")
    explanation, limits = (
        lookthem.explain(saved_model, photos[0]),
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    explanation.save(name)
    before = {path: path.read_bytes() for path in tmp_path.glob("*.*") if path.is_file()}
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with pytest.raises(OSError, match=name):
            explanation.save(name, overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path: path.read_bytes() for path in tmp_path.glob("*.*") if path.is_file()} == before


@pytest.mark.parametrize(("row", "column"), [(0, 1), (1, 0)])
def test_evidence_finds_a_planted_digit(row, column):
    classifier = lookthem.load("mnist", device="cpu")
    digit = open_dataset().test.load(classifier.preprocessing).images[0][..., 0]
    preprocessing = replace(classifier.preprocessing, height=40, width=40)
    classifier = replace(classifier, config=replace(classifier.config, preprocessing=preprocessing))
    image = Image.fromarray(np.random.default_rng(0).integers(0, 20, (40, 40), np.uint8))
    image.paste(Image.fromarray(digit[4:-4, 4:-4]), (20 * column, 20 * row))
    quadrants = lookthem.explain(classifier, image).evidence.reshape(2, 6, 2, 6).sum((1, 3))
    assert quadrants[row, column] > 0.5 * np.abs(quadrants).sum()


class LabelSmoothedModel(nn.Module):
    """Detects a bright object. Its logit peaks when 70% is visible, as after label smoothing."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(1))

    def forward(self, images):
        visible = (images[:, 0, 8:16, 8:16] > 0).float().mean((1, 2)) * self.gain
        logit = torch.minimum(8 * visible - 3, 3.3 - visible)
        return torch.stack([logit, torch.zeros_like(logit)], 1)


def test_an_object_is_not_evidence_against_its_class_when_the_output_saturates():
    pixels = np.zeros((24, 24, 3), np.uint8)
    pixels[8:16, 8:16] = 255
    config = make_classifier(classes="ab", shape=pixels.shape).config
    result = lookthem.explain(Classifier(LabelSmoothedModel(), config), Image.fromarray(pixels))
    assert result.label == "a"
    assert result.evidence.min() >= 0
    assert result.evidence[4:8, 4:8].min() > 0.7 * result.evidence.max() > 0


def test_only_distinct_non_uniform_mixing_maps_are_drawn():
    generator = np.random.default_rng(0)
    shared = generator.random((4, 4, 1, 1)) * generator.random((4, 4))
    distinct = shared.copy()
    distinct[1, 2] = shared.max() - shared[1, 2] + 0.1
    mask = 1 - np.eye(16).reshape(4, 4, 4, 4)

    def select(*looks):
        indices = [(np.arange(4), np.arange(4))] * len(looks)
        maps = select_mixing_maps([maps * mask for maps in looks], indices)
        return [(layer, query) for layer, query, _ in maps]

    assert select(np.ones_like(shared)) == []
    assert select(shared, 2 * shared) == [(1, None)]
    assert select(distinct) == [(0, None), (0, (1, 2))]


def test_a_directory_gets_one_figure_for_each_image(run_cli, saved_model, tmp_path):
    for name in ("a/0.png", "a/0.jpg", "b/0.png"):
        write_image(tmp_path / name)
    Path("b/corrupt.png").write_bytes(b"?")
    status, out, err = run_cli("explain", saved_model, ".")
    assert (status, len(out.splitlines())) == (0, 3)
    assert "corrupt.png" in err
    assert "--overwrite" in run_cli("explain", saved_model, ".")[2]
    assert run_cli("explain", saved_model, ".", "--overwrite")[:2] == (0, out)
    assert sorted(path.as_posix() for path in Path("explanations").rglob("*.*")) == [
        f"explanations/{name}-explained.png" for name in ("a/0.jpg", "a/0.png", "b/0.png")
    ]
