"""Every position's two ReLU MLPs, fused. A task is one position, across the batch.

The hidden layer never leaves the cache: the backward pass recomputes it.
"""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from lookthem.ops.cpu import runtime
from lookthem.ops.cpu.arguments import ZERO, Float2, Float3, Float4, Packed4, view_rows
from lookthem.ops.cpu.matrices import (
    PADDING,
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
    sum_lanes,
    where_positive,
    zeros,
)

BLOCK_SIZE = 64  # samples at a time


class Mlps(NamedTuple):
    w1: Float3  # [N, dim, hidden_dim]
    b1: Float2
    w2: Float3
    b2: Float2


class Inputs(NamedTuple):
    x: Packed4  # [1, B, N, dim], as `read_rows` takes it
    a: Mlps
    d: Mlps
    w: Float3
    c: Float2


class ForwardArguments(NamedTuple):
    inputs: Inputs
    coefficients: Float4


class BackwardArguments(NamedTuple):
    inputs: Inputs
    grad: Float4
    gradients: Inputs


def _group_inputs(x: Tensor, *weights: Tensor) -> Inputs:
    return Inputs(x.unsqueeze(0), Mlps(*weights[:4]), Mlps(*weights[4:8]), *weights[8:])


def _launch_kernel(kernel: Any, arguments: ForwardArguments | BackwardArguments) -> None:
    x, a, d, w, c = arguments.inputs
    (_, batch_size, length, dim), hidden_dim = x.shape, a.w1.shape[-1]
    shapes = [weight.shape for weight in (*a, *d, w, c)]
    expected = [(dim, hidden_dim), (hidden_dim,), (hidden_dim, 1), (1,)] * 2 + [(1, 1), (1,)]
    if shapes != [(length, *shape) for shape in expected]:
        raise ValueError(f"parameters of shapes {shapes} do not fit x of shape {x.shape[1:]}")
    task_work = 2 * batch_size * (dim + 16) * (hidden_dim + 16)
    runtime.launch_kernel(kernel, arguments, x.dtype, length, task_work)


def forward(x: Tensor, *weights: Tensor) -> Tensor:
    coefficients = x.new_empty(*x.shape[:2], 4, 1)
    _launch_kernel(_forward_kernel, ForwardArguments(_group_inputs(x, *weights), coefficients))
    return coefficients


def backward(grad: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    gradients = tuple(map(runtime.allocate_like, inputs))
    arguments = BackwardArguments(_group_inputs(*inputs), grad, _group_inputs(*gradients))
    _launch_kernel(_backward_kernel, arguments)
    return gradients


@allocating_routine
def _stage_mlps(mlps: Mlps) -> Any:
    """Return padded buffers for one position's w1, b1 and w2, and views of all positions'."""
    length, dim, width = mlps.w1.shape
    w1, rows = allocate_matrix(pad_size(dim), width, mlps.b1), np.intp(PADDING)
    buffers = w1, allocate_matrix(rows, width, w1), allocate_matrix(rows, width, w1)
    w1_view, w2_view = view_rows(mlps.w1, length, width), view_rows(mlps.w2, length, width)
    return buffers, (w1_view, view_rows(mlps.b1, length, width), w2_view)


@routine
def _read_position(buffers: Any, views: Any, token: int, indices: Array) -> None:
    for i, view in enumerate(views):
        read_rows(buffers[i], view, token, ZERO, indices, ZERO, view[0].shape[1])


@routine
def _write_position(buffers: Any, views: Any, token: int, indices: Array) -> None:
    for i, view in enumerate(views):
        write_rows(view, buffers[i], token, ZERO, indices, ZERO, view[0].shape[1])


def _forward_kernel(begin: int, end: int, job: runtime.Job) -> None:
    (inputs, out), is_finished = job[0]
    batch_size, (_, dim, width), like = len(out), inputs.a.w1.shape, inputs.c
    x, hidden = allocate_matrix(BLOCK_SIZE, dim, like), allocate_matrix(BLOCK_SIZE, width, like)
    mlps, indices = (_stage_mlps(inputs.a), _stage_mlps(inputs.d)), np.arange(max(batch_size, dim))
    for token in range(begin, end):
        for buffers, views in mlps:
            _read_position(buffers, views, token, indices)
        for start in range(0, batch_size, BLOCK_SIZE):
            rows = min(BLOCK_SIZE, batch_size - start)
            read_rows(x, inputs.x, ZERO, token, indices, start, start + rows)
            for column, b2 in enumerate((inputs.a.b2[token, 0], inputs.d.b2[token, 0])):
                (w1, b1, w2), _ = mlps[column]
                multiply_matrices(hidden, x, w1, rows, dim, width, False)
                for i in range(rows):
                    result = zeros(x)
                    for k in range(0, width, get_lane_count(x)):
                        h = load(hidden, i, k) + load(b1, 0, k)
                        result += where_positive(0 - h, 0, h) * load(w2, 0, k)
                    out[start + i, token, column, 0] = sum_lanes(result) + b2
        for b in range(batch_size):
            out[b, token, 2, 0], out[b, token, 3, 0] = inputs.w[token, 0, 0], inputs.c[token, 0]
        is_finished[token] = True


def _backward_kernel(begin: int, end: int, job: runtime.Job) -> None:
    (inputs, grad, gradients), is_finished = job[0]
    batch_size, (_, dim, width), like = len(grad), inputs.a.w1.shape, inputs.c
    x, dx = allocate_matrix(BLOCK_SIZE, dim, like), allocate_matrix(BLOCK_SIZE, dim, like)
    hidden, indices = allocate_matrix(BLOCK_SIZE, width, like), np.arange(max(batch_size, dim))
    mlps = _stage_mlps(inputs.a), _stage_mlps(inputs.d)
    dmlps = _stage_mlps(gradients.a), _stage_mlps(gradients.d)
    # No comprehension here: with one, Numba removes the stores through tuples as dead code.
    rows = pad_size(width)
    w1_transposed = allocate_matrix(rows, dim, like), allocate_matrix(rows, dim, like)
    for token in range(begin, end):
        for column in range(2):
            buffers, views = mlps[column]
            _read_position(buffers, views, token, indices)
            transpose_matrix(w1_transposed[column], buffers[0], dim, width)
            (_, db1, dw2), _ = dmlps[column]
            for k in range(width):
                db1[0, k] = dw2[0, k] = 0
        for start in range(0, batch_size, BLOCK_SIZE):
            rows = min(BLOCK_SIZE, batch_size - start)
            read_rows(x, inputs.x, ZERO, token, indices, start, start + rows)
            for column in range(2):
                ((w1, b1, w2), _), ((dw1, db1, dw2), _) = mlps[column], dmlps[column]
                multiply_matrices(hidden, x, w1, rows, dim, width, False)
                for k in range(0, width, get_lane_count(x)):
                    bias_sum = weight_sum = zeros(x)
                    for i in range(rows):
                        h = load(hidden, i, k) + load(b1, 0, k)
                        g = grad[start + i, token, column, 0]
                        dh = where_positive(h, g * load(w2, 0, k), 0)
                        store(dh, hidden, i, k)
                        bias_sum += dh
                        weight_sum += where_positive(0 - h, 0, h) * g
                    add_to(bias_sum, db1, 0, k)
                    add_to(weight_sum, dw2, 0, k)
                multiply_matrices(dw1, x.T, hidden, dim, rows, width, start > 0)
                multiply_matrices(dx, hidden, w1_transposed[column], rows, width, dim, column > 0)
            write_rows(gradients.x, dx, ZERO, token, indices, start, start + rows)
        for column in range(2):
            buffers, views = dmlps[column]
            _write_position(buffers, views, token, indices)
        da = dd = dw = dc = 0.0
        for b in range(batch_size):
            da, dd = da + grad[b, token, 0, 0], dd + grad[b, token, 1, 0]
            dw, dc = dw + grad[b, token, 2, 0], dc + grad[b, token, 3, 0]
        gradients.a.b2[token, 0], gradients.d.b2[token, 0] = da, dd
        gradients.w[token, 0, 0], gradients.c[token, 0] = dw, dc
        is_finished[token] = True
