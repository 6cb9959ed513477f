"""MNIST's IDX files, gzipped or not, as Fashion-MNIST, KMNIST and EMNIST also use them."""

import gzip
import math
import re
import struct
from pathlib import Path

import numpy as np

from lookthem.data.sources.common import Splits, build_array_split, wrap_read_errors
from lookthem.data.walking import Directory
from lookthem.utils.errors import LookThemError

MAX_BYTES = 2**30  # The largest part of EMNIST has 547 million.
MAX_IMAGES = 2_000_000

_FILE_NAME = re.compile(
    r"(.*?)(train|t10k|test)[-_.](images|labels)[-_.]idx\d[-_.]ubyte(\.gz)?", re.I
)
_CHUNK_BYTES = 2**22


def read_idx(directory: Directory) -> Splits:
    files: dict[tuple[str, str], Path] = {}
    prefixes = set()
    for file in directory.other_files:
        if (match := _FILE_NAME.fullmatch(file.name.lower())) and file.is_file():
            prefixes.add(match[1])
            files.setdefault(("train" if match[2] == "train" else "test", match[3]), file)
    if len(prefixes) > 1:
        raise LookThemError(
            f"{directory} holds the IDX files of several data sets. Give each its own directory."
        )
    splits = {}
    for (split, kind), file in files.items():
        other_kind = "labels" if kind == "images" else "images"
        if (split, other_kind) not in files:
            raise LookThemError(f"{file} has no file of {other_kind} beside it.")
        if kind == "images":
            labels = _read_array(files[split, other_kind], dimensions=1)
            images = _read_array(file, dimensions=3, count=len(labels))
            if file.name.lower().startswith("emnist"):  # It stores each image column by column.
                images = images.transpose(0, 2, 1)
            splits[split] = build_array_split(
                file, split, images[..., None], labels, [*map(str, range(256))]
            )
    return splits


def _read_array(path: Path, dimensions: int, count: int | None = None) -> np.ndarray:
    """Read an IDX file of unsigned bytes, with `count` entries if that is given."""
    with wrap_read_errors(path), path.open("rb") as raw:
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
        header = file.read(4 + 4 * dimensions)
        if len(header) < 4 + 4 * dimensions or header[:4] != bytes([0, 0, 8, dimensions]):
            raise LookThemError(f"{path} is not a {dimensions}-dimensional IDX file of bytes.")
        shape = struct.unpack(f">{dimensions}I", header[4:])
        size = math.prod(shape)
        if not 0 < size <= MAX_BYTES or shape[0] > MAX_IMAGES:
            raise LookThemError(
                f"{path} declares a size of {'x'.join(map(str, shape))}. An IDX file must hold "
                f"1 to {MAX_IMAGES:,} entries, and at most {MAX_BYTES:,} bytes."
            )
        if count not in (None, shape[0]):
            raise LookThemError(f"{path} declares {shape[0]:,} images for {count:,} labels.")
        # Allocation is bounded by both the actual and the declared size.
        data = bytearray()
        while chunk := file.read(min(_CHUNK_BYTES, size + 1 - len(data))):
            data += chunk
    if len(data) != size:
        raise LookThemError(
            f"{path} is damaged: it holds {'more' if len(data) > size else 'fewer'} than the "
            f"{size:,} bytes that its header declares."
        )
    return np.frombuffer(data, np.uint8).reshape(shape)
