"""Helpers that every operator's Triton kernels share. This module does not import Triton."""

import os
import shutil
from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


@cache
def get_compute_capability(device_index: int) -> int:
    """The major compute capability. Index -1 is the interpreter, which uses an H100's tiles."""
    return torch.cuda.get_device_capability(device_index)[0] if device_index >= 0 else 9


@cache
def _has_toolchain() -> bool:
    """Whether Triton, the C compiler that builds its launchers, and a CUDA PyTorch are present."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    return bool(compiler and torch.version.cuda and find_spec("triton"))


def find_unsupported_reason(x: Tensor) -> str | None:
    """Why a Triton backend that is requested by name cannot run on `x`, or None if it can."""
    if x.dtype not in DTYPES:
        return f"the Triton backends take float32, bfloat16 or float16, got {x.dtype}"
    if not (x.is_cuda or (x.is_cpu and os.environ.get("TRITON_INTERPRET") == "1")):
        return f"the Triton backends need CUDA tensors, got tensors on {x.device}"
    return None


def is_default_device(x: Tensor) -> bool:
    """Whether `auto` uses the Triton kernels for `x`: on NVIDIA GPUs from Ampere on."""
    return (
        x.is_cuda
        and x.dtype in DTYPES
        and _has_toolchain()
        and get_compute_capability(x.get_device()) >= 8
    )
