"""Defining and launching kernels, and choosing their tile sizes."""

from contextlib import nullcontext
from typing import Any

import torch
import triton
from torch import Tensor

from lookthem.ops.compilation import announce_compilation
from lookthem.ops.triton import get_compute_capability

# Compiling is slow, so one compiled kernel serves every value of these arguments. A kernel's other
# integer arguments are constexpr.
_RUNTIME_SIZES = {
    "batch_size", "length", "part_count", "part_length", "chunk_count", "sequence_count",
    "grid_width",
}  # fmt: skip
define_kernel = triton.jit(do_not_specialize=_RUNTIME_SIZES)

_launched_variants: set[tuple[Any, ...]] = set()


def launch_kernel(
    kernel: Any, grid: tuple[int, ...], device: torch.device, *arguments: Any, **options: Any
) -> None:
    """Launch `kernel` on `device`, with multiply-add fusion whatever Triton's default is."""
    is_cuda, variant = device.type == "cuda", (kernel.fn, device, *options.items())
    is_first_launch = is_cuda and variant not in _launched_variants
    _launched_variants.add(variant)
    with (
        torch.cuda.device(device.index if is_cuda else -1),  # -1 for Triton's interpreter
        announce_compilation(kernel.fn.__name__) if is_first_launch else nullcontext(),
    ):
        kernel[grid](*arguments, enable_fp_fusion=True, **options)


def count_blocks(size: int, block_size: int) -> int:
    """Ceiling division. `triton.cdiv` takes microseconds on the host."""
    return -(-size // block_size)


def pad_tile_size(size: int) -> int:
    """The smallest tile side that holds `size` elements and that tensor cores accept."""
    return max(16, 1 << (size - 1).bit_length())


def select_channel_block_size(x: Tensor) -> int:
    """How many channels of [..., D] `x` fit in one program's registers and shared memory."""
    major = get_compute_capability(x.get_device())
    limit = 16 if major < 8 else 64 if major == 9 or x.dtype == torch.bfloat16 else 32
    return min(pad_tile_size(x.shape[-1]), limit)
