"""Finds the boundaries of packed sequences, in each form that Transformers' collators produce."""

import torch
from torch import Tensor
from torch.nn import functional as F

from lookthem.ops.checks import check_shape
from lookthem.ops.log_ratio.attention import check_cu_seqlens


def find_sequence_starts(
    x: Tensor,
    mask: Tensor | None,
    position_ids: Tensor | None,
    seq_idx: Tensor | None,
    cu_seqlens: Tensor | None,
) -> Tensor | None:
    """Boolean [B, N], True at the first token of each sequence, or None if no row is packed.

    `x` is [B, N, dim]. `cu_seqlens` indexes its B * N tokens.
    """
    batch_size, length = x.shape[:2]
    if length < 2 or (position_ids is None and seq_idx is None and cu_seqlens is None):
        return None
    starts = x.new_zeros(batch_size, length, dtype=torch.bool)
    if (cu_seqlens := check_cu_seqlens(cu_seqlens, starts.view(1, -1, 1))) is not None:
        index = torch.arange(starts.numel(), device=x.device)
        starts = torch.isin(index, cu_seqlens).view_as(starts)
    elif seq_idx is not None:
        check_shape("seq_idx", seq_idx, (batch_size, length))
        starts[:, 1:] = seq_idx.diff() != 0
    elif position_ids is not None:
        starts[:, 1:] = _find_position_resets(position_ids.expand(batch_size, -1), mask)
    starts[:, 0] = True
    return starts if starts[:, 1:].any() else None


def _find_position_resets(position_ids: Tensor, mask: Tensor | None) -> Tensor:
    """[B, N - 1]: whether a token after the first fails to advance the position. Padding has
    arbitrary positions, so each token is compared with the last real token before it."""
    if mask is None:
        return position_ids.diff() <= 0
    index = torch.arange(mask.shape[1], device=mask.device)
    previous_index = torch.where(mask, index, -1).cummax(1).values[:, :-1]
    previous_ids = position_ids.gather(1, previous_index.clamp(min=0))
    return mask[:, 1:] & (previous_index >= 0) & (position_ids[:, 1:] <= previous_ids)


def to_cu_seqlens(starts: Tensor) -> Tensor:
    """The offsets of the sequences when all rows are concatenated."""
    return F.pad(starts.flatten().nonzero()[:, 0], (0, 1), value=starts.numel())
