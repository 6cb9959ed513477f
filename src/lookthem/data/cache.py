"""A disk cache of decoded images, so that each file is decoded once.

One split with one preprocessing has two append-only files. `pixels` holds the images back to back.
`index` holds a record for each: the cache key of its file, a digest of its pixels and its
statistics. A record is written only after its pixels are synced, so an interrupted run leaves
complete rows that the next one reuses, and rows that another process has mapped never change.
"""

import logging
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from lookthem.data.decoding import DecodedImage
from lookthem.data.imageset import RowView, compute_digest
from lookthem.data.preprocessing import Preprocessing, Shape
from lookthem.utils.errors import LookThemError
from lookthem.utils.files import get_cache_directory

logger = logging.getLogger("lookthem")

_VERSION = 4  # Increment it when decoding gives other pixels or statistics.
_KEY_BYTES = 16
_DIGEST, _STATISTICS = slice(16, 32), slice(32, 35)  # Byte ranges within a record.
_RECORD_BYTES = _STATISTICS.stop
_COMMIT_INTERVAL_SECONDS = 2.0
_LOCK_TIMEOUT_SECONDS = 2.0  # After it, the wait is logged and continues.


class LoadedImages(NamedTuple):
    """The readable images of a split."""

    images: np.ndarray | RowView  # uint8 [N, H, W, C]
    indices: np.ndarray  # [N], their indices in the split.
    statistics: np.ndarray  # uint8 [N, 3], their `PixelStatistics`.
    digest: bytes  # Of their pixels.


@contextmanager
def lock_cache_directory(directory: Path) -> Iterator[None]:
    """Create a directory of the cache, and hold its exclusive inter-process lock."""
    import filelock

    try:
        directory.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(directory / "lock")
        try:
            acquired_lock = lock.acquire(timeout=_LOCK_TIMEOUT_SECONDS)
        except filelock.Timeout:
            logger.info("Waiting for another process to fill %s", directory)
            acquired_lock = lock.acquire()
        with acquired_lock:
            yield
    except OSError as error:
        raise LookThemError(
            f"Cannot write to the cache in {directory}: {error.strerror or error}. Free disk space "
            "there, or set LOOKTHEM_CACHE to another directory."
        ) from error


def load_through_cache(
    name: str,
    preprocessing: Preprocessing,
    keys: Sequence[bytes],
    decode: Callable[[list[int]], Iterable[tuple[int, DecodedImage]]],
) -> LoadedImages:
    """Update the cache `name` for the images with these `keys`, and map them into memory.

    `decode` receives the indices of the missing or damaged images, and yields the readable ones.
    """
    identity = compute_digest(os.fsencode(f"{name}\n{preprocessing.decoding_settings}")).hex()
    directory, shape = (
        get_cache_directory() / "decoded" / f"{identity}-v{_VERSION}",
        preprocessing.shape,
    )
    with lock_cache_directory(directory):
        row_count, row_by_key = _read_index(directory, shape)
        if row_count > 2 * len(row_by_key.keys() & keys):  # Most rows are stale.
            with suppress(PermissionError):  # Windows cannot delete a mapped file.
                (directory / "pixels").unlink()
            row_count, row_by_key = _read_index(directory, shape)
        images, records = _map_rows(directory, row_count, shape)
    # Outside the lock, so that the processes of a job share one pass over the disk.
    used_rows = sorted({row_by_key[key] for key in keys if key in row_by_key})
    damaged_rows = {
        row for row in used_rows if compute_digest(images[row]) != records[row, _DIGEST].tobytes()
    }

    def find_missing_indices() -> list[int]:
        rows = enumerate(map(row_by_key.get, keys))
        return [index for index, row in rows if row is None or row in damaged_rows]

    if find_missing_indices():
        with lock_cache_directory(directory):
            _, row_by_key = _read_index(directory, shape)  # Another process may have added rows.
            if indices := find_missing_indices():
                _append_rows(directory, ((keys[index], image) for index, image in decode(indices)))
            row_count, row_by_key = _read_index(directory, shape)
            images, records = _map_rows(directory, row_count, shape)
    rows = np.array([row_by_key.get(key, -1) for key in keys], np.int64)
    readable = np.flatnonzero((rows >= 0) & ~np.isin(rows, list(damaged_rows)))
    rows = rows[readable]
    digest = compute_digest(records[rows, _DIGEST])
    return LoadedImages(RowView(images, rows), readable, records[rows, _STATISTICS], digest)


def _map_rows(directory: Path, row_count: int, shape: Shape) -> tuple[np.ndarray, np.ndarray]:
    # An empty file cannot be mapped.
    images = np.memmap(directory / "pixels", np.uint8, "r") if row_count else np.empty(0, np.uint8)
    records = np.fromfile(directory / "index", np.uint8).reshape(row_count, _RECORD_BYTES)
    return np.asarray(images).reshape(row_count, *shape), records


def _read_index(directory: Path, shape: Shape) -> tuple[int, dict[bytes, int]]:
    """Truncate any partial row, and return the row count and each key's row."""
    pixels, index, row_bytes = directory / "pixels", directory / "index", math.prod(shape)
    pixels.touch()
    index.touch()
    records = index.read_bytes()
    row_count = min(len(records) // _RECORD_BYTES, pixels.stat().st_size // row_bytes)
    for path, size in ((index, row_count * _RECORD_BYTES), (pixels, row_count * row_bytes)):
        if path.stat().st_size != size:
            os.truncate(path, size)
    offsets = enumerate(range(0, row_count * _RECORD_BYTES, _RECORD_BYTES))
    return row_count, {records[offset : offset + _KEY_BYTES]: row for row, offset in offsets}


def _append_rows(directory: Path, images: Iterable[tuple[bytes, DecodedImage]]) -> None:
    records = bytearray()

    def commit_records(pixel_file: BinaryIO) -> None:
        pixel_file.flush()
        os.fsync(pixel_file.fileno())
        with (directory / "index").open("ab") as index_file:
            index_file.write(records)
        records.clear()

    with (directory / "pixels").open("ab", buffering=2**20) as file:
        deadline = time.monotonic() + _COMMIT_INTERVAL_SECONDS
        for key, (pixels, statistics) in images:
            file.write(pixels.data)
            records += key + compute_digest(pixels) + bytes(statistics)
            if time.monotonic() > deadline:
                commit_records(file)
                deadline = time.monotonic() + _COMMIT_INTERVAL_SECONDS
        commit_records(file)
