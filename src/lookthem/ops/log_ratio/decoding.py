"""Continues a causal sequence from a state of fixed size."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lookthem.ops.attention_operator import check_attention_tensors
from lookthem.ops.dispatch import NUMBA, Backend, Platform, select_backend
from lookthem.ops.log_ratio import scan
from lookthem.ops.log_ratio.attention import LOG_RATIO
from lookthem.ops.log_ratio.nodes import NODE_GRIDS, State, get_state_shapes
from lookthem.ops.log_ratio_scores.reference import Position
from lookthem.ops.torch_internals import is_eager_call, is_in_forward_mode, is_in_transform

_TOKEN_BACKENDS = [Backend("numba", "lookthem.ops.log_ratio.cpu.single_token", NUMBA)]


def _needs_no_graph(*tensors: Tensor | None) -> bool:
    return is_eager_call(*tensors) and not (
        torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
    )


def _check_state(state: State, shape: tuple[int, int, int], x: Tensor, dtype: torch.dtype) -> None:
    """`shape` is [B, H, D]."""
    if not isinstance(state, tuple | list) or len(state) != 3:
        raise ValueError("state must be None, or the tuple that an earlier decode returned")
    shapes, device = get_state_shapes(*shape, dtype), x.device
    for index, tensor in enumerate(state):
        if tensor.shape != shapes[index] or tensor.dtype != dtype or tensor.device != device:
            raise ValueError(
                f"state[{index}] must have shape {list(shapes[index])} and be {dtype} on {device}, "
                f"got {list(tensor.shape)} of {tensor.dtype} on {tensor.device}"
            )


def decode_fused_token(
    request: str | Platform,
    x: Tensor,
    mask: Tensor | None,
    parameters: Sequence[Tensor],
    position: Position,
    state: State,
) -> tuple[Tensor, State] | None:
    """`log_ratio_scores` and `decode_tokens` for [B, 1, dim] `x`, or None if no kernel takes it."""
    (batch, _, dim), dtype, heads = x.shape, x.dtype, parameters[-1].numel()
    backend = select_backend(_TOKEN_BACKENDS, request, x)
    if backend is None or dtype not in NODE_GRIDS or not batch:
        return None
    _check_state(state, (batch, heads, dim // heads), x, dtype)
    shapes = (4 * heads, dim), (4 * heads,), (heads,), (heads,)
    for tensor, shape in zip(parameters, shapes, strict=True):
        if tensor.shape != shape or tensor.dtype != dtype:
            return None
    if not _needs_no_graph(x, mask, *parameters, *state):
        return None
    return backend.module.decode_token(x, mask, parameters, position, state)


def decode_tokens(
    request: str,
    x: Tensor,
    coefficients: Tensor,
    mask: Tensor | None,
    state: State | None,
) -> tuple[Tensor, State]:
    """The outputs and the next state. A backend's `decode` serves calls that need no gradient."""
    check_attention_tensors(x, coefficients, mask)
    shape, dtype = (x.shape[0], x.shape[2], x.shape[3]), coefficients.dtype
    if state is None:
        sums, errors, position = map(coefficients.new_zeros, get_state_shapes(*shape, dtype))
        state = sums, errors, position
    _check_state(state, shape, x, dtype)
    if x.numel() == 0:
        return x.clone(), state
    if torch.compiler.is_compiling() and not (
        torch.onnx.is_in_onnx_export() or is_in_forward_mode() or is_in_transform()
    ):
        y, sums, errors, position = _decode_op(request, mask, [x, coefficients, *state])
        return y, (sums, errors, position)
    return _run_backend(request, x, coefficients, mask, state)


def _run_backend(
    request: str, x: Tensor, coefficients: Tensor, mask: Tensor | None, state: State
) -> tuple[Tensor, State]:
    decode = scan.decode
    if not (x.is_meta or torch.compiler.is_compiling()):  # These run no kernel.
        backend = select_backend(LOG_RATIO.backends, request, x, coefficients, mask, None, True, 0)
        if _needs_no_graph(x, coefficients, mask, *state):
            decode = getattr(backend and backend.module, "decode", decode)
    return decode(x, coefficients, mask, state)


# A compiler would unroll `scan.decode` for each length. These operators are opaque to it.
@torch.library.custom_op("lookthem::log_ratio_decode", mutates_args=())
def _decode_op(request: str, mask: Tensor | None, inputs: list[Tensor]) -> list[Tensor]:
    """From `x`, `coefficients` and the state to the outputs and the next state."""
    x, coefficients, sums, errors, position = (tensor.detach() for tensor in inputs)
    y, state = _run_backend(request, x, coefficients, mask, (sums, errors, position))
    return [y.contiguous(), *state]


@torch.library.custom_op("lookthem::log_ratio_decode_backward", mutates_args=())
def _decode_backward_op(
    grads: list[Tensor], mask: Tensor | None, inputs: list[Tensor]
) -> list[Tensor]:
    def decode(x: Tensor, coefficients: Tensor, *state: Any) -> list[Tensor]:
        y, next_state = scan.decode(x, coefficients, mask, state)
        return [y, *next_state]

    # Autograd is disabled inside an operator, and torch.func is not.
    results = torch.func.vjp(decode, *inputs)[1](grads)
    return [result.clone(memory_format=torch.contiguous_format) for result in results]


@_decode_op.register_fake
def _allocate_outputs(request: str, mask: Tensor | None, inputs: list[Tensor]) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in (inputs[0], *inputs[2:])]


@_decode_backward_op.register_fake
def _allocate_gradients(
    grads: list[Tensor], mask: Tensor | None, inputs: list[Tensor]
) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in inputs]


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    _, mask, tensors = inputs
    ctx.save_for_backward(mask, *tensors)


def _differentiate_decode(ctx: Any, grads: list[Tensor]) -> tuple[None, None, list[Tensor]]:
    mask, *inputs = ctx.saved_tensors
    return None, None, _decode_backward_op(grads, mask, inputs)


_decode_op.register_autograd(_differentiate_decode, setup_context=_save_inputs)
