"""Where a program's chunk of tokens is, and the loads and stores that the kernels share.

A program works on one chunk of one head, and on one block of its channels. Chunks are counted from
the start of their own sequence, so none holds tokens of two. Padding is never read.

A boundary lies between two chunks of a sequence. The one before token t has the index
t // CHUNK - 1, which is unique in a packed row too.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from lookthem.ops.log_ratio import reference
from lookthem.ops.triton.tiles import Tile, Tiles, convert_to_mask

SCORE_LIMIT = tl.constexpr(reference.SCORE_LIMIT)
STEP_LIMIT = tl.constexpr(reference.STEP_LIMIT)

# The rows of the `coefficients` tensor.
LOG_A, LOG_D, WEIGHT, STEP = (tl.constexpr(row) for row in range(4))
# The rows of the `scalars` workspace. Coordinates are relative to the chunk's entry boundary.
KEY, KEY_REMAINDER, KEY_SCALE, QUERY, QUERY_REMAINDER, QUERY_SCALE, QUERY_EXTRA = (
    tl.constexpr(row) for row in range(7)
)
SCALAR_COUNT = tl.constexpr(7)


class Layout(NamedTuple):
    """The compile-time sizes of a call."""

    head_count: int
    head_dim: int
    channel_block: int
    chunk_size: int
    direction_count: int  # 1 if causal, else 2
    state_count: int  # at each boundary: for each direction the keys', and in backward the queries'


class Chunk(NamedTuple):
    is_empty: Tile
    tokens: Tile  # in memory order, counted through the batch
    in_bounds: Tile
    is_real: Tile
    head: Tile
    batch_head: Tile  # the head, counted through the batch
    length: Tile
    exit_boundary: Tile
    has_entry: Tile  # whether a chunk of the same sequence precedes this one
    has_exit: Tile


@triton.jit
def locate_sequence(cu_seqlens: Tile, sequence: Tile, length: Tile) -> Tiles:
    """The first token of a sequence and the one past its last, within the row."""
    if cu_seqlens is None:
        start, end = length * 0, length
    else:
        start = tl.minimum(tl.maximum(tl.load(cu_seqlens + sequence), 0), length)
        end = tl.minimum(tl.maximum(tl.load(cu_seqlens + sequence + 1), start), length)
    return start, end


@triton.jit
def _find_sequence(
    cu_seqlens: Tile, sequence_count: Tile, chunk_index: Tile, CHUNK: tl.constexpr
) -> Tile:
    """The sequence that owns a chunk index. Those of sequence s start at its start // CHUNK + s."""
    low, count = sequence_count * 0, sequence_count
    while count > 1:  # a 128-ary search
        stride = tl.cdiv(count, 128)
        candidates = low + tl.arange(0, 128) * stride
        in_range = candidates < low + count
        first_chunks = tl.load(cu_seqlens + candidates, in_range, 0) // CHUNK + candidates
        found = tl.max(tl.where(in_range & (first_chunks <= chunk_index), candidates, low))
        low, count = found, tl.minimum(stride, low + count - found)
    return low


@triton.jit
def locate_tokens(
    mask: Tile, grid_width: Tile, length: Tile, sample: Tile, head: Tile, indices: Tile,
    in_bounds: Tile, LAYOUT: tl.constexpr,
) -> Tiles:  # fmt: skip
    """The memory order of the tokens that `head` visits at `indices`, and which are not padding."""
    if grid_width is not None:
        height = length // grid_width
        by_column = indices % height * grid_width + indices // height
        indices = tl.where(head >= (LAYOUT.head_count + 1) // 2, by_column, indices)
    tokens = sample.to(tl.int64) * length + indices
    is_real = in_bounds
    if mask is not None:
        is_real = tl.load(mask + tokens, in_bounds, 0) != 0
    return tokens, is_real


@triton.jit
def locate_chunk(
    mask: Tile, cu_seqlens: Tile, grid_width: Tile, length: Tile, sequence_count: Tile,
    chunk_count: Tile, LAYOUT: tl.constexpr,
) -> Chunk:  # fmt: skip
    """The chunk of this program, in a launch of [batch, chunk_count, heads] programs."""
    CHUNK: tl.constexpr = LAYOUT.chunk_size
    head, row_chunk = tl.program_id(0) % LAYOUT.head_count, tl.program_id(0) // LAYOUT.head_count
    sample, chunk_index = row_chunk // chunk_count, row_chunk % chunk_count
    sequence = 0
    if cu_seqlens is not None:
        sequence = _find_sequence(cu_seqlens, sequence_count, chunk_index, CHUNK)
    sequence_start, end = locate_sequence(cu_seqlens, sequence, length)
    start = sequence_start % CHUNK + (chunk_index - sequence) * CHUNK
    indices = start + tl.arange(0, CHUNK)
    is_empty = (start < sequence_start) | (start >= end)
    in_bounds = indices < tl.where(is_empty, start, end)
    tokens, is_real = locate_tokens(
        mask, grid_width, length, sample, head, indices, in_bounds, LAYOUT
    )
    return Chunk(
        is_empty, tokens, in_bounds, is_real, head,
        sample.to(tl.int64) * LAYOUT.head_count + head, length, start // CHUNK,
        start > sequence_start, start + CHUNK < end,
    )  # fmt: skip


@triton.jit
def locate_coefficients(
    base: Tile, tokens: Tile, head: Tile, ROW: tl.constexpr, LAYOUT: tl.constexpr
) -> Tile:
    return base + (tokens * 4 + ROW) * LAYOUT.head_count + head


@triton.jit
def load_coefficients(base: Tile, chunk: Chunk, ROW: tl.constexpr, LAYOUT: tl.constexpr) -> Tile:
    pointers = locate_coefficients(base, chunk.tokens, chunk.head, ROW, LAYOUT)
    return tl.load(pointers, chunk.is_real, 0.0)


@triton.jit
def clamp_steps(steps: Tile) -> Tile:
    """Steps between 0 and STEP_LIMIT, in float64. NaN becomes 0, so positions stay finite."""
    return tl.where(steps > 0, tl.minimum(steps, STEP_LIMIT), 0.0).to(tl.float64)


@triton.jit
def _locate_vectors(base: Tile, chunk: Chunk, block: Tile, LAYOUT: tl.constexpr) -> Tiles:
    channels = block * LAYOUT.channel_block + tl.arange(0, LAYOUT.channel_block)
    rows = (chunk.tokens * LAYOUT.head_count + chunk.head) * LAYOUT.head_dim
    return base + rows[:, None] + channels[None, :], (channels < LAYOUT.head_dim)[None, :]


@triton.jit
def load_vector_block(
    base: Tile, chunk: Chunk, block: Tile, is_readable: Tile, LAYOUT: tl.constexpr
) -> Tile:
    pointers, in_head = _locate_vectors(base, chunk, block, LAYOUT)
    return tl.load(pointers, is_readable[:, None] & in_head, 0.0)


@triton.jit
def load_vectors(base: Tile, chunk: Chunk, LAYOUT: tl.constexpr) -> Tile:
    return load_vector_block(base, chunk, tl.program_id(1), chunk.is_real, LAYOUT)


@triton.jit
def store_vectors(base: Tile, chunk: Chunk, vectors: Tile, LAYOUT: tl.constexpr) -> None:
    pointers, in_head = _locate_vectors(base, chunk, tl.program_id(1), LAYOUT)
    vectors = tl.where(chunk.is_real[:, None], vectors, 0.0)
    tl.store(pointers, vectors, chunk.in_bounds[:, None] & in_head)


@triton.jit
def locate_scalars(scalars: Tile, ROW: tl.constexpr, LAYOUT: tl.constexpr) -> Tile:
    """Pointers to a row of this program's [SCALAR_COUNT, chunk_size] workspace."""
    program = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    scalars += program * (SCALAR_COUNT * LAYOUT.chunk_size)
    return scalars + ROW * LAYOUT.chunk_size + tl.arange(0, LAYOUT.chunk_size)


@triton.jit
def locate_position(
    positions: Tile, batch_head: Tile, boundary: Tile, length: Tile, LAYOUT: tl.constexpr
) -> Tile:
    """A pointer into the [B * H, boundaries] float64 positions."""
    return positions + batch_head * ((length - 1) // LAYOUT.chunk_size) + boundary


@triton.jit
def locate_state(
    states: Tile, batch_head: Tile, boundary: Tile, state_index: Tile, length: Tile,
    LAYOUT: tl.constexpr, GRID: tl.constexpr,
) -> Tile:  # fmt: skip
    """A pointer to one [channel_block + 1, node_count] state. Its last row is the extra channel."""
    block = batch_head * tl.num_programs(1) + tl.program_id(1)
    boundary += block * ((length - 1) // LAYOUT.chunk_size)
    SIZE: tl.constexpr = (LAYOUT.channel_block + 1) * GRID.node_count
    return states + (boundary * LAYOUT.state_count + state_index) * SIZE


@triton.jit
def load_boundary(positions: Tile, chunk: Chunk, is_exit: Tile, LAYOUT: tl.constexpr) -> Tiles:
    """The index of the chunk's entry or exit boundary, whether it exists, and its position or 0."""
    boundary = chunk.exit_boundary - 1 + is_exit
    exists = convert_to_mask(tl.where(is_exit == 1, chunk.has_exit, chunk.has_entry))
    pointer = locate_position(positions, chunk.batch_head, boundary, chunk.length, LAYOUT)
    return boundary, exists, tl.load(pointer, exists, 0.0)
