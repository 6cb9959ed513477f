"""One head of one sequence in a kernel's working memory.

Its real tokens are numbered from 0 in the order that the head visits them, so padding, packing and
a grid's columns cost nothing, and no other routine sees them.
"""

from typing import Any, NamedTuple

import numpy as np

from lookthem.ops.cpu.arguments import Float4, Index1, Mask2, Packed4
from lookthem.ops.cpu.matrices import Array, allocate_matrix, pad_size
from lookthem.ops.cpu.simd import (
    allocating_routine,
    get_lane_count,
    load,
    routine,
    store,
    sum_lanes,
    zeros,
)
from lookthem.ops.log_ratio.reference import DENOMINATOR_OFFSET, SCORE_LIMIT, STEP_LIMIT

CHUNK_SIZE = 64


class Inputs(NamedTuple):
    """The operator's arguments."""

    x: Packed4
    coefficients: Float4
    mask: Mask2
    cu_seqlens: Index1
    causal: bool
    grid_width: int


class Sequence(NamedTuple):
    """An array for each scalar of a token."""

    token_indices: Array
    key: Array  # these three are float64
    query: Array
    position: Array
    weight: Array
    denominator: Array
    correction: Array  # the gradient of the denominator
    dkey: Array
    dquery: Array
    dweight: Array


@allocating_routine
def allocate_sequence(coefficients: Array) -> Sequence:
    length = coefficients.shape[1]
    # The extra column stops rows from sharing cache sets.
    coordinates, table = np.empty((3, length + 8)), allocate_matrix(6, length + 1, coefficients)
    return Sequence(
        np.empty(length, np.intp),
        coordinates[0], coordinates[1], coordinates[2],
        table[0], table[1], table[2], table[3], table[4], table[5],
    )  # fmt: skip


@routine
def load_sequence(
    sequence: Sequence, inputs: Any, task: int, position: float
) -> tuple[int, int, int]:
    """Fill `sequence`, starting at `position`. Returns its row, its head and its token count.

    A token with a scalar that is not finite gets a NaN weight and denominator, which reach only its
    own output and those that attend to it.
    """
    coefficients, mask, cu_seqlens = inputs.coefficients, inputs.mask, inputs.cu_seqlens
    _, length, _, head_count = coefficients.shape
    row_and_head, index = divmod(task, max(1, len(cu_seqlens) - 1))
    b, h = divmod(row_and_head, head_count)
    start, stop, stride = 0, length, 1
    if len(cu_seqlens) > 1:
        start, stop = max(cu_seqlens[index], 0), min(cu_seqlens[index + 1], length)
    elif inputs.grid_width > 0 and h >= (head_count + 1) // 2:
        stride = min(inputs.grid_width, length)
    count = 0
    for column in range(stride):
        for token in range(start + column, stop, stride):
            if len(mask) > 0 and not mask[b, token]:
                continue
            log_a, log_d = coefficients[b, token, 0, h], coefficients[b, token, 1, h]
            weight, step = coefficients[b, token, 2, h], coefficients[b, token, 3, h]
            denominator = DENOMINATOR_OFFSET
            if log_a != log_a or log_d != log_d or step != step or not weight < np.inf:
                log_a = log_d = step = 0.0
                weight = denominator = np.nan
            position += min(max(step, 0.0), STEP_LIMIT)
            sequence.token_indices[count], sequence.position[count] = token, position
            sequence.key[count] = position + min(max(log_a, -SCORE_LIMIT), SCORE_LIMIT)
            sequence.query[count] = position + min(max(log_d, -SCORE_LIMIT), SCORE_LIMIT)
            sequence.weight[count] = 0.0 if weight < 0 else weight
            sequence.denominator[count] = denominator
            count += 1
    return b, h, count


@routine
def mask_nonfinite_values(x: Array, sequence: Sequence, start: int, stop: int) -> None:
    """Move NaN and infinity from x to the weight, where no earlier output meets them."""
    nan_if_nonfinite = zeros(x)
    for i in range(stop - start):
        for k in range(0, x.shape[1], get_lane_count(x)):
            nan_if_nonfinite += load(x, i, k) * 0
    for i in range(stop - start if sum_lanes(nan_if_nonfinite) != 0 else 0):
        for k in range(0, x.shape[1], get_lane_count(x)):
            if sum_lanes(load(x, i, k) * 0) != 0:
                sequence.weight[start + i] = sequence.denominator[start + i] = np.nan
                store(zeros(x), x, i, k)


@routine
def clear_gradients(sequence: Sequence, count: int) -> None:
    for i in range(pad_size(count)):
        sequence.correction[i] = sequence.dkey[i] = sequence.dquery[i] = sequence.dweight[i] = 0


@routine
def write_gradients(
    out: Array, sequence: Sequence, coefficients: Array, b: int, h: int, count: int
) -> None:
    """A step moves its own token and all later ones. A clamped scalar has no gradient."""
    dstep = 0.0
    for i in range(count - 1, -1, -1):
        token, dkey, dquery = sequence.token_indices[i], sequence.dkey[i], sequence.dquery[i]
        dstep += np.float64(dkey) + dquery
        log_a, log_d = coefficients[b, token, 0, h], coefficients[b, token, 1, h]
        weight, step = coefficients[b, token, 2, h], coefficients[b, token, 3, h]
        out[b, token, 0, h] = 0 if abs(log_a) > SCORE_LIMIT else dkey
        out[b, token, 1, h] = 0 if abs(log_d) > SCORE_LIMIT else dquery
        out[b, token, 2, h] = 0 if weight < 0 else sequence.dweight[i]
        out[b, token, 3, h] = 0 if i == 0 or step < 0 or step > STEP_LIMIT else dstep
