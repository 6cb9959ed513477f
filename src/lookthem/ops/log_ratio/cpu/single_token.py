"""Decodes one token in one kernel, from the score projection to the next state.

At this size each launch and each tensor costs more than the arithmetic. A task is one head of one
sample. The method is that of `accumulator`, for one source and one target. Only the floor shift
differs, since the accumulator's needs padded rows, and so two more copies of the state.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lookthem.ops.cpu.arguments import ZERO, Float1, Float2, Float3, Mask2
from lookthem.ops.cpu.matrices import Array, allocate_matrix
from lookthem.ops.cpu.runtime import Job, launch_kernel
from lookthem.ops.cpu.simd import get_lane_count, load, routine, store, sum_lanes, zeros
from lookthem.ops.log_ratio.cpu.accumulator import (
    NODE_TABLES,
    SIMILARITY,
    NodeTables,
    build_basis,
    get_grid,
)
from lookthem.ops.log_ratio.cpu.forward import DecodingState, read_position, write_position
from lookthem.ops.log_ratio.nodes import State
from lookthem.ops.log_ratio.reference import DENOMINATOR_OFFSET, STEP_LIMIT
from lookthem.ops.log_ratio_scores.cpu import activate_scores
from lookthem.ops.log_ratio_scores.reference import POSITIONS, Position


class _Arguments(NamedTuple):
    x: Float3
    mask: Mask2
    weight: Float2
    bias: Float1
    log_rate: Float1
    shift: Float1
    position: int
    node_tables: NodeTables
    state: DecodingState
    y: Float3
    next_state: DecodingState


class _BasisWorkspace(NamedTuple):
    polynomials: Array
    first_nodes: Array
    basis: Array
    coordinates: Array


@routine
def _compute_dot_product(left: Array, right: Array) -> float:
    total, aligned_count = zeros(left), len(left) - len(left) % get_lane_count(left)
    for k in range(0, aligned_count, get_lane_count(left)):
        total += load(left, k) * load(right, k)
    result = sum_lanes(total)
    for k in range(aligned_count, len(left)):
        result += left[k] * right[k]
    return result


@routine
def _locate_token(work: _BasisWorkspace, coordinate: float, node_count: int) -> int:
    """Set the first column of `work.basis` to a coordinate's weights. Returns its first node."""
    grid, one = get_grid(work.basis), ZERO + 1
    work.coordinates[0] = coordinate
    build_basis(work, work.coordinates, one, one, -grid.floor_distance, node_count - grid.order)
    return work.first_nodes[0]


@routine
def _add_scaled(out: Array, values: Array, scale: float) -> None:
    for k in range(len(out)):
        out[k] += values[k] * scale


@routine
def _compute_coefficients(scores: Array, arguments: Any, b: int, h: int) -> bool:
    """Set the first column of `scores`. Returns whether the token is finite."""
    x, heads, is_finite = arguments.x[b, 0], len(arguments.shift), True
    for row in range(4):
        index = row * heads + h
        score = _compute_dot_product(x, arguments.weight[index]) + arguments.bias[index]
        store(zeros(x) + score, scores, row, 0)
        is_finite &= math.isfinite(score)
    log_rate, shift = zeros(x) + arguments.log_rate[h], zeros(x) + arguments.shift[h]
    coefficients = activate_scores(scores, ZERO, log_rate, shift, arguments.position)[0]
    for row in range(4):
        store(coefficients[row], scores, row, 0)
        is_finite &= not math.isnan(scores[row, 0])
    return is_finite


@routine
def _gather_sums(
    totals: Array, sums: Array, query: float, tables: Array, work: Any, node_weights: Array
) -> None:
    grid = get_grid(sums)
    first = _locate_token(work, query, grid.target_count)
    centre = tables.shape[1] // 2 - first
    for node in range(0, len(sums), get_lane_count(sums)):
        weights = zeros(sums)
        for k in range(grid.order):  # The table is even.
            weights += load(tables, SIMILARITY, centre + node - k) * work.basis[k, 0]
        store(weights, node_weights, node)
    for k in range(len(totals)):
        totals[k] = 0
    for node in range(len(sums)):
        _add_scaled(totals, sums[node], node_weights[node])


@routine
def _copy_state(next_state: Any, state: Any, b: int, h: int, distance: int) -> None:
    """Copy a head's sums above a floor that is higher by `distance` nodes."""
    sums, errors, next_sums = state.sums[b, h], state.errors[b, h], next_state.sums[b, h]
    next_errors, (node_count, width) = next_state.errors[b, h], sums.shape
    for node in range(node_count):
        if node + distance < node_count:
            for k in range(width):
                next_sums[node, k] = sums[np.uintp(node + distance), k]
        else:
            next_sums[node] = 0
        for k in range(width):
            next_errors[node, k] = 0 if distance else errors[node, k]
    for node in range(min(distance, node_count)):
        decay = sums.dtype.type(math.exp((node - distance) * get_grid(sums).spacing))
        _add_scaled(next_sums[0], sums[node], decay)


def token_kernel(begin: int, end: int, job: Job) -> None:
    arguments, is_finished = job[0]
    x, mask, (polynomials, tables) = arguments.x, arguments.mask, arguments.node_tables
    state, next_state, grid = arguments.state, arguments.next_state, get_grid(x)
    _, heads, node_count, width = state.sums.shape
    scores, node_weights = allocate_matrix(4, 1, x), allocate_matrix(1, node_count, x)[0]
    basis, totals = allocate_matrix(grid.order + 2, 1, x), np.empty(width, x.dtype)
    work = _BasisWorkspace(polynomials, np.zeros(1, np.intp), basis, np.zeros(1, np.float64))
    features = width - 1
    for task in range(begin, end):
        b, h = divmod(task, heads)
        values, y = x[b, 0, h * features :], arguments.y[b, 0, h * features : (h + 1) * features]
        is_real, position = len(mask) == 0 or mask[b, 0] != 0, read_position(state, b, h)
        if not (is_real and _compute_coefficients(scores, arguments, b, h)):
            _copy_state(next_state, state, b, h, ZERO)
            y[:] = np.nan if is_real else 0
            if is_real:
                next_state.sums[b, h] = np.nan
        else:
            log_a, log_d, weight, step = scores[0, 0], scores[1, 0], scores[2, 0], scores[3, 0]
            position += min(step, STEP_LIMIT)
            _gather_sums(totals, state.sums[b, h], position + log_d, tables, work, node_weights)
            for k in range(features):
                y[k] = totals[k] / (totals[features] + DENOMINATOR_OFFSET)
            distance = int(position / grid.spacing)
            position -= distance * grid.spacing
            _copy_state(next_state, state, b, h, distance)
            first = _locate_token(work, position + log_a, node_count)
            for node in range(grid.order):  # compensated summation
                sums, errors = (
                    next_state.sums[b, h, first + node],
                    next_state.errors[b, h, first + node],
                )
                scale = basis[node, 0] * weight
                for k in range(width):
                    addend = errors[k] + (scale * values[k] if k < features else scale)
                    total = sums[k] + addend
                    sums[k], errors[k] = total, addend - (total - sums[k])
        write_position(next_state, b, h, position)
        is_finished[task] = True


def decode_token(
    x: Tensor, mask: Tensor | None, parameters: Any, position: Position, state: State
) -> tuple[Tensor, State]:
    """`parameters` are those of `log_ratio_scores`. All tensors have one dtype."""
    x, mask = x.contiguous(), None if mask is None else mask.contiguous()
    weight, bias, log_rate, shift, *given = map(Tensor.contiguous, (*parameters, *state))
    y, next_state = torch.empty_like(x), DecodingState(*map(torch.empty_like, given))
    (batch, heads, node_count, features), dtype = state[0].shape, x.dtype
    arguments = _Arguments(
        x,
        mask,
        weight,
        bias,
        log_rate,
        shift,
        POSITIONS.index(position),
        NODE_TABLES[dtype],
        DecodingState(*given),
        y,
        next_state,
    )
    launch_kernel(token_kernel, arguments, dtype, batch * heads, 32 * node_count * features)
    return y, (*next_state,)
