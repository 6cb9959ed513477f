"""The all-pairs backend: exact, quadratic in time, and the fastest on short inputs.

Pairs are visited a tile at a time, and one `tanh(r_i a_j)` serves both of its uses: the weight of
x_j in output i, and i's term in j's gate.
"""

from typing import NamedTuple

from torch import Tensor

from lookthem.ops.cpu.arguments import ZERO
from lookthem.ops.cpu.elementary import compute_tanh_and_slope
from lookthem.ops.cpu.matrices import (
    Array,
    allocate_matrix,
    multiply_matrices,
    pad_size,
    read_rows,
    transpose_matrix,
    write_rows,
)
from lookthem.ops.cpu.runtime import Job
from lookthem.ops.cpu.simd import (
    absolute,
    add_to,
    allocating_routine,
    get_lane_count,
    get_lane_indices,
    load,
    routine,
    store,
    sum_lanes,
    where_positive,
    zeros,
)
from lookthem.ops.ratio.cpu import heads
from lookthem.ops.ratio.cpu.heads import DA, DC, DGATE, DR, DW, GATE, SLOPE_R, A, C, R, W

TILE_SIZE = 64


class Workspace(NamedTuple):
    """Buffers for one tile."""

    weights: Array
    dweights: Array
    x_transposed: Array
    row_sums: Array  # for each row, a vector of partial sums of dr, then one of dw


@allocating_routine
def allocate_workspace(width: int, like: Array) -> Workspace:
    return Workspace(
        allocate_matrix(TILE_SIZE, TILE_SIZE, like),
        allocate_matrix(TILE_SIZE, TILE_SIZE, like),
        allocate_matrix(pad_size(width), TILE_SIZE, like),
        allocate_matrix(2 * TILE_SIZE, get_lane_count(like), like),
    )


@routine
def mix_pairs(
    y: Array, x: Array, table: Array, start: int, stop: int, causal: bool, workspace: Workspace
) -> None:
    """Set `y` to the weighted sums of `x` among tokens `start:stop`, and add to their gates."""
    weights = workspace.weights
    for top in range(start, stop, TILE_SIZE):
        rows = min(TILE_SIZE, stop - top)
        for left in range(start, stop, TILE_SIZE):
            columns = min(TILE_SIZE, stop - left)
            for j in range(left, left + columns, get_lane_count(table)):
                a, w, c = load(table, A, j), load(table, W, j), load(table, C, j)
                # `offset` is column minus row. A pair is included where its mask is positive.
                gate, offset = zeros(table), get_lane_indices(table) + (j - top)
                for i in range(rows):
                    tanh = compute_tanh_and_slope(a * table[R, top + i])[0]
                    gate_mask = offset if causal else absolute(offset)
                    value_mask = 0 - offset if causal else gate_mask
                    store(where_positive(value_mask, w * tanh + c, 0), weights, i, j - left)
                    gate = where_positive(gate_mask, gate + tanh * table[W, top + i], gate)
                    offset -= 1
                add_to(gate, table, GATE, j)
            if left <= top or not causal:
                out, values = y[top - start :], x[left - start :]
                multiply_matrices(out, weights, values, rows, columns, x.shape[1], left > start)


@routine
def backpropagate_pairs(
    dx: Array, g: Array, x: Array, table: Array, start: int, stop: int, causal: bool,
    workspace: Workspace,
) -> None:  # fmt: skip
    """The backward pass of `mix_pairs`: set `dx`, and add to the table's gates and gradients."""
    weights, dweights, x_transposed, row_sums = workspace
    width = x.shape[1]
    for left in range(start, stop, TILE_SIZE):
        columns = min(TILE_SIZE, stop - left)
        transpose_matrix(x_transposed, x[left - start :], columns, width)
        for top in range(start, stop, TILE_SIZE):
            rows, g_tile = min(TILE_SIZE, stop - top), g[top - start :]
            has_weights = left <= top or not causal
            if has_weights:
                multiply_matrices(dweights, g_tile, x_transposed, rows, width, columns, False)
            for i in range(2 * rows):
                store(zeros(table), row_sums, i, 0)
            for j in range(left, left + columns, get_lane_count(table)):
                a, w, c = load(table, A, j), load(table, W, j), load(table, C, j)
                dgate, offset = load(table, DGATE, j), get_lane_indices(table) + (j - top)
                gate = da = dw = dc = zeros(table)
                for i in range(rows):
                    tanh, slope = compute_tanh_and_slope(a * table[R, top + i])
                    gate_mask = offset if causal else absolute(offset)
                    value_mask = 0 - offset if causal else gate_mask
                    dweight = where_positive(value_mask, load(dweights, i, j - left), 0)
                    masked_dgate = where_positive(gate_mask, dgate, 0)
                    dz = (dweight * w + masked_dgate * table[W, top + i]) * slope
                    store(where_positive(value_mask, w * tanh + c, 0), weights, i, j - left)
                    gate = where_positive(gate_mask, gate + tanh * table[W, top + i], gate)
                    da += dz * table[SLOPE_R, top + i]
                    dw += dweight * tanh
                    dc += dweight
                    add_to(dz * a, row_sums, 2 * i, 0)
                    add_to(masked_dgate * tanh, row_sums, 2 * i + 1, 0)
                    offset -= 1
                add_to(gate, table, GATE, j)
                add_to(da, table, DA, j)
                add_to(dw, table, DW, j)
                add_to(dc, table, DC, j)
            for i in range(rows):
                table[DR, top + i] += sum_lanes(load(row_sums, 2 * i, 0))
                table[DW, top + i] += sum_lanes(load(row_sums, 2 * i + 1, 0))
            if has_weights:
                out, accumulate = dx[left - start :], top > (left if causal else start)
                multiply_matrices(out, weights.T, g_tile, columns, rows, width, accumulate)


def _forward_kernel(begin: int, end: int, job: Job) -> None:
    arguments, is_finished = job[0]
    coefficients, causal = arguments.coefficients, arguments.causal != 0
    _, length, head_count, width = arguments.x[0].shape
    table, indices = heads.allocate_table(coefficients)
    rows, workspace = pad_size(length), allocate_workspace(width, table)
    x, y = allocate_matrix(rows, width, table), allocate_matrix(rows, width, table)
    for task in range(begin, end):
        b, h = divmod(task, head_count)
        token_count = heads.fill_table(table, indices, coefficients, arguments.mask, b, h, causal)
        read_rows(x, arguments.x, b, h, indices, ZERO, token_count)
        if causal:
            heads.mask_nonfinite_values(x, table, ZERO, token_count)
        mix_pairs(y, x, table, ZERO, token_count, causal, workspace)
        heads.add_gated_values(y, x, table, ZERO, token_count, True)
        write_rows(arguments.out, y, b, h, indices, ZERO, token_count)
        is_finished[task] = True


def _backward_kernel(begin: int, end: int, job: Job) -> None:
    arguments, is_finished = job[0]
    coefficients, causal = arguments.coefficients, arguments.causal != 0
    _, length, head_count, width = arguments.x[0].shape
    table, indices = heads.allocate_table(coefficients)
    rows, workspace = pad_size(length), allocate_workspace(width, table)
    x, g = allocate_matrix(rows, width, table), allocate_matrix(rows, width, table)
    dx = allocate_matrix(rows, width, table)
    for task in range(begin, end):
        b, h = divmod(task, head_count)
        token_count = heads.fill_table(table, indices, coefficients, arguments.mask, b, h, causal)
        read_rows(x, arguments.x, b, h, indices, ZERO, token_count)
        read_rows(g, arguments.grad, b, h, indices, ZERO, token_count)
        heads.scale_gradient(g, x, table, ZERO, token_count)
        backpropagate_pairs(dx, g, x, table, ZERO, token_count, causal, workspace)
        heads.add_gated_values(dx, g, table, ZERO, token_count, False)
        write_rows(arguments.out, dx, b, h, indices, ZERO, token_count)
        heads.write_gradients(arguments.dcoefficients, table, b, h, indices, token_count, causal)
        is_finished[task] = True


def forward(x: Tensor, coefficients: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
    return heads.run_kernel(_forward_kernel, x, coefficients, mask, causal, None)[0]


def backward(
    grad: Tensor, x: Tensor, coefficients: Tensor, mask: Tensor | None, causal: bool
) -> tuple[Tensor, Tensor]:
    return heads.run_kernel(_backward_kernel, x, coefficients, mask, causal, grad)
