import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from image_variants import write_image_variants
from PIL import Image
from saved_models import CLASSES, add_statistics, generate_pixels, make_classifier, save_classifier

import lookthem
from lookthem.data import decode_image
from lookthem.models.presets import PRESETS
from lookthem.utils.errors import LookThemError

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


# Presets that agree in these differ in their sizes alone.
FAMILIES = {
    (
        a.mixer,
        a.per_token_weights,
        bool(a.mixed_blocks),
        max(a.convolutions, default=0) > 2,
        a.family,
    ): name
    for name, a in reversed(PRESETS.items())
}


@pytest.mark.parametrize("preset", FAMILIES.values())
def test_onnx_matches_predict(run_cli, preset, photos, tmp_path):
    depth = PRESETS[preset].mixed_blocks + 1
    model = save_classifier(tmp_path / "model", make_classifier(preset, depth=depth), half=True)
    assert run_cli("export", model, "--format", "onnx", "--out", "out/m.onnx")[0] == 0
    (path,) = Path("out").iterdir()
    graph = onnx.load(path)
    onnx.checker.check_model(graph, full_check=True)
    assert {node.domain for node in graph.graph.node} == {""}
    assert not graph.functions
    assert b"lookthem/" not in path.read_bytes()
    assert path.stat().st_size < (model / "model.safetensors").stat().st_size + 100_000

    session = onnxruntime.InferenceSession(path)
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["classes"]) == list(CLASSES)
    assert json.loads(metadata["resizing"])["crop_mode"] == "squash"
    (graph_input,) = session.get_inputs()
    assert (graph_input.type, graph_input.shape) == ("tensor(uint8)", ["batch", 24, 32, 3])
    classifier = lookthem.load(model)
    pixels = np.stack([decode_image(photo, classifier.preprocessing) for photo in photos])
    expected = [[p.top_k[name] for name in CLASSES] for p in classifier.predict(photos, top_k=5)]
    for count in (1, 6):
        (actual,) = session.run(None, {graph_input.name: pixels[:count]})
        np.testing.assert_allclose(actual, expected[:count], rtol=0, atol=1e-3)


@pytest.mark.parametrize("int8", [False, True])
def test_a_log_ratio_model_exports_with_unfamiliarity(int8):
    classifier = make_classifier("log-ratio-small", depth=1, width=64, heads=4, stride=2, patch=4)
    with pytest.raises(LookThemError, match=r"no statistics\.safetensors"):
        lookthem.export(classifier, "m.onnx", unfamiliarity=True)
    classifier = add_statistics(classifier)
    lookthem.export(classifier, "m.onnx", unfamiliarity=True, int8=int8)
    pixels = np.stack([generate_pixels(0, (24, 32, 3)), np.full((24, 32, 3), 128, np.uint8)])
    expected = classifier.predict(map(Image.fromarray, pixels))
    assert [prediction.unfamiliar for prediction in expected] == [False, True]
    session = onnxruntime.InferenceSession("m.onnx")
    probabilities, scores = session.run(["probabilities", "unfamiliarity"], {"pixels": pixels})
    tolerance = 0.05 if int8 else 1e-3
    assert probabilities.max(1) == pytest.approx([p.probability for p in expected], abs=tolerance)
    assert scores == pytest.approx([p.unfamiliarity for p in expected], rel=tolerance)


def test_a_wrong_graph_is_not_written(monkeypatch):
    monkeypatch.setattr(
        "lookthem.exporting.onnx._PixelClassifier.forward",
        lambda self, pixels: (self.model(pixels.permute(0, 3, 1, 2) / 255).softmax(1),),
    )
    with pytest.raises(LookThemError, match="differ from PyTorch's"):
        lookthem.export(make_classifier("one-layer"), "m.onnx")
    assert not Path("m.onnx").exists()


def test_int8_is_smaller_and_matches_predict(run_cli, photos, tmp_path):
    model = save_classifier(tmp_path / "model", lookthem.load("cifar10"), half=True)
    assert run_cli("export", model, "--int8", "--out", "m.onnx")[0] == 0
    onnx.checker.check_model("m.onnx", full_check=True)
    assert Path("m.onnx").stat().st_size < 0.55 * (model / "model.safetensors").stat().st_size
    classifier = lookthem.load(model)
    pixels = np.stack([decode_image(photo, classifier.preprocessing) for photo in photos])
    (actual,) = onnxruntime.InferenceSession("m.onnx").run(None, {"pixels": pixels})
    np.testing.assert_allclose(actual, classifier.probabilities(pixels), rtol=0, atol=0.05)


def make_sensitive_classifier(class_count):
    classifier = make_classifier("one-layer", classes=map(str, range(class_count)))
    # An outlier in an unused input makes each row's other weights round to 0.
    classifier.model.head.weight.data[:, 0] = 1000 * classifier.model.head.weight.abs().max()
    norm = classifier.model.stages[-1].norm
    norm.weight.data[0] = norm.bias.data[0] = 0
    return classifier


def test_an_inaccurate_int8_model_is_not_written():
    with pytest.raises(LookThemError, match="int8 model's probabilities differ"):
        lookthem.export(make_sensitive_classifier(1500), "m.onnx", int8=True)
    assert not Path("m.onnx").exists()


def test_int8_leaves_out_small_layers_that_are_sensitive():
    graph = onnx.load(lookthem.export(make_sensitive_classifier(100), "m.onnx", int8=True)).graph
    names = [tensor.name for tensor in graph.initializer if tensor.name.endswith(".int8")]
    assert names and not any("head" in name for name in names)


def test_the_documented_snippet_matches_predict(tmp_path):
    original = make_classifier("one-layer")
    preprocessing = replace(original.preprocessing, white_level=1023, background=128)
    config = replace(original.config, preprocessing=preprocessing)
    model = save_classifier(tmp_path / "model", add_statistics(replace(original, config=config)))
    command = [sys.executable, "-m", "lookthem", "export", model, "--out", "tiny-imagenet.onnx"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")  # No warning, even at interpreter exit.

    manual = (Path(__file__).parents[2] / "docs" / "deployment.md").read_text(encoding="utf-8")
    (snippet,) = (block for block in manual.split("```") if "InferenceSession" in block)
    classifier, variants = lookthem.load(model), write_image_variants(tmp_path / "images")
    del variants["ten-bit-color.png"]  # A documented limit.
    for name, path in variants.items():
        shutil.copy(path, "cat.jpg")
        namespace = {}
        exec(snippet.removeprefix("python"), namespace)
        expected = classifier.predict(path, top_k=5)[0].top_k
        actual = dict(zip(CLASSES, namespace["probabilities"][0].tolist(), strict=True))
        assert actual == pytest.approx(expected, abs=1e-3), name
