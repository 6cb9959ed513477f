"""Running sums over the chunks on one side of a chunk, on the nodes that `nodes` describes.

A sweep has a direction: 1 from the first chunk to the last, or -1, in which every coordinate
changes sign. Each source has a vector and a scalar. Only the nodes in use cost time.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided

from lookthem.ops.cpu.arguments import Float2
from lookthem.ops.cpu.elementary import compute_exp
from lookthem.ops.cpu.matrices import PADDING, Array, allocate_matrix, multiply_matrices, pad_size
from lookthem.ops.cpu.simd import (
    allocating_routine,
    get_lane_count,
    inlined_routine,
    load,
    routine,
    store,
    where_positive,
    zeros,
)
from lookthem.ops.log_ratio.cpu.prefetch import PrefetchQueue, prefetch_row
from lookthem.ops.log_ratio.cpu.sequences import CHUNK_SIZE
from lookthem.ops.log_ratio.cpu.stencil import (
    gather_scalar,
    gather_vector,
    load_weights,
    scatter_scalar,
    scatter_vector,
)
from lookthem.ops.log_ratio.nodes import (
    MIN_DECAY_EXPONENT,
    NODE_GRIDS,
    NodeGrid,
    build_basis_polynomials,
    build_tables,
)

SIMILARITY, SLOPE = np.intp(0), np.intp(1)  # the tables
FLOOR, LOW, HIGH = (np.intp(index) for index in range(3))
_SINGLE: Any = tuple(NODE_GRIDS[torch.float32])
_DOUBLE: Any = tuple(NODE_GRIDS[torch.float64])


class NodeTables(NamedTuple):
    polynomials: Float2
    tables: Float2


NODE_TABLES = {
    dtype: NodeTables(
        torch.tensor(build_basis_polynomials(grid), dtype=dtype, device="cpu").contiguous(),
        torch.tensor(build_tables(grid), dtype=dtype, device="cpu").contiguous(),
    )
    for dtype, grid in NODE_GRIDS.items()
}


class Accumulator(NamedTuple):
    sums: Array  # [nodes, D padded + 1]: the vectors', then the scalars'
    pending: Array  # a chunk's sums, on top of the rounding errors of earlier additions
    bounds: Array  # the coordinate of node 0, and the range of nodes in use
    floors: Array  # for each chunk, the floor once it has been added


class NodeWorkspace(NamedTuple):
    polynomials: Array
    tables: Array
    toeplitz: Array  # [table, target node, source node]
    first_nodes: Array  # [chunk]
    basis: Array  # [order + 2, chunk]: weights, then fractions and exponents of decay
    vector_field: Array  # [target nodes, D]
    scalar_field: Array  # [target nodes]
    prefetch_queue: PrefetchQueue


@inlined_routine
def get_grid(like: Array) -> NodeGrid:
    return NodeGrid(*_SINGLE) if get_lane_count(like) == 16 else NodeGrid(*_DOUBLE)


@allocating_routine
def allocate_accumulator(features: int, length: int, like: Array) -> Accumulator:
    node_count, width = get_grid(like).source_count, pad_size(features) + 1
    return Accumulator(
        allocate_matrix(node_count, width, like),
        allocate_matrix(node_count, width, like),
        np.zeros(3, np.intp),
        np.zeros(length // CHUNK_SIZE + 1, np.intp),
    )


@allocating_routine
def allocate_node_workspace(
    features: int, node_tables: Any, prefetch_queue: PrefetchQueue
) -> NodeWorkspace:
    polynomials, tables = node_tables
    grid, (table_stride, stride) = get_grid(tables), tables.strides
    rows = grid.target_count + PADDING
    centre = tables[:, tables.shape[1] // 2 :]
    return NodeWorkspace(
        polynomials,
        tables,
        as_strided(centre, (2, rows, grid.source_count), (table_stride, stride, -stride)),
        np.zeros(CHUNK_SIZE, np.intp),
        allocate_matrix(grid.order + 2, CHUNK_SIZE, tables),
        allocate_matrix(rows, features, tables),
        allocate_matrix(1, rows, tables)[0],
        prefetch_queue,
    )


@routine
def _clear_rows(matrix: Array, start: int, stop: int) -> None:
    for row in range(start, stop):
        for k in range(0, matrix.shape[1], get_lane_count(matrix)):
            store(zeros(matrix), matrix, row, k)


@routine
def start_sweep(accumulator: Accumulator, targets: Array, count: int, direction: int) -> None:
    """Empty the sums, and set each floor as high as the targets after its chunk allow."""
    sums, pending, bounds, floors = accumulator
    _clear_rows(sums, bounds[LOW], bounds[HIGH])
    _clear_rows(pending, bounds[LOW], bounds[HIGH])
    bounds[LOW] = bounds[HIGH] = 0
    grid, lowest, chunk_count = get_grid(sums), np.inf, -(-count // CHUNK_SIZE)
    for step in range(chunk_count - 1):
        chunk = chunk_count - 1 - step if direction > 0 else step
        for target in targets[chunk * CHUNK_SIZE : min((chunk + 1) * CHUNK_SIZE, count)]:
            lowest = direction * target if direction * target < lowest else lowest
        floors[chunk - direction] = np.floor(lowest / grid.spacing) - grid.tail


@routine
def _raise_floor(accumulator: Accumulator, floor: int) -> None:
    sums, pending, bounds, _ = accumulator
    distance, low, high = floor - bounds[FLOOR], bounds[LOW], bounds[HIGH]
    bounds[FLOOR] = floor
    if distance <= 0 or high == 0:
        return
    spacing, top = get_grid(sums).spacing, min(distance, high - 1)
    decay = compute_exp(zeros(sums) - spacing)
    last_decay = compute_exp(zeros(sums) - (distance - top) * spacing)
    for k in range(0, sums.shape[1] if low <= top else 0, get_lane_count(sums)):
        total = zeros(sums)
        for row in range(low, top + 1):
            total = total * decay + load(sums, row, k)
        store(total * last_decay, sums, 0, k)
    for row in range(max(low, top + 1), high):
        for k in range(0, sums.shape[1], get_lane_count(sums)):
            store(load(sums, row, k), sums, row - distance, k)
    bounds[LOW], bounds[HIGH] = max(low - distance, 0), max(high - distance, 1)
    _clear_rows(sums, max(bounds[HIGH], low), high)
    _clear_rows(pending, low, high)


@routine
def build_basis(
    work: Any, coordinates: Array, count: int, direction: int, floor: int, ceiling: int
) -> tuple[int, int]:
    """Set each token's first node and weights. Returns the range of the nodes that they use.

    `work` has the `polynomials`, `first_nodes` and `basis` of a `NodeWorkspace`.
    """
    polynomials, first_nodes, basis = work.polynomials, work.first_nodes, work.basis
    grid = get_grid(basis)
    order, low, high = grid.order, ceiling, 0
    for i in range(count):
        coordinate = coordinates[i] * (direction / grid.spacing) - floor
        clamped = min(max(coordinate, 0.0), np.float64(ceiling))
        first: Any = np.int32(clamped)
        first_nodes[i], low, high = first, min(low, first), max(high, first)
        basis[order, i] = clamped - first
        basis[order + 1, i] = abs(coordinate - clamped) * -grid.spacing
    for i in range(0, count, get_lane_count(basis)):
        fraction, exponent = load(basis, order, i), load(basis, order + 1, i)
        decay = where_positive(exponent - MIN_DECAY_EXPONENT, compute_exp(exponent), 0)
        for node in range(order):
            weight = zeros(basis) + polynomials[order - 1, node]
            for power in range(order - 2, -1, -1):
                weight = weight * fraction + polynomials[power, node]
            store(weight * decay, basis, node, i)
    return low, high + order


@routine
def scatter_to_nodes(
    accumulator: Accumulator, work: NodeWorkspace, sources: Array, vectors: Array, scalars: Array,
    scales_vectors: bool, start: int, count: int, direction: int,
) -> None:  # fmt: skip
    """Add the chunk at `start`. With `scales_vectors`, each vector is multiplied by its scalar."""
    sums, pending, bounds, floors = accumulator
    grid, basis, width = get_grid(sums), work.basis, vectors.shape[1]
    _raise_floor(accumulator, floors[start // CHUNK_SIZE])
    ceiling = grid.source_count - grid.order
    low, high = build_basis(work, sources[start:], count, direction, bounds[FLOOR], ceiling)
    first_nodes, scalars = work.first_nodes, scalars[start:]
    for i in range(count):
        prefetch_row(work.prefetch_queue, i)
        first, scalar = first_nodes[i], scalars[i]
        scale = zeros(sums) + scalar if scales_vectors else zeros(sums) + 1
        weights = load_weights(basis, i)
        k = 0
        while k < width:  # A range would cost more than its one or two iterations.
            scatter_vector(load(vectors, i, k) * scale, weights, pending, first, k)
            k += get_lane_count(sums)
        scatter_scalar(scalar, weights, pending, first, width)
    for row in range(low, high):  # compensated summation
        for k in range(0, width + 1, get_lane_count(sums)):
            before, addend = load(sums, row, k), load(pending, row, k)
            store(before + addend, sums, row, k)
            store(addend - ((before + addend) - before), pending, row, k)
    bounds[LOW] = min(low, bounds[LOW]) if bounds[HIGH] > 0 else low
    bounds[HIGH] = max(high, bounds[HIGH])


@routine
def locate_targets(
    accumulator: Accumulator, work: NodeWorkspace, targets: Array, count: int, direction: int
) -> tuple[int, int]:
    """Prepare `gather_from_nodes` for the first `count` of `targets`."""
    grid, bounds = get_grid(work.basis), accumulator.bounds
    ceiling = bounds[HIGH] - grid.order + 1 + grid.tail
    return build_basis(work, targets, count, direction, bounds[FLOOR], max(ceiling, grid.tail))


@routine
def gather_from_nodes(
    vectors: Array, scalars: Array, accumulator: Accumulator, work: NodeWorkspace, table: int,
    node_range: tuple[int, int], count: int, accumulate: bool,
) -> None:  # fmt: skip
    """Set or add each target's sums over the sources, weighted by `table`. Scalars always add."""
    sums, (start, stop) = accumulator.sums, node_range
    low, high, width = accumulator.bounds[LOW], accumulator.bounds[HIGH], vectors.shape[1]
    tables, basis = work.tables, work.basis
    vector_field, scalar_field = work.vector_field, work.scalar_field
    toeplitz, centre = work.toeplitz[table, start:, low:], tables.shape[1] // 2
    multiply_matrices(vector_field, toeplitz, sums[low:], stop - start, high - low, width, False)
    for target in range(start, stop, get_lane_count(sums)):
        total = zeros(sums)
        for source in range(low, high):
            scalar = sums[np.uintp(source), np.uintp(width)]
            total += load(tables, table, centre + target - source) * scalar
        store(total, scalar_field, target - start)
    for i in range(count):
        prefetch_row(work.prefetch_queue, i)
        first, weights = work.first_nodes[i] - start, load_weights(basis, i)
        k = 0
        while k < width:
            total = load(vectors, i, k) if accumulate else zeros(sums)
            store(gather_vector(total, weights, vector_field, first, k), vectors, i, k)
            k += get_lane_count(sums)
        scalars[i] = gather_scalar(scalars[i], weights, scalar_field, first)
