"""The per-position MLPs of the card's layer, in one launch for each pass.

A program takes one position through the whole batch. The hidden units of the MLP for a and of the
MLP for d lie side by side in its tiles. All tensors are float32.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lookthem.ops.triton.launch import count_blocks, define_kernel, launch_kernel, pad_tile_size
from lookthem.ops.triton.tiles import Tile, Tiles, matmul

SAMPLE_BLOCK = tl.constexpr(32)
FEATURE_BLOCK = tl.constexpr(32)


class Operands(NamedTuple):
    """The operator's arguments or their gradients: tensors on the host, pointers in a kernel."""

    x: Any
    a_w1: Any
    a_b1: Any
    a_w2: Any
    a_b2: Any
    d_w1: Any
    d_b1: Any
    d_w2: Any
    d_b2: Any
    w: Any
    c: Any


@triton.jit
def _locate_units(
    a_base: Tile, d_base: Tile, rows: Tile, HIDDEN_DIM: tl.constexpr, HIDDEN_BLOCK: tl.constexpr
) -> Tiles:
    """Pointers to `rows` of a [..., HIDDEN_DIM] parameter of both MLPs, and their mask."""
    column = tl.arange(0, 2 * HIDDEN_BLOCK)[None, :]
    offsets = rows.to(tl.int64) * HIDDEN_DIM + column % HIDDEN_BLOCK
    pointers = tl.where(column < HIDDEN_BLOCK, a_base + offsets, d_base + offsets)
    return pointers, column % HIDDEN_BLOCK < HIDDEN_DIM


@triton.jit
def _locate_x(x: Tile, tokens: Tile, in_batch: Tile, start: Tile, DIM: tl.constexpr) -> Tiles:
    features = start + tl.arange(0, FEATURE_BLOCK)[None, :]
    return x + tokens[:, None] * DIM + features, in_batch[:, None] & (features < DIM)


@triton.jit
def _locate_w1(
    operands: Operands, start: Tile, DIM: tl.constexpr, HIDDEN_DIM: tl.constexpr,
    HIDDEN_BLOCK: tl.constexpr,
) -> Tiles:  # fmt: skip
    features = start + tl.arange(0, FEATURE_BLOCK)[:, None]
    rows = tl.program_id(0).to(tl.int64) * DIM + features
    pointers, is_unit = _locate_units(operands.a_w1, operands.d_w1, rows, HIDDEN_DIM, HIDDEN_BLOCK)
    return pointers, is_unit & (features < DIM)


@triton.jit
def _compute_hidden(
    inputs: Operands, first_sample: Tile, batch_size: Tile, DIM: tl.constexpr,
    HIDDEN_DIM: tl.constexpr, HIDDEN_BLOCK: tl.constexpr,
) -> Tiles:  # fmt: skip
    """The tokens of a block of samples, which of them are in the batch, and their hidden units."""
    position, samples = tl.program_id(0), first_sample + tl.arange(0, SAMPLE_BLOCK)
    tokens, in_batch = samples.to(tl.int64) * tl.num_programs(0) + position, samples < batch_size
    hidden = tl.zeros([SAMPLE_BLOCK, 2 * HIDDEN_BLOCK], tl.float32)
    for start in range(0, DIM, FEATURE_BLOCK):
        x, x_mask = _locate_x(inputs.x, tokens, in_batch, start, DIM)
        w1, w1_mask = _locate_w1(inputs, start, DIM, HIDDEN_DIM, HIDDEN_BLOCK)
        hidden += matmul(tl.load(x, x_mask, 0.0), tl.load(w1, w1_mask, 0.0), tl.float32)
    b1, is_unit = _locate_units(inputs.a_b1, inputs.d_b1, position, HIDDEN_DIM, HIDDEN_BLOCK)
    hidden += tl.load(b1, is_unit, 0.0)
    return tokens, in_batch, tl.where(hidden < 0, 0.0, hidden)


@define_kernel
def token_mlps_forward_kernel(
    inputs: Operands, coefficients: Tile, batch_size: Tile, DIM: tl.constexpr,
    HIDDEN_DIM: tl.constexpr, HIDDEN_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    position, first_sample = tl.program_id(0), tl.program_id(1) * SAMPLE_BLOCK
    tokens, in_batch, hidden = _compute_hidden(
        inputs, first_sample, batch_size, DIM, HIDDEN_DIM, HIDDEN_BLOCK
    )
    w2, is_unit = _locate_units(inputs.a_w2, inputs.d_w2, position, HIDDEN_DIM, HIDDEN_BLOCK)
    terms = hidden * tl.load(w2, is_unit, 0.0)
    is_for_a = tl.arange(0, 2 * HIDDEN_BLOCK)[None, :] < HIDDEN_BLOCK
    a = tl.sum(tl.where(is_for_a, terms, 0.0), 1) + tl.load(inputs.a_b2 + position)
    d = tl.sum(tl.where(is_for_a, 0.0, terms), 1) + tl.load(inputs.d_b2 + position)
    columns = a, d, tl.load(inputs.w + position), tl.load(inputs.c + position)
    for column in tl.static_range(4):
        tl.store(coefficients + 4 * tokens + column, columns[column], in_batch)


@define_kernel
def token_mlps_backward_kernel(
    inputs: Operands, grads: Operands, grad: Tile, batch_size: Tile, DIM: tl.constexpr,
    HIDDEN_DIM: tl.constexpr, HIDDEN_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    position, start = tl.program_id(0), tl.program_id(1) * FEATURE_BLOCK
    w2, is_unit = _locate_units(inputs.a_w2, inputs.d_w2, position, HIDDEN_DIM, HIDDEN_BLOCK)
    w2 = tl.load(w2, is_unit, 0.0)
    w1, w1_mask = _locate_w1(inputs, start, DIM, HIDDEN_DIM, HIDDEN_BLOCK)
    dw1 = tl.zeros([FEATURE_BLOCK, 2 * HIDDEN_BLOCK], tl.float32)
    db1, dw2, column_sums = tl.zeros_like(w2), tl.zeros_like(w2), tl.zeros([4], tl.float32)
    for first_sample in range(0, batch_size, SAMPLE_BLOCK):
        tokens, in_batch, hidden = _compute_hidden(
            inputs, first_sample, batch_size, DIM, HIDDEN_DIM, HIDDEN_BLOCK
        )
        rows, row_mask = grad + 4 * tokens[:, None], in_batch[:, None]
        column_sums += tl.sum(tl.load(rows + tl.arange(0, 4)[None, :], row_mask, 0.0), 0)
        da, dd = tl.load(rows, row_mask, 0.0), tl.load(rows + 1, row_mask, 0.0)
        grad_output = tl.where(tl.arange(0, 2 * HIDDEN_BLOCK)[None, :] < HIDDEN_BLOCK, da, dd)
        grad_hidden = tl.where(hidden <= 0, 0.0, grad_output * w2)
        dw2 += tl.sum(grad_output * hidden, 0, keep_dims=True)
        db1 += tl.sum(grad_hidden, 0, keep_dims=True)
        x, x_mask = _locate_x(inputs.x, tokens, in_batch, start, DIM)
        dw1 += matmul(tl.trans(tl.load(x, x_mask, 0.0)), grad_hidden, tl.float32)
        dx = matmul(grad_hidden, tl.trans(tl.load(w1, w1_mask, 0.0)), tl.float32)
        tl.store(_locate_x(grads.x, tokens, in_batch, start, DIM)[0], dx, x_mask)

    tl.store(_locate_w1(grads, start, DIM, HIDDEN_DIM, HIDDEN_BLOCK)[0], dw1, w1_mask)
    if start == 0:
        pointers = _locate_units(grads.a_b1, grads.d_b1, position, HIDDEN_DIM, HIDDEN_BLOCK)[0]
        tl.store(pointers, db1, is_unit)
        pointers = _locate_units(grads.a_w2, grads.d_w2, position, HIDDEN_DIM, HIDDEN_BLOCK)[0]
        tl.store(pointers, dw2, is_unit)
        constants = grads.a_b2, grads.d_b2, grads.w, grads.c
        for column in tl.static_range(4):
            total = tl.sum(tl.where(tl.arange(0, 4) == column, column_sums, 0.0))
            tl.store(constants[column] + position, total)


def _launch_kernel(kernel: Any, block_count: int, inputs: Operands, *arguments: Any) -> None:
    (batch_size, length, dim), hidden_dim = inputs.x.shape, inputs.a_w1.shape[2]
    sizes = batch_size, dim, hidden_dim, pad_tile_size(hidden_dim)
    grid = length, block_count
    launch_kernel(kernel, grid, inputs.x.device, inputs, *arguments, *sizes, num_stages=1)


def forward(x: Tensor, *weights: Tensor) -> Tensor:
    coefficients = x.new_empty(*x.shape[:2], 4, 1)
    block_count = count_blocks(x.shape[0], SAMPLE_BLOCK.value)
    _launch_kernel(token_mlps_forward_kernel, block_count, Operands(x, *weights), coefficients)
    return coefficients


def backward(grad: Tensor, x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
    inputs = Operands(x, *weights)
    grads = Operands(*map(torch.empty_like, inputs))
    block_count = count_blocks(x.shape[2], FEATURE_BLOCK.value)
    _launch_kernel(token_mlps_backward_kernel, block_count, inputs, grads, grad)
    return grads
