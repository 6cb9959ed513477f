"""The pairs inside a chunk, computed directly.

K and K' are functions of s = exp(-|key - query|), the smaller of a ratio and its inverse. Each
token's exponential is split into a mantissa and a power of two, so a pair needs no exponential, and
no step can overflow it. Tiles are [key, query].
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba.core import cgutils

from lookthem.ops.cpu.elementary import (
    compute_exp,
    emit_polynomial,
    emit_power_of_two,
    emit_tanh_and_slope,
    returns_pair,
)
from lookthem.ops.cpu.matrices import (
    PADDING,
    Array,
    allocate_matrix,
    multiply_matrices,
    pad_size,
    transpose_matrix,
)
from lookthem.ops.cpu.simd import (
    Emitter,
    absolute,
    add_to,
    allocating_routine,
    get_lane_count,
    get_lane_indices,
    inlined_routine,
    load,
    maximum,
    minimum,
    routine,
    store,
    sum_lanes,
    where_positive,
    zeros,
)
from lookthem.ops.log_ratio.cpu.prefetch import PrefetchQueue, prefetch_row
from lookthem.ops.log_ratio.cpu.sequences import CHUNK_SIZE, Sequence

# Rational minimax fits on (0, 1], as numerator and denominator: of K / s, within 8e-7, and of
# |K'| / (s - s³), within 2e-5 of its value.
_SIMILARITY_FIT = (
    (0.99999946, -4.605814, 20.07978, -12.789716, 46.198135, 77.78021, -19.157223),
    (1.0, -4.6060743, 20.43322, -14.905952, 60.63837, 24.255024, 120.57777),
)
_SLOPE_FIT = (
    (0.99998206, -5.4238586, 18.11746, -8.799472, 19.017618, -6.043677),
    (1.0, -5.4228444, 17.980045, -5.476813, -10.976445, 84.21422),
)
_MAX_EXPONENT = 62  # of two. Smaller similarities would make slow, subnormal products.
_EXPONENT, _MANTISSA, _INVERSE = (np.intp(row) for row in range(3))


class PairWorkspace(NamedTuple):
    key_factors: Array  # [3, chunk]: exp(key) as a power of two and a mantissa, and its inverse
    query_factors: Array
    similarities: Array
    products: Array
    transposed_grad: Array
    prefetch_queue: PrefetchQueue


@allocating_routine
def allocate_pair_workspace(
    features: int, like: Array, is_backward: bool, prefetch_queue: PrefetchQueue
) -> PairWorkspace:
    return PairWorkspace(
        allocate_matrix(3, CHUNK_SIZE, like),
        allocate_matrix(3, CHUNK_SIZE, like),
        allocate_matrix(CHUNK_SIZE, CHUNK_SIZE, like),
        allocate_matrix(CHUNK_SIZE * is_backward, CHUNK_SIZE, like),
        allocate_matrix(pad_size(features) * is_backward, CHUNK_SIZE, like),
        prefetch_queue,
    )


@returns_pair
def _evaluate_similarity(emit: Emitter, argument_types: Any, *values: Any) -> Any:
    """K(z) and K'(z), where exp(z) = 2^exponent * mantissa, and inverse = 1 / mantissa."""
    (exponent, mantissa, inverse), compute, builder = values, emit.compute, emit.builder
    ratio = compute("fmul", emit_power_of_two(emit, exponent), mantissa)
    inverse = compute("fmul", emit_power_of_two(emit, builder.fneg(exponent)), inverse)
    if emit.kind.dtype.bitwidth == 32:
        s = builder.select(builder.fcmp_ordered("<", ratio, inverse), ratio, inverse)
        similarity, slope = (
            compute(
                "fmul",
                emit_polynomial(emit, numerator, s),
                compute("fdiv", s, emit_polynomial(emit, denominator, s)),
            )
            for numerator, denominator in (_SIMILARITY_FIT, _SLOPE_FIT)
        )
        slope = compute("fmul", slope, compute("fmul", compute("fsub", inverse, ratio), s))
    else:
        (tanh, slope), (inverse_tanh, inverse_slope) = (
            emit_tanh_and_slope(emit, value) for value in (ratio, inverse)
        )
        is_negative = builder.fcmp_ordered("<", ratio, inverse)
        small, large = (
            builder.select(is_negative, *pair)
            for pair in ((tanh, inverse_tanh), (inverse_tanh, tanh))
        )
        similarity = compute("fadd", small, compute("fsub", large, 1.0))
        slope = compute(
            "fsub", compute("fmul", ratio, slope), compute("fmul", inverse, inverse_slope)
        )
    return cgutils.pack_array(builder, [similarity, slope])


@routine
def _factor_exponentials(factors: Array, values: Array, origin: float, count: int) -> None:
    for i in range(count):
        power = (values[i] - origin) * (1 / math.log(2))
        exponent = np.rint(power)
        factors[_EXPONENT, i], factors[_MANTISSA, i] = exponent, (power - exponent) * math.log(2)
    for i in range(count, pad_size(count)):
        factors[_EXPONENT, i] = factors[_MANTISSA, i] = 0
    for i in range(0, pad_size(count), get_lane_count(factors)):
        mantissa = compute_exp(load(factors, _MANTISSA, i))
        store(mantissa, factors, _MANTISSA, i)
        store(1 / mantissa, factors, _INVERSE, i)


@routine
def _factor_chunk(work: PairWorkspace, sequence: Sequence, start: int, count: int) -> None:
    origin = sequence.position[start]
    _factor_exponentials(work.key_factors, sequence.key[start:], origin, count)
    _factor_exponentials(work.query_factors, sequence.query[start:], origin, count)


@inlined_routine
def _compute_pairs(keys: Array, queries: Array, j: int, i: int) -> Any:
    """K and K' of key j with the queries from i."""
    exponent = keys[_EXPONENT, j] - load(queries, _EXPONENT, i)
    return _evaluate_similarity(
        minimum(maximum(exponent, -_MAX_EXPONENT), _MAX_EXPONENT),
        keys[_MANTISSA, j] * load(queries, _INVERSE, i),
        keys[_INVERSE, j] * load(queries, _MANTISSA, i),
    )


@inlined_routine
def _mask_pairs(values: Any, j: int, i: int, causal: bool) -> Any:
    """Zero the queries from i that do not attend to key j."""
    if i > j or (i + get_lane_count(values) <= j and not causal):
        return values
    distance = get_lane_indices(values) + (i - j)
    return where_positive(distance if causal else absolute(distance), values, 0)


@routine
def mix_pairs(
    y: Array, x: Array, sequence: Sequence, start: int, count: int, causal: bool, accumulate: bool,
    work: PairWorkspace,
) -> None:  # fmt: skip
    """Set `y`, or add to it, and add to the denominators."""
    _factor_chunk(work, sequence, start, count)
    keys, queries, scores = work.key_factors, work.query_factors, work.similarities
    denominator = sequence.denominator
    for j in range(count):
        prefetch_row(work.prefetch_queue, j)
        weight = sequence.weight[start + j]
        for i in range(j - j % PADDING if causal else 0, count, get_lane_count(x)):
            score = _mask_pairs(_compute_pairs(keys, queries, j, i)[0] * weight, j, i, causal)
            store(score, scores, j, i)
            add_to(score, denominator, start + i)
    for i in range(0, count, PADDING):
        rows, depth = min(PADDING, count - i), min(i + PADDING, count) if causal else count
        multiply_matrices(y[i:], scores[:, i:].T, x, rows, depth, x.shape[1], accumulate)


@routine
def mix_pairs_backward(
    dvalues: Array, grad: Array, x: Array, sequence: Sequence, start: int, count: int, causal: bool,
    accumulate: bool, work: PairWorkspace,
) -> None:  # fmt: skip
    """Set the gradient of weight * x, or add to it, and add to the scalars' gradients.

    `grad` is that of the numerators. The weight's gradient gets only the denominators' share.
    """
    _factor_chunk(work, sequence, start, count)
    keys, queries, similarities, products, transposed_grad, prefetch_queue = work
    features, corrections, dquery = x.shape[1], sequence.correction, sequence.dquery
    transpose_matrix(transposed_grad, grad, count, features)
    for block in range(0, count, PADDING):
        first, rows = block if causal else 0, min(PADDING, count - block)
        multiply_matrices(
            products, x[block:], transposed_grad[:, first:], rows, features, count - first, False
        )
        for j in range(block, block + rows):
            prefetch_row(prefetch_queue, j)
            weight, dkey, dweight = sequence.weight[start + j], zeros(x), zeros(x)
            for i in range(first, count, get_lane_count(x)):
                similarity, slope = _compute_pairs(keys, queries, j, i)
                correction = load(corrections, start + i)
                dz = (load(products, j - block, i - first) + correction) * weight * slope
                dz, similarity = (
                    _mask_pairs(dz, j, i, causal),
                    _mask_pairs(similarity, j, i, causal),
                )
                store(similarity, similarities, j - block, i - first)
                store(load(dquery, start + i) - dz, dquery, start + i)
                dkey += dz
                dweight += similarity * correction
            sequence.dkey[start + j] += sum_lanes(dkey)
            sequence.dweight[start + j] += sum_lanes(dweight)
        multiply_matrices(
            dvalues[block:], similarities, grad[first:], rows, count - first, features, accumulate
        )
