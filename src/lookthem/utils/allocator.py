"""Memory management for a process that lookthem owns. Library code must not use this module."""

import ctypes
import gc
import platform
import sys

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from <malloc.h>


def retain_freed_memory() -> None:
    """Stop glibc from unmapping freed blocks, whose page faults take up to a sixth of a step.

    glibc has no call that undoes this.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def freeze_objects() -> None:
    """Exclude existing objects from garbage collection, which is slow for torch's many objects."""
    if "triton" not in sys.modules:  # At exit, it would report its uncollected objects as leaks.
        gc.freeze()
