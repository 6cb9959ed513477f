"""`LogRatioAttention`'s coefficients in one launch, with no float32 copy of bfloat16 tokens."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lookthem.ops.log_ratio_scores import reference
from lookthem.ops.triton.launch import count_blocks, define_kernel, launch_kernel, pad_tile_size
from lookthem.ops.triton.linear import (
    TOKEN_BLOCK,
    apply_linear,
    compute_linear_gradients,
    locate_token_block,
    select_gradient_dtype,
)
from lookthem.ops.triton.tiles import Tile, Tiles, compute_tanh, load_tile, store_tile

SCORE_LIMIT = tl.constexpr(reference.SCORE_LIMIT)
SCORE_GAIN = tl.constexpr(reference.SCORE_GAIN)
STEP_OFFSET = tl.constexpr(reference.STEP_OFFSET)
MAX_HEAD_BLOCK = 16


@triton.jit
def _compute_softplus(z: Tile) -> Tiles:
    """softplus(z) and its derivative."""
    decay = tl.exp(-tl.abs(z))
    series = decay * (1 + decay * (decay * (1 / 3 - 0.25 * decay) - 0.5))
    log1p = tl.where(decay < 0.03, series, tl.log(1 + decay))
    return tl.where(z > 0, z, 0.0) + log1p, tl.where(z > 0, 1.0, decay) / (1 + decay)


@triton.jit
def _activate_scores(
    scores: Tiles, log_rate: Tile, shift: Tile, heads: Tile, HEAD_COUNT: tl.constexpr,
    POSITION: tl.constexpr,
) -> Tiles:  # fmt: skip
    """The four coefficients, and the derivative of each by its activation's argument."""
    key, query, weight, step = scores
    rate = tl.exp(tl.load(log_rate + heads, heads < HEAD_COUNT, 0.0).to(tl.float32))[None, :]
    key *= SCORE_GAIN
    query = key + query + tl.load(shift + heads, heads < HEAD_COUNT, 0.0).to(tl.float32)[None, :]
    key, key_slope = compute_tanh(key * (1 / SCORE_LIMIT), tl.float32)
    query, query_slope = compute_tanh(query * (1 / SCORE_LIMIT), tl.float32)
    weight, weight_slope = _compute_softplus(weight)
    if POSITION == "sequence":
        step, step_slope = _compute_softplus(step + STEP_OFFSET)
    else:
        step_slope = tl.zeros_like(step)
        step = step_slope + (1.0 if POSITION == "grid" else 0.0)
    coefficients = key * SCORE_LIMIT, query * SCORE_LIMIT, weight, rate * step
    return coefficients, (key_slope, query_slope, weight_slope, rate * step_slope)


@triton.jit
def _locate_columns(heads: Tile, row: Tile, HEAD_COUNT: tl.constexpr) -> Tile:
    """Indices into a flattened [4, HEAD_COUNT] matrix, out of bounds for heads that don't exist."""
    return tl.where(heads < HEAD_COUNT, row * HEAD_COUNT, 4 * HEAD_COUNT) + heads


@triton.jit
def _load_rows(base: Tile, length: Tile, heads: Tile, HEAD_COUNT: tl.constexpr) -> Tiles:
    """Four [tokens, heads] tiles of a [length, 4, HEAD_COUNT] tensor."""
    tiles: Tiles = ()
    for row in tl.static_range(4):
        columns = _locate_columns(heads, row, HEAD_COUNT)
        tiles += (load_tile(base, locate_token_block(), length, columns, 4 * HEAD_COUNT),)
    return tiles


@triton.jit
def _store_rows(
    base: Tile, length: Tile, heads: Tile, tiles: Tiles, HEAD_COUNT: tl.constexpr
) -> None:
    for row in tl.static_range(4):
        columns = _locate_columns(heads, row, HEAD_COUNT)
        store_tile(base, locate_token_block(), length, columns, 4 * HEAD_COUNT, tiles[row])


@define_kernel
def scores_forward_kernel(
    x: Tile, weight: Tile, bias: Tile, log_rate: Tile, shift: Tile, coefficients: Tile,
    scores: Tile, length: Tile, DIM: tl.constexpr, HEAD_COUNT: tl.constexpr,
    HEAD_BLOCK: tl.constexpr, POSITION: tl.constexpr,
) -> None:  # fmt: skip
    first_head, columns = tl.program_id(1) * HEAD_BLOCK, tl.arange(0, 4 * HEAD_BLOCK)
    units = _locate_columns(first_head + columns // 4, columns % 4, HEAD_COUNT)
    outputs = apply_linear(
        x, weight, bias, locate_token_block(), length, units, 4 * HEAD_COUNT, DIM
    )
    even_rows, odd_rows = tl.split(tl.reshape(outputs, [TOKEN_BLOCK, HEAD_BLOCK, 2, 2]))
    key_scores, weight_scores = tl.split(even_rows)
    query_scores, step_scores = tl.split(odd_rows)
    tiles = key_scores, query_scores, weight_scores, step_scores
    heads = first_head + tl.arange(0, HEAD_BLOCK)
    _store_rows(scores, length, heads, tiles, HEAD_COUNT)
    tiles = _activate_scores(tiles, log_rate, shift, heads, HEAD_COUNT, POSITION)[0]
    _store_rows(coefficients, length, heads, tiles, HEAD_COUNT)


@define_kernel
def scores_backward_kernel(
    grad: Tile, scores: Tile, log_rate: Tile, shift: Tile, grad_scores: Tile, partial_sums: Tile,
    length: Tile, HEAD_COUNT: tl.constexpr, HEAD_BLOCK: tl.constexpr, POSITION: tl.constexpr,
) -> None:  # fmt: skip
    """Also writes this program's partial sums of the gradients of bias, log_rate and shift."""
    heads = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)
    grads = _load_rows(grad, length, heads, HEAD_COUNT)
    tiles = _load_rows(scores, length, heads, HEAD_COUNT)
    coefficients, slopes = _activate_scores(tiles, log_rate, shift, heads, HEAD_COUNT, POSITION)
    query_grad = grads[1] * slopes[1]
    key_grad = (grads[0] * slopes[0] + query_grad) * SCORE_GAIN
    tiles = key_grad, query_grad, grads[2] * slopes[2], grads[3] * slopes[3]
    _store_rows(grad_scores, length, heads, tiles, HEAD_COUNT)
    tiles += (grads[3] * coefficients[3], query_grad)
    partial_sums += tl.program_id(0).to(tl.int64) * 6 * HEAD_COUNT + heads
    for row in tl.static_range(6):
        tl.store(partial_sums + row * HEAD_COUNT, tl.sum(tiles[row], 0), heads < HEAD_COUNT)


def _launch_kernel(kernel: Any, scores: Tensor, position: str, *arguments: Any) -> None:
    batch_size, length, _, head_count = scores.shape
    head_block = min(MAX_HEAD_BLOCK, pad_tile_size(4 * head_count) // 4)
    token_blocks = count_blocks(batch_size * length, TOKEN_BLOCK.value)
    grid = token_blocks, count_blocks(head_count, head_block)
    launch_kernel(kernel, grid, scores.device, *arguments, head_count, head_block, position)


def forward(
    x: Tensor, weight: Tensor, bias: Tensor, log_rate: Tensor, shift: Tensor, position: str
) -> tuple[Tensor, Tensor]:
    batch_size, length, dim = x.shape
    scores = x.new_empty(batch_size, length, 4, shift.shape[0], dtype=torch.float32)
    coefficients = torch.empty_like(scores)
    _launch_kernel(
        scores_forward_kernel, scores, position, x, weight, bias, log_rate, shift, coefficients,
        scores, batch_size * length, dim,
    )  # fmt: skip
    return coefficients, scores


def backward(
    grad: Tensor, coefficients: Tensor, scores: Tensor, x: Tensor, weight: Tensor, bias: Tensor,
    log_rate: Tensor, shift: Tensor, position: str,
) -> tuple[Tensor, ...]:  # fmt: skip
    tokens, head_count = x.flatten(0, 1), shift.shape[0]
    token_count, dtype = tokens.shape[0], select_gradient_dtype(x, weight)
    grad_scores = x.new_empty(token_count, 4 * head_count, dtype=dtype)
    partial_sums = grad.new_empty(count_blocks(token_count, TOKEN_BLOCK.value), 6 * head_count)
    _launch_kernel(
        scores_backward_kernel, scores, position, grad, scores, log_rate, shift, grad_scores,
        partial_sums, token_count,
    )  # fmt: skip
    grad_x, grad_weight = compute_linear_gradients(grad_scores, tokens, weight)
    sums = partial_sums.sum(0).to(torch.promote_types(bias.dtype, log_rate.dtype))
    return grad_x.view_as(x), grad_weight, *sums.split([4 * head_count, head_count, head_count])
