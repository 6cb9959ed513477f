"""Measures how well features that mirroring leaves unchanged separate each pair of classes."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

# For intensity, red minus green, and yellow minus blue.
_HISTOGRAM_EDGES = (86, 172), (-25, -6, 6, 25), (-25, -6, 10, 40)
_HISTOGRAM_SIZE = 3 * 5 * 5
_HISTOGRAM_SIDE = 16


def compute_invariant_features(planes: Tensor) -> Tensor:
    """Return [N, D] mirror-invariant statistics of [N, C, H, W] intensity and chroma planes.

    They are a colour histogram, and the mean and spread of Haar wavelet magnitudes at each scale.
    """
    side = 64 if planes.shape[3] > 32 else 32
    if planes.shape[2:] != (side, side):
        planes = F.adaptive_avg_pool2d(planes, side)
    features = []
    while planes.shape[3] > 2:
        if planes.shape[3] == _HISTOGRAM_SIDE:
            features.append(_compute_histogram(planes).sqrt())
        top, bottom = planes[:, :, ::2], planes[:, :, 1::2]
        (low_left, low_right), (high_left, high_right) = (
            (band[..., ::2], band[..., 1::2]) for band in (top + bottom, top - bottom)
        )
        for band in (low_left - low_right, high_left + high_right, high_left - high_right):
            mean = band.abs_().mean((2, 3))
            variance = (band.square_().mean((2, 3)) - mean.square()).relu()
            features += [mean.log1p(), variance.sqrt().log1p() - mean.log1p()]
        planes = (low_left + low_right) / 4
    return torch.cat(features, dim=1)


def measure_separations(features_by_class: Sequence[Tensor]) -> Tensor:
    """Return [K, K] z-scores of the distances between class means, with an infinite diagonal.

    This is Chen and Qin's two-sample test, on features that are whitened without their labels.
    Its mean is 0 and its variance 1 for two classes of one distribution.
    """
    counts = torch.tensor([len(features) for features in features_by_class])
    pooled = torch.cat(list(features_by_class))
    pooled = (pooled - pooled.mean(0)) / (pooled.std(0) + 0.02)
    variances, axes = torch.linalg.eigh(pooled.T.cov())
    groups = (pooled @ (axes / (variances + 1).sqrt())).split(counts.tolist())
    means = torch.stack([group.mean(0) for group in groups])
    covariances = torch.stack([group.T.cov() / len(group) for group in groups])  # Of the means.
    traces = covariances.diagonal(dim1=1, dim2=2).sum(1)
    products = covariances.flatten(1) @ covariances.flatten(1).T
    squares = (products.diagonal() - traces.square() / (counts - 1)).relu()
    distances = torch.cdist(means, means).square() - traces - traces[:, None]
    deviations = (2 * (squares + squares[:, None] + 2 * products)).sqrt()
    return (distances / (deviations + 1e-3)).fill_diagonal_(torch.inf)


def _compute_histogram(planes: Tensor) -> Tensor:
    bins = torch.zeros_like(planes[:, 0], dtype=torch.int64)
    for plane, edges in zip(planes.unbind(1), _HISTOGRAM_EDGES, strict=False):
        bins = bins * (len(edges) + 1) + torch.bucketize(plane.contiguous(), torch.tensor(edges))
    bins = bins.flatten(1)
    histogram = torch.zeros(len(bins), _HISTOGRAM_SIZE)
    return histogram.scatter_add_(1, bins, torch.ones(bins.shape)) / bins.shape[1]
