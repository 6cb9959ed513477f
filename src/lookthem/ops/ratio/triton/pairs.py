"""The "triton" backend: every pair of tokens, a tile at a time.

A program owns a block of tokens and iterates over the others, so it alone writes their results.
"""

import triton
import triton.language as tl
from torch import Tensor

from lookthem.ops.ratio.triton.launch import Pass
from lookthem.ops.ratio.triton.tokens import (
    Head,
    Tokens,
    compute_reciprocals,
    load_tokens,
    load_values,
    locate_head,
    store_coefficient_gradients,
    store_values,
)
from lookthem.ops.triton.launch import count_blocks, define_kernel, pad_tile_size
from lookthem.ops.triton.tiles import (
    Tile,
    Tiles,
    compute_tanh,
    create_mma_zeros,
    matmul,
)

OWN_BLOCK = 64
OTHER_BLOCK = 32


@triton.jit
def _is_attended(queries: Tile, keys: Tile, is_real: Tile, CAUSAL: tl.constexpr) -> Tile:
    return is_real & (keys < queries if CAUSAL else keys != queries)


@triton.jit
def _compute_outputs(
    x: Tile, head: Head, own: Tokens, low: Tile, high: Tile, OTHER_BLOCK: tl.constexpr,
    CAUSAL: tl.constexpr,
) -> Tile:  # fmt: skip
    DTYPE: tl.constexpr = x.dtype.element_ty
    r, _ = compute_reciprocals(own.d)
    own_x = load_values(x, head, own).to(tl.float32)
    total = tl.zeros_like(own_x)
    gate = tl.zeros([own_x.shape[0], OTHER_BLOCK], tl.float32)
    end = tl.minimum(own.start + own_x.shape[0], high) if CAUSAL else high
    for start in range(low, end, OTHER_BLOCK):
        other = load_tokens(head, start, OTHER_BLOCK, CAUSAL)
        other_x = load_values(x, head, other)
        if CAUSAL:  # 0 * NaN would carry a later NaN to earlier outputs
            is_finite = tl.abs(other_x) < float("inf")
            other_x = tl.where(is_finite | (start < own.start), other_x, tl.zeros_like(other_x))
        attends = _is_attended(
            own.rows[:, None], other.rows[None, :], other.is_real[None, :], CAUSAL
        )
        other_r = compute_reciprocals(other.d)[0]
        gate_tanh = compute_tanh(own.a[:, None] * other_r[None, :], DTYPE)[0]
        value_tanh = compute_tanh(r[:, None] * other.a[None, :], DTYPE)[0]
        w, c = other.w[None, :], other.c[None, :]
        gate += tl.where(attends, w * gate_tanh + c, 0.0)
        total += matmul(tl.where(attends, w * value_tanh + c, 0.0), other_x, DTYPE)
    total += tl.sum(gate, 1)[:, None] * own_x
    if CAUSAL:
        first_nonfinite = tl.min(tl.where(tl.abs(own_x) < float("inf"), high, own.rows[:, None]), 0)
        total = tl.where(own.rows[:, None] < first_nonfinite[None, :], total, float("nan"))
    return total * own.scale[:, None]


@triton.jit
def _compute_gradients(
    x: Tile, grad: Tile, head: Head, own: Tokens, low: Tile, high: Tile,
    OTHER_BLOCK: tl.constexpr, CAUSAL: tl.constexpr,
) -> Tiles:  # fmt: skip
    """The gradient of x, and those of a, d, w and c. `u` is the gradient of a token's gate."""
    DTYPE: tl.constexpr = x.dtype.element_ty
    r, gradient_r = compute_reciprocals(own.d)
    own_x, own_g = load_values(x, head, own), load_values(grad, head, own)
    own_u = tl.sum(own_x.to(tl.float32) * own_g.to(tl.float32), 1) * own.scale
    own_w = own.w[:, None]
    dx = tl.zeros(own_x.shape, tl.float32)
    gate = tl.zeros_like(r)
    da, dr, dw, dc = gate, gate, gate, gate
    for start in range(low, high, OTHER_BLOCK):
        other = load_tokens(head, start, OTHER_BLOCK, CAUSAL)
        other_x, other_g = load_values(x, head, other), load_values(grad, head, other)
        other_r, other_gradient_r = compute_reciprocals(other.d)
        other_u = tl.sum(other_x.to(tl.float32) * other_g.to(tl.float32), 1) * other.scale
        is_real = other.is_real[None, :]
        is_query = _is_attended(own.rows[:, None], other.rows[None, :], is_real, CAUSAL)
        is_key = _is_attended(other.rows[None, :], own.rows[:, None], is_real, CAUSAL)
        w, c, scale = other.w[None, :], other.c[None, :], other.scale[None, :]
        zeros = create_mma_zeros(own_x.shape[0], OTHER_BLOCK)

        # tanh(own a / other d) gates the own token, and weights its value in the other's output.
        tanh, slope = compute_tanh(own.a[:, None] * other_r[None, :] + zeros, DTYPE)
        own_value_grad = tl.where(is_key, matmul(own_x, tl.trans(other_g), DTYPE) * scale, 0.0)
        dx += matmul(tl.where(is_key, (own_w * tanh + own.c[:, None]) * scale, 0.0), other_g, DTYPE)
        gate += tl.sum(tl.where(is_query, w * tanh + c, 0.0), 1)
        tanh_grad = tl.where(is_query, own_u[:, None] * w, 0.0) + own_w * own_value_grad
        da += tl.sum(tanh_grad * (slope * other_gradient_r[None, :]), 1)

        # tanh(other a / own d) gates the other token, and weights its value in the own output.
        other_tanh, other_slope = compute_tanh(r[:, None] * other.a[None, :], DTYPE)
        other_gate_grad = tl.where(is_key, other_u[None, :], 0.0)
        other_value_grad = matmul(own_g, tl.trans(other_x), DTYPE) * own.scale[:, None]
        tanh_grad = tl.where(is_query, other_value_grad * w, 0.0) + own_w * other_gate_grad
        dr += tl.sum(tanh_grad * (other_slope * other.a[None, :]), 1)
        dw += tl.sum(tanh * own_value_grad + other_tanh * other_gate_grad, 1)
        dc += tl.sum(own_value_grad + other_gate_grad, 1)
    dx += (gate * own.scale)[:, None] * own_g.to(tl.float32)
    return dx, (da, -(dr * gradient_r) * gradient_r, dw, dc)


@define_kernel
def pairs_kernel(
    x: Tile, grad: Tile, coefficients: Tile, token_counts: Tile, result: Tile,
    grad_coefficients: Tile, batch_size: Tile, length: Tile, part_count: Tile, part_length: Tile,
    HEAD_COUNT: tl.constexpr, HEAD_DIM: tl.constexpr, CHANNEL_BLOCK: tl.constexpr,
    CAUSAL: tl.constexpr, OWN_BLOCK: tl.constexpr, OTHER_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    head, part = locate_head(
        coefficients, token_counts, length, HEAD_COUNT, HEAD_DIM, part_count, CHANNEL_BLOCK
    )
    own = load_tokens(head, part * OWN_BLOCK, OWN_BLOCK, CAUSAL)
    low = own.start // part_length * part_length
    high = tl.minimum(low + part_length, length)
    if grad is None:
        values = _compute_outputs(x, head, own, low, high, OTHER_BLOCK, CAUSAL)
    else:
        values, gradients = _compute_gradients(x, grad, head, own, low, high, OTHER_BLOCK, CAUSAL)
        store_coefficient_gradients(grad_coefficients, head, own, gradients, batch_size, False)
    store_values(result, head, own, values, False)


def launch_pairs(call: Pass, part_length: int) -> None:
    """Write the results of the pairs that lie in the same run of `part_length` tokens."""
    own_block = min(OWN_BLOCK, pad_tile_size(call.length))
    call.launch(
        pairs_kernel,
        count_blocks(call.length, own_block),
        part_length,
        CAUSAL=call.causal,
        OWN_BLOCK=own_block,
        OTHER_BLOCK=min(OTHER_BLOCK, own_block),
        num_warps=max(own_block, call.channel_block) // 16,
        num_stages=2,
    )


def forward(x: Tensor, coefficients: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
    call = Pass(None, x, coefficients, mask, causal)
    launch_pairs(call, call.length)
    return call.result


def backward(
    grad: Tensor, x: Tensor, coefficients: Tensor, mask: Tensor | None, causal: bool
) -> tuple[Tensor, Tensor]:
    call = Pass(grad, x, coefficients, mask, causal)
    launch_pairs(call, call.length)
    return call.collect_gradients()
