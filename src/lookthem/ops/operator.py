"""An operator: a definition in plain PyTorch, and backends that replace it in eager mode."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from lookthem.ops.dispatch import Backend, Platform, select_backend
from lookthem.ops.precision import disable_autocast
from lookthem.ops.torch_internals import is_eager_call, is_in_transform


def compute_vjp(
    function: Callable[..., Any], inputs: Sequence[Tensor], cotangents: Any
) -> tuple[Tensor, ...]:
    """The gradients of `function(*inputs)`, for use inside a backward pass."""
    with disable_autocast(inputs[0]):
        if is_in_transform():
            return torch.func.vjp(function, *inputs)[1](cotangents)
        # torch.func would refuse saved-tensor hooks. Aliases keep the derivatives partial.
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            aliases = [
                t.view_as(t) if t.requires_grad else t.detach().requires_grad_() for t in inputs
            ]
            outputs = function(*aliases)
            return torch.autograd.grad(outputs, aliases, cotangents, create_graph=create_graph)


def _make_contiguous(values: Sequence[Any]) -> list[Any]:
    return [value.contiguous() if isinstance(value, Tensor) else value for value in values]


def save_arguments(ctx: Any, arguments: Sequence[Any]) -> None:
    """Save `arguments`, in which tensors and None precede all other options."""
    tensors = [value for value in arguments if value is None or isinstance(value, Tensor)]
    ctx.save_for_backward(*tensors)
    ctx.options = arguments[len(tensors) :]


class Operator:
    """Calls a backend in eager mode, and `reference` under a tracer, compiler or transform.

    Args:
        reference: The definition, of tensors and then any options. It serves higher derivatives.
        backends: In the order that `auto` tries them.
        saves_outputs: Whether a backend's `forward` returns the output and a second tensor, both
            of which its `backward` takes after `grad`.
    """

    def __init__(
        self,
        reference: Callable[..., Tensor],
        backends: Sequence[Backend],
        saves_outputs: bool = False,
    ) -> None:
        self.reference, self.backends, self.saves_outputs = reference, backends, saves_outputs
        self.x_index = 3 if saves_outputs else 1  # among the backward pass's arguments

    def __call__(self, request: str | Platform, *arguments: Any) -> Tensor:
        """`reference(*arguments)`, on the backend that `select_backend` gives for `request`."""
        tensors = [value for value in arguments if isinstance(value, Tensor)]
        if (
            is_eager_call(*tensors)
            and all(tensor.device == tensors[0].device and tensor.numel() for tensor in tensors)
            and (backend := select_backend(self.backends, request, *arguments))
        ):
            return self.call_eagerly(backend, *arguments)
        return self.reference(*arguments)

    def call_eagerly(self, backend: Backend, *arguments: Any) -> Tensor:
        """Skips PyTorch's dispatcher, which takes longer than a kernel on a small input."""
        if torch.is_grad_enabled():
            return _EagerFunction.apply(self, backend, *arguments)
        outputs = self.run_forward(backend, *arguments)
        return outputs[0] if self.saves_outputs else outputs

    def run_forward(self, backend: Backend, *arguments: Any) -> Any:
        forward, values = backend.module.forward, _make_contiguous(arguments)
        if has_torch_function(values):  # To a `TorchFunctionMode`, a kernel is one call.
            return handle_torch_function(forward, values, *values)
        return forward(*values)

    def run_backward(self, backend: Backend, *arguments: Any) -> tuple[Tensor, ...]:
        return backend.module.backward(*_make_contiguous(arguments))

    def trace_backward(self, backend: Backend, *arguments: Any) -> tuple[Tensor, ...]:
        """`run_backward` in a form that can be differentiated and batched."""
        grad, inputs = arguments[0], [v for v in arguments[self.x_index :] if isinstance(v, Tensor)]
        options = arguments[self.x_index + len(inputs) :]
        return compute_vjp(lambda *tensors: self.reference(*tensors, *options), inputs, grad)


class _EagerFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        ctx.operator, ctx.backend, *arguments = inputs
        outputs = ctx.operator.run_forward(ctx.backend, *arguments)
        saved_outputs = outputs if ctx.operator.saves_outputs else ()
        save_arguments(ctx, [*saved_outputs, *arguments])
        return outputs[0] if saved_outputs else outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        is_traced = torch.is_grad_enabled() or not is_eager_call(*grads)
        backward = ctx.operator.trace_backward if is_traced else ctx.operator.run_backward
        results = None, None, *backward(ctx.backend, *grads, *ctx.saved_tensors, *ctx.options)
        return results + (None,) * (len(ctx.needs_input_grad) - len(results))
