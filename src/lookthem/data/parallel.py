"""Decodes a stream of images on every core, in order and in bounded memory."""

import logging
import math
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor
from itertools import batched, chain, islice, tee
from operator import length_hint
from typing import Any

import numpy as np
from PIL import Image

from lookthem.data.decoding import DecodedImage, EncodedImage, ImageError, decode_with_statistics
from lookthem.data.preprocessing import Preprocessing
from lookthem.utils.errors import LookThemError
from lookthem.utils.subprocesses import protect_child_processes, protect_worker_processes

logger = logging.getLogger("lookthem")

DecodeResult = DecodedImage | ImageError

# Threads start at once, but small images hold the GIL for most of their decoding time.
# From this many images, processes amortize their start-up.
MIN_IMAGES_FOR_PROCESSES = 3000
_MAX_WORKERS = 32
_TASKS_PER_WORKER = 8
_MAX_WINDOW_BYTES = 2**26
_WORKER_IDLE_TIMEOUT_SECONDS = 10


def log_skipped_image(error: ImageError) -> None:
    logger.warning("Skipped %s", error)


def decode_batches[Source: EncodedImage | Image.Image](
    sources: Iterable[Source],
    preprocessing: Preprocessing,
    batch_size: int = 256,
    on_error: Callable[[ImageError], None] = log_skipped_image,
) -> Iterator[tuple[list[Source], np.ndarray]]:
    """Yield the readable sources in batches, each with its uint8 [B, H, W, C] pixels."""
    decoder_input, output_sources = tee(sources)

    def iterate_readable() -> Iterator[tuple[Source, np.ndarray]]:
        results = decode_images(decoder_input, preprocessing, length_hint(sources))
        for result, source in zip(results, output_sources, strict=True):
            if isinstance(result, ImageError):
                on_error(result)
            else:
                yield source, result.pixels

    for batch in batched(iterate_readable(), batch_size):
        yield [source for source, _ in batch], np.stack([pixels for _, pixels in batch])


def decode_images(
    sources: Iterable[EncodedImage | Image.Image], preprocessing: Preprocessing, count: int = 0
) -> Iterator[DecodeResult]:
    """Yield each source's image or error. `count` is the number of sources, if it is known.

    joblib has no backpressure, so it receives about one second of work at a time.
    """
    import joblib

    worker_count = min(_MAX_WORKERS, joblib.cpu_count())
    can_spawn = not multiprocessing.current_process().daemon
    remaining, window_size, decoded_count = iter(sources), 4 * worker_count, 0
    while window := _take_window(remaining, window_size, preprocessing):
        decoded_count += len(window)
        backend: dict[str, Any] = {"backend": "threading"}
        protect_imports = protect_child_processes
        if can_spawn and max(count, decoded_count) >= MIN_IMAGES_FOR_PROCESSES:
            protect_imports = protect_worker_processes
            backend = {
                "backend": "loky",  # Unlike multiprocessing, it does not rerun the user's script.
                "initializer": _initialize_worker,
                "initargs": (os.getpid(),),
                "idle_worker_timeout": _WORKER_IDLE_TIMEOUT_SECONDS,
                "max_nbytes": None,
            }
        tasks = batched(window, math.ceil(len(window) / (_TASKS_PER_WORKER * worker_count)))
        parallel = joblib.Parallel(worker_count if len(window) > 1 else 1, batch_size=1, **backend)
        start = time.perf_counter()
        try:
            with protect_imports():
                results = parallel(
                    joblib.delayed(_decode_task)(task, preprocessing) for task in tasks
                )
        except BrokenExecutor as error:
            raise LookThemError(
                "An image decoding process terminated, most likely because memory ran out."
            ) from error
        images_per_second = len(window) / (time.perf_counter() - start)
        window_size = max(4 * worker_count, min(8 * len(window), int(images_per_second)))
        yield from chain.from_iterable(results)


def _take_window[Source](
    sources: Iterator[Source], max_size: int, preprocessing: Preprocessing
) -> list[Source]:
    """Take up to `max_size` sources, or fewer if their inputs and outputs are large."""
    window, window_bytes = [], 0
    for source in islice(sources, max_size):
        window.append(source)
        window_bytes += math.prod(preprocessing.shape)
        if isinstance(source, bytes | Image.Image):
            window_bytes += len(source) if isinstance(source, bytes) else 4 * math.prod(source.size)
        if window_bytes >= _MAX_WINDOW_BYTES:
            break
    return window


def _initialize_worker(parent_pid: int) -> None:
    """Leave SIGINT to the parent, and exit when it does, even if it is killed."""
    import psutil

    def wait_for_parent() -> None:
        try:
            process = psutil.Process(parent_pid)
            while process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.5)
        finally:
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=wait_for_parent, daemon=True).start()


def _decode_task(
    sources: Iterable[EncodedImage | Image.Image], preprocessing: Preprocessing
) -> list[DecodeResult]:
    results: list[DecodeResult] = []
    for source in sources:
        try:
            results.append(decode_with_statistics(source, preprocessing))
        except ImageError as error:  # A copy, since the traceback would keep the image alive.
            results.append(type(error)(error.name, error.reason))
    return results
