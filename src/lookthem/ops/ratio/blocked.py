"""All pairs in plain PyTorch, a block of rows at a time: any device, in linear memory."""

import torch
from torch import Tensor
from torch.nn import functional as F

from lookthem.ops.attention_operator import split_rows
from lookthem.ops.masking import build_attention_mask, zero_padding
from lookthem.ops.precision import disable_autocast
from lookthem.ops.ratio import reference
from lookthem.ops.ratio.attention import RATIO
from lookthem.ops.ratio.reference import compute_tanh_ratio

forward = RATIO.run_reference_in_blocks


def _compute_block_gradients(
    grad: Tensor, x: Tensor, coefficients: Tensor, mask: Tensor | None, causal: bool, rows: slice
) -> tuple[Tensor, Tensor]:
    a, d, w, _ = reference.unpack_coefficients(coefficients, mask)
    attention_mask = build_attention_mask(x, mask, causal, rows)
    g, values = (zero_padding(t, mask).to(a.dtype).transpose(1, 2) for t in (grad, x))
    g = g[:, :, rows]
    with disable_autocast(x):
        dx = reference.compute_mixing_matrix(coefficients, mask, causal, rows).mT @ g
        dmatrix = g @ values.mT / (2 * attention_mask.sum(-1, keepdim=True).clamp(min=1))
    dgate = torch.where(attention_mask, dmatrix.diagonal(rows.start, -2, -1).unsqueeze(-1), 0)
    dvalue = torch.where(attention_mask, dmatrix, 0)
    r = torch.where(d == 0, 0, 1 / d)
    a_i, d_i, r_i = (t.mT[..., rows, :] for t in (a, d, r))
    gate_tanh, value_tanh = compute_tanh_ratio(a_i, d), compute_tanh_ratio(a, d_i)
    da_i, da_j = dgate * w * (1 - gate_tanh**2) * r, dvalue * w * (1 - value_tanh**2) * r_i

    def sum_pairs(by_row: Tensor, by_column: Tensor) -> Tensor:
        return F.pad(by_row.sum(-1), (rows.start, x.shape[1] - rows.stop)) + by_column.sum(-2)

    da, dd = sum_pairs(da_i, da_j), -sum_pairs(da_j * a * r_i, da_i * a_i * r)
    dw, dc = (dgate * gate_tanh + dvalue * value_tanh).sum(-2), (dgate + dvalue).sum(-2)
    return dx.transpose(1, 2), torch.stack([da, dd, dw, dc]).permute(1, 3, 0, 2)


def backward(
    grad: Tensor, x: Tensor, coefficients: Tensor, mask: Tensor | None, causal: bool
) -> tuple[Tensor, Tensor]:
    dx, dcoefficients = torch.zeros_like(x), torch.zeros_like(coefficients)
    for rows in split_rows(x):
        parts = _compute_block_gradients(grad, x, coefficients, mask, causal, rows)
        dx, dcoefficients = dx + parts[0], dcoefficients + parts[1]
    return dx.to(x.dtype).contiguous(), dcoefficients.contiguous()
