"""Sums of tanh(p_i q_j) v_j over many tokens j, in time linear in their number.

Within an octave, tanh(p q) is a smooth function of p, so its values at a few Chebyshev nodes
determine it to rounding error; the same holds for q. Each occupied octave of |p| and of |q| has its
own nodes. Source tokens scatter v to their octave's nodes, `flush_pending` multiplies by the nodes'
scores, and target tokens gather from their own nodes. Empty octaves cost nothing, so an outlier
adds one, and the nodes are fixed, so a pair's value depends on no other token.

Gradients need sums of slopes, q sech²(p q), which are interpolated in the same way.
"""

from typing import NamedTuple

import numpy as np

from lookthem.ops.cpu.elementary import compute_tanh_and_slope
from lookthem.ops.cpu.matrices import Array, allocate_matrix, multiply_matrices
from lookthem.ops.cpu.simd import (
    add_to,
    allocating_routine,
    get_lane_count,
    load,
    routine,
    store,
    where_positive,
    zeros,
)


def _build_chebyshev_nodes(count: int) -> np.ndarray:
    """Return nodes in (1, 2) that are exact in float32, and their barycentric weights."""
    nodes = (1.5 + np.polynomial.chebyshev.chebpts1(count) / 2).astype(np.float32).astype(float)
    return np.stack([nodes, 1 / (nodes[:, None] - nodes + np.eye(count)).prod(1)])


_FLOAT32_NODES, _FLOAT64_NODES = _build_chebyshev_nodes(10), _build_chebyshev_nodes(20)
_EXPONENT_COUNT = 2048  # of a float64


@routine
def _get_nodes_per_octave(like: Array) -> int:
    return _FLOAT32_NODES.shape[1] if get_lane_count(like) == 16 else _FLOAT64_NODES.shape[1]


class InterpolationBasis(NamedTuple):
    """The nodes for one scalar of every token."""

    first_nodes: Array  # [N]: the index of the first node of each token's octave
    weights: Array  # [nodes per octave + 1, N]: each token's signed Lagrange weights, then its sign
    nodes: Array  # [1, node_count]
    node_count: int


class NodeScores(NamedTuple):
    tanh: Array  # [target nodes, source nodes]
    slope: Array  # the same, or with no rows


class AccumulatorState(NamedTuple):
    """Running sums from the source nodes to the target nodes."""

    scores: NodeScores
    pending: Array  # [source nodes, D]: the values scattered since the last flush
    pending_rows: Array  # [1]: how many rows are in use. Rare octaves come last, and seldom are.
    tanh_sums: Array  # [target nodes, D]
    slope_sums: Array
    pending_offsets: Array  # [D]: the sum of `offsets * v` since the last flush
    offset_sums: Array


@allocating_routine
def build_interpolation_basis(p: Array, token_count: int) -> InterpolationBasis:
    """Assign nodes to `p[:token_count]` in order of first use, so that later tokens only append."""
    count = _get_nodes_per_octave(p)
    constants = _FLOAT32_NODES if count == _FLOAT32_NODES.shape[1] else _FLOAT64_NODES
    unit_nodes, barycentric_weights = constants[0], constants[1]
    first_nodes, powers = np.empty(token_count, np.int32), np.empty(_EXPONENT_COUNT)
    weights = allocate_matrix(count + 1, token_count + 1, p)
    mantissas = allocate_matrix(1, token_count, p)
    octave_indices, octave_count = np.full(_EXPONENT_COUNT, -1, np.int16), 0
    for i in range(token_count):
        size = abs(np.float64(p[i]))
        exponent = np.float64(size).view(np.int64) >> 52 if size == size else 0
        power = np.int64(exponent << 52).view(np.float64)
        if octave_indices[exponent] < 0:
            octave_indices[exponent], powers[octave_count] = octave_count, power
            octave_count += 1
        first_nodes[i] = octave_indices[exponent] * count
        mantissas[0, i] = size / power if exponent else 1 + 0 * size  # 0 has an octave of its own
    for i in range(0, token_count, get_lane_count(p)):
        mantissa = load(mantissas, 0, i)
        product = where_positive(0 - load(p, i), -1, 1 + zeros(p))
        store(product, weights, count, i)
        for k in range(count):
            store(product * barycentric_weights[k], weights, k, i)
            product *= mantissa - unit_nodes[k]
        product = 1 + zeros(p)
        for k in range(count - 1, -1, -1):
            store(product * load(weights, k, i), weights, k, i)
            product *= mantissa - unit_nodes[k]
    nodes = allocate_matrix(1, octave_count * count, p)
    for octave in range(octave_count):
        for k in range(count):
            nodes[0, octave * count + k] = powers[octave] * unit_nodes[k]
    return InterpolationBasis(first_nodes, weights, nodes, octave_count * count)


@allocating_routine
def compute_node_scores(
    targets: InterpolationBasis, sources: InterpolationBasis, with_slopes: bool
) -> NodeScores:
    """Compute tanh(p q) and, if `with_slopes`, q sech²(p q), for every pair of nodes."""
    q, row_count = sources.nodes, targets.nodes.shape[1]
    tanhs = allocate_matrix(row_count, sources.node_count, q)
    slopes = allocate_matrix(row_count * with_slopes, sources.node_count, q)
    top_octave = np.finfo(q.dtype).max / 2  # holds 1/0, which has no derivative
    for j in range(0, sources.node_count, get_lane_count(q)):
        source = load(q, 0, j)
        factor = where_positive(source - top_octave, 0, source)
        for i in range(targets.node_count):
            tanh, slope = compute_tanh_and_slope(source * targets.nodes[0, i])
            store(tanh, tanhs, i, j)
            if with_slopes:
                store(slope * factor, slopes, i, j)
    return NodeScores(tanhs, slopes)


@allocating_routine
def allocate_state(
    scores: NodeScores, sources: InterpolationBasis, width: int, with_tanh: bool
) -> AccumulatorState:
    """Allocate zero sums: of slopes if `scores` has them, and of tanh if `with_tanh`."""
    like = scores.tanh
    pending, offsets = (
        allocate_matrix(sources.node_count, width, like),
        allocate_matrix(2, width, like),
    )
    tanh_sums = allocate_matrix(len(scores.tanh) * with_tanh, width, like)
    slope_sums = allocate_matrix(len(scores.slope), width, like)
    row_count = np.zeros(1, np.intp)
    return AccumulatorState(
        scores, pending, row_count, tanh_sums, slope_sums, offsets[0], offsets[1]
    )


@routine
def scatter_to_nodes(
    state: AccumulatorState, basis: InterpolationBasis, v: Array, scales: Array, offsets: Array,
    start: int, stop: int,
) -> None:  # fmt: skip
    """Add `(scales * tanh + offsets) * v` for tokens `start:stop`, the first rows of `v`."""
    pending, weights, count = state.pending, basis.weights, _get_nodes_per_octave(v)
    for i in range(start, stop):
        state.pending_rows[0] = max(state.pending_rows[0], basis.first_nodes[i] + count)
    for column in range(0, v.shape[1], get_lane_count(v)):
        offset_sum = zeros(v)
        for i in range(start, stop):
            value, first_node = load(v, i - start, column), np.intp(basis.first_nodes[i])
            offset_sum += value * offsets[i]
            value *= scales[i]
            for k in range(count):
                add_to(value * weights[k, np.uintp(i)], pending, first_node + k, column)
        add_to(offset_sum, state.pending_offsets, column)


@routine
def flush_pending(state: AccumulatorState) -> None:
    """Add the pending values to the target nodes' sums, and reset them."""
    pending, tanh_sums, slope_sums = state.pending, state.tanh_sums, state.slope_sums
    depth, width = state.pending_rows[0], pending.shape[1]
    state.pending_rows[0] = 0
    multiply_matrices(tanh_sums, state.scores.tanh, pending, len(tanh_sums), depth, width, True)
    multiply_matrices(slope_sums, state.scores.slope, pending, len(slope_sums), depth, width, True)
    for column in range(0, width, get_lane_count(pending)):
        add_to(load(state.pending_offsets, column), state.offset_sums, column)
        store(zeros(pending), state.pending_offsets, column)
        for row in range(depth):
            store(zeros(pending), pending, row, column)


@routine
def gather_from_nodes(
    out: Array, sums: Array, basis: InterpolationBasis, start: int, stop: int, is_odd: bool
) -> None:
    """Interpolate the nodes' `sums` at tokens `start:stop`, into the first rows of `out`.

    Sums of tanh are odd functions of the target, and sums of slopes are even.
    """
    weights, count = basis.weights, _get_nodes_per_octave(out)
    for i in range(start, stop):
        first_node, token = np.intp(basis.first_nodes[i]), np.uintp(i)
        for column in range(0, out.shape[1], get_lane_count(out)):
            value = zeros(out)
            for k in range(count):
                value += load(sums, first_node + k, column) * weights[k, token]
            store(value if is_odd else value * weights[count, token], out, i - start, column)
