"""The definition of ratio attention in plain PyTorch. Every backend is tested against this file.

`x` is [B, N, H, D], `coefficients` is [B, N, 4, H] and holds a, d, w and c in float32 or float64,
and `mask` is boolean [B, N] or None.
"""

import torch
from torch import Tensor

from lookthem.ops.masking import ALL_ROWS, build_attention_mask, zero_padding
from lookthem.ops.precision import disable_autocast

EPSILON = 1e-7


def compute_tanh_ratio(a: Tensor, d: Tensor) -> Tensor:
    is_zero = d == 0
    return torch.where(is_zero, a.sign(), torch.tanh(a / torch.where(is_zero, 1, d)))


def unpack_coefficients(coefficients: Tensor, mask: Tensor | None) -> tuple[Tensor, ...]:
    """a, d + EPSILON, w and c, each as [B, H, 1, N]."""
    a, d, w, c = zero_padding(coefficients, mask).permute(2, 0, 3, 1).unsqueeze(-2).unbind()
    return a, d + EPSILON, w, c


def compute_mixing_matrix(
    coefficients: Tensor, mask: Tensor | None, causal: bool, rows: slice = ALL_ROWS
) -> Tensor:
    """The given rows of the [B, H, N, N] matrix M for which y = M x."""
    a, d, w, c = unpack_coefficients(coefficients, mask)
    attention_mask = build_attention_mask(coefficients, mask, causal, rows)
    j = torch.arange(coefficients.shape[1], device=coefficients.device)
    gate_weights = torch.where(attention_mask, w * compute_tanh_ratio(a.mT[..., rows, :], d) + c, 0)
    value_weights = torch.where(
        attention_mask, w * compute_tanh_ratio(a, d.mT[..., rows, :]) + c, 0
    )
    matrix = torch.where(j == j[rows, None], gate_weights.sum(-1, keepdim=True), value_weights)
    return matrix / (2 * attention_mask.sum(-1, keepdim=True).clamp(min=1))


def mix_tokens(
    x: Tensor, coefficients: Tensor, mask: Tensor | None, causal: bool, rows: slice = ALL_ROWS
) -> Tensor:
    """The outputs of the tokens in `rows`."""
    values = zero_padding(x, mask).to(coefficients.dtype)
    if causal:  # 0 * NaN would carry a later NaN to earlier outputs
        is_nonfinite = ~values.isfinite()
        values = torch.where(is_nonfinite, 0, values)
    with disable_autocast(x):
        matrix = compute_mixing_matrix(coefficients, mask, causal, rows)
        y = (matrix @ values.transpose(1, 2)).transpose(1, 2)
    if causal:
        y = torch.where(is_nonfinite.cumsum(1)[:, rows] > 0, torch.nan, y)
    return zero_padding(y, None if mask is None else mask[:, rows]).to(x.dtype)
