"""Fetches the next chunk's rows into the cache while this chunk computes.

A head's rows lie a whole token apart, a stride at which processors do not prefetch.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types

from lookthem.ops.cpu.arguments import Packed4
from lookthem.ops.cpu.matrices import Array
from lookthem.ops.cpu.simd import INDEX, allocating_routine, inlined_routine, intrinsic, routine
from lookthem.ops.log_ratio.cpu.sequences import CHUNK_SIZE

_CACHE_LINE_BYTES = 64


class PrefetchQueue(NamedTuple):
    offsets: Array  # of each row, in bytes; -1 once it has been fetched
    addresses: Array  # of the tensors that this sweep uses; 0 for none
    row_bytes: int


@intrinsic
def _prefetch_line(_: Any, address: Any) -> Any:
    """Any address is safe. It goes to L2, since a head's rows share a few sets of L1."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, INDEX, INDEX, INDEX])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        pointer = builder.inttoptr(values[0], cgutils.voidptr_t)
        builder.call(function, [pointer, INDEX(0), INDEX(2), INDEX(1)])
        return context.get_dummy_value()

    return types.void(types.intp), lower


@allocating_routine
def allocate_prefetch_queue(like: Packed4, tensor_count: int) -> PrefetchQueue:
    array, is_bfloat16 = like
    row_bytes = array.shape[3] * (2 if is_bfloat16 else array.itemsize)
    return PrefetchQueue(np.zeros(CHUNK_SIZE, np.intp), np.zeros(tensor_count, np.intp), row_bytes)


@inlined_routine
def select_tensor(queue: PrefetchQueue, slot: int, tensor: Packed4, is_used: bool) -> None:
    queue.addresses[slot] = np.intp(tensor[0].ctypes.data) if is_used else 0


@routine
def plan_prefetch(
    queue: PrefetchQueue, inputs: Any, b: int, h: int, token_indices: Array, start: int, count: int
) -> None:
    """Queue the chunk at `start` or, if that lies outside the sequence, the next head's first."""
    _, length, _, heads = inputs.coefficients.shape
    if not 0 <= start < count:
        b, h = divmod(b * heads + h + 1, heads)
        start = 0 if start < 0 or inputs.causal else start - CHUNK_SIZE
    for i in range(min(CHUNK_SIZE, count - start)):
        queue.offsets[i] = ((b * length + token_indices[start + i]) * heads + h) * queue.row_bytes


@inlined_routine
def prefetch_row(queue: PrefetchQueue, i: int) -> None:
    """Only the first of a chunk's loops to ask for row `i` prefetches it."""
    offset = queue.offsets[np.uintp(i)]
    if offset >= 0:
        queue.offsets[np.uintp(i)] = -1
        for base in queue.addresses:
            address, stop = base + offset, base + offset + queue.row_bytes
            while base != 0 and address < stop:
                _prefetch_line(address)
                address += _CACHE_LINE_BYTES
