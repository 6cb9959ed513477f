"""Keeps child processes from importing modules that lie in the working directory.

That directory may be a downloaded data set. `python -c` and `python -m` put it first on `sys.path`,
and libraries start helpers that way: tqdm's lock, for one, starts the resource tracker.
"""

import multiprocessing.util
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_VARIABLE = "PYTHONSAFEPATH"
_multiprocessing: Any = multiprocessing.util
_get_interpreter_flags = _multiprocessing._args_from_interpreter_flags
_lock, _path_lock = threading.Lock(), threading.RLock()
_previous_values: list[str | None] = []  # A stack, so that calls may overlap in several threads.


@contextmanager
def protect_child_processes() -> Iterator[None]:
    """Start every Python child process in safe-path mode. Also a decorator, for entry points."""
    with _lock:
        _previous_values.append(os.environ.get(_VARIABLE))
        os.environ[_VARIABLE] = "1"
        # Helpers inherit `-E`, which pipx passes, and then ignore the variable.
        _multiprocessing._args_from_interpreter_flags = lambda: [*_get_interpreter_flags(), "-P"]
    try:
        yield
    finally:
        with _lock:
            if (previous := _previous_values.pop()) is None:
                os.environ.pop(_VARIABLE, None)
            else:
                os.environ[_VARIABLE] = previous
            if not _previous_values:
                _multiprocessing._args_from_interpreter_flags = _get_interpreter_flags


@contextmanager
def protect_worker_processes() -> Iterator[None]:
    """For starting a pool, whose workers also copy `sys.path`. Other threads see the change."""
    # Where lookthem itself is installed in the working directory, workers need that entry.
    excluded = {os.path.realpath(os.curdir)} - {str(Path(__file__).resolve().parents[2])}
    with _path_lock, protect_child_processes():
        original = sys.path
        sys.path = [entry for entry in original if os.path.realpath(entry) not in excluded]
        try:
            yield
        finally:
            sys.path = original
