"""The kernels that compute the state at each boundary between chunks.

A state sums either the tokens before its boundary, or (reversed) those after it, with negated
coordinates. State `direction` sums keys, reversed in direction 1. In backward, state
`direction_count + direction` sums the queries on the other side of the boundary.
"""

import triton
import triton.language as tl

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
    WEIGHT,
    Chunk,
    clamp_steps,
    load_boundary,
    load_coefficients,
    load_vector_block,
    load_vectors,
    locate_chunk,
    locate_coefficients,
    locate_position,
    locate_scalars,
    locate_sequence,
    locate_state,
    locate_tokens,
)
from lookthem.ops.log_ratio.triton.nodes import (
    LOG2_E,
    NODE_BLOCK,
    compute_basis,
    compute_node_ranks,
    compute_origin,
    split_coordinates,
)
from lookthem.ops.triton.launch import define_kernel
from lookthem.ops.triton.tiles import Tile, Tiles, convert_to_mask, matmul


@triton.jit
def _locate_boundaries(
    cu_seqlens: Tile, length: Tile, sequence_count: Tile, LAYOUT: tl.constexpr
) -> Tiles:
    """In a launch of [batch, sequence_count, heads] programs, this one's sample, head, first token
    and boundary count."""
    head, sequence = tl.program_id(0) % LAYOUT.head_count, tl.program_id(0) // LAYOUT.head_count
    start, end = locate_sequence(cu_seqlens, sequence % sequence_count, length)
    boundary_count = tl.maximum(end - start - 1, 0) // LAYOUT.chunk_size
    return (sequence // sequence_count).to(tl.int64), head, start, boundary_count


@define_kernel
def boundary_positions_kernel(
    coefficients: Tile, positions: Tile, mask: Tile, cu_seqlens: Tile, grid_width: Tile,
    length: Tile, sequence_count: Tile, LAYOUT: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the sum of the steps from the start of a sequence to each of its boundaries."""
    CHUNK: tl.constexpr = LAYOUT.chunk_size
    sample, head, start, count = _locate_boundaries(cu_seqlens, length, sequence_count, LAYOUT)
    batch_head = sample * LAYOUT.head_count + head
    positions = locate_position(positions, batch_head, start // CHUNK, length, LAYOUT)
    position = tl.zeros([], tl.float64)
    for first in range(0, count, BLOCK):
        chunks = first + tl.arange(0, BLOCK)
        indices = start + chunks[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :]
        tokens, is_real = locate_tokens(
            mask, grid_width, length, sample, head, indices, (chunks < count)[:, None], LAYOUT
        )
        steps = tl.load(locate_coefficients(coefficients, tokens, head, STEP, LAYOUT), is_real, 0.0)
        totals = tl.sum(clamp_steps(steps), 1)
        tl.store(positions + chunks, position + tl.cumsum(totals), chunks < count)
        position += tl.sum(totals)


@triton.jit
def _load_scores(coefficients: Tile, chunk: Chunk, ROW: tl.constexpr, LAYOUT: tl.constexpr) -> Tile:
    scores = load_coefficients(coefficients, chunk, ROW, LAYOUT)
    return tl.clamp(scores, -SCORE_LIMIT, SCORE_LIMIT, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _sum_channels(x: Tile, values: Tile, chunk: Chunk, LAYOUT: tl.constexpr) -> Tile:
    """Each token's sum over the whole head, of which `values` is this program's channel block."""
    if LAYOUT.head_dim <= LAYOUT.channel_block:
        sums = values.to(tl.float32)
    else:
        sums = tl.zeros(values.shape, tl.float32)
        for block in range(tl.num_programs(1)):
            sums += load_vector_block(x, chunk, block, chunk.is_real, LAYOUT).to(tl.float32)
    return tl.sum(sums, 1)


@triton.jit
def _store_coordinates(
    scalars: Tile, coordinates: Tile, ROW: tl.constexpr, REMAINDER_ROW: tl.constexpr,
    LAYOUT: tl.constexpr, GRID: tl.constexpr,
) -> None:  # fmt: skip
    leading, remainder = split_coordinates(coordinates, GRID)
    tl.store(locate_scalars(scalars, ROW, LAYOUT), leading)
    if not GRID.is_coarse:
        tl.store(locate_scalars(scalars, REMAINDER_ROW, LAYOUT), remainder)


@triton.jit
def _store_chunk_states(
    states: Tile, positions: Tile, chunk: Chunk, coordinates: Tile, vectors: Tile, scales: Tile,
    extra: Tile, IS_QUERY: tl.constexpr, LAYOUT: tl.constexpr, GRID: tl.constexpr,
) -> None:  # fmt: skip
    """Sums `scales * [vectors, extra]` onto the nodes, for each direction."""
    entry_position = load_boundary(positions, chunk, 0, LAYOUT)[2]
    channels = tl.arange(0, LAYOUT.channel_block)
    # Tensor cores sum over tokens faster than threads do.
    extra_columns = tl.where(tl.arange(0, 16)[None, :] == 0, extra[:, None], 0.0)
    for direction in range(LAYOUT.direction_count):
        is_reversed = direction ^ IS_QUERY
        boundary, exists, position = load_boundary(positions, chunk, 1 - is_reversed, LAYOUT)
        state_index = IS_QUERY * LAYOUT.direction_count + direction
        state = locate_state(
            states, chunk.batch_head, boundary, state_index, chunk.length, LAYOUT, GRID
        )
        sign = 1 - 2 * is_reversed
        origin = compute_origin(sign * position, GRID)
        offsets = (entry_position + coordinates) * sign * (1 / GRID.spacing) - origin
        for first_slot in range(0, GRID.node_count, NODE_BLOCK):
            slots = tl.arange(0, NODE_BLOCK) + first_slot
            ranks = compute_node_ranks(slots, origin, GRID)
            basis = tl.trans(compute_basis(ranks, offsets.to(tl.float32), scales, GRID))
            sums = matmul(basis, vectors, vectors.dtype)
            tl.store(state + slots[:, None] + channels[None, :] * GRID.node_count, sums, exists)
            extra_sums = tl.sum(matmul(basis, extra_columns, vectors.dtype), 1)
            tl.store(state + LAYOUT.channel_block * GRID.node_count + slots, extra_sums, exists)


@define_kernel
def chunk_states_kernel(
    x: Tile, coefficients: Tile, grad: Tile, y: Tile, denominator: Tile, scalars: Tile,
    positions: Tile, states: Tile, mask: Tile, cu_seqlens: Tile, grid_width: Tile, length: Tile,
    sequence_count: Tile, chunk_count: Tile, LAYOUT: tl.constexpr, GRID: tl.constexpr,
) -> None:  # fmt: skip
    """Writes a chunk's `scalars`, and the states of its own tokens unless `states` is None.

    `grad`, `y` and `denominator` are None in forward.
    """
    chunk = locate_chunk(mask, cu_seqlens, grid_width, length, sequence_count, chunk_count, LAYOUT)
    if chunk.is_empty:
        return
    values = load_vectors(x, chunk, LAYOUT)
    if grad is not None:
        grads, outputs = load_vectors(grad, chunk, LAYOUT), load_vectors(y, chunk, LAYOUT)
        denominator += chunk.tokens * LAYOUT.head_count + chunk.head
        inverses = tl.where(chunk.is_real, 1 / tl.load(denominator, chunk.is_real, 1.0), 0.0)
    steps = load_coefficients(coefficients, chunk, STEP, LAYOUT)
    log_a = _load_scores(coefficients, chunk, LOG_A, LAYOUT)
    log_d = _load_scores(coefficients, chunk, LOG_D, LAYOUT)
    weights = load_coefficients(coefficients, chunk, WEIGHT, LAYOUT)
    weights = tl.where(weights < 0, 0.0, weights)
    # A token that is not finite gets a NaN key and query, which reach it and what attends to it.
    checksum = _sum_channels(x, values, chunk, LAYOUT) + log_a + log_d + weights
    is_finite = (tl.abs(checksum) < float("inf")) & (steps == steps)
    log_a = tl.where(is_finite, log_a, float("nan"))
    log_d = tl.where(is_finite, log_d, float("nan"))
    weights = tl.where(is_finite, weights, 0.0)

    position = tl.cumsum(clamp_steps(steps))  # from the chunk's entry boundary
    keys, queries = position + log_a, position + log_d
    _store_coordinates(scalars, keys, KEY, KEY_REMAINDER, LAYOUT, GRID)
    _store_coordinates(scalars, queries, QUERY, QUERY_REMAINDER, LAYOUT, GRID)
    tl.store(locate_scalars(scalars, KEY_SCALE, LAYOUT), weights)
    if states is not None:
        ones = tl.full(weights.shape, 1.0, tl.float32)
        _store_chunk_states(states, positions, chunk, keys, values, weights, ones, 0, LAYOUT, GRID)
    if grad is not None:
        extra = -tl.sum(grads.to(tl.float32) * outputs.to(tl.float32), 1)
        tl.store(locate_scalars(scalars, QUERY_SCALE, LAYOUT), inverses)
        tl.store(locate_scalars(scalars, QUERY_EXTRA, LAYOUT), extra)
        if states is not None:
            _store_chunk_states(
                states, positions, chunk, queries, grads, inverses, extra, 1, LAYOUT, GRID
            )


@triton.jit
def _load_scan_inputs(
    states: Tile, positions: Tile, in_state: Tile, count: Tile, SIGN: tl.constexpr,
    STRIDE: tl.constexpr, UNROLL: tl.constexpr,
) -> Tiles:  # fmt: skip
    """The chunk's state and the position at each of the next UNROLL boundaries."""
    inputs: Tiles = ()
    for k in tl.static_range(UNROLL):
        in_range = convert_to_mask(count > k)
        chunk_state = tl.load(states + SIGN * k * STRIDE, in_state & in_range)
        inputs += ((chunk_state, tl.load(positions + SIGN * k, in_range, 0.0)),)
    return inputs


@triton.jit
def _scan_states(
    states: Tile, positions: Tile, in_state: Tile, count: Tile, SIGN: tl.constexpr,
    LAYOUT: tl.constexpr, GRID: tl.constexpr, UNROLL: tl.constexpr,
) -> None:  # fmt: skip
    STRIDE: tl.constexpr = LAYOUT.state_count * (LAYOUT.channel_block + 1) * GRID.node_count
    state, origin = tl.zeros(states.shape, tl.float32), tl.zeros([], tl.float64)
    ranks = tl.arange(0, GRID.node_count)[None, :]
    # The loop is bound by memory latency, so it loads UNROLL boundaries ahead.
    prefetched = _load_scan_inputs(states, positions, in_state, count, SIGN, STRIDE, UNROLL)
    for done in range(0, count, UNROLL):
        inputs = prefetched
        positions += SIGN * UNROLL
        prefetched = _load_scan_inputs(
            states + SIGN * UNROLL * STRIDE, positions, in_state, count - done - UNROLL, SIGN,
            STRIDE, UNROLL,
        )  # fmt: skip
        for k in tl.static_range(UNROLL):
            chunk_state, position = inputs[k]
            next_origin = compute_origin(SIGN * position, GRID)
            ranks -= (next_origin - origin).to(tl.int64).to(tl.int32)
            is_dropped = ranks < 0
            decay = tl.exp2(tl.abs(ranks.to(tl.float32)) * (-GRID.spacing * LOG2_E))
            folded = tl.sum(state * tl.where(is_dropped, decay, 0.0), 1, keep_dims=True)
            ranks, origin = ranks & (GRID.node_count - 1), next_origin
            state = state * tl.where(is_dropped, 0.0, 1.0) + chunk_state.to(tl.float32)
            state += folded * tl.where(ranks == 0, 1.0, 0.0)
            in_range = convert_to_mask(count - done > k)
            tl.store(states + SIGN * k * STRIDE, state, in_state & in_range)
        states += SIGN * UNROLL * STRIDE


@define_kernel
def scan_states_kernel(
    states: Tile, positions: Tile, cu_seqlens: Tile, length: Tile, sequence_count: Tile,
    LAYOUT: tl.constexpr, GRID: tl.constexpr, ROWS: tl.constexpr, UNROLL: tl.constexpr,
) -> None:  # fmt: skip
    """Accumulates ROWS rows of the chunks' states along a sequence, in place."""
    sample, head, start, count = _locate_boundaries(cu_seqlens, length, sequence_count, LAYOUT)
    batch_head = sample * LAYOUT.head_count + head
    state_index = tl.program_id(2) % LAYOUT.state_count
    is_reversed = (state_index % LAYOUT.direction_count) ^ (state_index // LAYOUT.direction_count)
    boundary = start // LAYOUT.chunk_size + is_reversed * (count - 1)
    rows = tl.program_id(2) // LAYOUT.state_count * ROWS + tl.arange(0, ROWS)[:, None]
    in_state = rows <= LAYOUT.channel_block
    positions = locate_position(positions, batch_head, boundary, length, LAYOUT)
    states = locate_state(states, batch_head, boundary, state_index, length, LAYOUT, GRID)
    states += rows * GRID.node_count + tl.arange(0, GRID.node_count)[None, :]
    if is_reversed == 1:
        _scan_states(states, positions, in_state, count, -1, LAYOUT, GRID, UNROLL)
    else:
        _scan_states(states, positions, in_state, count, 1, LAYOUT, GRID, UNROLL)
