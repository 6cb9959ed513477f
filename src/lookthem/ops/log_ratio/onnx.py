"""Log-ratio attention over all pairs, in few standard operators, for graphs outside PyTorch.

It takes no mask and is not causal. For an image's tokens it is faster than the nodes' scan, whose
many small steps a runtime cannot fuse.
"""

import torch
from torch import Tensor

from lookthem.ops.log_ratio.reference import (
    COEFFICIENT_LIMITS,
    DENOMINATOR_OFFSET,
    transpose_column_heads,
)

MAX_LENGTH = 512
_CACHED_PAIRS = 1 << 16  # Of one image. They stay in the cache between steps.
_MAX_DISTANCE = 40.0  # The similarity is below 1e-17 here, and would later be subnormal, and slow.


def mix_tokens(x: Tensor, coefficients: Tensor, grid_width: int) -> Tensor:
    _, length, heads, _ = x.shape
    log_a, log_d, weight, step = (
        column.clamp(*limits)
        for column, limits in zip(coefficients.unbind(2), COEFFICIENT_LIMITS, strict=True)
    )
    position = transpose_column_heads(step, grid_width).double().cumsum(1)
    position = transpose_column_heads(position, grid_width and length // grid_width)
    # key - query is one matrix product. Positions are large, so each is a sum of two floats.
    high = position.to(step.dtype)
    low, ones = (position - high.double()).to(step.dtype), torch.ones_like(high)
    queries = torch.stack([ones, -high, ones, -(low + log_d)], 3).transpose(1, 2)  # [B, H, N, 4]
    keys = torch.stack([high, ones, low + log_a, ones], 3).permute(0, 2, 3, 1)  # [B, H, 4, N]
    values = torch.cat([x.to(step.dtype) * weight[..., None], weight[..., None]], 3)
    group_size = max(1, _CACHED_PAIRS // length**2)
    groups = (t.split(min(group_size, heads), 1) for t in (queries, keys, values.transpose(1, 2)))
    sums = torch.cat([_compute_similarity(q @ k) @ v for q, k, v in zip(*groups, strict=True)], 1)
    # The sums run over every j, so what j = i adds is subtracted.
    sums = sums.transpose(1, 2) - _compute_similarity(log_a - log_d)[..., None] * values
    return (sums[..., :-1] / (sums[..., -1:] + DENOMINATOR_OFFSET)).to(x.dtype)


def _compute_similarity(z: Tensor) -> Tensor:
    """The reference's, in fewer passes. It needs no derivative."""
    ratio = z.abs().clamp(max=_MAX_DISTANCE).exp()
    return ratio.reciprocal().tanh() - 2 * torch.sigmoid(-2 * ratio)
