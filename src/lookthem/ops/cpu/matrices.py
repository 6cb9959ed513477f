"""The small, padded matrices that kernels keep in cache: copies, products and transposes."""

from typing import Any

import numpy as np
from numba.core import cgutils
from numba.core.registry import cpu_target

from lookthem.ops.cpu.arguments import Packed4
from lookthem.ops.cpu.bfloat16 import load_packed, store_packed
from lookthem.ops.cpu.simd import (
    VECTOR_BYTES,
    Emitter,
    allocating_routine,
    get_lane_count,
    inlined_routine,
    load,
    load_first,
    returns_nothing,
    routine,
    store,
    store_first,
    zeros,
)

Array = Any  # a NumPy array, inside compiled code
PADDING = 16  # sizes are padded to a multiple of this, which every vector and tile divides

_HAS_AVX512 = "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[-1]
_TILE_ROWS = 8 if _HAS_AVX512 else 4  # with their accumulators, tiles fill half of the registers


@routine
def pad_size(size: int) -> int:
    return (size + PADDING - 1) // PADDING * PADDING


@allocating_routine
def allocate_matrix(rows: int, columns: int, like: Array) -> Array:
    """Zeros of `like`'s dtype, each row starting on a vector boundary and padded to one."""
    size = rows * pad_size(columns)
    memory = np.zeros(size + PADDING, like.dtype)
    start = (VECTOR_BYTES - np.intp(memory.ctypes.data) % VECTOR_BYTES) // memory.itemsize
    return memory[start : start + size].reshape(rows, pad_size(columns))


def _define_tile_product(vector_count: int) -> Any:
    @returns_nothing
    def multiply_tile(
        emit: Emitter, argument_types: Any, out: Any, left: Any, right: Any, *scalars: Any
    ) -> None:
        row, column, depth, accumulate = scalars
        builder, index = emit.builder, row.type
        rows = [builder.add(row, index(i)) for i in range(_TILE_ROWS)]
        columns = [builder.add(column, index(v * emit.kind.lanes)) for v in range(vector_count)]
        sums = [
            [cgutils.alloca_once_value(builder, emit.make_constant(0.0)) for _ in columns]
            for _ in rows
        ]
        with cgutils.for_range(builder, depth) as loop:
            factors = [
                emit.load(emit.get_address(argument_types[2], right, [loop.index, j]))
                for j in columns
            ]
            for i, row_sums in zip(rows, sums, strict=True):
                scalar = emit.splat(
                    builder.load(emit.get_address(argument_types[1], left, [i, loop.index]))
                )
                for factor, slot in zip(factors, row_sums, strict=True):
                    builder.store(emit.fma(scalar, factor, builder.load(slot)), slot)
        cells = [
            (emit.get_address(argument_types[0], out, [i, j]), slot)
            for i, row_sums in zip(rows, sums, strict=True)
            for j, slot in zip(columns, row_sums, strict=True)
        ]
        with builder.if_then(accumulate):
            for address, slot in cells:
                builder.store(builder.fadd(builder.load(slot), emit.load(address)), slot)
        for address, slot in cells:
            emit.store(builder.load(slot), address)

    return multiply_tile


_multiply_narrow_tile, _multiply_wide_tile = _define_tile_product(1), _define_tile_product(2)


@routine
def multiply_matrices(
    out: Array, left: Array, right: Array, rows: int, depth: int, columns: int, accumulate: bool
) -> None:
    """`out = left @ right`, or `+=` with `accumulate`. Rows and columns round up to whole tiles."""
    for row in range(0, rows, _TILE_ROWS):
        column = 0
        while _HAS_AVX512 and column + get_lane_count(out) < columns:
            _multiply_wide_tile(out, left, right, row, column, depth, accumulate)
            column += 2 * get_lane_count(out)
        while column < columns:
            _multiply_narrow_tile(out, left, right, row, column, depth, accumulate)
            column += get_lane_count(out)


@returns_nothing
def _transpose_square(
    emit: Emitter, argument_types: Any, out: Any, source: Any, i: Any, j: Any
) -> None:
    size, add = emit.kind.lanes, emit.builder.add
    half = size // 2
    rows = [
        emit.load(emit.get_address(argument_types[1], source, [add(i, i.type(k)), j]))
        for k in range(size)
    ]
    for _ in range(half.bit_length()):  # each round of interleaving moves one bit of the index
        rows = [
            emit.shuffle(
                rows[k], rows[k + half], [offset + n // 2 + n % 2 * size for n in range(size)]
            )
            for k in range(half)
            for offset in (0, half)
        ]
    for k, row in enumerate(rows):
        emit.store(row, emit.get_address(argument_types[0], out, [add(j, j.type(k)), i]))


@routine
def transpose_matrix(out: Array, source: Array, rows: int, columns: int) -> None:
    """`out = source.T`. Rows and columns round up to whole vectors."""
    for i in range(0, rows, get_lane_count(out)):
        for j in range(0, columns, get_lane_count(out)):
            _transpose_square(out, source, i, j)


@inlined_routine
def _load_tensor(count: int, source: Packed4, b: int, token: int, h: int, k: int) -> Any:
    """`source[b, token, h, k:]`, as far as `count` elements or one vector goes."""
    array, is_bfloat16 = source
    if is_bfloat16:
        return load_packed(count, array, b, token, h, k)
    return load_first(count, array, b, token, h, k)


@inlined_routine
def _store_tensor(count: int, value: Any, out: Packed4, b: int, token: int, h: int, k: int) -> None:
    """The reverse of `_load_tensor`."""
    array, is_bfloat16 = out
    if is_bfloat16:
        store_packed(count, value, array, b, token, h, k)
    else:
        store_first(count, value, array, b, token, h, k)


@routine
def read_rows(
    out: Array, source: Packed4, b: int, h: int, token_indices: Array, start: int, stop: int
) -> None:
    """Copy `source[b, token_indices[start:stop], h]` into `out`, and pad it with zeros."""
    features = source[0].shape[3]
    aligned_count = features - features % get_lane_count(out)
    for i in range(stop - start):
        token = token_indices[start + i]
        for k in range(0, aligned_count, get_lane_count(out)):
            store(_load_tensor(get_lane_count(out), source, b, token, h, k), out, i, k)
        if aligned_count < features:
            tail = _load_tensor(features - aligned_count, source, b, token, h, aligned_count)
            store(tail, out, i, aligned_count)
    lane_count = get_lane_count(out)  # In float64 the padding can span one more vector.
    for k in range(-(-features // lane_count) * lane_count, pad_size(features), lane_count):
        for i in range(stop - start):
            store(zeros(out), out, i, k)
    for i in range(stop - start, pad_size(stop - start)):
        for k in range(0, pad_size(features), lane_count):
            store(zeros(out), out, i, k)


@routine
def write_rows(
    out: Packed4, rows: Array, b: int, h: int, token_indices: Array, start: int, stop: int
) -> None:
    """The reverse of `read_rows`."""
    features = out[0].shape[3]
    aligned_count = features - features % get_lane_count(rows)
    for i in range(stop - start):
        token = token_indices[start + i]
        for k in range(0, aligned_count, get_lane_count(rows)):
            _store_tensor(get_lane_count(rows), load(rows, i, k), out, b, token, h, k)
        if aligned_count < features:
            _store_tensor(
                features - aligned_count,
                load(rows, i, aligned_count),
                out,
                b,
                token,
                h,
                aligned_count,
            )
