"""The kernels that compute a chunk's outputs or gradients, from its own tokens and from the states.

The nodes of a state act as tokens, so every term is a tile of pairs between two `Points`. With
y_i = sum_j K_ij weight_j x_j / denominator_i, the gradient of K_ij is the dot product of

    key j:    weight_j * [x_j, 1]
    query i:  [grad_i, -grad_i . y_i] / denominator_i
"""

from typing import NamedTuple

import triton
import triton.language as tl

from lookthem.ops.log_ratio import reference
from lookthem.ops.log_ratio.triton.chunks import (
    KEY,
    KEY_REMAINDER,
    KEY_SCALE,
    LOG_A,
    LOG_D,
    QUERY,
    QUERY_EXTRA,
    QUERY_REMAINDER,
    QUERY_SCALE,
    SCORE_LIMIT,
    STEP,
    STEP_LIMIT,
    WEIGHT,
    Chunk,
    load_boundary,
    load_coefficients,
    load_vector_block,
    load_vectors,
    locate_chunk,
    locate_coefficients,
    locate_scalars,
    locate_state,
    store_vectors,
)
from lookthem.ops.log_ratio.triton.nodes import (
    LOG2_E,
    NODE_BLOCK,
    compute_node_ranks,
    compute_origin,
    compute_similarity,
    split_coordinates,
)
from lookthem.ops.triton.launch import define_kernel
from lookthem.ops.triton.tiles import (
    Tile,
    Tiles,
    convert_to_mask,
    copy_layout,
    create_mma_zeros,
    matmul,
)

DENOMINATOR_OFFSET = tl.constexpr(reference.DENOMINATOR_OFFSET)


class Points(NamedTuple):
    """Tokens or nodes with the values `scale * [vectors, extra]`."""

    coordinates: Tiles  # as from `split_coordinates`
    scale: Tile
    vectors: Tile
    extra: Tile


@triton.jit
def _load_scalars(scalars: Tile, ROW: tl.constexpr, LAYOUT: tl.constexpr) -> Tile:
    return tl.load(locate_scalars(scalars, ROW, LAYOUT))


@triton.jit
def _load_keys(scalars: Tile, values: Tile, LAYOUT: tl.constexpr) -> Points:
    coordinates = _load_scalars(scalars, KEY, LAYOUT), _load_scalars(scalars, KEY_REMAINDER, LAYOUT)
    weights = _load_scalars(scalars, KEY_SCALE, LAYOUT)
    return Points(coordinates, weights, values, tl.full(weights.shape, 1.0, tl.float32))


@triton.jit
def _load_query_coordinates(scalars: Tile, LAYOUT: tl.constexpr) -> Tiles:
    return _load_scalars(scalars, QUERY, LAYOUT), _load_scalars(scalars, QUERY_REMAINDER, LAYOUT)


@triton.jit
def _load_nodes(
    states: Tile, positions: Tile, chunk: Chunk, direction: Tile, first_slot: Tile,
    IS_QUERY: tl.constexpr, LAYOUT: tl.constexpr, GRID: tl.constexpr,
) -> Points:  # fmt: skip
    """A block of the nodes that stand in for the keys or the queries on one side of the chunk."""
    is_reversed = direction ^ IS_QUERY
    boundary, exists, position = load_boundary(positions, chunk, is_reversed, LAYOUT)
    state_index = IS_QUERY * LAYOUT.direction_count + direction
    state = locate_state(
        states, chunk.batch_head, boundary, state_index, chunk.length, LAYOUT, GRID
    )
    slots, channels = tl.arange(0, NODE_BLOCK) + first_slot, tl.arange(0, LAYOUT.channel_block)
    vectors = tl.load(state + slots[:, None] + channels[None, :] * GRID.node_count, exists, 0.0)
    extra = tl.load(state + LAYOUT.channel_block * GRID.node_count + slots, exists, 0.0)

    sign = 1 - 2 * is_reversed
    origin = compute_origin(sign * position, GRID)
    entry_position = load_boundary(positions, chunk, 0, LAYOUT)[2]
    leading, remainder = split_coordinates(sign * origin * GRID.spacing - entry_position, GRID)
    SPACING: tl.constexpr = GRID.spacing * (LOG2_E if GRID.is_coarse else 1.0)
    leading += compute_node_ranks(slots, origin, GRID).to(tl.float32) * (sign * SPACING)
    ones = tl.full([NODE_BLOCK], 1.0, tl.float32)
    return Points((leading, remainder * ones), ones, vectors, extra.to(tl.float32))


@triton.jit
def _subtract_pairs(targets: Tiles, sources: Tiles, products: Tile, GRID: tl.constexpr) -> Tile:
    """Source minus target coordinates as [targets, sources], in the layout of any `products`."""
    z = sources[0][None, :] - targets[0][:, None]
    if not GRID.is_coarse:
        z += sources[1][None, :] - targets[1][:, None]
    if products is None:
        products = create_mma_zeros(z.shape[0], z.shape[1])
    return copy_layout(z, products)


@triton.jit
def _mask_pairs(z: Tile, query_rows: Tile, key_rows: Tile, LAYOUT: tl.constexpr) -> Tile:
    """Moves the pairs of a chunk that do not attend infinitely far apart, where K is 0."""
    attends = key_rows < query_rows if LAYOUT.direction_count == 1 else key_rows != query_rows
    return tl.where(attends, z, float("inf"))


@define_kernel
def forward_kernel(
    x: Tile, y: Tile, denominator: Tile, scalars: Tile, positions: Tile, states: Tile, mask: Tile,
    cu_seqlens: Tile, grid_width: Tile, length: Tile, sequence_count: Tile, chunk_count: Tile,
    LAYOUT: tl.constexpr, GRID: tl.constexpr,
) -> None:  # fmt: skip
    DTYPE: tl.constexpr = x.dtype.element_ty
    chunk = locate_chunk(mask, cu_seqlens, grid_width, length, sequence_count, chunk_count, LAYOUT)
    if chunk.is_empty:
        return
    queries = _load_query_coordinates(scalars, LAYOUT)
    # In a product, 0 * NaN would carry a later token's NaN to earlier outputs.
    is_readable = chunk.is_real & (queries[0] == queries[0])
    values = load_vector_block(x, chunk, tl.program_id(1), is_readable, LAYOUT)
    keys = _load_keys(scalars, values, LAYOUT)
    sums = tl.zeros(keys.vectors.shape, tl.float32)
    totals = 0 * queries[0]  # NaN for a token that is not finite, even if it attends to nothing
    if states is not None:
        BLOCK_COUNT: tl.constexpr = GRID.node_count // NODE_BLOCK
        for block in range(LAYOUT.direction_count * BLOCK_COUNT):
            direction, first_slot = block // BLOCK_COUNT, block * NODE_BLOCK & (GRID.node_count - 1)
            nodes = _load_nodes(states, positions, chunk, direction, first_slot, 0, LAYOUT, GRID)
            z_nodes = _subtract_pairs(queries, nodes.coordinates, None, GRID)
            similarity = compute_similarity(z_nodes, 1, GRID)[0]
            sums += matmul(similarity, nodes.vectors, DTYPE)
            totals += tl.sum(similarity * nodes.extra[None, :], 1)

    rows = tl.arange(0, LAYOUT.chunk_size)
    z = _subtract_pairs(queries, keys.coordinates, None, GRID)
    z = _mask_pairs(z, rows[:, None], rows[None, :], LAYOUT)
    scores = compute_similarity(z, 0, GRID)[0] * keys.scale[None, :]
    sums += matmul(scores, values, DTYPE)
    totals = tl.where(chunk.is_real, totals + tl.sum(scores, 1), 0.0) + DENOMINATOR_OFFSET
    store_vectors(y, chunk, sums * (1 / totals)[:, None], LAYOUT)
    denominator += chunk.tokens * LAYOUT.head_count + chunk.head
    tl.store(denominator, totals, chunk.in_bounds & convert_to_mask(tl.program_id(1) == 0))


@triton.jit
def _multiply_pairs(targets: Points, sources: Points, DTYPE: tl.constexpr) -> Tile:
    """The [targets, sources] gradients of K, without the points' scales."""
    products = matmul(targets.vectors, tl.trans(sources.vectors), DTYPE)
    return products + targets.extra[:, None] * sources.extra[None, :]


@triton.jit
def _compute_node_terms(
    targets: Points, nodes: Points, BLUR_COUNT: tl.constexpr, DTYPE: tl.constexpr,
    GRID: tl.constexpr,
) -> Tiles:  # fmt: skip
    """K for [targets, nodes], and the gradients of the targets' scales and coordinates."""
    products = _multiply_pairs(targets, nodes, DTYPE)
    z = _subtract_pairs(targets.coordinates, nodes.coordinates, products, GRID)
    similarity, slopes = compute_similarity(z, BLUR_COUNT, GRID)
    return (
        similarity,
        tl.sum(similarity * products, 1),
        tl.sum(slopes * products, 1) * targets.scale,
    )


@triton.jit
def _compute_state_gradients(
    states: Tile, positions: Tile, chunk: Chunk, keys: Points, queries: Points,
    DTYPE: tl.constexpr, LAYOUT: tl.constexpr, GRID: tl.constexpr,
) -> Tiles:  # fmt: skip
    """The terms of the gradients that involve other chunks, and that of a step after this one."""
    value_grads = tl.zeros(keys.vectors.shape, tl.float32)
    key_grads, exit_grad = tl.zeros_like(keys.scale), tl.zeros([], tl.float32)
    query_grads, weight_grads = key_grads, key_grads
    if states is not None:
        for direction in range(LAYOUT.direction_count):
            for key_slot in range(0, GRID.node_count, NODE_BLOCK):
                key_nodes = _load_nodes(
                    states, positions, chunk, direction, key_slot, 0, LAYOUT, GRID
                )
                for query_slot in range(0, GRID.node_count, NODE_BLOCK):
                    query_nodes = _load_nodes(
                        states, positions, chunk, direction, query_slot, 1, LAYOUT, GRID
                    )
                    update = _compute_node_terms(key_nodes, query_nodes, 2, DTYPE, GRID)[2]
                    exit_grad += tl.sum(update) * (2 * direction - 1)
                    if query_slot == 0:
                        query_update = _compute_node_terms(queries, key_nodes, 1, DTYPE, GRID)[2]
                        query_grads += query_update
                        exit_grad -= tl.where(direction == 1, tl.sum(query_update), 0.0)
                    if key_slot == 0:
                        similarity, weight_update, key_update = _compute_node_terms(
                            keys, query_nodes, 1, DTYPE, GRID
                        )
                        value_grads += matmul(similarity, query_nodes.vectors, DTYPE)
                        weight_grads += weight_update
                        key_grads += key_update
                        exit_grad -= tl.where(direction == 0, tl.sum(key_update), 0.0)
    return value_grads, key_grads, query_grads, weight_grads, exit_grad


@triton.jit
def _has_gradient(
    coefficients: Tile, chunk: Chunk, ROW: tl.constexpr, LOW: tl.constexpr, HIGH: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> Tile:  # fmt: skip
    """False for padding, and for a coefficient that was clamped to LOW or HIGH."""
    unclamped = load_coefficients(coefficients, chunk, ROW, LAYOUT)
    return chunk.is_real & ~((unclamped < LOW) | (unclamped > HIGH))


@define_kernel
def backward_kernel(
    x: Tile, coefficients: Tile, grad: Tile, grad_x: Tile, grad_coefficients: Tile, scalars: Tile,
    positions: Tile, states: Tile, mask: Tile, cu_seqlens: Tile, grid_width: Tile, length: Tile,
    sequence_count: Tile, chunk_count: Tile, LAYOUT: tl.constexpr, GRID: tl.constexpr,
) -> None:  # fmt: skip
    """The gradient of a step sums over the pairs that lie on both sides of it.

    A cumulative sum over the whole sequence would accumulate rounding errors. So each chunk
    computes the gradient at its exit boundary from the states, and sums back from there.
    """
    DTYPE: tl.constexpr = x.dtype.element_ty
    chunk = locate_chunk(mask, cu_seqlens, grid_width, length, sequence_count, chunk_count, LAYOUT)
    if chunk.is_empty:
        return
    # All loads come first, so that their latencies overlap.
    has_gradients = (
        _has_gradient(coefficients, chunk, LOG_A, -SCORE_LIMIT, SCORE_LIMIT, LAYOUT),
        _has_gradient(coefficients, chunk, LOG_D, -SCORE_LIMIT, SCORE_LIMIT, LAYOUT),
        _has_gradient(coefficients, chunk, WEIGHT, 0.0, float("inf"), LAYOUT),
        _has_gradient(coefficients, chunk, STEP, 0.0, STEP_LIMIT, LAYOUT),
    )
    keys = _load_keys(scalars, load_vectors(x, chunk, LAYOUT), LAYOUT)
    queries = Points(
        _load_query_coordinates(scalars, LAYOUT),
        _load_scalars(scalars, QUERY_SCALE, LAYOUT),
        load_vectors(grad, chunk, LAYOUT),
        _load_scalars(scalars, QUERY_EXTRA, LAYOUT),
    )
    value_grads, key_grads, query_grads, weight_grads, exit_grad = _compute_state_gradients(
        states, positions, chunk, keys, queries, DTYPE, LAYOUT, GRID
    )

    rows = tl.arange(0, LAYOUT.chunk_size)
    products = _multiply_pairs(keys, queries, DTYPE) * queries.scale[None, :]
    z = _subtract_pairs(keys.coordinates, queries.coordinates, products, GRID)
    z = _mask_pairs(z, rows[None, :], rows[:, None], LAYOUT)
    similarity, slopes = compute_similarity(z, 0, GRID)
    slopes *= products * keys.scale[:, None]
    key_grads += tl.sum(slopes, 1)
    weight_grads += tl.sum(similarity * products, 1)
    value_grads += matmul(similarity * queries.scale[None, :], queries.vectors, DTYPE)
    query_grads -= tl.sum(slopes, 0)
    store_vectors(grad_x, chunk, value_grads * keys.scale[:, None], LAYOUT)

    later_grads = tl.where(rows[None, :] >= rows[:, None], (key_grads + query_grads)[None, :], 0.0)
    step_grads = exit_grad + tl.sum(copy_layout(later_grads, products), 1)
    gradients = key_grads, query_grads, weight_grads, step_grads
    blocks = chunk.tokens * tl.num_programs(1) + tl.program_id(1)  # each channel block has its own
    for row in tl.static_range(4):
        pointers = locate_coefficients(grad_coefficients, blocks, chunk.head, row, LAYOUT)
        tl.store(pointers, tl.where(has_gradients[row], gradients[row], 0.0), chunk.in_bounds)
