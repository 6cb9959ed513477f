"""The ReLU MLP that all tokens share, fused. A task is a range of tokens.

BLAS is slow on matrices this narrow, and the hidden layer need never leave the cache.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from lookthem.ops.cpu import runtime
from lookthem.ops.cpu.arguments import ZERO, Float1, Float2, Float3, Packed4, view_rows
from lookthem.ops.cpu.matrices import (
    Array,
    allocate_matrix,
    multiply_matrices,
    pad_size,
    read_rows,
    transpose_matrix,
    write_rows,
)
from lookthem.ops.cpu.simd import (
    add_to,
    allocating_routine,
    get_lane_count,
    load,
    routine,
    store,
    where_positive,
    zeros,
)
from lookthem.ops.precision import get_compute_dtype

BLOCK_SIZE = 64  # tokens at a time
MAX_TASKS = 64  # each sums its own weight gradients, so that they don't depend on the thread count


class Mlp(NamedTuple):
    w1: Float2
    b1: Float1
    w2: Float2
    b2: Float1


class TaskGradients(NamedTuple):
    """An `Mlp` of gradients for each task."""

    w1: Float3
    b1: Float2
    w2: Float3
    b2: Float2


class ForwardArguments(NamedTuple):
    x: Packed4  # [1, T, 1, dim], as `read_rows` takes it
    mlp: Mlp
    y: Float2
    task_count: int


class BackwardArguments(NamedTuple):
    x: Packed4
    mlp: Mlp
    grad: Float2
    dx: Packed4
    dmlp: TaskGradients


def _prepare_inputs(x: Tensor, weights: Sequence[Tensor]) -> tuple[Tensor, Mlp, int, int]:
    """Return `x` and `weights` as the kernels take them, the task count, and each task's work."""
    dtype, (token_count, dim) = get_compute_dtype(x), x.shape
    mlp = Mlp(*[weight if weight.dtype == dtype else weight.to(dtype) for weight in weights])
    (out_dim, hidden_dim), shapes = mlp.w2.shape, [weight.shape for weight in mlp]
    if shapes != [(hidden_dim, dim), (hidden_dim,), (out_dim, hidden_dim), (out_dim,)]:
        raise ValueError(f"parameters of shapes {shapes} do not fit x of shape {x.shape}")
    task_count = min(MAX_TASKS, -(-token_count // (8 * BLOCK_SIZE)))
    task_work = token_count // task_count * (dim + out_dim) * hidden_dim
    return runtime.to_packable(x).view(1, token_count, 1, dim), mlp, task_count, task_work


def forward(x: Tensor, *weights: Tensor) -> Tensor:
    tokens, mlp, task_count, task_work = _prepare_inputs(x, weights)
    y = mlp.w2.new_empty(x.shape[0], mlp.w2.shape[0])
    arguments = ForwardArguments(tokens, mlp, y, task_count)
    runtime.launch_kernel(_forward_kernel, arguments, mlp.w1.dtype, task_count, task_work)
    return y


def backward(grad: Tensor, x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
    tokens, mlp, task_count, task_work = _prepare_inputs(x, weights)
    dmlp = TaskGradients(*(weight.new_empty(task_count, *weight.shape) for weight in mlp))
    arguments = BackwardArguments(tokens, mlp, grad, runtime.allocate_like(tokens), dmlp)
    runtime.launch_kernel(_backward_kernel, arguments, mlp.w1.dtype, task_count, task_work)
    return arguments.dx.view(x.shape), *(task_sums.sum(0) for task_sums in dmlp)


@allocating_routine
def _copy_padded(weights: Array) -> Array:
    rows, columns = weights.size // weights.shape[-1], weights.shape[-1]
    out = allocate_matrix(pad_size(rows), columns, weights)
    read_rows(out, view_rows(weights, 1, columns), ZERO, ZERO, np.arange(rows), ZERO, rows)
    return out


@allocating_routine
def _copy_transposed(weights: Array) -> Array:
    rows, columns = weights.shape
    out = allocate_matrix(columns, rows, weights)
    transpose_matrix(out, weights, rows, columns)
    return out


@routine
def _apply_linear(out: Array, x: Array, rows: int, weights: Array, bias: Array, relu: bool) -> None:
    multiply_matrices(out, x, weights, rows, len(weights), out.shape[1], False)
    for i in range(rows):
        for k in range(0, out.shape[1], get_lane_count(out)):
            value = load(out, i, k) + load(bias, 0, k)
            store(where_positive(0 - value, 0, value) if relu else value, out, i, k)


@routine
def _backpropagate_linear(
    dx: Array, dweights: Array, dbias: Array, g: Array, x: Array, rows: int, weights: Array
) -> None:
    multiply_matrices(dx, g, weights, rows, len(weights), dx.shape[1], False)
    multiply_matrices(dweights, g.T, x, len(weights), rows, x.shape[1], True)
    for k in range(0, g.shape[1], get_lane_count(g)):
        column_sum = zeros(g)
        for i in range(rows):
            column_sum += load(g, i, k)
        add_to(column_sum, dbias, 0, k)


def _forward_kernel(begin: int, end: int, job: runtime.Job) -> None:
    (tokens, mlp, outputs, task_count), is_finished = job[0]
    (token_count, out_dim), (hidden_dim, dim) = outputs.shape, mlp.w1.shape
    w1, b1 = _copy_transposed(_copy_padded(mlp.w1)), _copy_padded(mlp.b1)
    w2, b2 = _copy_transposed(_copy_padded(mlp.w2)), _copy_padded(mlp.b2)
    x, hidden = allocate_matrix(BLOCK_SIZE, dim, w1), allocate_matrix(BLOCK_SIZE, hidden_dim, w1)
    y, indices = allocate_matrix(BLOCK_SIZE, out_dim, w1), np.arange(BLOCK_SIZE)
    for task in range(begin, end):
        stop = token_count * (task + 1) // task_count
        for start in range(token_count * task // task_count, stop, BLOCK_SIZE):
            rows, token_indices = min(BLOCK_SIZE, stop - start), indices + start
            read_rows(x, tokens, ZERO, ZERO, token_indices, ZERO, rows)
            _apply_linear(hidden, x, rows, w1, b1, True)
            _apply_linear(y, hidden, rows, w2, b2, False)
            write_rows(view_rows(outputs, 1, out_dim), y, ZERO, ZERO, token_indices, ZERO, rows)
        is_finished[task] = True


def _backward_kernel(begin: int, end: int, job: runtime.Job) -> None:
    (tokens, mlp, grad, dtokens, dmlp), is_finished = job[0]
    (token_count, out_dim), (task_count, hidden_dim, dim) = grad.shape, dmlp.w1.shape
    w1, b1, w2 = _copy_padded(mlp.w1), _copy_padded(mlp.b1), _copy_padded(mlp.w2)
    w1_transposed, indices = _copy_transposed(w1), np.arange(max(BLOCK_SIZE, hidden_dim, out_dim))
    x, hidden = allocate_matrix(BLOCK_SIZE, dim, w1), allocate_matrix(BLOCK_SIZE, hidden_dim, w1)
    dx, dhidden = allocate_matrix(BLOCK_SIZE, dim, w1), allocate_matrix(BLOCK_SIZE, hidden_dim, w1)
    g = allocate_matrix(BLOCK_SIZE, out_dim, w1)
    for task in range(begin, end):
        dw1, db1 = allocate_matrix(len(w1), dim, w1), allocate_matrix(1, hidden_dim, w1)
        dw2, db2 = allocate_matrix(len(w2), hidden_dim, w1), allocate_matrix(1, out_dim, w1)
        stop = token_count * (task + 1) // task_count
        for start in range(token_count * task // task_count, stop, BLOCK_SIZE):
            rows, token_indices = min(BLOCK_SIZE, stop - start), indices + start
            read_rows(x, tokens, ZERO, ZERO, token_indices, ZERO, rows)
            read_rows(g, view_rows(grad, 1, out_dim), ZERO, ZERO, token_indices, ZERO, rows)
            _apply_linear(hidden, x, rows, w1_transposed, b1, True)
            _backpropagate_linear(dhidden, dw2, db2, g, hidden, rows, w2)
            for i in range(rows):
                for k in range(0, hidden_dim, get_lane_count(x)):
                    store(where_positive(load(hidden, i, k), load(dhidden, i, k), 0), dhidden, i, k)
            _backpropagate_linear(dx, dw1, db1, dhidden, x, rows, w1)
            write_rows(dtokens, dx, ZERO, ZERO, token_indices, ZERO, rows)
        for out, sums in (
            (view_rows(dmlp.w1, task_count, dim), dw1),
            (view_rows(dmlp.b1, task_count, hidden_dim), db1),
            (view_rows(dmlp.w2, task_count, hidden_dim), dw2),
            (view_rows(dmlp.b2, task_count, out_dim), db2),
        ):
            write_rows(out, sums, task, ZERO, indices, ZERO, out[0].shape[1])
        is_finished[task] = True
