"""Compiles kernels, and runs them on PyTorch's own threads.

Numba's thread pool would change PyTorch's thread count, kill forked DataLoader workers and compete
with PyTorch's idle threads for the cores. So a kernel is a C callback for `torch_parallel_for`,
from PyTorch's stable C interface:

    def example_kernel(begin: int, end: int, job: Job) -> None:
        arguments, is_finished = job[0]
        for task in range(begin, end):
            ...
            is_finished[task] = True
"""

import ctypes
import hashlib
import mmap
import struct
import sys
from array import array
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
import torch
from numba.core import types
from torch import Tensor

from lookthem.ops.compilation import announce_compilation
from lookthem.ops.cpu.arguments import append_arguments, build_numba_type

Job = Any  # a pointer to a kernel's arguments and its tasks' flags

_MADV_HUGEPAGE = 14
_WORK_PER_THREAD = 1 << 20  # waking a thread costs about as much as this many multiplications
_OPS_DIRECTORY = Path(__file__).parents[1]


@cache
def _load_parallel_for() -> Any:
    library = next(Path(torch.__file__).parent.glob("lib/*torch_cpu.[sd]*"))  # .so, .dylib, .dll
    function = ctypes.CDLL(str(library)).torch_parallel_for
    function.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 2
    return function


@cache
def _hash_sources() -> str:
    """A digest of all that kernels compile in: routines, and the operators' constants."""
    patterns = "**/cpu/*.py", "*/cpu.py", "*/reference.py", "*/nodes.py"
    paths = sorted(path for pattern in patterns for path in _OPS_DIRECTORY.glob(pattern))
    return hashlib.sha256(b"".join(map(Path.read_bytes, paths))).hexdigest()[:8]


@cache
def _compile_kernel(kernel: Any, arguments_class: type, dtype: torch.dtype) -> Any:
    # Numba's cache notices changes to the kernel's own file only, so the name covers the others.
    kernel.__qualname__ = f"{kernel.__name__}_{dtype.itemsize}_{_hash_sources()}"
    job = types.Tuple([build_numba_type(arguments_class, dtype), types.uint8[::1]])
    signature = types.void(types.int64, types.int64, types.CPointer(job))
    with announce_compilation(f"the CPU kernel {kernel.__module__}.{kernel.__name__}"):
        try:
            return numba.cfunc(signature, cache=True, error_model="numpy")(kernel)
        except (RuntimeError, OSError):  # no writable cache directory, or a full disk
            return numba.cfunc(signature, error_model="numpy")(kernel)


def allocate_like(x: Tensor) -> Tensor:
    """A new contiguous tensor for a kernel to fill.

    Linux gives a large one fresh pages every time, and faulting in small pages takes as long as the
    kernel does. So this asks for huge ones, as NumPy does.
    """
    out = x.new_empty(x.shape)
    if sys.platform == "linux" and out.nbytes >= 1 << 22:
        start = ctypes.c_void_p(out.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE)
        ctypes.pythonapi.madvise(start, ctypes.c_size_t(out.nbytes), _MADV_HUGEPAGE)
    return out


def to_packable(x: Tensor) -> Tensor:
    """`x` in a dtype that a `Packed4` argument takes."""
    return x if x.dtype in (torch.bfloat16, torch.float32, torch.float64) else x.float()


def _build_job(arguments: Any, dtype: torch.dtype, is_finished: array) -> list[bytes]:
    parts: list[bytes] = []
    append_arguments(parts, arguments, dtype)
    flags_address, task_count = is_finished.buffer_info()
    parts.append(struct.pack("7q", 0, 0, task_count, 1, flags_address, task_count, 1))  # an array
    return parts


def launch_kernel(
    kernel: Any, arguments: Any, dtype: torch.dtype, task_count: int, task_work: int
) -> None:
    """Run `task_count` tasks of about `task_work` multiplications each, computing in `dtype`."""
    parts = _build_job(arguments, dtype, is_finished := array("B", bytes(task_count)))
    grain = -(-_WORK_PER_THREAD // task_work)
    address = _compile_kernel(kernel, arguments.__class__, dtype).address
    _load_parallel_for()(0, task_count, grain, address, b"".join(parts))
    if 0 in is_finished:  # a callback cannot raise, and only its allocations can fail
        raise MemoryError("out of memory in a LookThem kernel")


def bind_kernel(
    kernel: Any, arguments: Any, task_count: int, task_work: int
) -> Callable[[Tensor, Tensor], None]:
    """`launch_kernel` in float32, as a function of its first two arguments, which is far quicker.

    They are arrays, and nothing checks that later ones are like those in `arguments`. The kernel
    must allocate nothing, since it has no flags to report a failure with.
    """
    x_head, _, x_tail, y_head, _, *rest = _build_job(arguments, torch.float32, array("B"))
    middle, tail, constants = x_tail + y_head, b"".join(rest), arguments[2:]
    pack = struct.Struct(f"={len(x_head)}sq{len(middle)}sq{len(tail)}s").pack
    grain, parallel_for = -(-_WORK_PER_THREAD // task_work), _load_parallel_for()
    address = _compile_kernel(kernel, arguments.__class__, torch.float32).address

    def launch(x: Tensor, y: Tensor, _referenced_tensors: Any = constants) -> None:
        job = pack(x_head, x.data_ptr(), middle, y.data_ptr(), tail)
        parallel_for(0, task_count, grain, address, job)

    return launch
