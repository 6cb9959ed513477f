"""Moves one head of one sample between PyTorch's tensors and a kernel's working memory.

A task is head `h` of sample `b`. Its unmasked tokens are numbered from 0, so that padding costs
nothing and the kernels never read it. Each token's scalars are a column of `table`.
"""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from lookthem.ops.cpu import runtime
from lookthem.ops.cpu.arguments import Float4, Mask2, Packed4
from lookthem.ops.cpu.matrices import Array, allocate_matrix, pad_size
from lookthem.ops.cpu.simd import (
    absolute,
    allocating_routine,
    get_lane_count,
    load,
    routine,
    store,
    sum_lanes,
    where_positive,
    zeros,
)
from lookthem.ops.ratio.reference import EPSILON

# Rows of the table, first in the coefficients' order. R is 1/d. Where d is 0, R is the largest
# float, so that tanh(a R) is sign(a), and SLOPE_R, otherwise equal to R, is 0: no gradient flows.
A, R, W, C, SLOPE_R, SCALE = (np.intp(row) for row in range(6))
# Sums. GATE multiplies a token's own x, and DGATE to DC are gradients.
GATE, DGATE, DA, DR, DW, DC = (np.intp(row) for row in range(6, 12))


class Arguments(NamedTuple):
    x: Packed4
    coefficients: Float4
    mask: Mask2
    causal: bool
    grad: Packed4
    out: Packed4  # y, or the gradient of x
    dcoefficients: Float4


def run_kernel(
    kernel: Any, x: Tensor, coefficients: Tensor, mask: Tensor | None, causal: bool, grad: Any
) -> tuple[Tensor, Any]:
    """Return `(y, None)` if `grad` is None, and otherwise the gradients of both inputs."""

    def allocate_output(like: Tensor) -> Tensor:  # kernels write unmasked tokens only
        return runtime.allocate_like(like) if mask is None else runtime.allocate_like(like).zero_()

    batch_size, length, head_count, width = x.shape
    tokens, dcoefficients = runtime.to_packable(x), None
    out = allocate_output(tokens)
    if grad is not None:
        grad, dcoefficients = runtime.to_packable(grad), allocate_output(coefficients)
    arguments = Arguments(tokens, coefficients, mask, causal, grad, out, dcoefficients)
    task_work = length * min(length, 256) * (width + 16)
    runtime.launch_kernel(kernel, arguments, coefficients.dtype, batch_size * head_count, task_work)
    return out.to(x.dtype), dcoefficients


@allocating_routine
def allocate_table(coefficients: Array) -> tuple[Array, Array]:
    """Return a table, and an array for the indices of the unmasked tokens."""
    length = coefficients.shape[1]
    # The extra column stops rows from mapping to the same cache sets.
    return allocate_matrix(DC + 1, length + 1, coefficients), np.empty(length, np.intp)


@routine
def add_exclusive_sums(
    table: Array, out_row: int, source_row: int, token_count: int, earlier: bool, later: bool
) -> None:
    """Add to `out_row` the sums of `source_row` over the earlier tokens, the later ones or both."""
    prefix = suffix = 0.0
    for i in range(token_count if earlier else 0):
        table[out_row, i] += prefix
        prefix += table[source_row, i]
    for i in range(token_count - 1 if later else -1, -1, -1):
        table[out_row, i] += suffix
        suffix += table[source_row, i]


@routine
def fill_table(
    table: Array, indices: Array, coefficients: Array, mask: Array, b: int, h: int, causal: bool
) -> int:
    """Fill `table` and the unmasked tokens' `indices` for one head, and return their count."""
    count = 0
    for token in range(coefficients.shape[1]):
        if len(mask) == 0 or mask[b, token] != 0:
            indices[count], table[SCALE, count] = token, count
            for column in range(4):
                table[A + column, count] = coefficients[b, token, column, h]
            count += 1
    for i in range(count, pad_size(count)):
        table[A, i] = table[R, i] = table[W, i] = table[C, i] = table[SCALE, i] = 0
    largest = np.finfo(table.dtype).max
    for i in range(0, pad_size(count), get_lane_count(table)):
        a, d = load(table, A, i), load(table, R, i) + EPSILON
        a = where_positive(a - largest, largest, where_positive(0 - largest - a, -largest, a))
        r = 1 / d
        store(a, table, A, i)
        store(where_positive(absolute(r) - largest, largest, r), table, R, i)
        store(where_positive(absolute(r) - largest, 0, r), table, SLOPE_R, i)
        pair_counts = load(table, SCALE, i) if causal else zeros(table) + (count - 1)
        store(where_positive(pair_counts, 0.5 / pair_counts, 0), table, SCALE, i)
        for row in range(GATE, DC + 1):
            store(zeros(table), table, row, i)
    add_exclusive_sums(table, GATE, C, count, True, not causal)
    return count


@routine
def mask_nonfinite_values(x: Array, table: Array, start: int, stop: int) -> None:
    """Move NaN and infinity from `x` to c, which a causal sum propagates to later tokens only."""
    for i in range(stop - start):
        zero_or_nan = zeros(x)
        for k in range(0, x.shape[1], get_lane_count(x)):
            zero_or_nan += load(x, i, k) * 0
        if sum_lanes(zero_or_nan) != 0:
            table[C, start + i] = table[GATE, start + i] = np.nan
            for k in range(0, x.shape[1], get_lane_count(x)):
                store(zeros(x), x, i, k)


@routine
def scale_gradient(g: Array, x: Array, table: Array, start: int, stop: int) -> None:
    """Backpropagate `g` through the mean, in place, and compute the gate's gradient."""
    for i in range(stop - start):
        dot, scale = zeros(g), table[SCALE, start + i]
        for k in range(0, g.shape[1], get_lane_count(g)):
            scaled = load(g, i, k) * scale
            store(scaled, g, i, k)
            dot += scaled * load(x, i, k)
        table[DGATE, start + i] = sum_lanes(dot)


@routine
def add_gated_values(
    sums: Array, values: Array, table: Array, start: int, stop: int, average: bool
) -> None:
    """Add `gate * values` to the `sums` of tokens `start:stop`, and scale them if `average`."""
    for i in range(stop - start):
        gate = table[GATE, start + i]
        scale = zeros(table) + table[SCALE, start + i] if average else zeros(table) + 1
        for k in range(0, sums.shape[1], get_lane_count(table)):
            store((load(sums, i, k) + gate * load(values, i, k)) * scale, sums, i, k)


@routine
def write_gradients(
    out: Array, table: Array, b: int, h: int, indices: Array, token_count: int, causal: bool
) -> None:
    """Write one head's gradients of a, d, w and c to `out`."""
    add_exclusive_sums(table, DC, DGATE, token_count, not causal, True)
    for i in range(token_count):
        token, r = indices[i], table[SLOPE_R, i]
        out[b, token, 0, h], out[b, token, 1, h] = table[DA, i], -(table[DR, i] * r) * r
        out[b, token, 2, h], out[b, token, 3, h] = table[DW, i], table[DC, i]
