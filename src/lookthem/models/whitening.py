"""Patch whitening: the basis in which a patch embedding is initialised and trained."""

import torch
import torch.nn.functional as F
from torch import Tensor

_PATCH_COUNT = 40_000
_EPSILON = 0.01  # Directions with less variance than this are noise, and are not amplified.


def compute_whitening_matrix(images: Tensor, patch: int) -> Tensor:
    """The symmetric matrix that decorrelates the flattened patches of `images` [B, C, H, W]."""
    count, _, height, width = images.shape
    stride = max(1, round((count * height * width / _PATCH_COUNT) ** 0.5))
    padding = max(0, patch - min(height, width))
    patches = F.unfold(images.float().cpu(), patch, padding=padding, stride=stride)
    patches = patches.transpose(1, 2).flatten(0, 1).double()
    variances, directions = torch.linalg.eigh(patches.T @ patches / len(patches))
    matrix = directions * (variances.clamp(min=0) + _EPSILON).rsqrt() @ directions.T
    return matrix.float().to(images.device)
