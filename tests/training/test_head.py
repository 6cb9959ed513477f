"""The closed-form head, against ridge regression that is refitted for each held-out group."""

import numpy as np
import pytest
import torch

from lookthem.data import ImageSet
from lookthem.training.backbone.head import _solve_ridge, fit_head, sample_by_class


def build_images(labels):
    pixels = np.random.default_rng(0).integers(0, 256, (len(labels), 8, 8, 3), np.uint8)
    classes = tuple(map(str, range(max(labels) + 1)))
    return ImageSet(pixels, np.array(labels), classes, [""] * len(labels))


def compute_logits(head, features):
    return ((features - head.mean) / head.scale @ head.weight.T + head.bias) / head.temperature


@pytest.mark.parametrize("seed", range(4))
def test_held_out_predictions_are_those_of_a_refit(seed):
    torch.manual_seed(seed)
    view_count, groups = 1 + seed, torch.randint(8, (12,))
    x, targets = torch.randn(view_count, 12, 5), torch.randn(12, 3)
    _, actual = _solve_ridge(x.flatten(0, 1) @ x.flatten(0, 1).T, targets, groups.numpy(), 0.3)
    for index, group in enumerate(groups):
        rows, y = (
            x[:, groups != group].flatten(0, 1),
            targets[groups != group].repeat(view_count, 1),
        )
        gram = rows.T @ rows + 0.3 * view_count**0.5 * torch.eye(5)
        expected = x[0, index] @ torch.linalg.solve(gram, rows.T @ y)
        torch.testing.assert_close(actual[index], expected, atol=1e-3, rtol=0)


def test_confidence_matches_accuracy_on_new_data():
    torch.manual_seed(0)
    labels = torch.arange(5000) % 4
    features = 0.15 * torch.randn(4, 200)[labels] + torch.randn(5000, 200)
    head = fit_head(features[None, :1000], build_images(labels[:1000].tolist()), [100, 100])
    confidence, predicted = compute_logits(head, features[1000:]).softmax(1).max(1)
    accuracy = (predicted == labels[1000:]).float().mean().item()
    assert 0.6 < accuracy < 0.95
    assert confidence.mean().item() == pytest.approx(accuracy, abs=0.03)


def test_a_view_that_changes_the_class_is_not_used():
    torch.manual_seed(0)
    labels, centers = torch.arange(60) % 2, torch.randn(2, 20)
    views = torch.stack([centers[labels], centers[1 - labels]]) + 0.3 * torch.randn(2, 60, 20)
    head = fit_head(views, build_images(labels.tolist()), [20], view_counts=(1, 2))
    assert compute_logits(head, centers).softmax(1).diagonal().min() > 0.9


def test_a_rare_class_is_predicted_about_as_well_as_a_common_one():
    torch.manual_seed(0)
    centers, labels = 0.15 * torch.randn(2, 300), torch.tensor([0] * 100 + [1] * 10)
    features = centers[labels] + torch.randn(110, 300)
    head = fit_head(features[None], build_images(labels.tolist()), [300])
    for label, center in enumerate(centers):
        predicted = compute_logits(head, center + torch.randn(500, 300)).argmax(1)
        assert (predicted == label).float().mean() > 0.6


@pytest.mark.parametrize("features", [torch.eye(2), torch.full((2, 2), 0.1), torch.zeros(2, 2)])
def test_one_image_of_each_class_is_enough(features):
    logits = compute_logits(fit_head(features[None], build_images([0, 1]), [1, 1]), features)
    assert logits.isfinite().all()
    assert logits.argmax(1).tolist() == [0, 1] or torch.equal(*features)


def test_sampling_keeps_the_rare_classes_whole():
    labels = np.repeat([0, 1, 2], [50, 3, 20])
    assert np.bincount(labels[sample_by_class(labels, 23, seed=0)]).tolist() == [10, 3, 10]
    assert sample_by_class(labels, 100, seed=0).tolist() == list(range(73))
