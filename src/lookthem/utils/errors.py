"""Errors that a user can fix, and helpers for their messages."""

import importlib
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType

_MAX_LISTED_NAMES = 5


class LookThemError(Exception):
    """Bad input or a bad environment. The message names the cause, and is all the CLI prints."""


@contextmanager
def wrap_value_errors() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise LookThemError(f"{error}.") from error


def import_optional(module: str, *, packages: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install the `packages` that provide it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        command = f'"{sys.executable}" -m pip install {packages}'
        raise LookThemError(f"{purpose} needs {module}. Install it with: {command}") from error


def format_truncated_list(names: Iterable[object]) -> str:
    """The first few names, for a message."""
    texts = [str(name) for name in names]
    more = len(texts) - _MAX_LISTED_NAMES
    return ", ".join(texts[:_MAX_LISTED_NAMES]) + (f" and {more:,} more" if more > 0 else "")


def is_out_of_memory(error: Exception) -> bool:
    """PyTorch on a CPU and onnxruntime have no exception of their own for this."""
    pattern = "out of memory|allocate memory|not enough memory|bad_alloc"
    return isinstance(error, MemoryError) or bool(re.search(pattern, str(error)))
