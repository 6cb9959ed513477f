"""The backward kernel. One accumulator carries weight * x to the queries, and another carries the
gradients of the numerators and denominators to the keys."""

from typing import NamedTuple

from lookthem.ops.cpu.arguments import FALSE, TRUE, Float3, Float4, Packed4
from lookthem.ops.cpu.matrices import Array, allocate_matrix, pad_size, read_rows, write_rows
from lookthem.ops.cpu.runtime import Job
from lookthem.ops.cpu.simd import (
    get_lane_count,
    inlined_routine,
    load,
    routine,
    store,
    sum_lanes,
    zeros,
)
from lookthem.ops.log_ratio.cpu.accumulator import (
    SIMILARITY,
    SLOPE,
    NodeTables,
    allocate_accumulator,
    allocate_node_workspace,
    gather_from_nodes,
    locate_targets,
    scatter_to_nodes,
    start_sweep,
)
from lookthem.ops.log_ratio.cpu.pairs import allocate_pair_workspace, mix_pairs_backward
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
    clear_gradients,
    load_sequence,
    write_gradients,
)


class BackwardArguments(NamedTuple):
    inputs: Inputs
    node_tables: NodeTables
    grad: Packed4
    y: Packed4
    denominator: Float3
    dx: Packed4
    dcoefficients: Float4


@inlined_routine
def _multiply_rows(left: Array, right: Array, i: int) -> float:
    total = zeros(left)
    for k in range(0, left.shape[1], get_lane_count(left)):
        total += load(left, i, k) * load(right, i, k)
    return sum_lanes(total)


@inlined_routine
def _scale_row(matrix: Array, i: int, scale: float) -> None:
    for k in range(0, matrix.shape[1], get_lane_count(matrix)):
        store(load(matrix, i, k) * scale, matrix, i, k)


@routine
def _add_key_slopes(
    sequence: Sequence,
    x: Array,
    vectors: Array,
    scalars: Array,
    start: int,
    count: int,
    direction: int,
) -> None:
    for i in range(count):
        slope = _multiply_rows(x, vectors, i) + scalars[i]
        sequence.dkey[start + i] += direction * sequence.weight[start + i] * slope
        scalars[i] = 0


@routine
def _add_query_slopes(
    sequence: Sequence,
    grad: Array,
    vectors: Array,
    scalars: Array,
    start: int,
    count: int,
    direction: int,
) -> None:
    for i in range(count):
        slope = _multiply_rows(grad, vectors, i) + sequence.correction[start + i] * scalars[i]
        sequence.dquery[start + i] += direction * slope
        scalars[i] = 0


def backward_kernel(begin: int, end: int, job: Job) -> None:
    (inputs, node_tables, grads, outputs, denominators, dx, dcoefficients), is_finished = job[0]
    like, causal = inputs.coefficients, inputs.causal != 0
    _, length, _, features = inputs.x[0].shape
    prefetch_queue = allocate_prefetch_queue(inputs.x, 4)
    select_tensor(prefetch_queue, 0, inputs.x, TRUE)
    select_tensor(prefetch_queue, 1, grads, TRUE)
    sequence, pair_work = (
        allocate_sequence(like),
        allocate_pair_workspace(features, like, TRUE, prefetch_queue),
    )
    to_queries, to_keys = (
        allocate_accumulator(features, length, like),
        allocate_accumulator(features, length, like),
    )
    node_work, token_indices = (
        allocate_node_workspace(features, node_tables, prefetch_queue),
        sequence.token_indices,
    )
    x, grad = (
        allocate_matrix(CHUNK_SIZE, features, like),
        allocate_matrix(CHUNK_SIZE, features, like),
    )
    vectors, scalars = (
        allocate_matrix(CHUNK_SIZE, features, like),
        allocate_matrix(1, CHUNK_SIZE, like)[0],
    )
    all_dvalues = allocate_matrix(CHUNK_SIZE if causal else pad_size(length), features, like)
    inverse_denominators = sequence.denominator
    for task in range(begin, end):
        b, h, count = load_sequence(sequence, inputs, task, 0.0)
        clear_gradients(sequence, count)
        for i in range(count):
            inverse_denominators[i] = 1 / denominators[b, token_indices[i], h]
        chunk_count = -(-count // CHUNK_SIZE)
        first_direction = 1 if chunk_count > 1 else -1
        for direction in range(first_direction, -2, -2):
            updates_queries, updates_keys = direction > 0 or not causal, direction < 0 or not causal
            select_tensor(prefetch_queue, 2, outputs, direction == first_direction)
            select_tensor(prefetch_queue, 3, dx, direction < 0)
            start_sweep(to_queries, sequence.query, count if updates_queries else 0, direction)
            start_sweep(to_keys, sequence.key, count if updates_keys else 0, direction)
            for step in range(chunk_count):
                start = (step if direction > 0 else chunk_count - 1 - step) * CHUNK_SIZE
                stop = min(start + CHUNK_SIZE, count)
                size, dvalues = stop - start, all_dvalues[0 if causal else start :]
                next_start = start + direction * CHUNK_SIZE
                plan_prefetch(
                    prefetch_queue, inputs, b, h, sequence.token_indices, next_start, count
                )
                read_rows(x, inputs.x, b, h, token_indices, start, stop)
                read_rows(grad, grads, b, h, token_indices, start, stop)
                for i in range(size):
                    _scale_row(grad, i, inverse_denominators[start + i])
                if direction == first_direction:
                    read_rows(vectors, outputs, b, h, token_indices, start, stop)
                    for i in range(size):
                        sequence.correction[start + i] = -_multiply_rows(grad, vectors, i)
                if direction < 0:
                    has_sums = not causal and start > 0
                    mix_pairs_backward(
                        dvalues, grad, x, sequence, start, size, causal, has_sums, pair_work
                    )
                if updates_queries and step > 0:
                    node_range = locate_targets(
                        to_queries, node_work, sequence.query[start:], size, direction
                    )
                    gather_from_nodes(
                        vectors, scalars, to_queries, node_work, SLOPE, node_range, size, FALSE
                    )
                    _add_query_slopes(sequence, grad, vectors, scalars, start, size, direction)
                if updates_keys and step > 0:
                    node_range = locate_targets(
                        to_keys, node_work, sequence.key[start:], size, direction
                    )
                    gather_from_nodes(
                        vectors, scalars, to_keys, node_work, SLOPE, node_range, size, FALSE
                    )
                    _add_key_slopes(sequence, x, vectors, scalars, start, size, direction)
                    gather_from_nodes(
                        dvalues, sequence.dweight[start:], to_keys, node_work, SIMILARITY,
                        node_range, size, direction < 0,
                    )  # fmt: skip
                if updates_queries and step < chunk_count - 1:
                    scatter_to_nodes(
                        to_queries, node_work, sequence.key, x, sequence.weight, TRUE, start,
                        size, direction,
                    )  # fmt: skip
                if updates_keys and step < chunk_count - 1:
                    scatter_to_nodes(
                        to_keys, node_work, sequence.query, grad, sequence.correction, FALSE,
                        start, size, direction,
                    )  # fmt: skip
                if direction < 0:
                    for i in range(size):
                        sequence.dweight[start + i] += _multiply_rows(x, dvalues, i)
                        _scale_row(dvalues, i, sequence.weight[start + i])
                    write_rows(dx, dvalues, b, h, token_indices, start, stop)
        write_gradients(dcoefficients, sequence, like, b, h, count)
        is_finished[task] = True
