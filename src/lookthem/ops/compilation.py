"""Tells users why a first call is slow."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_NOTICE_DELAY_SECONDS = 1.5

logger = logging.getLogger(__name__)


@contextmanager
def announce_compilation(kernel_name: str) -> Iterator[None]:
    """Log a line if the body outlasts loading a cached kernel."""
    message = "lookthem is compiling %s, which takes some seconds; the result is cached"
    timer = threading.Timer(_NOTICE_DELAY_SECONDS, logger.warning, (message, kernel_name))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
