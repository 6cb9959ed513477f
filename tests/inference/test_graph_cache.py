import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from saved_models import add_statistics, generate_pixels, make_classifier
from torch import nn

import lookthem
from lookthem.inference.classifier import Classifier
from lookthem.inference.graph_cache import GraphCache, is_fusion_supported
from lookthem.models.backbone import Backbone
from lookthem.models.multilayer import select_feature_layers

pytestmark = pytest.mark.skipif(not is_fusion_supported(), reason="needs x86")


def assert_graph_matches_network(classifier, is_fused=True):
    fused = replace(classifier, graph_cache=GraphCache(True))
    shape = classifier.preprocessing.shape
    for seed, count in enumerate([1, 3, 1, 3]):
        pixels = np.stack([generate_pixels(10 * seed + i, shape) for i in range(count)])
        expected = classifier.compute_logits(pixels)
        torch.testing.assert_close(fused.compute_logits(pixels), expected, rtol=1e-4, atol=1e-4)
    assert fused.graph_cache.is_enabled == is_fused


@pytest.mark.parametrize(
    ("preset", "changes"),
    [
        ("hybrid-quick", {"width": 24}),
        ("hybrid-tiny", {"activation": "silu", "shape": (13, 17, 1)}),
        ("one-layer", {}),
        ("pure-tiny", {"activation": "tanh"}),
        *[("pure-tiny", {"mixer": m}) for m in ("log-ratio", "softmax", "conv", "mean", "none")],
    ],
)
def test_a_graph_matches_its_network(preset, changes):
    assert_graph_matches_network(make_classifier(preset, **changes))


@pytest.mark.parametrize("name", ["test_efficientnet", "test_resnet", "test_convnext", "test_vit"])
@pytest.mark.parametrize("is_multilayer", [False, True])
def test_a_graph_matches_a_timm_network(name, is_multilayer):
    pytest.importorskip("timm")
    config = make_classifier(shape=(32, 32, 3)).config
    backbone = Backbone(name, name == "test_vit")
    if is_multilayer:
        network = backbone.build_timm_model(0, config.preprocessing.shape).eval()
        layers = select_feature_layers(network, torch.zeros(1, 3, 32, 32))
        backbone = replace(backbone, feature_layers=layers)
    config = replace(config, architecture=backbone)
    torch.manual_seed(0)
    network = config.build_model()
    with torch.no_grad():
        for parameter in network.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
        network(torch.randn(8, 3, 32, 32))  # Changes the batch norms' statistics.
    assert_graph_matches_network(Classifier(network.eval(), config))


class BranchingNetwork(nn.Linear):
    def forward(self, images):
        colors = images.mean((2, 3))
        return super().forward(colors if colors[0, 0] > colors[0, 1] + 0.5 else -colors)


class AccumulatingNetwork(nn.Linear):
    def forward(self, images):
        return super().forward(torch.zeros(len(images), 3).add_(images.mean((2, 3))))


class OpaqueNetwork(nn.Linear):
    def forward(self, images):
        with ThreadPoolExecutor(1) as pool:  # The recorder sees only its own thread's calls.
            colors = pool.submit(torch.mean, images, (2, 3)).result()
        return super().forward(colors + images[:, :, 0, 0])


@pytest.mark.parametrize("network_class", [BranchingNetwork, AccumulatingNetwork, OpaqueNetwork])
def test_a_network_that_cannot_be_recorded_runs_as_it_is(network_class):
    classifier = Classifier(network_class(3, 5), make_classifier().config)
    assert_graph_matches_network(classifier, is_fused=False)


@pytest.mark.parametrize("shape", [(24, 32, 3), (2, 37, 1)])
def test_a_graph_matches_the_unfamiliarity(shape):
    classifier = add_statistics(make_classifier(shape=shape))
    fused = replace(classifier, graph_cache=GraphCache(True))
    for pixels in (np.zeros(shape, np.uint8), generate_pixels(300, shape)):
        actual, expected = (
            c.run_batch(pixels[None], with_unfamiliarity=True) for c in (fused, classifier)
        )
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)
    assert fused.graph_cache.is_enabled


def test_changes_to_the_model_apply(saved_model):
    classifier, pixels = lookthem.load(saved_model), generate_pixels(0, (24, 32, 3))[None]
    before = classifier.compute_logits(pixels)
    classifier.model.stem.weight.data.mul_(2)
    expected = Classifier(classifier.model, classifier.config).compute_logits(pixels)
    assert not torch.allclose(expected, before)
    assert torch.equal(classifier.compute_logits(pixels), expected)


def test_a_classifier_can_be_copied_and_shared_by_threads(saved_model):
    classifier = lookthem.load(saved_model)
    batches = [generate_pixels(i, (24, 32, 3))[None].repeat(1 + i % 3, 0) for i in range(24)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(classifier.probabilities, batches))
    for other in (copy.deepcopy(classifier), pickle.loads(pickle.dumps(classifier))):
        torch.testing.assert_close(results, [*map(other.probabilities, batches)])
