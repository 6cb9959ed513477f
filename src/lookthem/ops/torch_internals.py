"""Every private PyTorch API that the package uses. Each has a test in test_torch_internals.py."""

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad


def is_in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_in_transform() -> bool:
    """Whether one of torch.func's transforms is running."""
    return torch._C._are_functorch_transforms_active()


def _has_plain_storage(tensor: Tensor) -> bool:
    """Whether the values of `tensor` are those in its memory."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and torch._C._has_storage(tensor)
        and not (tensor.is_meta or tensor._is_zerotensor() or tensor.is_neg())
    )


def is_eager_call(*arguments: object) -> bool:
    """True for ordinary tensors in eager mode, with no tracer or transform but autograd."""
    return not (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or is_in_transform()
        or torch._C._len_torch_dispatch_stack()
        or is_in_forward_mode()
    ) and all(_has_plain_storage(value) for value in arguments if isinstance(value, Tensor))


def is_unhooked_module(module: object, module_class: type[nn.Module]) -> bool:
    """Whether calling `module` runs `module_class.forward` alone: no subclass, adapter or hook."""
    return type(module) is module_class and not (
        "forward" in module.__dict__
        or module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or nn.modules.module._has_any_global_hook()
    )


def assert_on_device(condition: Tensor, message: str) -> None:
    """Raise unless `condition` holds. A compiled graph keeps the check, with no host sync."""
    torch._assert_async(condition, message)


def get_running_backward_node() -> torch.autograd.graph.Node | None:
    """The node that autograd is evaluating on this thread, or None outside a backward pass."""
    return torch._C._current_autograd_node()
