"""Backends, and the one function that selects among an operator's."""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType
from typing import Any

from torch import Tensor

from lookthem.ops import triton


@dataclass(frozen=True)
class Platform:
    """What a backend is written in, which decides the tensors that it takes."""

    find_unsupported_reason: Callable[[Tensor], str | None]
    is_default_device: Callable[[Tensor], bool]


TORCH = Platform(lambda x: None, lambda x: True)
NUMBA = Platform(
    lambda x: None if x.is_cpu else f"it needs CPU tensors, got {x.device}", lambda x: x.is_cpu
)
TRITON = Platform(triton.find_unsupported_reason, triton.is_default_device)


@dataclass(frozen=True)
class Backend:
    """One implementation of an operator.

    Attributes:
        name: What users pass as `backend`.
        module_name: A module, imported on first use, with `forward(*arguments)` and
            `backward(grad, *arguments)`. Tensors are contiguous and not empty. `backward` returns
            the gradients of the leading arguments. Results are new contiguous tensors.
        platform: Decides the devices and dtypes.
        is_preferred: Given the operator's arguments, whether `auto` should pick it. It ignores the
            batch size where it can, so that a sample's result does too.
        is_verified: Whether it has passed its tests on real hardware. If not, `auto` skips it.
    """

    name: str
    module_name: str
    platform: Platform
    is_preferred: Callable[..., bool] = lambda *arguments: True
    is_verified: bool = True

    @cached_property
    def module(self) -> ModuleType:
        return importlib.import_module(self.module_name)


def select_backend(
    backends: Sequence[Backend], request: str | Platform, *arguments: Any
) -> Backend | None:
    """The backend named `request`, which must support `arguments`.

    For "auto" or a platform, the first that suits them, or None.
    """
    x = arguments[0]
    for backend in backends:
        if request == backend.name:
            backend.module  # noqa: B018  A missing library is the first thing to report.
            if reason := backend.platform.find_unsupported_reason(x):
                raise ValueError(f"backend {request!r} cannot run: {reason}")
            return backend
        if (
            (backend.is_verified if request == "auto" else request is backend.platform)
            and backend.platform.is_default_device(x)
            and backend.is_preferred(*arguments)
        ):
            return backend
    return None
