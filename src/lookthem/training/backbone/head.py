"""Fitting a linear head to frozen features: ridge regression, cross-validated exactly."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lookthem.data import ImageSet
from lookthem.data.duplicates import group_duplicates
from lookthem.training.calibration import fit_temperature

MAX_ROWS = 6000  # Images times views. The solver's time is cubic in it.
_MAX_SELECTION_IMAGES = 1500
_PENALTIES = (0.01, 0.03, 0.1, 0.3, 1.0)  # For rows whose mean squared norm is 1.
# A feature is weighted by its relative depth to one of these powers. Textures are told apart by
# early layers, and classes like those of pretraining by the last.
_DEPTH_EXPONENTS = (0, 2, 16)
_SCALE_FLOOR = 0.1  # Of a group's mean standard deviation, so that no feature is amplified much.
_LOGIT_SCALE = 8.0  # Brings scores between 0 and 1 to where the best temperature is near 1.


@dataclass(frozen=True)
class FittedHead:
    """The logits are `(features - mean) / scale @ weight.T + bias`.

    Attributes:
        held_out_logits: For each image, from the head fitted without it and its duplicates.
        temperature: The one that calibrates `held_out_logits`.
    """

    mean: Tensor
    scale: Tensor
    weight: Tensor
    bias: Tensor
    held_out_logits: Tensor
    temperature: float


def sample_by_class(labels: np.ndarray, max_count: int, seed: int) -> np.ndarray:
    """The sorted indices of at most `max_count` labels. The largest classes are reduced first."""
    order = np.random.default_rng(seed).permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    ranks = np.arange(len(order)) - np.searchsorted(labels[order], labels[order])
    return np.sort(order[np.argsort(ranks, kind="stable")[:max_count]])


@torch.no_grad()
def fit_head(
    features: Tensor,
    images: ImageSet,
    group_sizes: Sequence[int],
    view_counts: Iterable[int] = (1,),
) -> FittedHead:
    """Fit a head to `features` [views, N, D], whose first view is the one to cross-validate on.

    `group_sizes` splits D into groups of features with a common scale, in order of depth. The
    number of leading views to use is selected from `view_counts`.
    """
    labels, class_count = images.labels, len(images.classes)
    duplicate_groups = group_duplicates(images.signatures)
    rows, label_tensor = features.flatten(0, 1), torch.from_numpy(labels)
    deviation, mean = torch.std_mean(rows, 0, correction=0)
    floors = [(_SCALE_FLOOR * x.mean()).expand_as(x) for x in deviation.split(list(group_sizes))]
    # The last term keeps the rounding errors of a constant feature from being amplified.
    scale = deviation + torch.cat(floors) + 1e-4 * mean.abs() + 1e-6
    depths = torch.linspace(0, 1, len(group_sizes) + 1)[1:]
    depths = depths.repeat_interleave(torch.tensor(group_sizes))
    # Larger targets for rarer classes reduce the regression's bias towards the common ones.
    counts = torch.bincount(label_tensor, minlength=class_count).clamp(min=1)
    targets = F.one_hot(label_tensor, class_count) * (counts.float().mean() / counts).sqrt()
    targets *= _LOGIT_SCALE

    def weight_features(x: Tensor, exponent: int) -> tuple[Tensor, Tensor]:
        weights = depths**exponent
        weights *= weights > 1e-6  # Denormal products are slow.
        weights /= (weights * deviation / scale).norm().clamp(min=1e-3)
        return (x - mean).mul_(weights / scale), weights

    def compute_loss(logits: Tensor, labels: Tensor) -> float:
        return F.cross_entropy(logits / fit_temperature(logits, labels), labels).item()

    sample, candidates = sample_by_class(labels, _MAX_SELECTION_IMAGES, 0), []
    for exponent in _DEPTH_EXPONENTS if len(group_sizes) > 1 else (0,):
        x, _ = weight_features(features[0, sample], exponent)
        kernel = x @ x.T + 1
        for penalty in _PENALTIES:
            _, logits = _solve_ridge(kernel, targets[sample], duplicate_groups[sample], penalty)
            candidates.append((compute_loss(logits, label_tensor[sample]), exponent, penalty))
    _, exponent, penalty = min(candidates)
    x, weights = weight_features(rows, exponent)
    kernel, row_counts = x @ x.T + 1, sorted({count * len(labels) for count in view_counts})
    solutions = (
        _solve_ridge(kernel[:n, :n], targets, duplicate_groups, penalty) for n in row_counts
    )
    coefficients, logits = min(solutions, key=lambda pair: compute_loss(pair[1], label_tensor))
    weight = coefficients.T @ x[: len(coefficients)] * weights
    offsets = _fit_class_offsets(logits, label_tensor, counts)
    bias, logits = coefficients.sum(0) + offsets, logits + offsets
    return FittedHead(mean, scale, weight, bias, logits, fit_temperature(logits, label_tensor))


def _fit_class_offsets(logits: Tensor, labels: Tensor, counts: Tensor) -> Tensor:
    """What to add to held-out `logits` so that they treat all classes as equally likely.

    This is logit adjustment: fit the posterior of the imbalanced data, and divide by the prior.
    """
    log_prior = counts.log() - counts.log().mean()

    def compute_loss(candidate: tuple[float, float]) -> float:
        temperature, prior_weight = candidate
        return F.cross_entropy(logits / temperature + prior_weight * log_prior, labels).item()

    candidates = itertools.product(np.geomspace(1 / 8, 8, 25), np.linspace(0, 1.2, 13))
    temperature, prior_weight = min(candidates, key=compute_loss)
    return temperature * (prior_weight - 1) * log_prior


def _solve_ridge(
    kernel: Tensor, targets: Tensor, duplicate_groups: np.ndarray, penalty: float
) -> tuple[Tensor, Tensor]:
    """The dual coefficients, and the leave-one-group-out predictions for the first view."""
    image_count, view_count = len(targets), len(kernel) // len(targets)
    matrix = kernel.double()
    matrix.diagonal().add_(penalty * view_count**0.5)  # The views are correlated.
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(matrix))
    coefficients = inverse @ targets.double().repeat(view_count, 1)
    predictions = targets.clone()
    order = np.argsort(duplicate_groups, kind="stable")
    for images in np.split(order, np.flatnonzero(np.diff(duplicate_groups[order])) + 1):
        rows = torch.from_numpy((images + image_count * np.arange(view_count)[:, None]).ravel())
        residuals = torch.linalg.solve(inverse[rows[:, None], rows], coefficients[rows])
        predictions[images] -= residuals[: len(images)].float()
    return coefficients.float(), predictions
