import json
import subprocess
import sys
from dataclasses import asdict, replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from lookthem import LogRatioAttention, LookThem, LookThemAttention, LookThemLayer
from lookthem.models.architecture import MIXERS, Architecture
from lookthem.models.classifier import ImageClassifier
from lookthem.models.presets import PRESETS
from lookthem.models.stages import MixerBlock, _interpolate_axis
from lookthem.models.whitening import compute_whitening_matrix

TINY = ["one-layer", "pure-tiny", "log-ratio-small", "hybrid-tiny"]


@pytest.fixture(autouse=True)
def _set_seed():
    torch.manual_seed(0)


def count_modules(model, kind):
    return sum(isinstance(module, kind) for module in model.modules())


@pytest.mark.parametrize("name", PRESETS)
def test_every_parameter_of_every_preset_gets_a_gradient(name):
    model = ImageClassifier(PRESETS[name], 5, 3, 32)
    F.cross_entropy(model(torch.randn(2, 3, 32, 32)), torch.tensor([0, 1])).backward()
    for key, p in model.named_parameters():
        assert p.grad.isfinite().all() and (p.grad.any() or key.endswith("bias")), key


@pytest.mark.parametrize("name", PRESETS)
def test_feature_info_describes_the_stages(name):
    with torch.device("meta"):
        model = ImageClassifier(PRESETS[name], 5, 3, 192)
        x = model.stem(torch.empty(2, 3, 192, 192))
        for info in model.feature_info:
            x = model.get_submodule(info["module"])(x)
            side = 192 // info["reduction"]
            assert x.shape[1:] == (info["num_chs"], side, side)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.sampled_from(TINY), st.integers(1, 5), st.integers(8, 41), st.integers(8, 41))
def test_any_image_shape_runs_and_samples_are_independent(name, channels, height, width):
    model = ImageClassifier(PRESETS[name], 3, channels, (height, width)).double().eval()
    x = torch.randn(3, channels, height, width, dtype=torch.float64)
    assert model(x).shape == (3, 3)
    torch.testing.assert_close(model(x)[1:2], model(x[1:2]))


@pytest.mark.parametrize("name", TINY)
def test_swapping_the_mixer_changes_nothing_else(name):
    def get_other_shapes(mixer):
        model = ImageClassifier(replace(PRESETS[name], mixer=mixer), 3)
        assert model(torch.randn(2, 3, 32, 32)).shape == (2, 3)
        return {key: v.shape for key, v in model.state_dict().items() if ".mixer" not in key}

    assert all(get_other_shapes(mixer) == get_other_shapes("none") for mixer in MIXERS)


@pytest.mark.parametrize("mixer", MIXERS)
@pytest.mark.parametrize("name", ["one-layer", "pure-tiny"])
def test_only_the_mixer_mixes_positions_in_a_pure_model(name, mixer):
    model = ImageClassifier(replace(PRESETS[name], mixer=mixer), 3).eval()
    patches = model.stem(torch.randn(1, 3, 32, 32)).detach().requires_grad_()
    model.stages(patches)[0, :, 3, 3].sum().backward()
    reached = patches.grad.any(1).sum()
    convolution_reach = min(8, 2 * PRESETS[name].depth + 1) ** 2
    assert reached == {"none": 1, "conv": convolution_reach}.get(mixer, 64)


def test_the_presets_hold_the_layers_that_they_claim():
    for name, architecture in PRESETS.items():
        with torch.device("meta"):
            model = ImageClassifier(architecture, 10)
        kind = LogRatioAttention if name.startswith("log-ratio") else LookThemAttention
        layers = count_modules(model, LookThemLayer), count_modules(model, kind)
        mixers = architecture.mixed_blocks or architecture.depth
        assert layers == ((1, 0) if name == "one-layer" else (0, mixers))
        assert architecture.family == ("hybrid" if name.startswith("hybrid") else "pure")


@pytest.mark.parametrize(("mixed", "expected"), [(0, "MMM"), (1, "--M"), (2, "-MM"), (9, "MMM")])
def test_the_last_blocks_are_the_ones_that_mix(mixed, expected):
    model = ImageClassifier(replace(PRESETS["pure-tiny"], depth=3, mixed_blocks=mixed), 2)
    assert "".join("M" if block.mixer else "-" for block in model.stages[-1].blocks) == expected


@pytest.mark.parametrize("mixer", MIXERS)
@pytest.mark.parametrize("name", TINY)
def test_skip_init_builds_every_tensor_on_the_given_device_and_dtype(name, mixer):
    architecture = replace(PRESETS[name], mixer=mixer)
    model = nn.utils.skip_init(ImageClassifier, architecture, 3, dtype=torch.float64)
    assert {p.dtype for p in model.parameters()} == {torch.float64}
    model = ImageClassifier(architecture, 3, device="meta")
    assert all(tensor.is_meta for tensor in model.state_dict().values())


def test_the_base_model_takes_a_device_and_a_dtype():
    model = LookThem(device="meta", dtype=torch.float64)
    assert {(p.device.type, p.dtype) for p in model.parameters()} == {("meta", torch.float64)}


@pytest.mark.parametrize("mixer", [mixer for mixer in MIXERS if mixer != "none"])
def test_initialization_zeroes_the_head_and_the_mixer_outputs(mixer):
    model = ImageClassifier(replace(PRESETS["pure-tiny"], mixer=mixer), 3)
    model.initialize_weights(images := torch.randn(4, 3, 32, 32))
    assert not model(images).any()
    x = torch.randn(2, 64, 3, 5)
    assert all(torch.equal(block(x), x + block.mlp(x)) for block in model.stages[-1].blocks)


@pytest.mark.parametrize("mixer", ["log-ratio", "conv"])
def test_a_block_passes_its_grid_size_and_applies_its_gain(mixer):
    architecture = Architecture(8, 1, 4, mixer=mixer, mlp_ratio=0, mixer_gain=0.5)
    block, x = MixerBlock(architecture, 15, 0), torch.randn(2, 8, 3, 5)
    mixed = block.mixer(block.mixer_norm(x).flatten(2).mT, grid_size=(3, 5))
    torch.testing.assert_close(block(x), x + 0.5 * mixed.mT.view(x.shape))


@pytest.mark.parametrize("name", TINY)
def test_weights_transfer_to_other_classes_and_sizes(name):
    source = ImageClassifier(PRESETS[name], 7, 3, 32).eval()
    same, larger = (ImageClassifier(PRESETS[name], 2, 3, side).eval() for side in (32, 48))
    same.transfer_from(source)
    larger.transfer_from(source)
    x = torch.randn(2, 3, 32, 32)
    assert torch.equal(same.forward_features(x), source.forward_features(x))
    assert torch.equal(larger.stem.weight, source.stem.weight)
    assert torch.equal(larger(torch.randn(2, 3, 48, 48)), torch.zeros(2, 2))


def test_positions_are_interpolated_bilinearly():
    grid = torch.randn(5, 5, 4)
    expected = F.interpolate(
        grid.permute(2, 0, 1)[None], (9, 3), mode="bilinear", align_corners=True
    )
    torch.testing.assert_close(
        _interpolate_axis(_interpolate_axis(grid, 9), 3), expected[0].permute(1, 2, 0)
    )


def test_whitening_decorrelates_patches():
    images = 10 * torch.randn(50, 2, 12, 12).cumsum(2)
    patches = F.unfold(images, 3).transpose(1, 2).flatten(0, 1) @ compute_whitening_matrix(
        images, 3
    )
    torch.testing.assert_close(patches.T @ patches / len(patches), torch.eye(18), atol=0.01, rtol=0)


@pytest.mark.parametrize("shape", [(1, 1, 8, 8), (4, 3, 8, 30)])
def test_blank_images_smaller_than_a_patch_initialise(shape):
    model = ImageClassifier(PRESETS["one-layer"], 2, shape[1], shape[2:])
    model.initialize_weights(torch.zeros(shape))
    assert model.stem.weight.isfinite().all()


def test_the_head_can_be_replaced_or_removed():
    model, x = ImageClassifier(PRESETS["hybrid-tiny"], 3), torch.randn(2, 3, 32, 32)
    for arguments, shape in [((6,), (2, 6)), ((0,), (2, 64)), ((0, ""), (2, 64, 4, 4))]:
        model.reset_classifier(*arguments)
        assert model(x).shape == shape


@pytest.mark.parametrize("name", PRESETS)
def test_an_architecture_survives_json(name):
    assert Architecture(**json.loads(json.dumps(asdict(PRESETS[name])))) == PRESETS[name]


@pytest.mark.parametrize(
    "change",
    [
        {"width": 10**9},
        {"depth": True},
        {"heads": 7},
        {"mixer": "other"},
        {"mixer_gain": float("nan")},
        {"mixer_gain": "1"},
        {"activation": "other"},
        {"convolutions": [1]},
        {"channels": 3},
        {"pools": [2, 0]},
        {"per_token_weights": "yes"},
    ],
)
def test_a_bad_value_is_named(change):
    with pytest.raises(ValueError, match=next(iter(change))):
        ImageClassifier(replace(PRESETS["hybrid-tiny"], **change), 2)


def test_the_presets_load_without_torch():
    code = "import sys, lookthem.models.presets; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
