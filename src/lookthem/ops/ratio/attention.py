"""The operator, its backends and the public function."""

import torch
from torch import Tensor

from lookthem.ops.attention_operator import AttentionOperator
from lookthem.ops.checks import check_device, check_shape, check_tokens
from lookthem.ops.dispatch import NUMBA, TORCH, TRITON, Backend
from lookthem.ops.precision import get_compute_dtype
from lookthem.ops.ratio import grid, onnx, reference


def _is_long_for_numba(x: Tensor, coefficients: Tensor, mask: Tensor | None, causal: bool) -> bool:
    return x.shape[1] >= (448 if causal else 224)


def _is_long_for_triton(x: Tensor, *_: object) -> bool:
    return x.shape[1] > 256


def _is_long_for_torch(x: Tensor, *_: object) -> bool:
    return x.shape[1] >= (2048 if grid.is_capturing(x) else 256)


RATIO = AttentionOperator(
    "mix",
    reference.mix_tokens,
    [
        Backend("numba-grid", "lookthem.ops.ratio.cpu.grid", NUMBA, _is_long_for_numba),
        Backend("numba", "lookthem.ops.ratio.cpu.pairs", NUMBA),
        Backend("triton-grid", "lookthem.ops.ratio.triton.grid", TRITON, _is_long_for_triton),
        Backend("triton", "lookthem.ops.ratio.triton.pairs", TRITON),
        Backend("torch-grid", "lookthem.ops.ratio.grid", TORCH, _is_long_for_torch),
        Backend("blocked", "lookthem.ops.ratio.blocked", TORCH),
    ],
    options="bool causal",
    export_to_onnx=onnx.mix_tokens,
)


def ratio_attention(
    x: Tensor,
    a: Tensor,
    d: Tensor,
    w: Tensor,
    c: Tensor,
    mask: Tensor | None = None,
    *,
    causal: bool = False,
    backend: str = "auto",
) -> Tensor:
    """Mix tokens through `T_ij = tanh(a_i / (d_j + 1e-7))`.

    Output i is the mean, over the tokens j that i attends to, of
    `((w_j T_ij + c_j) x_i + (w_j T_ji + c_j) x_j) / 2`, or 0 if there are none.

    Args:
        x: Tokens, [B, N, D], or [B, H, N, D] with heads.
        a, d: Numerators and denominators, [B, N], or [B, H, N] with heads.
        w, c: Weights and offsets, [N], or with heads [H, N] or [B, H, N].
        mask: Boolean [B, N], True for a real token. Padding is never read, and its output is 0.
        causal: Whether a token attends to earlier tokens only, in place of all the others.
        backend: "auto", or the name of a backend, which then runs or raises.

    Returns:
        A tensor with the shape and dtype of `x`.
    """
    check_tokens(x, mask, ("B", "N", "D"), ("B", "H", "N", "D"))
    has_heads, per_token = x.ndim == 4, tuple(x.shape[:-1])
    shared = [per_token[1:], per_token] if has_heads else [per_token[1:]]
    columns = []
    for name, tensor in (("a", a), ("d", d), ("w", w), ("c", c)):
        check_shape(name, tensor, *([per_token] if name in "ad" else shared))
        check_device(name, tensor, x)
        column = tensor.to(get_compute_dtype(x)).expand(per_token)
        columns.append(column.transpose(1, 2) if has_heads else column.unsqueeze(2))
    tokens = x.transpose(1, 2) if has_heads else x.unsqueeze(2)
    y = RATIO(backend, tokens, torch.stack(columns, dim=2), mask, bool(causal))
    return y.transpose(1, 2) if has_heads else y.squeeze(2)
