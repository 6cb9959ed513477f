"""The linear-time backend, which sums over interpolation nodes (see `nodes`).

Tokens stream through the cache in chunks. Without causality, all of them scatter, all of them
gather, and each one's pair with itself is subtracted. With it, a chunk gathers from the chunks
before it, and the pairs within it are summed directly.
"""

import math

import numpy as np
from torch import Tensor

from lookthem.ops.cpu.arguments import ZERO
from lookthem.ops.cpu.elementary import SATURATED, compute_tanh_and_slope
from lookthem.ops.cpu.matrices import Array, allocate_matrix, pad_size, read_rows, write_rows
from lookthem.ops.cpu.runtime import Job
from lookthem.ops.cpu.simd import (
    absolute,
    add_to,
    allocating_routine,
    get_lane_count,
    load,
    routine,
    store,
    sum_lanes,
    zeros,
)
from lookthem.ops.ratio.cpu import heads, nodes, pairs
from lookthem.ops.ratio.cpu.heads import DA, DC, DGATE, DR, DW, GATE, SCALE, SLOPE_R, A, C, R, W
from lookthem.ops.ratio.cpu.nodes import flush_pending, gather_from_nodes, scatter_to_nodes

CHUNK_SIZE = 128
MAX_RECOMPUTED_TOKENS = 8
FLUSH_INTERVAL = 32 * CHUNK_SIZE  # longer float32 sums would lose accuracy


@routine
def _should_flush(stop: int, token_count: int, causal: bool) -> bool:
    return stop < token_count if causal else stop == token_count or stop % FLUSH_INTERVAL == 0


@allocating_routine
def _add_scalar_sums(
    table: Array, rows: tuple[int, int, int], scores: nodes.NodeScores,
    targets: nodes.InterpolationBasis, sources: nodes.InterpolationBasis, causal: bool,
    reverse: bool,
) -> None:  # fmt: skip
    """Add the sums of one row of `table` to two others: `rows` is (source, tanh, slope).

    The slope's sums are for the gradients of a gate, and so are scaled by the gate's other factor.
    """
    token_count, (source_row, tanh_row, slope_row) = len(targets.first_nodes), rows
    state, factor_row = nodes.allocate_state(scores, sources, 1, True), W if reverse else DGATE
    ones, out = allocate_matrix(CHUNK_SIZE, 1, table), allocate_matrix(CHUNK_SIZE, 1, table)
    for i in range(CHUNK_SIZE):
        ones[i, 0] = 1
    for start in range(0, 0 if causal else token_count, CHUNK_SIZE):
        stop = min(start + CHUNK_SIZE, token_count)
        scatter_to_nodes(state, sources, ones, table[source_row], table[source_row], start, stop)
        if _should_flush(stop, token_count, causal):
            flush_pending(state)
    for step in range(0, token_count, CHUNK_SIZE):
        start = (token_count - 1) // CHUNK_SIZE * CHUNK_SIZE - step if reverse else step
        stop, values = min(start + CHUNK_SIZE, token_count), table[source_row]
        gather_from_nodes(out, state.tanh_sums, targets, start, stop, True)
        for i in range(start, stop):
            table[tanh_row, i] += out[i - start, 0]
        if len(state.slope_sums):
            gather_from_nodes(out, state.slope_sums, targets, start, stop, False)
            for i in range(start, stop):
                table[slope_row, i] += out[i - start, 0] * table[factor_row, i]
        if causal and step + CHUNK_SIZE < token_count:
            scatter_to_nodes(state, sources, ones, values, values, start, stop)
            flush_pending(state)


@routine
def _subtract_diagonal(table: Array, token_count: int) -> None:
    """Subtract each token's pair with itself from its gate and its gradients."""
    for i in range(0, token_count, get_lane_count(table)):
        a, w, dgate = load(table, A, i), load(table, W, i), load(table, DGATE, i)
        tanh, slope = compute_tanh_and_slope(a * load(table, R, i))
        dz = -2 * dgate * w * slope
        add_to(-2 * w * tanh - load(table, C, i), table, GATE, i)
        add_to(dz * load(table, SLOPE_R, i), table, DA, i)
        add_to(dz * a, table, DR, i)
        add_to(-2 * dgate * tanh, table, DW, i)
        add_to(0 - dgate, table, DC, i)


@routine
def _compute_slope(z: float) -> float:
    return 0.0 if abs(z) > SATURATED else 1 / math.cosh(z) ** 2


@routine
def _recompute_gradients(table: Array, i: int, x: Array, grad: Array, token_count: int) -> None:
    """Set token i's gradients of a and r from its pairs. `x` and `grad` are one head's, [N, D]."""
    da = dr = 0.0
    for j in range(token_count):
        if j != i:
            dtanh_ij = dtanh_ji = 0.0  # the gradients of tanh(a_i r_j) and tanh(a_j r_i)
            for k in range(x.shape[1]):
                dtanh_ij += np.float64(grad[j, k]) * x[i, k]
                dtanh_ji += np.float64(grad[i, k]) * x[j, k]
            dtanh_ij = dtanh_ij * table[SCALE, j] * table[W, i] + table[DGATE, i] * table[W, j]
            dtanh_ji = dtanh_ji * table[SCALE, i] * table[W, j] + table[DGATE, j] * table[W, i]
            da += dtanh_ij * _compute_slope(table[R, j] * table[A, i]) * table[SLOPE_R, j]
            dr += dtanh_ji * _compute_slope(table[R, i] * table[A, j]) * table[A, j]
    table[DA, i], table[DR, i] = da, dr


@allocating_routine
def _correct_cancellation(
    table: Array, arguments: heads.Arguments, b: int, h: int, indices: Array, token_count: int
) -> None:
    """Sum directly for tokens whose diagonal term far exceeds the norm of a's or d's gradient.

    Subtracting such a term leaves only rounding error. The usual case is a token with a and d both
    near 0. Only a few tokens can exceed the norm, since their pairs with each other add to it.
    """
    diagonal, width = allocate_matrix(1, token_count, table), arguments.x[0].shape[3]
    for i in range(0, token_count, get_lane_count(table)):
        slope = compute_tanh_and_slope(load(table, A, i) * load(table, R, i))[1]
        dz = absolute(2 * load(table, DGATE, i) * load(table, W, i) * slope)
        store(dz * absolute(load(table, SLOPE_R, i)), diagonal, 0, i)
    for _ in range(MAX_RECOMPUTED_TOKENS):
        da_norm = dd_norm = 0.0
        for i in range(token_count):
            da_norm += np.float64(table[DA, i]) ** 2
            dd_norm += (np.float64(table[DR, i]) * table[SLOPE_R, i] * table[SLOPE_R, i]) ** 2
        da_scale, dd_scale = 1 / math.sqrt(da_norm + 1e-300), 1 / math.sqrt(dd_norm + 1e-300)
        token, max_ratio = -1, 4.0
        for i in range(token_count):
            ratio = diagonal[0, i] * max(da_scale, abs(table[A, i] * table[SLOPE_R, i]) * dd_scale)
            if ratio > max_ratio:
                token, max_ratio = i, ratio
        if token < 0:
            return
        x = allocate_matrix(pad_size(token_count), width, table)
        g = allocate_matrix(pad_size(token_count), width, table)
        read_rows(x, arguments.x, b, h, indices, ZERO, token_count)
        read_rows(g, arguments.grad, b, h, indices, ZERO, token_count)
        _recompute_gradients(table, token, x, g, token_count)
        diagonal[0, token] = 0


@routine
def _compute_dot(left: Array, right: Array) -> float:
    dot = zeros(left)
    for k in range(0, len(left), get_lane_count(left)):
        dot += load(left, k) * load(right, k)
    return sum_lanes(dot)


@routine
def _add_dots(out: Array, left: Array, right: Array, scales: Array, start: int, stop: int) -> None:
    for i in range(stop - start):
        out[start + i] += _compute_dot(left[i], right[i]) * scales[start + i]


@routine
def _combine_sums(
    out: Array, tanh_sums: Array, offset_sums: Array, w: Array, c: Array, rows: int, add: bool
) -> None:
    """`out = w * tanh_sums + c * offset_sums`, or `+=` if `add`."""
    for i in range(rows):
        for k in range(0, out.shape[1], get_lane_count(out)):
            value = load(tanh_sums, i, k) * w[i] + load(offset_sums, k) * c[i]
            store(value + load(out, i, k) if add else value, out, i, k)


def _forward_kernel(begin: int, end: int, job: Job) -> None:
    arguments, is_finished = job[0]
    coefficients, causal = arguments.coefficients, arguments.causal != 0
    _, length, head_count, width = arguments.x[0].shape
    table, indices = heads.allocate_table(coefficients)
    x, y = allocate_matrix(CHUNK_SIZE, width, table), allocate_matrix(CHUNK_SIZE, width, table)
    sums, ones = allocate_matrix(CHUNK_SIZE, width, table), np.ones(length, table.dtype)
    workspace = pairs.allocate_workspace(width, table)
    for task in range(begin, end):
        b, h = divmod(task, head_count)
        token_count = heads.fill_table(table, indices, coefficients, arguments.mask, b, h, causal)
        a = nodes.build_interpolation_basis(table[A], token_count)
        r = nodes.build_interpolation_basis(table[R], token_count)
        a_scores = nodes.compute_node_scores(a, r, False)
        _add_scalar_sums(table, (W, GATE, DA), a_scores, a, r, causal, False)
        state = nodes.allocate_state(nodes.compute_node_scores(r, a, False), a, width, True)
        if not causal:
            _subtract_diagonal(table, token_count)
        for start in range(0, 0 if causal else token_count, CHUNK_SIZE):
            stop = min(start + CHUNK_SIZE, token_count)
            read_rows(x, arguments.x, b, h, indices, start, stop)
            scatter_to_nodes(state, a, x, table[W], table[C], start, stop)
            if _should_flush(stop, token_count, causal):
                flush_pending(state)
        for start in range(0, token_count, CHUNK_SIZE):
            stop = min(start + CHUNK_SIZE, token_count)
            read_rows(x, arguments.x, b, h, indices, start, stop)
            if causal:
                heads.mask_nonfinite_values(x, table, start, stop)
                pairs.mix_pairs(y, x, table, start, stop, causal, workspace)
            gather_from_nodes(sums, state.tanh_sums, r, start, stop, True)
            _combine_sums(y, sums, state.offset_sums, ones, ones, stop - start, causal)
            heads.add_gated_values(y, x, table, start, stop, True)
            write_rows(arguments.out, y, b, h, indices, start, stop)
            if causal and stop < token_count:
                scatter_to_nodes(state, a, x, table[W], table[C], start, stop)
                flush_pending(state)
        is_finished[task] = True


def _backward_kernel(begin: int, end: int, job: Job) -> None:
    arguments, is_finished = job[0]
    coefficients, causal = arguments.coefficients, arguments.causal != 0
    _, length, head_count, width = arguments.x[0].shape
    table, indices = heads.allocate_table(coefficients)
    x, g = allocate_matrix(CHUNK_SIZE, width, table), allocate_matrix(CHUNK_SIZE, width, table)
    dx, sums = allocate_matrix(CHUNK_SIZE, width, table), allocate_matrix(CHUNK_SIZE, width, table)
    workspace, ones = pairs.allocate_workspace(width, table), np.ones(length, table.dtype)
    for task in range(begin, end):
        b, h = divmod(task, head_count)
        token_count = heads.fill_table(table, indices, coefficients, arguments.mask, b, h, causal)
        a = nodes.build_interpolation_basis(table[A], token_count)
        r = nodes.build_interpolation_basis(table[R], token_count)
        a_scores = nodes.compute_node_scores(a, r, True)
        r_scores = nodes.compute_node_scores(r, a, True)
        x_state = nodes.allocate_state(r_scores, a, width, False)
        g_state = nodes.allocate_state(a_scores, r, width, True)

        # In ascending order: sums of x, for the gradient of r.
        for start in range(0, token_count, CHUNK_SIZE):
            stop = min(start + CHUNK_SIZE, token_count)
            read_rows(x, arguments.x, b, h, indices, start, stop)
            read_rows(g, arguments.grad, b, h, indices, start, stop)
            heads.scale_gradient(g, x, table, start, stop)
            if causal:
                gather_from_nodes(sums, x_state.slope_sums, r, start, stop, False)
                _add_dots(table[DR], g, sums, ones, start, stop)
            else:
                scatter_to_nodes(g_state, r, g, ones, ones, start, stop)
            scatter_to_nodes(x_state, a, x, table[W], table[C], start, stop)
            if _should_flush(stop, token_count, causal):
                flush_pending(x_state)
                if not causal:
                    flush_pending(g_state)
        _add_scalar_sums(table, (W, GATE, DA), a_scores, a, r, causal, False)
        _add_scalar_sums(table, (DGATE, DW, DR), r_scores, r, a, causal, True)
        if not causal:
            _subtract_diagonal(table, token_count)

        # In descending order: sums of g, for the gradients of x, a, w and c.
        for start in range((token_count - 1) // CHUNK_SIZE * CHUNK_SIZE, -1, -CHUNK_SIZE):
            stop = min(start + CHUNK_SIZE, token_count)
            read_rows(x, arguments.x, b, h, indices, start, stop)
            read_rows(g, arguments.grad, b, h, indices, start, stop)
            heads.scale_gradient(g, x, table, start, stop)
            if causal:
                pairs.backpropagate_pairs(dx, g, x, table, start, stop, causal, workspace)
            else:
                gather_from_nodes(sums, x_state.slope_sums, r, start, stop, False)
                _add_dots(table[DR], g, sums, ones, start, stop)
            gather_from_nodes(sums, g_state.slope_sums, a, start, stop, False)
            _add_dots(table[DA], x, sums, table[W], start, stop)
            gather_from_nodes(sums, g_state.tanh_sums, a, start, stop, True)
            _add_dots(table[DW], x, sums, ones, start, stop)
            for i in range(start, stop):
                table[DC, i] += _compute_dot(x[i - start], g_state.offset_sums)
            w, c = table[W, start:], table[C, start:]
            _combine_sums(dx, sums, g_state.offset_sums, w, c, stop - start, causal)
            heads.add_gated_values(dx, g, table, start, stop, False)
            write_rows(arguments.out, dx, b, h, indices, start, stop)
            if causal and start > 0:
                scatter_to_nodes(g_state, r, g, ones, ones, start, stop)
                flush_pending(g_state)

        if not causal:
            _correct_cancellation(table, arguments, b, h, indices, token_count)
        heads.write_gradients(arguments.dcoefficients, table, b, h, indices, token_count, causal)
        is_finished[task] = True


def forward(x: Tensor, coefficients: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
    return heads.run_kernel(_forward_kernel, x, coefficients, mask, causal, None)[0]


def backward(
    grad: Tensor, x: Tensor, coefficients: Tensor, mask: Tensor | None, causal: bool
) -> tuple[Tensor, Tensor]:
    return heads.run_kernel(_backward_kernel, x, coefficients, mask, causal, grad)
