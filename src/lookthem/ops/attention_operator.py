"""Makes an attention operator a PyTorch operator: autograd, torch.func, compile and export.

Its arguments are `x` [B, N, H, D], `coefficients` [B, N, 4, H] in the compute dtype, `mask`
(boolean [B, N] or None), then its own. It is defined with `torch.library.Library`, because the
first call of a `torch.library.custom_op` imports the compiler, which takes seconds.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lookthem.ops.dispatch import TORCH, Backend, Platform, select_backend
from lookthem.ops.operator import Operator, compute_vjp, save_arguments
from lookthem.ops.precision import get_compute_dtype
from lookthem.ops.torch_internals import is_eager_call, is_in_forward_mode, is_in_transform

PAIRS_PER_BLOCK = 1 << 22

_library = torch.library.Library("lookthem", "DEF")


def split_rows(x: Tensor) -> list[slice]:
    """Blocks of output tokens, each small enough to hold its pairs with all tokens."""
    batch, length, heads, _ = x.shape
    step = max(16, PAIRS_PER_BLOCK // max(1, batch * heads * length))
    return [slice(start, min(start + step, length)) for start in range(0, max(length, 1), step)]


class AttentionOperator(Operator):
    """An operator that stays on its backend under tracers, compilers and transforms.

    Args:
        name: Its name in `torch.ops.lookthem`.
        reference: The definition. Its keyword `rows` selects a slice of the output tokens.
        backends: In the order that `auto` tries them. The last takes every call.
        options: The schema of the arguments after `mask`.
        export_to_onnx: The operator in standard operators only.
        saves_outputs: Whether backends return `(y, denominator)`, the second [B, N, H].
    """

    def __init__(
        self,
        name: str,
        reference: Callable[..., Tensor],
        backends: Sequence[Backend],
        *,
        options: str,
        export_to_onnx: Callable[..., Tensor],
        saves_outputs: bool = False,
    ) -> None:
        super().__init__(reference, backends, saves_outputs)
        self.name, self.export_to_onnx = name, export_to_onnx
        self.platforms = {"reference": TORCH} | {b.name: b.platform for b in backends}
        arguments = f"Tensor x, Tensor coefficients, Tensor? mask, {options}, str backend"
        pair, saved = "(Tensor, Tensor)", "Tensor y, Tensor denominator, " * saves_outputs
        self.forward_op, self.forward_function = _define_op(
            f"{name}({arguments}) -> {pair if saves_outputs else 'Tensor'}",
            partial(self._dispatch, self.run_forward, 0),
            self._allocate_outputs,
            self._differentiate_forward,
            saves_outputs,
        )
        self.backward_op, self.backward_function = _define_op(
            f"{name}_backward(Tensor grad, {saved}{arguments}) -> {pair}",
            partial(self._dispatch, self.run_backward, self.x_index),
            self._allocate_gradients,
            self._differentiate_backward,
        )

    def check_backend(self, backend: str) -> None:
        if backend != "auto" and backend not in self.platforms:
            names = ", ".join(self.platforms)
            raise ValueError(f"backend must be one of auto, {names}, got {backend!r}")

    def get_platform(self, backend: str) -> str | Platform:
        """The request for a layer's other operators, when this one's is `backend`."""
        return self.platforms.get(backend, "auto")

    def __call__(self, request: Any, *arguments: Any) -> Tensor:
        self.check_backend(request)
        is_compiling = torch.compiler.is_compiling()
        if is_compiling and torch.onnx.is_in_onnx_export():
            return self.export_to_onnx(*arguments)
        # PyTorch drops the forward-mode derivatives of an operator, and the second ones of a
        # Function, and it cannot compile torch.func through either.
        if request == "reference" or (is_compiling and (is_in_forward_mode() or is_in_transform())):
            return self.reference(*arguments)
        if is_in_forward_mode():
            return self.run_reference_in_blocks(*arguments)
        if is_compiling or torch.jit.is_tracing():
            outputs = self.forward_op(*arguments, request)
        elif is_eager_call(*arguments):
            return self.call_eagerly(self.select_backend(request, *arguments), *arguments)
        else:
            outputs = self.forward_function.apply(*arguments, request)
        return outputs[0] if self.saves_outputs else outputs

    def select_backend(self, request: str, *arguments: Any) -> Backend:
        backend = select_backend(self.backends, request, *arguments)
        if backend is None:
            raise ValueError(f"lookthem::{self.name} has no backend {request!r}")
        return backend

    def run_reference_in_blocks(self, *arguments: Any) -> Tensor:
        blocks = [self.reference(*arguments, rows=rows) for rows in split_rows(arguments[0])]
        return torch.cat(blocks, dim=1).contiguous()

    def run_forward(self, backend: Backend, *arguments: Any) -> Any:
        if arguments[0].numel() == 0:
            return self._allocate_outputs(*arguments)
        check_attention_tensors(*arguments[:3])
        return super().run_forward(backend, *arguments)

    def run_backward(self, backend: Backend, *arguments: Any) -> tuple[Tensor, ...]:
        x, coefficients, mask = arguments[self.x_index : self.x_index + 3]
        if x.numel() == 0:
            return x.new_zeros(x.shape), coefficients.new_zeros(coefficients.shape)
        check_attention_tensors(x, coefficients, mask, *arguments[: self.x_index])
        return super().run_backward(backend, *arguments)

    def trace_backward(self, backend: Backend, *arguments: Any) -> tuple[Tensor, ...]:
        return self._call_backward(*arguments, backend.name)

    def _dispatch(self, run: Callable[..., Any], x_index: int, *inputs: Any) -> Any:
        if is_in_forward_mode():
            raise RuntimeError(
                f"a traced or exported lookthem::{self.name} has no forward-mode derivative"
            )
        *arguments, request = inputs
        return run(self.select_backend(request, *arguments[x_index:]), *arguments)

    def _allocate_outputs(self, x: Tensor, coefficients: Tensor, *_: Any) -> Any:
        y = x.new_empty(x.shape)
        return (y, coefficients.new_empty(x.shape[:3])) if self.saves_outputs else y

    def _allocate_gradients(self, *arguments: Any) -> tuple[Tensor, ...]:
        return tuple(t.new_empty(t.shape) for t in arguments[self.x_index : self.x_index + 2])

    def _call_backward(self, *inputs: Any) -> tuple[Tensor, ...]:
        if not is_in_forward_mode():
            return self.backward_function.apply(*inputs)
        x, coefficients, *options, _ = inputs[self.x_index :]
        backward = partial(self._compute_reference_gradients, options, inputs[0], x, coefficients)
        return _sum_over_blocks(backward, x)

    def _compute_reference_gradients(
        self, options: Sequence[Any], grad: Tensor, x: Tensor, coefficients: Tensor, rows: slice
    ) -> tuple[Tensor, ...]:
        def compute_rows(x: Tensor, coefficients: Tensor) -> Tensor:
            return self.reference(x, coefficients, *options, rows=rows)

        return compute_vjp(compute_rows, (x, coefficients), grad[:, rows])

    def _differentiate_forward(self, ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Any, ...]:
        results = self._call_backward(grad, *ctx.saved_tensors, *ctx.options)
        return *results, *[None] * (len(ctx.needs_input_grad) - 2)

    def _differentiate_backward(self, ctx: Any, *cotangents: Tensor) -> tuple[Any, ...]:
        """Second derivatives, through the reference. They cover the saved outputs' share too."""
        inputs = [*ctx.saved_tensors, *ctx.options]
        x, coefficients, *options, _ = inputs[self.x_index :]

        def differentiate_rows(rows: slice) -> tuple[Tensor, ...]:
            backward = partial(self._compute_reference_gradients, options, rows=rows)
            return compute_vjp(backward, (inputs[0], x, coefficients), cotangents)

        dgrad, *results = _sum_over_blocks(differentiate_rows, x)
        return dgrad, *[None] * (self.x_index - 1), *results, *[None] * (len(options) + 1)


def _sum_over_blocks(function: Callable[[slice], Sequence[Tensor]], x: Tensor) -> tuple[Any, ...]:
    first, *others = split_rows(x)
    totals = tuple(function(first))
    for rows in others:
        totals = tuple(map(torch.add, totals, function(rows)))
    return totals


def check_attention_tensors(
    x: Tensor, coefficients: Tensor, mask: Tensor | None, *saved: Tensor
) -> None:
    """Kernels check no bounds, and a hook or a stale trace can pass anything."""
    batch, length, heads, _ = x.shape
    dtype = get_compute_dtype(x)
    like_x, like_denominator = (x.shape, x.dtype), ((batch, length, heads), dtype)
    expected = ((batch, length, 4, heads), dtype), ((batch, length), torch.bool), like_x, like_x
    for tensor, (shape, dtype) in zip(
        (coefficients, mask, *saved), (*expected, like_denominator), strict=False
    ):
        if tensor is None:
            continue
        if (tensor.shape, tensor.dtype, tensor.device) != (shape, dtype, x.device):
            raise ValueError(
                f"attention expected {list(shape)} of {dtype} on {x.device}, "
                f"got {list(tensor.shape)} of {tensor.dtype} on {tensor.device}"
            )


def _run_batched(op: Any, info: Any, dims: Sequence[int | None], *arguments: Any) -> Any:
    """The vmap rule: fold the mapped dimension into the batch. All samples share a 1-D tensor."""
    folded = []
    for value, dim in zip(arguments, dims, strict=True):
        if isinstance(value, Tensor) and (dim is not None or value.ndim > 1):
            value = value.expand(info.batch_size, *value.shape) if dim is None else value
            value = value.movedim(dim or 0, 0)
            if value.ndim == 2:
                raise ValueError("vmap cannot map over cu_seqlens")
            sizes, value = value.shape[:2], value.flatten(0, 1)
        folded.append(value)
    result = op(*folded)
    if isinstance(result, Tensor):
        return result.unflatten(0, sizes), 0
    return tuple(part.unflatten(0, sizes) for part in result), (0, 0)


def _define_op(
    schema: str,
    implementation: Callable[..., Any],
    allocate: Callable[..., Any],
    differentiate: Callable[..., Any],
    saves_outputs: bool = False,
) -> tuple[Any, type[torch.autograd.Function]]:
    """The registered operator, and a Function around it, since torch.func differentiates those."""
    name = _library.define(schema, tags=torch.Tag.pt2_compliant_tag)
    op = getattr(torch.ops.lookthem, name).default

    class Function(torch.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(*inputs: Any) -> Any:
            return op(*inputs)

        @staticmethod
        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            save_arguments(ctx, [*(output if saves_outputs else ()), *inputs])

        @staticmethod
        def backward(ctx: Any, *grads: Tensor) -> Any:
            return differentiate(ctx, *grads)

    _library.impl(op, implementation, "CompositeExplicitAutograd")
    torch.library.register_fake(op, allocate, lib=_library)
    torch.library.register_vmap(op, partial(_run_batched, op), lib=_library)
    torch.library.register_autograd(
        op, Function.backward, setup_context=Function.setup_context, lib=_library
    )
    return op, Function
