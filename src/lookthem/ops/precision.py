"""Keeps each token's scalars in float32 or better, whatever the model's dtype or autocast says."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from lookthem.ops.torch_internals import is_unhooked_module

# Functions that refuse operands of mixed dtypes. Elementwise functions promote them.
_STRICT_FUNCTIONS = {
    *(F.linear, F.prelu, F.layer_norm, F.rms_norm, F.conv1d, torch.addmm, torch.einsum),
    *(torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__),
}


def get_compute_dtype(x: Tensor) -> torch.dtype:
    """The dtype of the scalars and sums. Half precision flips the sign of a small denominator."""
    return torch.float64 if x.dtype == torch.float64 else torch.float32


class _PromoteOperands(TorchFunctionMode):
    """Widens parameters where they are used, since hooks that offload or shard swap them late."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def _promote(self, value: Any) -> Any:
        is_float = isinstance(value, Tensor) and value.is_floating_point()
        return value.to(self.dtype) if is_float else value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _STRICT_FUNCTIONS:
            args = tuple(self._promote(value) for value in args)
            kwargs = {name: self._promote(value) for name, value in kwargs.items()}
        return func(*args, **kwargs)


def call_in_full_precision(function: Any, x: Tensor) -> Tensor:
    """`function(x)` in the compute dtype. A module is called as usual, with all of its hooks."""
    dtype = get_compute_dtype(x)
    x = x.to(dtype)
    if is_unhooked_module(function, nn.Linear):
        return compute_linear(x, function.weight, function.bias)
    parameters = function.parameters() if isinstance(function, nn.Module) else ()
    if all(parameter.dtype == dtype for parameter in parameters):
        return function(x).to(dtype)
    with _PromoteOperands(dtype):
        return function(x).to(dtype)


def compute_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` in the compute dtype of `x`."""
    dtype = get_compute_dtype(x)
    return F.linear(x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))


def disable_autocast(like: Tensor) -> AbstractContextManager[object]:
    device = like.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        return torch.autocast(device, enabled=False)
    return nullcontext()


def cast_like_autocast(x: Tensor) -> Tensor:
    """Tokens bound for an output projection, which rounds them anyway. GPUs mix these faster."""
    if x.is_cuda and x.dtype == torch.float32 and torch.is_autocast_enabled("cuda"):
        return x.to(torch.get_autocast_dtype("cuda"))
    return x
