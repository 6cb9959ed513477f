"""Where a program's head is, and the loads and stores that both backends' kernels share.

A program works on one head of one sample, and on one block of its channels. Padding is never read:
it loads as a token that contributes nothing.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from lookthem.ops.ratio import reference
from lookthem.ops.triton.tiles import Tile, Tiles

EPSILON = tl.constexpr(reference.EPSILON)


class Head(NamedTuple):
    """The location of a program's tokens in the tensors."""

    coefficients: Tile
    token_counts: Tiles  # the cumulative count of real tokens; empty when there is no mask
    length: Tile
    head_count: Tile
    head_dim: Tile
    first_token: Tile  # of the sample, counted through the batch
    index: Tile
    channels: Tile


class Tokens(NamedTuple):
    """A block of consecutive tokens."""

    start: Tile
    rows: Tile
    is_real: Tile
    scale: Tile  # 1 / (2 n), or 0 for a token that attends to nothing
    a: Tile
    d: Tile
    w: Tile
    c: Tile


@triton.jit
def locate_head(
    coefficients: Tile, token_counts: Tile, length: Tile, head_count: Tile, head_dim: Tile,
    part_count: Tile, CHANNEL_BLOCK: tl.constexpr,
) -> tuple[Head, Tile]:  # fmt: skip
    """This program's head, and the index of its part of the sequence."""
    program = tl.program_id(0)
    first_token = (program // head_count // part_count).to(tl.int64) * length
    channels = tl.program_id(1) * CHANNEL_BLOCK + tl.arange(0, CHANNEL_BLOCK)
    optional_counts = () if token_counts is None else (token_counts,)
    head = Head(
        coefficients, optional_counts, length, head_count, head_dim, first_token,
        program % head_count, channels,
    )  # fmt: skip
    return head, program // head_count % part_count


@triton.jit
def _locate_coefficients(base: Tile, head: Head, start: Tile, SIZE: tl.constexpr) -> Tile:
    base += (head.first_token + start) * 4 * head.head_count + head.index
    return base + tl.arange(0, SIZE) * 4 * head.head_count


@triton.jit
def load_tokens(head: Head, start: Tile, SIZE: tl.constexpr, CAUSAL: tl.constexpr) -> Tokens:
    rows = start + tl.arange(0, SIZE)
    is_real = rows < head.length
    if len(head.token_counts) == 0:
        count = rows + 1 if CAUSAL else head.length
    else:
        token_counts = head.token_counts[0] + head.first_token
        prefix_count = tl.load(token_counts + rows, is_real, 0)
        is_real = prefix_count > tl.load(token_counts + rows - 1, is_real & (rows > 0), 0)
        count = prefix_count if CAUSAL else tl.load(token_counts + head.length - 1)
    scale = tl.where(is_real & (count > 1), 0.5 / tl.maximum(count - 1, 1).to(tl.float32), 0.0)
    pointers = _locate_coefficients(head.coefficients, head, start, SIZE)
    a = tl.load(pointers, is_real, 0.0)
    d = tl.load(pointers + head.head_count, is_real, 1.0) + EPSILON
    w = tl.load(pointers + 2 * head.head_count, is_real, 0.0)
    c = tl.load(pointers + 3 * head.head_count, is_real, 0.0)
    return Tokens(start, rows, is_real, scale, a, d, w, c)


@triton.jit
def _locate_values(base: Tile, head: Head, tokens: Tokens) -> Tile:
    base += ((head.first_token + tokens.start) * head.head_count + head.index) * head.head_dim
    rows = tl.arange(0, tokens.rows.shape[0])
    return base + (rows[:, None] * (head.head_count * head.head_dim) + head.channels[None, :])


@triton.jit
def load_values(base: Tile, head: Head, tokens: Tokens) -> Tile:
    is_readable = tokens.is_real[:, None] & (head.channels < head.head_dim)[None, :]
    return tl.load(_locate_values(base, head, tokens), is_readable, 0.0)


@triton.jit
def store_values(base: Tile, head: Head, tokens: Tokens, values: Tile, accumulate: Tile) -> None:
    pointers = _locate_values(base, head, tokens)
    in_bounds = (tokens.rows < head.length)[:, None] & (head.channels < head.head_dim)[None, :]
    values = tl.where(tokens.is_real[:, None], values, 0.0)
    if accumulate:
        values += tl.load(pointers, in_bounds, 0.0).to(tl.float32)
    tl.store(pointers, values, in_bounds)


@triton.jit
def store_coefficient_gradients(
    base: Tile, head: Head, tokens: Tokens, gradients: Tiles, batch_size: Tile, accumulate: Tile
) -> None:
    """Stores the gradients of a, d, w and c. Each channel block has its own [B, N, 4, H] tensor."""
    base += tl.program_id(1).to(tl.int64) * batch_size * head.length * head.head_count * 4
    pointers = _locate_coefficients(base, head, tokens.start, tokens.rows.shape[0])
    in_bounds = tokens.rows < head.length
    for k in tl.static_range(4):
        gradient = tl.where(tokens.is_real, gradients[k], 0.0)
        if accumulate:
            gradient += tl.load(pointers + k * head.head_count, in_bounds, 0.0)
        tl.store(pointers + k * head.head_count, gradient, in_bounds)


@triton.jit
def compute_reciprocals(d: Tile) -> Tiles:
    """1 / d twice: for tanh, where d = 0 saturates, and for derivatives, where d = 0 gives 0."""
    r = tl.div_rn(1.0, tl.where(d == 0, 1.0, d))
    return tl.where(d == 0, 3.4e38, r), tl.where(d == 0, 0.0, r)
