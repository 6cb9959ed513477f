"""A linear map from tokens to a few float32 outputs, as the first stage of a fused kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lookthem.ops.precision import disable_autocast
from lookthem.ops.triton.tiles import Tile, load_tile, matmul

TOKEN_BLOCK = tl.constexpr(64)


@triton.jit
def locate_token_block() -> Tile:
    return tl.program_id(0).to(tl.int64) * TOKEN_BLOCK + tl.arange(0, TOKEN_BLOCK)


@triton.jit
def apply_linear(
    x: Tile, weight: Tile, bias: Tile, tokens: Tile, length: Tile, units: Tile,
    UNIT_COUNT: tl.constexpr, DIM: tl.constexpr,
) -> Tile:  # fmt: skip
    """The [tokens, units] tile of `x @ weight.T + bias`, to float32 accuracy in any dtypes."""
    IS_BFLOAT16: tl.constexpr = x.dtype.element_ty.is_bf16() and weight.dtype.element_ty.is_bf16()
    STEP: tl.constexpr = 64 if IS_BFLOAT16 else 32
    outputs = tl.zeros([tokens.shape[0], units.shape[0]], tl.float32)
    for start in range(0, DIM, STEP):
        features = start + tl.arange(0, STEP)
        weights = tl.trans(load_tile(weight, units, UNIT_COUNT, features, DIM))
        inputs = load_tile(x, tokens, length, features, DIM)
        outputs += matmul(inputs, weights, tl.bfloat16 if IS_BFLOAT16 else tl.float32)
    return outputs + tl.load(bias + units, units < UNIT_COUNT, 0.0).to(tl.float32)[None, :]


def select_gradient_dtype(x: Tensor, weight: Tensor) -> torch.dtype:
    """The dtype of the `grad` that `compute_linear_gradients` takes."""
    return torch.bfloat16 if x.dtype == weight.dtype == torch.bfloat16 else torch.float32


def compute_linear_gradients(grad: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of [tokens, dim] `x` and of `weight`, in the dtype of `grad`."""
    if grad.dtype == torch.float32:
        x, weight = x.float(), weight.float()
    with disable_autocast(x):
        return grad.mm(weight), grad.T.mm(x)
