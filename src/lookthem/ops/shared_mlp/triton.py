"""`LookThemAttention`'s MLP, with float32 results and no float32 copy of bfloat16 tokens."""

import torch
import triton.language as tl
from torch import Tensor

from lookthem.ops.triton.launch import count_blocks, define_kernel, launch_kernel, pad_tile_size
from lookthem.ops.triton.linear import (
    TOKEN_BLOCK,
    apply_linear,
    compute_linear_gradients,
    locate_token_block,
    select_gradient_dtype,
)
from lookthem.ops.triton.tiles import Tile, load_tile, matmul, store_tile


@define_kernel
def shared_mlp_kernel(
    x: Tile, w1: Tile, b1: Tile, w2: Tile, b2: Tile, grad: Tile, result: Tile, partial_sums: Tile,
    length: Tile, DIM: tl.constexpr, HIDDEN_DIM: tl.constexpr, OUTPUT_DIM: tl.constexpr,
    HIDDEN_BLOCK: tl.constexpr, OUTPUT_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the outputs. Given `grad`, writes instead the gradient of the first layer's outputs,
    and this program's partial sums of the gradients of b1, w2 and b2."""
    tokens = locate_token_block()
    units, columns = tl.arange(0, HIDDEN_BLOCK), tl.arange(0, OUTPUT_BLOCK)
    hidden = apply_linear(x, w1, b1, tokens, length, units, HIDDEN_DIM, DIM)
    hidden = tl.where(hidden < 0, 0.0, hidden)
    w2_tile = load_tile(w2, columns, OUTPUT_DIM, units, HIDDEN_DIM)

    if grad is None:
        outputs = matmul(hidden, tl.trans(w2_tile), tl.float32)
        outputs += tl.load(b2 + columns, columns < OUTPUT_DIM, 0.0)[None, :]
        store_tile(result, tokens, length, columns, OUTPUT_DIM, outputs)
    else:
        DTYPE: tl.constexpr = result.dtype.element_ty
        grad_outputs = load_tile(grad, tokens, length, columns, OUTPUT_DIM)
        grad_hidden = tl.where(hidden <= 0, 0.0, matmul(grad_outputs, w2_tile, DTYPE))
        store_tile(result, tokens, length, units, HIDDEN_DIM, grad_hidden)
        SIZE: tl.constexpr = HIDDEN_DIM + OUTPUT_DIM * HIDDEN_DIM + OUTPUT_DIM
        grad_b1 = partial_sums + tl.program_id(0).to(tl.int64) * SIZE
        grad_w2, grad_b2 = grad_b1 + HIDDEN_DIM, grad_b1 + SIZE - OUTPUT_DIM
        tl.store(grad_b1 + units, tl.sum(grad_hidden, 0), units < HIDDEN_DIM)
        outer_products = matmul(tl.trans(grad_outputs), hidden, DTYPE)
        store_tile(grad_w2, columns, OUTPUT_DIM, units, HIDDEN_DIM, outer_products)
        tl.store(grad_b2 + columns, tl.sum(grad_outputs, 0), columns < OUTPUT_DIM)


def _launch_kernel(x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, *tensors: Tensor | None) -> None:
    (length, dim), (output_dim, hidden_dim) = x.shape, w2.shape
    launch_kernel(
        shared_mlp_kernel, (count_blocks(length, TOKEN_BLOCK.value),), x.device, x, w1, b1, w2,
        *tensors, length, dim, hidden_dim, output_dim, pad_tile_size(hidden_dim),
        pad_tile_size(output_dim),
    )  # fmt: skip


def forward(x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor) -> Tensor:
    outputs = x.new_empty(x.shape[0], b2.shape[0], dtype=torch.float32)
    _launch_kernel(x, w1, b1, w2, b2, None, outputs, None)
    return outputs


def backward(
    grad: Tensor, x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor
) -> tuple[Tensor, ...]:
    sizes = [b1.numel(), w2.numel(), b2.numel()]
    grad_hidden = x.new_empty(x.shape[0], sizes[0], dtype=select_gradient_dtype(x, w1))
    partial_sums = grad.new_empty(count_blocks(x.shape[0], TOKEN_BLOCK.value), sum(sizes))
    _launch_kernel(x, w1, b1, w2, b2, grad, grad_hidden, partial_sums)
    grad_x, grad_w1 = compute_linear_gradients(grad_hidden, x, w1)
    grad_b1, grad_w2, grad_b2 = partial_sums.sum(0).to(grad_hidden.dtype).split(sizes)
    return grad_x, grad_w1, grad_b1, grad_w2.view_as(w2), grad_b2
