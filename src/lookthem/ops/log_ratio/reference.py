"""The definition of log-ratio attention in plain PyTorch. Every backend is tested against it.

`x` is [B, N, H, D]. `coefficients` is [B, N, 4, H] and holds log_a, log_d, weight and step.
`mask` is boolean [B, N] or None. `cu_seqlens` is int32 [S + 1] or None, and applies to every row.
`grid_width` is 0, or the width of a grid whose tokens the later heads visit column by column.
"""

import math

import torch
from torch import Tensor

from lookthem.ops.masking import ALL_ROWS, build_attention_mask, zero_padding
from lookthem.ops.precision import disable_autocast

SCORE_LIMIT = 12.0
STEP_LIMIT = 64.0  # The similarity across such a step is below 1e-17, and positions stay exact.
DENOMINATOR_OFFSET = 0.05
COEFFICIENT_LIMITS = (*[(-SCORE_LIMIT, SCORE_LIMIT)] * 2, (0.0, math.inf), (0.0, STEP_LIMIT))


def compute_similarity(z: Tensor) -> Tensor:
    """tanh(exp(z)) + tanh(exp(-z)) - 1, without overflow or cancellation."""
    ratio = torch.where(z < 0, z, -z).exp()  # abs would lose the second derivative at 0
    return ratio.tanh() - 2 * torch.sigmoid(-2 / ratio.clamp(min=0.025))


def clamp_coefficients(coefficients: Tensor, mask: Tensor | None) -> Tensor:
    """A value at its limit keeps its gradient, which `clamp` does not promise."""
    columns = zero_padding(coefficients, mask).unbind(2)
    clamped = [
        torch.where(column < low, low, torch.where(column > high, high, column))
        for column, (low, high) in zip(columns, COEFFICIENT_LIMITS, strict=True)
    ]
    return torch.stack(clamped, 2)


def to_float64(values: Tensor) -> Tensor:
    """Positions need float64. Apple's GPUs have none, so theirs are computed on the CPU."""
    return (values.cpu() if values.is_mps else values).double()


def subtract_pairs(keys: Tensor, queries: Tensor, like: Tensor) -> Tensor:
    """[..., i, j] = keys[j] - queries[i], of float64 inputs, accurate in `like`'s dtype."""
    parts = []
    for values in (keys[..., None, :], queries[..., None]):
        rounded = values.to(like.dtype)
        parts += [rounded.to(like.device), (values - rounded).to(like.dtype).to(like.device)]
    return (parts[0] - parts[2]) + (parts[1] - parts[3])


def transpose_column_heads(values: Tensor, grid_width: int) -> Tensor:
    """Reorder the later heads of [B, N, H, ...] values from row-major to column-major order."""
    if not grid_width:
        return values
    by_row, by_column = values.tensor_split([(values.shape[2] + 1) // 2], 2)
    by_column = by_column.unflatten(1, (values.shape[1] // grid_width, grid_width))
    return torch.cat([by_row, by_column.transpose(1, 2).flatten(1, 2)], 2)


def _build_pair_mask(
    like: Tensor, mask: Tensor | None, cu_seqlens: Tensor | None, causal: bool, rows: slice
) -> Tensor:
    attention_mask = build_attention_mask(like, mask, causal, rows)
    if cu_seqlens is None:
        return attention_mask
    index = torch.arange(like.shape[1], device=like.device)
    sequence = (index[:, None] >= cu_seqlens).sum(1)
    return attention_mask & (sequence == sequence[rows, None])


def compute_mixing_matrix(
    coefficients: Tensor,
    mask: Tensor | None,
    cu_seqlens: Tensor | None,
    causal: bool,
    grid_width: int,
    rows: slice = ALL_ROWS,
) -> Tensor:
    """The given rows of the [B, H, N, N] matrix M for which y = M x."""
    log_a, log_d, weight, step = clamp_coefficients(coefficients, mask).unbind(2)
    weight, step = weight + 0 * step, step.nan_to_num()  # A position would carry NaN too far.
    position = transpose_column_heads(to_float64(step), grid_width).cumsum(1)
    if grid_width:
        position = transpose_column_heads(position, position.shape[1] // grid_width)
    keys, queries = ((to_float64(score) + position).mT for score in (log_a, log_d))
    similarity = compute_similarity(subtract_pairs(keys, queries[..., rows], coefficients))
    attention_mask = _build_pair_mask(coefficients, mask, cu_seqlens, causal, rows)
    scores = torch.where(attention_mask, similarity * weight.mT[..., None, :], 0)
    return scores / (scores.sum(-1, keepdim=True) + DENOMINATOR_OFFSET)


def remove_nonfinite_tokens(
    x: Tensor, coefficients: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The values and clamped coefficients with 0 for each head's tokens that are not finite, and
    which those are, [B, N, H]. In a sum, 0 * NaN would reach tokens that do not attend to them."""
    values = zero_padding(x, mask).to(coefficients.dtype)
    coefficients = clamp_coefficients(coefficients, mask)
    is_finite = (values.sum(3) + coefficients.sum(2)).isfinite()
    values = torch.where(is_finite[..., None], values, 0)
    return values, torch.where(is_finite[:, :, None], coefficients, 0), ~is_finite


def mix_tokens(
    x: Tensor,
    coefficients: Tensor,
    mask: Tensor | None,
    cu_seqlens: Tensor | None,
    causal: bool,
    grid_width: int,
    rows: slice = ALL_ROWS,
) -> Tensor:
    """The outputs of the tokens in `rows`. A token that is not finite gives NaN to itself, and to
    those that attend to it."""
    values, coefficients, is_nonfinite = remove_nonfinite_tokens(x, coefficients, mask)
    attention_mask = _build_pair_mask(x, mask, cu_seqlens, causal, rows).to(values.dtype)
    with disable_autocast(x):
        matrix = compute_mixing_matrix(coefficients, mask, cu_seqlens, causal, grid_width, rows)
        y = (matrix @ values.transpose(1, 2)).transpose(1, 2)
        nonfinite_counts = attention_mask @ is_nonfinite.to(values.dtype).mT[..., None]
    is_nan = (nonfinite_counts > 0).transpose(1, 2) | is_nonfinite[:, rows, :, None]
    y = torch.where(is_nan, torch.nan, y)
    return zero_padding(y, None if mask is None else mask[:, rows]).to(x.dtype)
