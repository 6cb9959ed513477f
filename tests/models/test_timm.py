import pytest
import torch
from PIL import Image
from saved_models import CLASSES, make_classifier, save_classifier, write_image

import lookthem
from lookthem.models.presets import PRESETS

timm = pytest.importorskip("timm")
pytest.importorskip("lookthem.timm")


@pytest.mark.parametrize("shape", [(24, 32, 3), (28, 28, 1)])
@pytest.mark.parametrize("preset", PRESETS)
def test_timm_with_its_own_transform_answers_as_predict(preset, shape, tmp_path):
    photos = [write_image(tmp_path / f"{i}.png", i, (40 + 9 * i, 70)) for i in range(6)]
    directory = save_classifier(
        tmp_path / "m", make_classifier(preset, shape=shape, depth=1), half=True
    )
    model = timm.create_model(f"local-dir:{directory}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    mode = "RGB" if shape[2] == 3 else "L"
    actual = model(torch.stack([transform(Image.open(p).convert(mode)) for p in photos])).softmax(1)
    predictions = lookthem.load(directory).predict(photos, top_k=5)
    assert model.pretrained_cfg["label_names"] == list(CLASSES)
    expected = torch.tensor([[p.top_k[name] for name in CLASSES] for p in predictions])
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_behaves_as_timm_users_expect(preset):
    name = "lookthem_" + preset.replace("-", "_")
    assert name in timm.list_models("lookthem*")
    model = timm.create_model(name, num_classes=7, in_chans=2).eval()
    assert model.architecture == PRESETS[preset]
    side = model.pretrained_cfg["input_size"][1]
    x = torch.randn(2, 2, side, side)
    features = model.forward_features(x)
    assert features.shape == (2, model.num_features, *model.pretrained_cfg["pool_size"])
    assert model(x).shape == (2, 7)
    assert torch.equal(model.forward_head(features), model(x))
    pooled = model.forward_head(features, pre_logits=True)
    model.reset_classifier(0)
    assert torch.equal(model(x), pooled)

    backbone = timm.create_model(name, in_chans=2, features_only=True).eval()
    backbone.body.load_state_dict(model.state_dict())
    levels, info = backbone(x), backbone.feature_info
    assert [tuple(level.shape[1:3]) for level in levels] == [
        (channels, pytest.approx(side / reduction, abs=0.99))
        for channels, reduction in zip(info.channels(), info.reduction(), strict=True)
    ]
    assert torch.equal(levels[-1], features)


def test_saved_weights_adapt_to_other_classes_and_channels(tmp_path):
    saved = save_classifier(tmp_path / "model")
    original = lookthem.load(saved, device="cpu").model
    model = timm.create_model(f"local-dir:{saved}", pretrained=True, num_classes=3, in_chans=1)
    x = torch.randn(2, 1, 24, 32, generator=torch.Generator().manual_seed(0))
    assert model.eval()(x).shape == (2, 3)
    expected = original.forward_features(x.expand(-1, 3, -1, -1))
    torch.testing.assert_close(model.forward_features(x), expected, rtol=0, atol=1e-3)
    backbone = timm.create_model(
        f"local-dir:{saved}", pretrained=True, features_only=True, out_indices=(-1,)
    )
    (last,) = backbone.eval()(x.expand(-1, 3, -1, -1))
    torch.testing.assert_close(last, expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("name", ["lookthem_pure_tiny", "lookthem_mnist"])
def test_an_entry_point_takes_a_device_and_a_dtype(name):
    model = timm.create_model(name, device="meta", dtype=torch.float64)
    assert {(p.device.type, p.dtype) for p in model.parameters()} == {("meta", torch.float64)}


@pytest.mark.parametrize(("name", "side"), [("hybrid_small", 32), ("hybrid_small_64px", 64)])
def test_a_preset_states_its_image_size(name, side):
    assert list(timm.get_pretrained_cfg(f"lookthem_{name}").input_size) == [3, side, side]
