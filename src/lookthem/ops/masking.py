"""Padding and causality, as every reference and plain PyTorch backend applies them."""

import torch
from torch import Tensor

ALL_ROWS = slice(None)


def zero_padding(values: Tensor, mask: Tensor | None) -> Tensor:
    """Zero the padded tokens of [B, N, ...] values. Multiplying would let NaN through."""
    if mask is None:
        return values
    return torch.where(mask.reshape(*mask.shape, *[1] * (values.ndim - 2)), values, 0)


def build_attention_mask(like: Tensor, mask: Tensor | None, causal: bool, rows: slice) -> Tensor:
    """Whether each token in `rows` attends to each token of [B, N, ...] `like`: [..., rows, N]."""
    j = torch.arange(like.shape[1], device=like.device)
    attention_mask = j < j[rows, None] if causal else j != j[rows, None]
    if mask is None:
        return attention_mask
    return attention_mask & mask[:, None, rows, None] & mask[:, None, None, :]
