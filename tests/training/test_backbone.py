"""Training from timm models, with tiny random ones on a Hub server on localhost."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from huggingface_hub import constants

import lookthem
from lookthem.checkpoint.initial_model import read_initial_model
from lookthem.models.multilayer import MultiLayerClassifier
from lookthem.training import loop
from lookthem.training.backbone import fine_tuning, frozen, recipe
from lookthem.training.backbone.partition import count_flops, split_model
from lookthem.training.backbone.recipe import is_fine_tuning_better, is_plateau
from lookthem.training.run_directory import RunDirectory
from lookthem.training.state import RunState
from lookthem.utils.errors import LookThemError
from lookthem.utils.quantization import quantize_weights

timm = pytest.importorskip("timm")

MEAN = [0.4, 0.5, 0.6]
FINE_TUNING = {"epochs": 2, "batch_size": 16, "set": {"unfreeze": 0.5, "views": 2}}
for_each_method = pytest.mark.parametrize("method", [{}, FINE_TUNING], ids=["frozen", "fine-tuned"])


@pytest.fixture
def upload_backbone(hub):
    def upload_backbone(name="test_efficientnet", side=32, **changes):
        torch.manual_seed(0)
        size = {"img_size": side} if "vit" in name else {}
        weights = timm.create_model(name, num_classes=7, **size).state_dict()
        inputs = {"input_size": [3, side, side], "mean": MEAN, "std": [0.2] * 3}
        inputs["fixed_input_size"] = bool(size)
        config = {"architecture": name, "num_classes": 7, "pretrained_cfg": inputs} | changes
        hub.files[f"timm/{name}"] = {
            "config.json": json.dumps(config).encode(),
            "model.safetensors": safetensors.torch.save(weights),
        }
        options = {"device": "cpu", "precision": "float32", "report": False}
        return {"init": f"hf-hub:timm/{name}", **options}

    return upload_backbone


@pytest.fixture
def train_until_first_save(monkeypatch):
    def save_and_interrupt(self, state, save_state=RunDirectory.save_state):
        save_state(self, state)
        raise KeyboardInterrupt

    def train_until_first_save(data, **options):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(loop, "STEP_SAVE_INTERVAL_SECONDS", 0)
            patch.setattr(RunDirectory, "save_state", save_and_interrupt)
            lookthem.train(data, **options)

    return train_until_first_save


def read_settings(run):
    return json.loads((run.path / "run.json").read_text())["settings"]


@for_each_method
def test_the_result_is_an_ordinary_model(upload_backbone, hub, photos, monkeypatch, method):
    options = upload_backbone("test_vit") | {"image_size": 48, "report": True}
    run = lookthem.train(photos, **options, **method)
    assert run.accuracy == 1
    lookthem.publish(run.path, "someone/colours")
    assert b"test_vit" in hub.files["someone/colours"]["README.md"]
    image = photos / "test/red/0.png"
    (published,) = lookthem.load("hf-hub:someone/colours", device="cpu").predict(image)

    hub.files.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    classifier = lookthem.load(run.path, device="cpu")
    assert isinstance(classifier.model, MultiLayerClassifier) == (not method)
    assert classifier.preprocessing.shape == (48, 48, 3)
    assert list(classifier.preprocessing.mean) == MEAN
    assert lookthem.load(run.path, device="cpu").predict(image) == [published]
    assert published.label == "red"
    assert lookthem.evaluate(run.path, photos, device="cpu").accuracy == 1
    assert lookthem.explain(classifier, image).label == "red"


def test_fine_tuning_trains_the_last_layers_of_a_model_that_timm_loads(
    upload_backbone, hub, photos
):
    run = lookthem.train(photos, **upload_backbone("test_vit"), **FINE_TUNING)
    source = safetensors.torch.load(hub.files["timm/test_vit"]["model.safetensors"])
    model = lookthem.load(run.path, device="cpu").model
    first, last = "blocks.0.mlp.fc1.weight", "blocks.5.mlp.fc1.weight"
    assert torch.equal(model.state_dict()[first].half(), source[first].half())
    assert not torch.equal(model.state_dict()[last].half(), source[last].half())
    in_timm = timm.create_model(f"local-dir:{run.path}", pretrained=True).eval()
    images = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(in_timm(images), model(images))


def test_without_timm_the_error_has_the_install_command(upload_backbone, photos, monkeypatch):
    options = upload_backbone()
    run = lookthem.train(photos, **options)
    monkeypatch.setitem(sys.modules, "timm", None)
    for call in (lambda: lookthem.load(run.path), lambda: lookthem.train(photos, **options)):
        with pytest.raises(LookThemError, match=r"^The architecture .* pip install timm"):
            call()


@pytest.mark.parametrize(
    ("name", "method", "int8"),
    [
        ("test_efficientnet", FINE_TUNING, False),
        ("test_efficientnet", {}, False),
        ("test_vit", {}, True),
    ],
)
def test_the_result_exports(upload_backbone, photos, name, method, int8):
    runtime = pytest.importorskip("onnxruntime")
    run = lookthem.train(photos, **upload_backbone(name), **method, validation=0.4)
    session = runtime.InferenceSession(lookthem.export(run.path, "model.onnx", int8=int8))
    pixels = torch.arange(3 * 3072).byte().view(3, 32, 32, 3)
    actual = session.run(["probabilities"], {"pixels": pixels.numpy()})[0]
    expected = lookthem.load(run.path).probabilities(pixels).numpy()
    assert actual == pytest.approx(expected, abs=0.01 if int8 else 1e-3)


@for_each_method
def test_resuming_is_exact(upload_backbone, photos, train_until_first_save, method):
    options = upload_backbone() | method
    expected = lookthem.train(photos, **options).path / "model.safetensors"
    train_until_first_save(photos, out="out", **options)
    assert RunDirectory(Path("out")).read_state().record["step"] > 0
    lookthem.train(photos, out="out", resume=True, **options)
    assert Path("out/model.safetensors").read_bytes() == expected.read_bytes()


def test_a_run_saved_without_the_fine_tune_setting_resumes_as_fine_tuning(
    upload_backbone, photos, train_until_first_save, monkeypatch
):
    options = upload_backbone()
    with monkeypatch.context() as patch:
        patch.setattr(recipe, "MAX_ROWS", 0)
        train_until_first_save(photos, out="out", **options)
    state = RunState.read(path := RunDirectory(Path("out")).state_path)
    del state.record["settings"]["fine_tune"], state.record["settings"]["turns"]
    state.write(path)
    assert read_settings(lookthem.train(photos, out="out", resume=True, **options))["fine_tune"]


def test_the_cache_of_frozen_layers_changes_nothing(upload_backbone, photos, monkeypatch):
    options = upload_backbone() | FINE_TUNING
    expected = [row["train_loss"] for row in lookthem.train(photos, **options).history]
    monkeypatch.setattr(fine_tuning, "MAX_CACHE_BYTES", 0)
    actual = [row["train_loss"] for row in lookthem.train(photos, **options).history]
    assert actual == pytest.approx(expected, abs=1e-3)


def test_a_frozen_run_reports_a_wrong_label_first(upload_backbone, photos):
    data = Path(shutil.copytree(photos, "data"))
    (data / "train/red/0.png").rename(data / "train/blue/wrong.png")
    run = lookthem.train(data, **upload_backbone() | {"report": True}, validation=0)
    suspects = (run.path / "report.html").read_text().partition("likely to be mislabelled")[2]
    assert suspects.index("wrong.png") + len("wrong") == suspects.index(".png")
    assert lookthem.load(run.path).config.temperature != 1  # With no validation image.


def test_int8_quantization_hardly_changes_a_frozen_backbone(upload_backbone, photos):
    run = lookthem.train(photos, **upload_backbone("test_vit"), set={"views": 1})
    weight = lookthem.load(run.path, device="cpu").model.backbone.blocks[0].mlp.fc1.weight
    values, scale = quantize_weights(original := weight.detach().numpy(), (1,))
    assert (abs(values * scale - original) / scale).max() < 0.15  # 0.5 for other weights.


def test_a_frozen_run_samples_images_past_its_limit(upload_backbone, photos, monkeypatch):
    monkeypatch.setattr(frozen, "MAX_ROWS", 12)
    assert lookthem.train(photos, **upload_backbone()).history[0]["step"] == 12


@pytest.mark.parametrize("name", ["test_vit", "mobilenetv3_small_050"])
def test_a_frozen_run_can_start_from_another(upload_backbone, photos, name):
    options = upload_backbone(name) | {"set": {"views": 1}}
    first = lookthem.train(photos, **options)
    second = lookthem.train(photos, **options | {"init": first.path})
    expected, actual = (lookthem.load(run.path).model.backbone for run in (first, second))
    # Rounding to the int8 grid again can move a weight by one float16 step.
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), atol=1e-6, rtol=2e-3)
    with pytest.raises(LookThemError, match="Pass the timm model that it started from"):
        lookthem.train(photos, init=first.path, epochs=1)


def test_a_large_transformer_defaults_to_224_pixels(upload_backbone):
    source = upload_backbone("test_vit", side=528)["init"]
    assert read_initial_model(source, None).preprocessing.shape == (224, 224, 3)
    assert read_initial_model(source, 528).preprocessing.shape == (528, 528, 3)
    source = upload_backbone(side=528)["init"]
    assert read_initial_model(source, None).preprocessing.shape == (528, 528, 3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"fine_tune": False, "unfreeze": 0.5}, "unfreeze would have no effect"),
        ({"fine_tune": True, "turns": 1}, "0 with fine_tune"),
        ({"fine_tune": "yes"}, "fine_tune must be bool"),
        ({"turns": 1.5}, "turns must be 0, 1, 2 or 3"),
        ({"views": 0}, "views must be from 1"),
    ],
)
def test_invalid_settings_are_refused(upload_backbone, photos, settings, message):
    with pytest.raises(LookThemError, match=message):
        lookthem.train(photos, **upload_backbone(), set=settings)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architecture": "hf-hub:someone/other"}, "must be a timm architecture's name"),
        ({"architecture": "absent"}, "no architecture named absent"),
        ({"model_args": {"checkpoint_path": "weights.pt"}}, "passes no model_args"),
    ],
)
def test_a_config_selects_only_a_registered_architecture(upload_backbone, photos, changes, message):
    with pytest.raises(LookThemError, match=message):
        lookthem.train(photos, **upload_backbone(**changes))


@pytest.mark.parametrize("layers", [["conv_stem"], ["bn1", "bn1"], "bn1", [1]])
def test_invalid_feature_layers_are_reported_as_damage(upload_backbone, photos, layers):
    path = lookthem.train(photos, **upload_backbone(), set={"views": 1}).path / "config.json"
    config = json.loads(path.read_text())
    config["model_args"]["feature_layers"] = layers
    path.write_text(json.dumps(config))
    with pytest.raises(LookThemError, match=r"is damaged: .*(feature_layers|no norm layer)"):
        lookthem.load(path.parent)


def test_loading_a_timm_model_suggests_fine_tuning(upload_backbone):
    with pytest.raises(LookThemError, match="as --init"):
        lookthem.load(upload_backbone()["init"])


@pytest.mark.parametrize("name", ["test_resnet", "test_convnext", "test_efficientnet"])
def test_the_prefix_and_the_suffix_compose_to_the_model(name):
    model, images = timm.create_model(name, num_classes=3).eval(), torch.randn(2, 3, 64, 64)
    prefix, suffix = split_model(model, images[:1], 0.6)
    torch.testing.assert_close(suffix(prefix(images)), model(images))
    assert 0.05 < count_flops(suffix, prefix(images)) / count_flops(model, images) <= 0.6


def test_fine_tuning_needs_many_images_of_each_class_and_a_cheap_backbone():
    assert is_fine_tuning_better(2500, 10, 4e8)
    assert not is_fine_tuning_better(500, 2, 4e8)
    assert not is_fine_tuning_better(2500, 100, 4e8)
    assert not is_fine_tuning_better(2500, 10, 1e10)
    assert is_fine_tuning_better(10_000, 1000, 1e10)


def test_training_stops_on_a_plateau_and_not_on_a_spike():
    assert is_plateau([0.9, 0.5, 0.6, 0.52, 0.51], 3)
    assert not is_plateau([0.9, 0.5, 0.6, 0.52, 0.7], 3)
    assert not is_plateau([0.9, 0.6, 0.5, 0.52, 0.51], 3)
    assert not is_plateau([0.9, 0.5, 0.6, 0.52, 0.51], 0)
