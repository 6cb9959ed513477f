"""The `numba` backend. A task is one head of one sequence."""

from typing import Any

from torch import Tensor

from lookthem.ops.cpu.runtime import allocate_like, launch_kernel, to_packable
from lookthem.ops.log_ratio.cpu.accumulator import NODE_TABLES
from lookthem.ops.log_ratio.cpu.backward import BackwardArguments, backward_kernel
from lookthem.ops.log_ratio.cpu.forward import DecodingState, ForwardArguments, forward_kernel
from lookthem.ops.log_ratio.cpu.sequences import CHUNK_SIZE, Inputs
from lookthem.ops.log_ratio.nodes import State

_NO_STATE = DecodingState(None, None, None)


def _allocate_output(like: Tensor, inputs: Inputs) -> Tensor:
    """Kernels write real tokens only."""
    output = allocate_like(like)
    return output if inputs.mask is None and inputs.cu_seqlens is None else output.zero_()


def _launch(kernel: Any, arguments: Any, extra_tokens: int = 0) -> None:
    inputs = arguments.inputs
    batch, length, heads, features = inputs.x.shape
    sequence_count = 1 if inputs.cu_seqlens is None else max(1, len(inputs.cu_seqlens) - 1)
    work = (length // sequence_count + 1 + extra_tokens) * CHUNK_SIZE * (features + 32)
    launch_kernel(
        kernel, arguments, inputs.coefficients.dtype, batch * heads * sequence_count, work
    )


def _run_forward(
    inputs: Inputs, state: DecodingState, next_state: DecodingState
) -> tuple[Tensor, Tensor]:
    y, coefficients = _allocate_output(inputs.x, inputs), inputs.coefficients
    denominator = coefficients.new_zeros(y.shape[:3])
    arguments = ForwardArguments(
        inputs, NODE_TABLES[coefficients.dtype], state, y, denominator, next_state
    )
    _launch(forward_kernel, arguments, 0 if state is _NO_STATE else CHUNK_SIZE // 2)
    return y, denominator


def forward(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    y, denominator = _run_forward(Inputs(to_packable(x), *arguments), _NO_STATE, _NO_STATE)
    return y.to(x.dtype), denominator


def backward(
    grad: Tensor, y: Tensor, denominator: Tensor, x: Tensor, *arguments: Any
) -> tuple[Tensor, Tensor]:
    inputs = Inputs(to_packable(x), *arguments)
    dx, dcoefficients = (_allocate_output(like, inputs) for like in (inputs.x, inputs.coefficients))
    saved = to_packable(grad), to_packable(y), denominator
    tables = NODE_TABLES[dcoefficients.dtype]
    _launch(backward_kernel, BackwardArguments(inputs, tables, *saved, dx, dcoefficients))
    return dx.to(x.dtype), dcoefficients


def decode(
    x: Tensor, coefficients: Tensor, mask: Tensor | None, state: State
) -> tuple[Tensor, State]:
    mask = None if mask is None else mask.contiguous()
    inputs = Inputs(to_packable(x).contiguous(), coefficients.contiguous(), mask, None, True, 0)
    given = DecodingState(*(tensor.contiguous() for tensor in state))
    next_state = DecodingState(*(tensor.new_empty(tensor.shape) for tensor in state))
    return _run_forward(inputs, given, next_state)[0].to(x.dtype), (*next_state,)
