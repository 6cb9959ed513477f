"""The operator, its backends and the public function."""

import torch
from torch import Tensor

from lookthem.ops.attention_operator import AttentionOperator
from lookthem.ops.checks import check_device, check_shape, check_tokens
from lookthem.ops.dispatch import NUMBA, TORCH, TRITON, Backend
from lookthem.ops.log_ratio import reference, scan
from lookthem.ops.precision import get_compute_dtype
from lookthem.ops.torch_internals import is_eager_call

LOG_RATIO = AttentionOperator(
    "log_ratio_mix",
    reference.mix_tokens,
    [
        Backend("numba", "lookthem.ops.log_ratio.cpu.kernels", NUMBA),
        Backend("triton", "lookthem.ops.log_ratio.triton.scan", TRITON, is_verified=False),
        Backend("torch", "lookthem.ops.log_ratio.scan", TORCH),
    ],
    options="Tensor? cu_seqlens, bool causal, SymInt grid_width",
    export_to_onnx=scan.export_to_onnx,
    saves_outputs=True,
)


def check_cu_seqlens(cu_seqlens: Tensor | None, x: Tensor) -> Tensor | None:
    """`cu_seqlens` as int32. Its values are checked where that needs no wait for a GPU."""
    if cu_seqlens is None:
        return None
    if not isinstance(cu_seqlens, Tensor):
        raise ValueError(f"cu_seqlens must be a tensor, got {type(cu_seqlens).__name__}")
    check_shape("cu_seqlens", cu_seqlens, ("S + 1",))
    if cu_seqlens.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"cu_seqlens must be torch.int32 or torch.int64, got {cu_seqlens.dtype}")
    if x.shape[0] != 1:
        raise ValueError(f"with cu_seqlens, x must be one row of tokens, got {x.shape[0]} rows")
    if cu_seqlens.is_cpu and is_eager_call(cu_seqlens):
        offsets, length = cu_seqlens.tolist(), x.shape[-2]
        if offsets[:1] != [0] or offsets[-1] != length or offsets != sorted(offsets):
            raise ValueError(
                f"cu_seqlens must rise from 0 to the {length} tokens, got {cu_seqlens}"
            )
    return cu_seqlens.to(x.device, torch.int32)


def log_ratio_attention(
    x: Tensor,
    log_a: Tensor,
    log_d: Tensor,
    weight: Tensor,
    step: Tensor,
    mask: Tensor | None = None,
    *,
    causal: bool = False,
    cu_seqlens: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Mix tokens through `K_ij = tanh(r) + tanh(1 / r) - 1`, which peaks where `r` is 1.

    With `position = step.cumsum(-1)`, `log r = (log_a + position)_j - (log_d + position)_i`. Output
    i is `sum(K_ij weight_j x_j) / (sum(K_ij weight_j) + 0.05)` over the tokens j that i attends to.

    Args:
        x: Tokens, [B, H, N, D].
        log_a, log_d: Keys and queries, [B, H, N], clamped to ±12.
        weight, step: [B, H, N]. A negative value counts as 0.
        mask: Boolean [B, N], True for a real token. Padding is never read, and its output is 0.
        causal: Whether a token attends to earlier tokens only, in place of all the others.
        cu_seqlens: The offsets of sequences that are packed into one row, from 0 to N.
        backend: "auto", or the name of a backend, which then runs or raises.

    Returns:
        A tensor with the shape and dtype of `x`.
    """
    check_tokens(x, mask, ("B", "H", "N", "D"))
    scalars = {"log_a": log_a, "log_d": log_d, "weight": weight, "step": step}
    for name, tensor in scalars.items():
        check_shape(name, tensor, tuple(x.shape[:3]))
        check_device(name, tensor, x)
    coefficients = torch.stack([t.to(get_compute_dtype(x)).mT for t in scalars.values()], 2)
    options = mask, check_cu_seqlens(cu_seqlens, x), bool(causal), 0
    return LOG_RATIO(backend, x.transpose(1, 2), coefficients, *options).transpose(1, 2)
