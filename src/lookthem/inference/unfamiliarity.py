"""How unlike a model's training images an image is. Above 1, it is flagged as unfamiliar.

The score joins three terms, each of which finds images that the others miss:

1. The Mahalanobis distance of the head's input, normalised to length 1.
2. The Mahalanobis distance of the image's colour and contrast.
3. How little the largest logit exceeds the mean logit.

Each is standardised on held-out images. Their softplus is summed, so that a typical term cannot
cancel an extreme one.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lookthem.checkpoint.statistics import TERM_COUNT, Statistics, get_feature_stride

FLAGGED_FRACTION = 0.05  # Of held-out images.
MIN_IMAGE_COUNT = 10  # With fewer training or held-out images, only blank images are flagged.

_MAX_RANK, _IMAGES_PER_RANK = 24, 8
_FEATURE_VARIANCE_FLOOR, _PIXEL_VARIANCE_FLOOR = 1e-8, 1e-3
_MAX_GRID_SIDE = 32
_NOISE_VARIANCE = 4.0  # In squared filter responses. Fainter texture is noise and compression.
_BRIGHTNESS_SCALE = 1 / 128
_TERM_GAIN, _MIN_TERM_STD = 2.0, 0.05
_BLANK_SCORE = 10.0


class Descriptors(NamedTuple):
    """What the score is computed from, with a row for each image."""

    features: Tensor
    pixel_features: Tensor
    margins: Tensor


def describe_images(pixel_features: Tensor, head_inputs: Tensor, logits: Tensor) -> Descriptors:
    """`logits` are not calibrated."""
    features = head_inputs[:, :: get_feature_stride(head_inputs.shape[1])]
    features = features / (torch.linalg.vector_norm(features, dim=1, keepdim=True) + 1e-12)
    return Descriptors(features, pixel_features, logits.amax(1) - logits.mean(1))


def compute_unfamiliarity(statistics: Statistics, descriptors: Descriptors) -> Tensor:
    scores = _join_terms(statistics, _compute_terms(statistics, descriptors)) / statistics.threshold
    is_blank = descriptors.pixel_features[:, 0] < _to_log_std(statistics.blank_variance)
    return torch.where(is_blank, scores.clamp(min=_BLANK_SCORE), scores)


def fit_statistics(training: Descriptors, held_out: Descriptors) -> Statistics:
    """Fit the distributions to `training`, and the threshold to `held_out`."""
    # No image counts as blank if more than 1% of the training images are.
    variances = (2 * training.pixel_features[:, 0]).exp() - _NOISE_VARIANCE
    blank_variance = (variances.quantile(0.01) - 1).clamp(-1, _NOISE_VARIANCE)
    zeros, one = torch.zeros(TERM_COUNT), torch.tensor(1.0)
    if min(len(training.margins), len(held_out.margins)) < MIN_IMAGE_COUNT:
        empty = (torch.zeros(x.shape[1], *rank) for x in training[:2] for rank in ((), (1,)))
        return Statistics._make([*empty, zeros, zeros - _BLANK_SCORE, one, blank_variance])
    statistics = Statistics(
        *_fit_gaussian(training.features, _FEATURE_VARIANCE_FLOOR),
        *_fit_gaussian(training.pixel_features, _PIXEL_VARIANCE_FLOOR),
        *(zeros, zeros, one, blank_variance),
    )
    terms = _compute_terms(statistics, held_out)
    scale = _TERM_GAIN / terms.std(0).clamp(min=_MIN_TERM_STD)
    statistics = statistics._replace(term_scale=scale, term_shift=-scale * terms.mean(0))
    scores = _join_terms(statistics, terms).sort().values
    # A new image exceeds the k-th smallest of n scores with probability 1 - k / (n + 1).
    index = min(round((1 - FLAGGED_FRACTION) * (len(scores) + 1)), len(scores)) - 1
    return statistics._replace(threshold=scores[index] * 1.001)  # Rounding must not flag a tie.


def _compute_terms(statistics: Statistics, descriptors: Descriptors) -> Tensor:
    features, pixel_features, margins = descriptors
    terms = (
        _compute_log_distance(features, statistics.feature_mean, statistics.feature_basis),
        _compute_log_distance(pixel_features, statistics.pixel_mean, statistics.pixel_basis),
        -margins,
    )
    return torch.stack(terms, 1)


def _join_terms(statistics: Statistics, terms: Tensor) -> Tensor:
    return F.softplus(torch.addcmul(statistics.term_shift, terms, statistics.term_scale)).sum(1)


def _fit_gaussian(x: Tensor, variance_floor: float) -> tuple[Tensor, Tensor]:
    """Probabilistic PCA: the mean, and the basis B for which I - B B' whitens, up to a factor."""
    count, size = x.shape
    rank = max(1, min(_MAX_RANK, count // _IMAGES_PER_RANK, size - 1))
    centered = x.double() - (mean := x.double().mean(0))
    variances, directions = torch.linalg.eigh(centered.T @ centered / count)
    variances = variances.clamp(min=0) + variance_floor
    residual_variance = variances[: max(1, size - rank)].mean()
    shrinkage = (1 - (residual_variance / variances[-rank:]).sqrt()).clamp(min=0)
    return mean.float(), (directions[:, -rank:] * shrinkage.sqrt()).float()


def _compute_log_distance(x: Tensor, mean: Tensor, basis: Tensor) -> Tensor:
    centered = x - mean
    whitened = torch.addmm(centered, centered @ basis, basis.T, alpha=-1)
    return (torch.linalg.vecdot(whitened, whitened) + 1e-8).log()


def compute_pixel_features(pixels: Tensor) -> Tensor:
    """The log standard deviation and the mean of six filters' responses, brightness first.

    `pixels` are [B, H, W, C], from 0 to 255. The image is first reduced to half its size or less:
    at full size, the score would learn the JPEG artefacts of small training images, and flag every
    photo that was scaled down.
    """
    height, width, channels = pixels.shape[1:]
    filters = torch.tensor(_build_filters(height, width, channels), device=pixels.device)
    stride, padding = [size // 2 for size in filters.shape[2:]], (int(height < 2), int(width < 2))
    responses = F.conv2d(pixels.float().permute(0, 3, 1, 2), filters, None, stride, padding)
    variances, means = torch.var_mean(responses, (2, 3), correction=0)
    return torch.cat([_to_log_std(variances), means * _BRIGHTNESS_SCALE], 1)


def _to_log_std(variances: Tensor) -> Tensor:
    return 0.5 * (variances + _NOISE_VARIANCE).log()


@cache
def _build_filters(height: int, width: int, channels: int) -> np.ndarray:
    """Haar filters over 2x2 cells of averaged pixels: four of brightness, then two of hue."""
    cell = [min(max(2, side // _MAX_GRID_SIDE), max(1, side // 2)) for side in (height, width)]
    haar = np.kron(*[[[1, 1], [1, -1]]] * 2).reshape(4, 2, 2) / 2
    kernels = np.kron(haar[[0, 1, 2, 3, 0, 0]], np.ones(cell) / math.prod(cell))
    colors = np.array([[1, 1, 1]] * 4 + [[1, 0, -1], [1, -2, 1]], float)
    colors /= np.linalg.norm(colors, axis=1, keepdims=True)
    if channels == 1:
        colors = colors.sum(1, keepdims=True)
    return (colors[:, :, None, None] * kernels[:, None]).astype(np.float32)
