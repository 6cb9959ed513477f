"""The head on a timm backbone's pooled norm layers."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from lookthem.models import multilayer
from lookthem.models.multilayer import MultiLayerClassifier, select_feature_layers

timm = pytest.importorskip("timm")


def build_classifier(name, side=32, **options):
    torch.manual_seed(0)
    backbone = timm.create_model(name, num_classes=0, **options).eval()
    layers = select_feature_layers(backbone, torch.zeros(1, 3, side, side))
    return MultiLayerClassifier(backbone, layers, 3).requires_grad_(False)


def test_the_features_are_statistics_of_each_norm_layer():
    model, images = build_classifier("test_resnet", 64), torch.randn(2, 3, 64, 64)
    first = model.backbone.bn1(model.backbone.conv1(images))
    last = model.backbone.forward_features(images)
    groups = model.forward_features(images).split(model.group_sizes, 1)
    first_index = 2 * model.layer_names.index("bn1")
    for x, index in ((first, first_index), (last, len(groups) - 2)):
        torch.testing.assert_close(groups[index], x.mean((2, 3)))
        torch.testing.assert_close(groups[index + 1], (x.var((2, 3), correction=0) + 1e-6) ** 0.25)


def test_a_transformer_adds_its_class_token():
    model, images = build_classifier("test_vit", img_size=32), torch.randn(2, 3, 32, 32)
    actual = model.forward_features(images).split(model.group_sizes, 1)[-1]
    torch.testing.assert_close(actual, model.backbone.forward_features(images)[:, 0])


@pytest.mark.parametrize(
    "name",
    ["test_convnext", "test_mambaout", "test_nfnet", "test_efficientnet_gn", "mobilevit_xxs"],
)
def test_an_image_has_the_same_features_in_any_batch(name):
    model, images = build_classifier(name, 64), torch.randn(3, 3, 64, 64)
    expected = torch.cat([model.forward_features(image[None]) for image in images])
    assert expected.shape[1] == model.head.in_features
    torch.testing.assert_close(model.forward_features(images), expected, atol=1e-3, rtol=1e-3)


def test_a_wide_backbone_gives_evenly_spaced_layers(monkeypatch):
    whole = build_classifier("test_efficientnet")
    monkeypatch.setattr(multilayer, "MAX_FEATURES", whole.head.in_features // 2)
    assert build_classifier("test_efficientnet").layer_names[::-1] == whole.layer_names[::-2]


def test_threads_can_share_a_model():
    model, batches = build_classifier("test_efficientnet"), torch.randn(8, 1, 3, 32, 32)
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(model, batches)), list(map(model, batches)))
