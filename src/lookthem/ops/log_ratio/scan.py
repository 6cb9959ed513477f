"""Log-ratio attention in plain PyTorch and linear time, for any device and for ONNX.

Pairs inside a chunk are computed directly, and the others through the nodes (see `nodes`). Unless
noted, tensors here are [B, H, chunks, CHUNK_SIZE, ...].
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from lookthem.ops.log_ratio import onnx, reference
from lookthem.ops.log_ratio.nodes import State
from lookthem.ops.log_ratio.reference import DENOMINATOR_OFFSET, to_float64, transpose_column_heads
from lookthem.ops.log_ratio.torch_nodes import SIMILARITY, SLOPE, sum_earlier_chunks
from lookthem.ops.masking import zero_padding
from lookthem.ops.precision import disable_autocast

CHUNK_SIZE = 64


class _Tokens(NamedTuple):
    values: Tensor  # x, with a last channel of ones
    weight: Tensor
    key: Tensor  # these three are float64
    query: Tensor
    position: Tensor


def _split_chunks(values: Tensor) -> Tensor:
    """From [B, N, H, ...], padded with zeros."""
    length = values.shape[1]
    size = CHUNK_SIZE if isinstance(length, torch.SymInt) else min(length, CHUNK_SIZE)
    chunk_count = (length + size - 1) // size
    padding = (0, 0) * (values.ndim - 3) + (0, chunk_count * size - length)
    return F.pad(values.transpose(1, 2), padding).unflatten(2, (chunk_count, size))


def _join_chunks(values: Tensor, length: int) -> Tensor:
    return values.flatten(2, 3).narrow(2, 0, length).transpose(1, 2)


def _prepare_tokens(
    x: Tensor, coefficients: Tensor, mask: Tensor | None, origin: Tensor | float = 0.0
) -> tuple[_Tokens, Tensor]:
    """The tokens, and which of them are not finite, [B, N, H]."""
    values, coefficients, is_nonfinite = reference.remove_nonfinite_tokens(x, coefficients, mask)
    log_a, log_d, weight, step = map(_split_chunks, coefficients.unbind(2))
    position = (to_float64(step).flatten(2).cumsum(2) + origin).view(step.shape)
    key, query = to_float64(log_a) + position, to_float64(log_d) + position
    values = _split_chunks(F.pad(values, (0, 1), value=1))
    return _Tokens(values, weight, key, query, position), is_nonfinite


def _compute_chunk_offsets(tokens: _Tokens, causal: bool) -> tuple[Tensor, Tensor]:
    """key - query for the pairs inside each chunk, and which pairs count."""
    index = torch.arange(tokens.weight.shape[3], device=tokens.weight.device)
    attention_mask = index < index[:, None] if causal else index != index[:, None]
    return reference.subtract_pairs(tokens.key, tokens.query, tokens.weight), attention_mask


def _sum_other_chunks(
    sources: Tensor,
    targets: Tensor,
    position: Tensor,
    values: Tensor,
    directions: Sequence[int],
    tables: Sequence[int],
) -> Tensor:
    """Each target's sums for each of `tables`, over earlier (1) or later (-1) chunks."""
    sums = values.new_zeros(len(tables), *values.shape)
    if not isinstance(values.shape[2], torch.SymInt) and values.shape[2] == 1:
        return sums
    if 1 in directions:
        sums = sums + sum_earlier_chunks(sources, targets, position, values, tables)[0]
    if -1 in directions:
        mirrored = -sources.flip(2, 3), -targets.flip(2, 3), -position.flip(2, 3)
        later = sum_earlier_chunks(*mirrored, values.flip(2, 3), tables)[0].flip(3, 4)
        sums = sums + torch.stack(
            [-s if t == SLOPE else s for t, s in zip(tables, later, strict=True)]
        )
    return sums


def _compute_outputs(
    tokens: _Tokens, far_sums: Tensor, is_nonfinite: Tensor, mask: Tensor | None, causal: bool
) -> tuple[Tensor, Tensor]:
    z, attention_mask = _compute_chunk_offsets(tokens, causal)
    scores = reference.compute_similarity(z) * tokens.weight[..., None, :]
    sums = torch.where(attention_mask, scores, 0) @ tokens.values + far_sums
    counts = is_nonfinite.cumsum(1) if causal else is_nonfinite.sum(1, keepdim=True)
    sums = zero_padding(_join_chunks(sums, is_nonfinite.shape[1]), mask)
    is_nan = zero_padding(counts.expand_as(is_nonfinite), mask) > 0
    denominator = torch.where(is_nan, torch.nan, sums[..., -1] + DENOMINATOR_OFFSET)
    return sums[..., :-1] / denominator[..., None], denominator


def _compute_forward(
    causal: bool, mask: Tensor | None, x: Tensor, coefficients: Tensor
) -> tuple[Tensor, Tensor]:
    tokens, is_nonfinite = _prepare_tokens(x, coefficients.mT, mask)
    values, directions = tokens.values * tokens.weight[..., None], (1,) if causal else (1, -1)
    far = _sum_other_chunks(
        tokens.key, tokens.query, tokens.position, values, directions, [SIMILARITY]
    )
    y, denominator = _compute_outputs(tokens, far[0], is_nonfinite, mask, causal)
    return y.to(x.dtype), denominator


def _compute_backward(
    causal: bool,
    mask: Tensor | None,
    x: Tensor,
    coefficients: Tensor,
    grad: Tensor,
    y: Tensor,
    denominator: Tensor,
) -> tuple[Tensor, Tensor]:
    coefficients = coefficients.mT
    tokens, _ = _prepare_tokens(x, coefficients, mask)
    values, weight, key, query, position = tokens
    grad = zero_padding(grad / denominator[..., None], mask)
    correction = -zero_padding((grad * y).sum(3, keepdim=True), mask)
    dsums = _split_chunks(torch.cat([grad, correction], 3))

    z, attention_mask = _compute_chunk_offsets(tokens, causal)
    dz = (dsums @ values.mT) * _compute_slope(z) * weight[..., None, :]
    dz = torch.where(attention_mask, dz, 0)
    dvalues = torch.where(attention_mask, reference.compute_similarity(z), 0).mT @ dsums
    directions = (1,) if causal else (1, -1)
    weighted = values * weight[..., None]
    to_queries = _sum_other_chunks(key, query, position, weighted, directions, [SLOPE])
    to_keys = _sum_other_chunks(
        query, key, position, dsums, [-d for d in directions], [SIMILARITY, SLOPE]
    )
    dvalues = dvalues + to_keys[0]
    dkey = dz.sum(-2) + (to_keys[1] * weighted).sum(-1)
    dquery = (to_queries[0] * dsums).sum(-1) - dz.sum(-1)

    dposition = (to_float64(dkey) + to_float64(dquery)).flatten(2)
    dstep = dposition.flip(2).cumsum(2).flip(2).to(dkey.dtype).to(x.device).view(dkey.shape)
    columns = [dkey, dquery, (dvalues * values).sum(-1), dstep]
    dcoefficients = _join_chunks(torch.stack(columns, -1), x.shape[1])
    is_clamped = (reference.clamp_coefficients(coefficients, None) - coefficients).abs() > 0
    dcoefficients = torch.where(is_clamped.mT, 0, dcoefficients)
    dx = _join_chunks(dvalues[..., :-1] * weight[..., None], x.shape[1])
    return zero_padding(dx, mask).to(x.dtype), zero_padding(dcoefficients, mask)


def _compute_slope(z: Tensor) -> Tensor:
    """The derivative of `compute_similarity`."""
    ratio = (-z.abs()).exp()
    inverse = 1 / ratio.clamp(min=0.025)
    decay = (-2 * inverse).exp()
    return z.sign() * (
        4 * inverse * decay / (1 + decay).square() - ratio * (1 - ratio.tanh().square())
    )


def _map_sequences(
    function: Callable[..., tuple[Tensor, Tensor]],
    tensors: Sequence[Tensor],
    mask: Tensor | None,
    cu_seqlens: Tensor | None,
    causal: bool,
    grid_width: int,
) -> tuple[Tensor, ...]:
    """Call `function` on [B, N, H, ...] tensors, rearranged so that each row is one sequence."""
    batch, length, heads = tensors[0].shape[:3]
    if grid_width:  # Each head has its own order, so its own mask: make it a row.
        tensors = [transpose_column_heads(tensor, grid_width) for tensor in tensors]
        rows = [tensor.transpose(1, 2).flatten(0, 1).unsqueeze(2) for tensor in tensors]
        if mask is not None:
            mask = transpose_column_heads(mask[..., None].expand(-1, -1, heads), grid_width)
            mask = mask.mT.flatten(0, 1)
        by_head = (r.squeeze(2).unflatten(0, (batch, heads)) for r in function(causal, mask, *rows))
        return tuple(
            transpose_column_heads(r.transpose(1, 2), length // grid_width) for r in by_head
        )
    if cu_seqlens is None:
        return function(causal, mask, *tensors)

    # Sequences within a factor of two in length are padded into one batch.
    offsets = cu_seqlens.long().clamp(0, length)
    starts, lengths = offsets[:-1], offsets.diff().clamp(min=0)
    outputs: list[Tensor] = []
    size_classes = lengths.clamp(min=1).float().log2().ceil()
    for size_class in size_classes.unique().tolist():
        selected = size_classes == size_class
        index = torch.arange(max(1, int(lengths[selected].max())), device=offsets.device)
        is_inside = index < lengths[selected, None]
        index = (starts[selected, None] + index).clamp(max=length - 1)
        is_real = is_inside.expand(batch, -1, -1) if mask is None else is_inside & mask[:, index]
        rows = [tensor[:, index].flatten(0, 1) for tensor in tensors]
        results = function(causal, is_real.flatten(0, 1), *rows)
        outputs = outputs or [r.new_zeros(batch, length, *r.shape[2:]) for r in results]
        for output, result in zip(outputs, results, strict=True):
            output[:, index[is_inside]] = result.unflatten(0, (batch, -1))[:, is_inside]
    return tuple(outputs)


def forward(
    x: Tensor,
    coefficients: Tensor,
    mask: Tensor | None,
    cu_seqlens: Tensor | None,
    causal: bool,
    grid_width: int,
) -> tuple[Tensor, Tensor]:
    tensors, options = (x, coefficients.mT), (mask, cu_seqlens, causal, grid_width)
    with disable_autocast(x):
        y, denominator = _map_sequences(_compute_forward, tensors, *options)
    return y.contiguous(), denominator.contiguous()


def backward(
    grad: Tensor,
    y: Tensor,
    denominator: Tensor,
    x: Tensor,
    coefficients: Tensor,
    mask: Tensor | None,
    cu_seqlens: Tensor | None,
    causal: bool,
    grid_width: int,
) -> tuple[Tensor, Tensor]:
    tensors = x, coefficients.mT, grad, y, denominator
    with disable_autocast(x):
        options = mask, cu_seqlens, causal, grid_width
        dx, dcoefficients = _map_sequences(_compute_backward, tensors, *options)
    return dx.contiguous(), dcoefficients.mT.contiguous()


def export_to_onnx(
    x: Tensor,
    coefficients: Tensor,
    mask: Tensor | None,
    cu_seqlens: Tensor | None,
    causal: bool,
    grid_width: int,
) -> Tensor:
    """A graph cannot depend on the lengths in `cu_seqlens`, so with them it has all pairs."""
    is_short = not isinstance(x.shape[1], torch.SymInt) and 0 < x.shape[1] <= onnx.MAX_LENGTH
    if is_short and mask is None and cu_seqlens is None and not causal:
        return onnx.mix_tokens(x, coefficients, grid_width)
    arguments = x, coefficients, mask, cu_seqlens, causal, grid_width
    return forward(*arguments)[0] if cu_seqlens is None else reference.mix_tokens(*arguments)


def decode(
    x: Tensor, coefficients: Tensor, mask: Tensor | None, state: State
) -> tuple[Tensor, State]:
    """Autograd differentiates this, through the state too."""
    sums, errors, position = state
    origin = to_float64(position).sum(2, keepdim=True)
    tokens, is_nonfinite = _prepare_tokens(x, coefficients, mask, origin)
    values = tokens.values * tokens.weight[..., None]
    with disable_autocast(x):
        far, (sums, errors), origin = sum_earlier_chunks(
            tokens.key, tokens.query, tokens.position, values, [SIMILARITY], (sums.mT, errors.mT)
        )
        y, _ = _compute_outputs(tokens, far[0], is_nonfinite, mask, True)
    rounded = origin.to(position.dtype)
    position = torch.stack([rounded, (origin - rounded).to(rounded.dtype)], 2).to(x.device)
    sums = torch.where(is_nonfinite.any(1)[..., None, None], torch.nan, sums)
    return y.to(x.dtype), (sums.mT.contiguous(), errors.mT.contiguous(), position)
