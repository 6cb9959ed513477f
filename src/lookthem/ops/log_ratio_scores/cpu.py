"""PyTorch's matrix products around one kernel for the activations. A task is a run of tokens."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lookthem.ops.cpu.arguments import Float1, Float4
from lookthem.ops.cpu.elementary import compute_exp, compute_log1p, compute_tanh_and_slope
from lookthem.ops.cpu.matrices import Array, allocate_matrix
from lookthem.ops.cpu.runtime import Job, launch_kernel
from lookthem.ops.cpu.simd import (
    absolute,
    get_lane_count,
    inlined_routine,
    load,
    maximum,
    store,
    where_positive,
    zeros,
)
from lookthem.ops.log_ratio.reference import SCORE_LIMIT
from lookthem.ops.log_ratio_scores.reference import POSITIONS, SCORE_GAIN, STEP_OFFSET, Position
from lookthem.ops.precision import compute_linear, disable_autocast

_TOKENS_PER_TASK = 32
_SEQUENCE, _GRID = POSITIONS.index("sequence"), POSITIONS.index("grid")


class _Arguments(NamedTuple):
    scores: Float4
    log_rate: Float1
    shift: Float1
    position: int
    grad: Float4  # empty in the forward pass
    out: Float4  # the coefficients, or the gradient of the scores


@inlined_routine
def _compute_softplus_and_slope(value: Any) -> Any:
    exp = compute_exp(0 - absolute(value))
    return maximum(value, 0) + compute_log1p(exp), where_positive(value, 1, exp) / (1 + exp)


@inlined_routine
def activate_scores(table: Array, i: int, log_rate: Any, shift: Any, position: int) -> Any:
    """The four coefficients of the columns of `table` from `i`, and the activations' slopes."""
    key, rate = load(table, 0, i) * SCORE_GAIN, compute_exp(log_rate)
    log_a, key_slope = compute_tanh_and_slope(key * (1 / SCORE_LIMIT))
    log_d, query_slope = compute_tanh_and_slope(
        (key + load(table, 1, i) + shift) * (1 / SCORE_LIMIT)
    )
    weight, weight_slope = _compute_softplus_and_slope(load(table, 2, i))
    step, step_slope = zeros(table) + (1 if position == _GRID else 0), zeros(table)
    if position == _SEQUENCE:
        step, step_slope = _compute_softplus_and_slope(load(table, 3, i) + STEP_OFFSET)
    coefficients = log_a * SCORE_LIMIT, log_d * SCORE_LIMIT, weight, step * rate
    return coefficients, (key_slope, query_slope, weight_slope, step_slope * rate)


def activation_kernel(begin: int, end: int, job: Job) -> None:
    (scores, log_rate, shift, position, grad, out), is_finished = job[0]
    batch, length, _, heads = scores.shape
    token_count, is_backward = batch * length, len(grad) > 0
    width = min(_TOKENS_PER_TASK, token_count) * heads
    # A table has a row for each of the four scores, and a column for each head of each token.
    table, grads = allocate_matrix(4, width, scores), allocate_matrix(4, width, scores)
    constants, offsets = allocate_matrix(2, width, scores), np.empty(width, np.uintp)
    for i in range(width):
        constants[0, i], constants[1, i] = log_rate[i % heads], shift[i % heads]
        offsets[i] = i // heads * 4 * heads + i % heads
    for task in range(begin, end):
        count = min(width, (token_count - task * _TOKENS_PER_TASK) * heads)
        for row in range(4):
            start = task * 4 * width + row * heads
            source, grad_source = scores.reshape(-1)[start:], grad.reshape(grad.size)[start:]
            for i in range(count):
                table[row, i] = source[offsets[i]]
            for i in range(count if is_backward else 0):
                grads[row, i] = grad_source[offsets[i]]
        for i in range(0, count, get_lane_count(table)):
            log_rates, shifts = load(constants, 0, i), load(constants, 1, i)
            values, slopes = activate_scores(table, i, log_rates, shifts, position)
            if is_backward:
                dquery = load(grads, 1, i) * slopes[1]
                dkey = (load(grads, 0, i) * slopes[0] + dquery) * SCORE_GAIN
                values = dkey, dquery, load(grads, 2, i) * slopes[2], load(grads, 3, i) * slopes[3]
            for row in range(4):
                store(values[row], table, row, i)
        for row in range(4):
            target = out.reshape(-1)[task * 4 * width + row * heads :]
            for i in range(count):
                target[offsets[i]] = table[row, i]
        is_finished[task] = True


def _run_activations(
    scores: Tensor, log_rate: Tensor, shift: Tensor, position: Position, grad: Tensor | None
) -> Tensor:
    (batch, length, _, heads), dtype = scores.shape, scores.dtype
    if log_rate.shape != shift.shape:
        raise ValueError(
            f"log_rate must have shape {list(shift.shape)}, got {list(log_rate.shape)}"
        )
    out = torch.empty_like(scores)
    constants = log_rate.to(dtype), shift.to(dtype), POSITIONS.index(position)
    task_count, task_work = -(-batch * length // _TOKENS_PER_TASK), _TOKENS_PER_TASK * heads * 512
    launch_kernel(
        activation_kernel, _Arguments(scores, *constants, grad, out), dtype, task_count, task_work
    )
    return out


def forward(
    x: Tensor, weight: Tensor, bias: Tensor, log_rate: Tensor, shift: Tensor, position: Position
) -> tuple[Tensor, Tensor]:
    scores = compute_linear(x, weight, bias).view(*x.shape[:2], 4, len(shift))
    return _run_activations(scores, log_rate, shift, position, None), scores


def backward(
    grad: Tensor,
    coefficients: Tensor,
    scores: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    log_rate: Tensor,
    shift: Tensor,
    position: Position,
) -> tuple[Tensor, ...]:
    dscores = _run_activations(scores, log_rate, shift, position, grad).view(-1, len(weight))
    with disable_autocast(x):
        dx = dscores.view(*x.shape[:2], -1) @ weight.to(scores.dtype)
        dweight = dscores.T @ x.flatten(0, 1).to(scores.dtype)
    dbias, dlog_rate = dscores.sum(0), (grad * coefficients).view(dscores.shape).sum(0)
    heads = len(shift)
    return (
        dx,
        dweight,
        dbias,
        dlog_rate[3 * heads :],
        dbias[heads : 2 * heads].clone(),
    )
