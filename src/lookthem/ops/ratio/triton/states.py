"""The sums that the linear-time method keeps for a run of tokens, and what is read from them.

A state is a tuple of matrices, and states add. The compiler drops those that a kernel never reads.
`u` is the gradient of a token's gate.
"""

import triton
import triton.language as tl

from lookthem.ops.ratio.triton.panels import (
    NODE_COUNT,
    compute_factors,
    compute_panel_flags,
    find_singleton_panels,
)
from lookthem.ops.ratio.triton.tokens import Head, Tokens, compute_reciprocals, load_values
from lookthem.ops.triton.tiles import Tile, Tiles, compute_tanh, matmul

# The role of the tokens that read a state. Queries attend to the state's tokens, and keys are
# attended to by them. Without causality a token is both, and is itself in the state.
QUERIES = tl.constexpr(0)
KEYS = tl.constexpr(1)
BOTH = tl.constexpr(2)

# Vectors are rows of a small matrix: tensor cores sum over tokens faster than threads can.
ROWS = tl.constexpr(16)
GATES = tl.constexpr(0)
TANH_U = tl.constexpr(1)
SLOPE_U = tl.constexpr(2)
STATE_SIZE = tl.constexpr(3 * NODE_COUNT * NODE_COUNT)  # floats that a stored state may take


@triton.jit
def _sum_into_row(row: tl.constexpr, weights: Tile, tile: Tile, DTYPE: tl.constexpr) -> Tile:
    """The weighted sum of a tile's tokens, as one row of a matrix."""
    return matmul(tl.where(tl.arange(0, ROWS)[:, None] == row, weights[None, :], 0.0), tile, DTYPE)


@triton.jit
def _broadcast_row(row: tl.constexpr, weights: Tile, vectors: Tile, DTYPE: tl.constexpr) -> Tile:
    """A tile of one row of a matrix, times each token's weight."""
    selector = tl.where(tl.arange(0, ROWS)[None, :] == row, weights[:, None], 0.0)
    return matmul(selector, vectors, DTYPE)


@triton.jit
def create_zero_state(
    CHANNEL_BLOCK: tl.constexpr, CHUNK: tl.constexpr, BACKWARD: tl.constexpr
) -> Tiles:
    matrix = tl.zeros([CHANNEL_BLOCK, NODE_COUNT], tl.float32)
    by_token = tl.zeros([CHUNK], tl.float32)
    vectors = tl.zeros([ROWS, NODE_COUNT], tl.float32)
    state: Tiles = matrix, vectors, tl.zeros([ROWS, CHANNEL_BLOCK], tl.float32), by_token
    if BACKWARD:
        state += (matrix, by_token, tl.zeros([CHUNK, 16], tl.float32))
    return state


@triton.jit
def add_states(left: Tiles, right: Tiles) -> Tiles:
    total: Tiles = ()
    for k in tl.static_range(len(left)):
        total += (left[k] + right[k],)
    return total


@triton.jit
def _locate_matrix(base: Tile, slot: Tile, state: Tiles, k: tl.constexpr) -> Tile:
    base += slot * STATE_SIZE
    for earlier in tl.static_range(k):
        base += state[earlier].numel
    offsets = tl.arange(0, state[k].shape[0])
    if len(state[k].shape) == 2:
        offsets = offsets[:, None] * state[k].shape[1] + tl.arange(0, state[k].shape[1])[None, :]
    return base + offsets


@triton.jit
def store_state(base: Tile, slot: Tile, state: Tiles) -> None:
    for k in tl.static_range(len(state)):
        tl.store(_locate_matrix(base, slot, state, k), state[k])


@triton.jit
def load_state(base: Tile, slot: Tile, template: Tiles) -> Tiles:
    state: Tiles = ()
    for k in tl.static_range(len(template)):
        state += (tl.load(_locate_matrix(base, slot, template, k)),)
    return state


@triton.jit
def compute_chunk_state(
    x: Tile, grad: Tile, head: Head, tokens: Tokens, window: Tile, OCTAVES: tl.constexpr
) -> Tiles:
    """The state of one chunk of tokens."""
    DTYPE: tl.constexpr = x.dtype.element_ty
    tanh, slope, basis = compute_factors(tokens, window, OCTAVES, DTYPE)
    values = load_values(x, head, tokens)
    vectors = _sum_into_row(GATES, tokens.w, basis, DTYPE)
    if grad is None:
        value_sums = matmul(tl.trans(values), tanh * tokens.w[:, None], DTYPE)
        state: Tiles = value_sums, vectors, _sum_into_row(0, tokens.c, values, DTYPE), tokens.c
    else:
        g = load_values(grad, head, tokens)
        u = tl.sum(g.to(tl.float32) * values.to(tl.float32), 1) * tokens.scale
        vectors += _sum_into_row(TANH_U, u, tanh, DTYPE)
        vectors += _sum_into_row(SLOPE_U, u * tokens.a, slope, DTYPE)
        state = (
            matmul(tl.trans(values * (tokens.w * tokens.a)[:, None]), slope, DTYPE),
            vectors,
            _sum_into_row(0, tokens.scale, g, DTYPE),
            tokens.c,
            matmul(tl.trans(g * tokens.scale[:, None]), basis, DTYPE),
            u,
            compute_panel_flags(tokens, window, OCTAVES),
        )
    return state


@triton.jit
def read_outputs(
    x: Tile, head: Head, tokens: Tokens, state: Tiles, window: Tile, is_main: Tile,
    OCTAVES: tl.constexpr, ROLE: tl.constexpr,
) -> Tile:  # fmt: skip
    """One window's term of the tokens' outputs. The main window's includes the c terms."""
    DTYPE: tl.constexpr = x.dtype.element_ty
    value_sums, vectors, offset_sums, c_sums = state
    tanh, _, basis = compute_factors(tokens, window, OCTAVES, DTYPE)
    gate_offset = tl.sum(c_sums)
    if ROLE == BOTH:  # a token is in both of its own sums
        own_tanh = compute_tanh(tokens.a * compute_reciprocals(tokens.d)[0], DTYPE)[0]
        gate_offset -= 2 * (tokens.w * own_tanh + tokens.c)
    ones = tokens.is_real.to(tl.float32)
    gate = tl.sum(tanh * _broadcast_row(GATES, ones, vectors, DTYPE), 1)
    gate += tl.where(is_main, gate_offset, 0.0)
    y = matmul(basis, tl.trans(value_sums), DTYPE)
    y += _broadcast_row(0, ones, tl.where(is_main, offset_sums, 0.0), DTYPE)
    y += gate[:, None] * load_values(x, head, tokens).to(tl.float32)
    return y * tokens.scale[:, None]


@triton.jit
def read_gradients(
    x: Tile, grad: Tile, head: Head, tokens: Tokens, state: Tiles, window: Tile, is_main: Tile,
    OCTAVES: tl.constexpr, ROLE: tl.constexpr,
) -> Tiles:  # fmt: skip
    """One window's term of the gradients of x, and of a, d, w and c."""
    DTYPE: tl.constexpr = x.dtype.element_ty
    slope_sums, vectors, constant_grad_sums, c_sums, grad_sums, u_sums, panel_counts = state
    tanh, slope, basis = compute_factors(tokens, window, OCTAVES, DTYPE)
    values, g = load_values(x, head, tokens), load_values(grad, head, tokens)
    u = tl.sum(g.to(tl.float32) * values.to(tl.float32), 1) * tokens.scale
    r, gradient_r = compute_reciprocals(tokens.d)
    gate = tl.zeros_like(u)
    da, dlog_r, dw, dc = gate, gate, gate, gate  # r is 1 / d
    dx = tl.zeros(values.shape, tl.float32)

    if ROLE == BOTH:
        # A token is in both of its own sums. Where it is all that a sum holds, subtracting it would
        # leave rounding error, magnified by 1 / d (ten million where d = 0), so drop the sum.
        in_window, is_only_d, is_only_a = find_singleton_panels(
            tokens, panel_counts, window, OCTAVES
        )
        slope = tl.where(is_only_d[:, None] & (basis != 0), 0.0, slope)
        own_tanh, own_slope = compute_tanh(tokens.a * r, DTYPE)
        own_slope = tl.where(in_window, -2 * tokens.w * u * (own_slope * gradient_r), 0.0)
        da, dlog_r = tl.where(is_only_d, 0.0, own_slope), own_slope * tokens.a
        gate = tl.where(is_main, -2 * (tokens.w * own_tanh + tokens.c), 0.0)
        dw, dc = tl.where(is_main, -2 * u * own_tanh, 0.0), tl.where(is_main, -2 * u, 0.0)
    ones, w = tokens.is_real.to(tl.float32), tokens.w
    if ROLE != KEYS:
        gates = _broadcast_row(GATES, ones, vectors, DTYPE)
        gate += tl.sum(tanh * gates, 1) + tl.where(is_main, tl.sum(c_sums), 0.0)
        da += u * tl.sum(slope * gates, 1)
        dlog_r += tokens.scale * tl.sum(basis * matmul(g, slope_sums, DTYPE), 1)
    if ROLE != QUERIES:
        dw += tl.sum(basis * _broadcast_row(TANH_U, ones, vectors, DTYPE), 1)
        dlog_r += w * tl.sum(basis * _broadcast_row(SLOPE_U, ones, vectors, DTYPE), 1)
        tanh_grad = matmul(values, grad_sums, DTYPE)
        da += w * tl.sum(slope * tanh_grad, 1)
        dw += tl.sum(tanh * tanh_grad, 1)
        dx = matmul(tanh, tl.trans(grad_sums), DTYPE) * w[:, None]
        constant_grad = _broadcast_row(0, ones, tl.where(is_main, constant_grad_sums, 0.0), DTYPE)
        u_sum = tl.where(is_main, tl.sum(u_sums), 0.0)
        dc += tl.sum(constant_grad * values.to(tl.float32), 1) + u_sum
        dx += constant_grad * tokens.c[:, None]
    if ROLE != KEYS:
        dx += (gate * tokens.scale)[:, None] * g.to(tl.float32)
    if ROLE == BOTH:
        dlog_r = tl.where(is_only_a, 0.0, dlog_r)
    return dx, (da, -dlog_r * gradient_r, dw, dc)
