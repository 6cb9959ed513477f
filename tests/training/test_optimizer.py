from copy import deepcopy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from lookthem.models.classifier import ImageClassifier
from lookthem.models.presets import PRESETS
from lookthem.training.muon import Muon, orthogonalize
from lookthem.training.optimizer import ScheduledOptimizers, compute_rate_factor
from lookthem.training.recipes import Recipe

RECIPE = Recipe(epochs=1, batch_size=8, warmup=0.0)


def build_model(name="hybrid-tiny", memory_format=torch.channels_last):
    torch.manual_seed(0)
    images = torch.randn(8, 3, 16, 16).cumsum(2)
    model = ImageClassifier(PRESETS[name], 8, 3, 16)
    model.initialize_weights(images)
    return model.to(memory_format=memory_format), images


def build_optimizers(model, recipe, images):
    return ScheduledOptimizers(model, recipe, images, torch.float32)


def train_steps(model, optimizer, images, steps, scale=1.0):
    for _ in range(steps):
        model.zero_grad()
        loss = F.cross_entropy(model(images), torch.arange(8))
        (scale * loss).backward()
        optimizer.step()
    return loss.item()


@pytest.mark.parametrize("name", ["one-layer", "pure-tiny", "hybrid-tiny"])
def test_every_parameter_changes_and_a_batch_is_learned(name):
    model, images = build_model(name)
    before = deepcopy(model)
    assert (
        train_steps(
            model, build_optimizers(model, replace(RECIPE, weight_decay=0), images), images, 25
        )
        < 0.1
    )
    for (key, p), old in zip(model.named_parameters(), before.parameters(), strict=True):
        assert not torch.equal(p, old), key


@pytest.mark.parametrize("shape", [(2, 8, 40), (2, 40, 8)])
def test_orthogonalize_approaches_the_polar_factor(shape):
    matrices = 1e-3 * torch.randn(shape, generator=torch.Generator().manual_seed(0))
    u, _, vh = torch.linalg.svd(matrices, full_matrices=False)
    inner = u.mT @ orthogonalize(matrices, torch.float32) @ vh.mT
    torch.testing.assert_close(inner, torch.eye(8).expand(2, 8, 8), atol=0.35, rtol=0)


def test_muon_supports_schedulers_closures_and_state_dicts():
    def train_layer(layer, muon):
        scheduler = torch.optim.lr_scheduler.ExponentialLR(muon, 0.5)

        def compute_loss():
            muon.zero_grad()
            (loss := layer(inputs).square().mean()).backward()
            return loss

        losses = [(muon.step(compute_loss).item(), scheduler.step())[0] for _ in range(2)]
        assert losses[1] < losses[0]

    torch.manual_seed(0)
    inputs, layer = torch.randn(9, 6), torch.nn.Linear(6, 4, bias=False)
    train_layer(layer, muon := Muon(layer.parameters(), 0.04, 0.9, 0.0, torch.float32))
    assert muon.param_groups[0]["lr"] == 0.01
    layer_copy = deepcopy(layer)
    restored = Muon(layer_copy.parameters(), 1.0, 0.0, 0.0, torch.float32)
    restored.load_state_dict(deepcopy(muon.state_dict()))
    train_layer(layer, muon)
    train_layer(layer_copy, restored)
    assert torch.equal(layer.weight, layer_copy.weight)


def test_memory_format_and_loss_scale_do_not_matter():
    weights = []
    for memory_format, scale in ((torch.channels_last, 1.0), (torch.contiguous_format, 1024.0)):
        model, images = build_model(memory_format=memory_format)
        train_steps(model, build_optimizers(model, RECIPE, images), images, 2, scale)
        weights.append([p for p in model.parameters() if p.ndim == 4])
    torch.testing.assert_close(*weights, atol=1e-3, rtol=0)


def test_the_state_is_all_that_a_resume_needs():
    model, images = build_model()
    optimizer = build_optimizers(model, RECIPE, images)
    train_steps(model, optimizer, images, 2)
    model_copy = deepcopy(model)
    resumed = build_optimizers(model_copy, RECIPE, torch.randn_like(images))
    for name, tensor in resumed.get_state_tensors().items():
        tensor.copy_(optimizer.get_state_tensors()[name])
    train_steps(model, optimizer, images, 2)
    train_steps(model_copy, resumed, images, 2)
    torch.testing.assert_close(model.state_dict(), model_copy.state_dict(), atol=0, rtol=0)


def test_a_frozen_patch_embedding_slows_to_a_stop():
    distances = []
    for freeze, progress in ((0, 0.25), (0.5, 0.25), (0.5, 0.5)):
        model, images = build_model()
        torch.nn.init.normal_(model.head.weight)
        before = model.stem.weight.clone()
        optimizer = build_optimizers(model, replace(RECIPE, freeze=freeze), images)
        optimizer.set_progress(progress)
        train_steps(model, optimizer, images, 1)
        distances.append((model.stem.weight - before).norm().item())
    assert distances[0] > 0 and distances[1:] == pytest.approx(
        [distances[0] * 0.5 / 0.75, 0], rel=1e-3
    )
    assert model.stem.weight.grad is None


def test_the_rate_rises_then_falls_to_zero():
    rates = [compute_rate_factor(progress, warmup=0.1) for progress in (0, 0.1, 0.5, 1)]
    assert rates == pytest.approx([0.1, 0.9, 0.5, 0])
