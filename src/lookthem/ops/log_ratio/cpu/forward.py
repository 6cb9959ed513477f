"""The forward kernel, which also decodes: it can start from a state, and end by writing one."""

from typing import Any, NamedTuple

import numpy as np

from lookthem.ops.cpu.arguments import FALSE, TRUE, Float3, Float4, Packed4
from lookthem.ops.cpu.matrices import Array, allocate_matrix, pad_size, read_rows, write_rows
from lookthem.ops.cpu.runtime import Job
from lookthem.ops.cpu.simd import get_lane_count, load, routine, store, zeros
from lookthem.ops.log_ratio.cpu.accumulator import (
    FLOOR,
    HIGH,
    LOW,
    SIMILARITY,
    Accumulator,
    NodeTables,
    allocate_accumulator,
    allocate_node_workspace,
    gather_from_nodes,
    get_grid,
    locate_targets,
    scatter_to_nodes,
    start_sweep,
)
from lookthem.ops.log_ratio.cpu.pairs import allocate_pair_workspace, mix_pairs
from lookthem.ops.log_ratio.cpu.prefetch import (
    allocate_prefetch_queue,
    plan_prefetch,
    select_tensor,
)
from lookthem.ops.log_ratio.cpu.sequences import (
    CHUNK_SIZE,
    Inputs,
    Sequence,
    allocate_sequence,
    load_sequence,
    mask_nonfinite_values,
)


class DecodingState(NamedTuple):
    """`nodes.State`. Its arrays are empty when not decoding."""

    sums: Float4
    errors: Float4
    position: Float3


class ForwardArguments(NamedTuple):
    inputs: Inputs
    node_tables: NodeTables
    state: DecodingState
    y: Packed4
    denominator: Float3
    next_state: DecodingState


@routine
def read_position(state: Any, b: int, h: int) -> float:
    """A state is user input, and a position out of range would index out of bounds."""
    position = np.float64(state.position[b, h, 0]) + state.position[b, h, 1]
    return min(position, get_grid(state.position).spacing) if position > 0 else 0.0


@routine
def write_position(state: Any, b: int, h: int, position: float) -> None:
    state.position[b, h, 0] = position
    state.position[b, h, 1] = position - state.position[b, h, 0]


@routine
def _read_state(accumulator: Accumulator, state: Any, b: int, h: int) -> None:
    sums, bounds = accumulator.sums, accumulator.bounds
    node_count, features = state.sums.shape[2], state.sums.shape[3] - 1
    for target, source in ((sums, state.sums[b, h]), (accumulator.pending, state.errors[b, h])):
        for node in range(node_count):
            for k in range(features):
                target[node, k] = source[node, k]
            target[node, pad_size(features)] = source[node, features]
    bounds[FLOOR], bounds[LOW], bounds[HIGH] = -get_grid(sums).floor_distance, 0, node_count


@routine
def _write_state(state: Any, accumulator: Accumulator, b: int, h: int, position: float) -> None:
    sums, grid, features = accumulator.sums, get_grid(accumulator.sums), state.sums.shape[3] - 1
    for target, source in ((state.sums[b, h], sums), (state.errors[b, h], accumulator.pending)):
        for node in range(grid.source_count):
            for k in range(features):
                target[node, k] = source[node, k]
            target[node, features] = source[node, pad_size(features)]
    origin = (accumulator.bounds[FLOOR] + grid.floor_distance) * grid.spacing
    write_position(state, b, h, position - origin)


@routine
def _set_causal_floors(accumulator: Accumulator, sequence: Sequence, count: int) -> None:
    """Floors that suit any later query, since a later token must change no bit of an output."""
    grid = get_grid(accumulator.sums)
    for start in range(0, count, CHUNK_SIZE):
        position = sequence.position[min(start + CHUNK_SIZE, count) - 1]
        accumulator.floors[start // CHUNK_SIZE] = (
            np.floor(position / grid.spacing) - grid.floor_distance
        )


@routine
def _normalize_rows(y: Array, denominators: Array, count: int) -> None:
    for i in range(count):
        scale = 1 / (zeros(y) + denominators[i])
        for k in range(0, y.shape[1], get_lane_count(y)):
            store(load(y, i, k) * scale, y, i, k)


def forward_kernel(begin: int, end: int, job: Job) -> None:
    (inputs, node_tables, state, out, denominators, next_state), is_finished = job[0]
    like, causal, is_decoding = inputs.coefficients, inputs.causal != 0, len(state.position) > 0
    _, length, _, features = inputs.x[0].shape
    prefetch_queue = allocate_prefetch_queue(inputs.x, 2)
    select_tensor(prefetch_queue, 0, inputs.x, TRUE)
    sequence, pair_work = (
        allocate_sequence(like),
        allocate_pair_workspace(features, like, FALSE, prefetch_queue),
    )
    accumulator, node_work = (
        allocate_accumulator(features, length, like),
        allocate_node_workspace(features, node_tables, prefetch_queue),
    )
    x = allocate_matrix(CHUNK_SIZE, features, like)
    outputs = allocate_matrix(CHUNK_SIZE if causal else pad_size(length), features, like)
    for task in range(begin, end):
        position = 0.0
        if is_decoding:
            b, h = divmod(task, like.shape[3])
            position = read_position(state, b, h)
        b, h, count = load_sequence(sequence, inputs, task, position)
        chunk_count = -(-count // CHUNK_SIZE)
        has_later_chunks = not causal and chunk_count > 1
        for direction in range(-1 if has_later_chunks else 1, 2, 2):
            select_tensor(prefetch_queue, 1, out, direction > 0)
            start_sweep(accumulator, sequence.query, 0 if causal else count, direction)
            if causal:
                _set_causal_floors(accumulator, sequence, count)
            if is_decoding:
                _read_state(accumulator, state, b, h)
            for step in range(chunk_count):
                start = (step if direction > 0 else chunk_count - 1 - step) * CHUNK_SIZE
                stop = min(start + CHUNK_SIZE, count)
                size, y = stop - start, outputs[0 if causal else start :]
                next_start = start + direction * CHUNK_SIZE
                plan_prefetch(
                    prefetch_queue, inputs, b, h, sequence.token_indices, next_start, count
                )
                read_rows(x, inputs.x, b, h, sequence.token_indices, start, stop)
                if causal:
                    mask_nonfinite_values(x, sequence, start, stop)
                if direction > 0:
                    has_sums = has_later_chunks and stop < count
                    mix_pairs(y, x, sequence, start, size, causal, has_sums, pair_work)
                if step > 0 or is_decoding:
                    node_range = locate_targets(
                        accumulator, node_work, sequence.query[start:], size, direction
                    )
                    gather_from_nodes(
                        y, sequence.denominator[start:], accumulator, node_work, SIMILARITY,
                        node_range, size, direction > 0,
                    )  # fmt: skip
                if step < chunk_count - 1 or is_decoding:
                    scatter_to_nodes(
                        accumulator, node_work, sequence.key, x, sequence.weight, TRUE, start,
                        size, direction,
                    )  # fmt: skip
                if direction > 0:
                    _normalize_rows(y, sequence.denominator[start:], size)
                    write_rows(out, y, b, h, sequence.token_indices, start, stop)
        for i in range(count):
            denominators[b, sequence.token_indices[i], h] = sequence.denominator[i]
        if is_decoding:
            position = sequence.position[count - 1] if count else position
            _write_state(next_state, accumulator, b, h, position)
        is_finished[task] = True
