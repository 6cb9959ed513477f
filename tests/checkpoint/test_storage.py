import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.torch
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image
from saved_models import generate_pixels, make_classifier, save_classifier

import lookthem
from lookthem.checkpoint import sources
from lookthem.utils.devices import select_device
from lookthem.utils.errors import LookThemError

quick_settings = settings(
    max_examples=60, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck)
)


@pytest.fixture
def directory(saved_model, tmp_path):
    return Path(shutil.copytree(saved_model, tmp_path / "copy"))


def edit_config(directory, change):
    config = json.loads((directory / "config.json").read_text())
    change(config)
    (directory / "config.json").write_text(json.dumps(config))


def test_save_and_load_round_trip(tmp_path):
    original = make_classifier()
    state = torch.get_rng_state()
    loaded = lookthem.load(save_classifier(tmp_path / "m", original), device="cpu")
    assert torch.equal(state, torch.get_rng_state())
    assert loaded.config == original.config
    assert not loaded.model.training
    torch.testing.assert_close(
        loaded.model.state_dict(), original.model.state_dict(), rtol=0, atol=0
    )
    assert sorted(p.name for p in (tmp_path / "m").iterdir()) == [
        "config.json",
        "model.safetensors",
    ]


def test_half_storage_is_smaller_and_never_overflows(saved_model, tmp_path):
    original = make_classifier()
    half = save_classifier(tmp_path / "half", original, half=True)
    sizes = [(directory / "model.safetensors").stat().st_size for directory in (half, saved_model)]
    assert sizes[0] < 0.65 * sizes[1]
    pixels = generate_pixels(0, original.preprocessing.shape)[None]
    actual = lookthem.load(half).probabilities(pixels)
    torch.testing.assert_close(actual, original.probabilities(pixels), rtol=0, atol=0.05)

    max(original.model.parameters(), key=torch.numel).data.flatten()[0] = 1e6
    loaded = lookthem.load(save_classifier(tmp_path / "large", original, half=True))
    assert max(loaded.model.parameters(), key=torch.numel).max() == 1e6


def test_diverged_weights_are_not_saved(tmp_path):
    classifier = make_classifier()
    classifier.model.head.bias.data[0] = torch.nan
    with pytest.raises(LookThemError, match=r"head\.bias contains NaN"):
        save_classifier(tmp_path / "m", classifier)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c.update(format_version=3, model_args=None), "format 3, from a newer"),
        (lambda c: c.pop("format_version"), "no format_version"),
        (lambda c: c.pop("label_names"), "damaged: it has no 'label_names'"),
        (lambda c: c["model_args"].pop("stride"), "damaged: it has no 'stride'"),
        (lambda c: c["model_args"].pop("activation"), "damaged: it has no 'activation'"),
        (lambda c: c["label_names"].pop(), "4 names for 5 classes"),
        (lambda c: c.update(label_names=["a"] * 5), "distinct"),
        (lambda c: c["model_args"].update(colour="red"), "damaged.*colour"),
        (lambda c: c["model_args"].update(activation="os.system"), "damaged.*activation"),
        (lambda c: c["model_args"].update(depth=10**9), "damaged.*depth"),
        (lambda c: c["model_args"].update(width=4096, depth=64), "damaged"),  # tens of gigabytes
        (lambda c: c["pretrained_cfg"].update(input_size=[3, 10**6, 10**6]), "damaged.*size"),
        (lambda c: c["pretrained_cfg"].update(input_size=[3, 4096, 4096]), "damaged.*too large"),
        (lambda c: c["pretrained_cfg"].update(std=[0, 1, 1]), "damaged.*std"),
        (lambda c: c["pretrained_cfg"].update(std=[1e-40, 1, 1]), "damaged.*std"),
        (lambda c: c["pretrained_cfg"].update(mean=[]), "damaged.*mean"),
        (lambda c: c["pretrained_cfg"].update(crop_mode="center"), "damaged.*crop_mode"),
    ],
)
def test_an_invalid_config_raises_a_clear_error(directory, change, message):
    edit_config(directory, change)
    with pytest.raises(LookThemError, match=message):
        lookthem.load(directory)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: w.pop("head.bias"), "missing weights head.bias"),
        (lambda w: w.update(extra=torch.ones(1)), "unexpected weights extra"),
        (lambda w: w.update({"head.bias": torch.ones(2)}), r"head.bias has shape \[2\]"),
        (lambda w: w.update({"head.bias": torch.ones(5).int()}), "wrong dtype"),
        (lambda w: w["head.bias"].fill_(torch.inf), "NaN or infinity"),
    ],
)
def test_loading_is_strict(directory, saved_model, change, message):
    weights = safetensors.torch.load((saved_model / "model.safetensors").read_bytes())
    change(weights)
    safetensors.torch.save_file(weights, directory / "model.safetensors")
    with pytest.raises(LookThemError, match=message):
        lookthem.load(directory)


def test_non_finite_logits_raise(tmp_path, photos):
    classifier = make_classifier()
    classifier.model.stem.weight.data.fill_(3e38)
    with pytest.raises(LookThemError, match="NaN or infinity"):
        lookthem.load(save_classifier(tmp_path / "m", classifier)).predict(photos)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
@pytest.mark.parametrize("contents", [None, b"", b"[]", b"\xff\xfe\x00", b"[" * 10**5, "half"])
def test_the_error_names_a_corrupt_file(directory, name, contents):
    original = (directory / name).read_bytes()
    (directory / name).unlink()
    if contents is not None:
        (directory / name).write_bytes(
            original[: len(original) // 2] if contents == "half" else contents
        )
    with pytest.raises(LookThemError, match=f"{name} is (damaged|missing)"):
        lookthem.load(directory)


@quick_settings
@given(position=st.integers(1, 20_000), bit=st.integers(0, 7))
def test_the_checksum_detects_one_flipped_bit(directory, saved_model, position, bit):
    data = bytearray((saved_model / "model.safetensors").read_bytes())
    data[-position] ^= 1 << bit
    (directory / "model.safetensors").write_bytes(data)
    with pytest.raises(LookThemError, match="checksum"):
        lookthem.load(directory)


@quick_settings
@given(
    data=st.data(),
    value=st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
        lambda values: st.lists(values, max_size=4),
        max_leaves=4,
    ),
)
def test_any_config_value_loads_or_raises_a_clear_error(directory, saved_model, data, value):
    config = json.loads((saved_model / "config.json").read_text())
    part = data.draw(
        st.sampled_from(
            [config, config["model_args"], config["pretrained_cfg"], config["preprocessing"]]
        )
    )
    part[data.draw(st.sampled_from(sorted(part)))] = value
    (directory / "config.json").write_text(json.dumps(config))
    try:
        classifier = lookthem.load(directory)
    except LookThemError as error:
        assert str(directory) in str(error)
    else:
        assert len(classifier.classes) == 5


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_an_unreadable_file_is_not_reported_as_missing_or_damaged(directory, name):
    (directory / name).unlink()
    (directory / name).symlink_to(name)  # Unlike a permission error, this also stops root.
    with pytest.raises(LookThemError, match=f"cannot read .*{name}: Too many levels"):
        lookthem.load(directory)


def test_a_git_lfs_pointer_is_recognized(directory):
    (directory / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(LookThemError, match="git lfs pull"):
        lookthem.load(directory)


def test_only_a_local_model_shadows_a_published_name(saved_model, monkeypatch):
    monkeypatch.setattr(sources, "list_published_models", lambda: {"mnist": saved_model})
    Path("mnist").mkdir()
    assert sources.resolve_model_directory("mnist") == saved_model
    assert sources.resolve_model_directory(save_classifier(Path("mnist")).name) == Path("mnist")
    assert sources.resolve_model_directory("mnist/model.safetensors") == Path("mnist")


@pytest.mark.parametrize("name", ["cuda:99", "tpu", "meta"])
def test_an_unavailable_device_is_rejected(name):
    with pytest.raises(LookThemError, match=f"no device {name} here; choose auto, cpu"):
        select_device(name)


def test_preprocessing_settings_are_saved_and_applied(tmp_path):
    original = make_classifier(shape=(24, 32, 1))
    preprocessing = replace(original.preprocessing, white_level=1023, background=0)
    config = replace(original.config, preprocessing=preprocessing, polarity="dark_on_light")
    loaded = lookthem.load(save_classifier(tmp_path / "m", replace(original, config=config)))
    assert loaded.config == config
    pixels = generate_pixels(0, (24, 32, 1))[..., 0]
    ten_bit = Image.fromarray((pixels * (1023 / 255)).round().astype("u2"))
    assert loaded.predict(ten_bit) == loaded.predict(Image.fromarray(pixels))
