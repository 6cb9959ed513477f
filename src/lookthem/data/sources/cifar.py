"""The binary version of CIFAR-10."""

import logging
import re
from pathlib import Path

import numpy as np

from lookthem.data.sources.common import Splits, build_array_split, wrap_read_errors
from lookthem.data.walking import Directory
from lookthem.utils.errors import LookThemError

logger = logging.getLogger("lookthem")

MAX_BYTES = 2**28  # The published files have 184 million.

CLASSES = (
    *("airplane", "automobile", "bird", "cat", "deer"),
    *("dog", "frog", "horse", "ship", "truck"),
)

_RECORD_BYTES = 1 + 3 * 32 * 32  # A label, then the red, green and blue planes.
_BATCH_NAME = re.compile(r"(data_batch_[1-5]|test_batch)(\.bin)?", re.I)


def read_cifar(directory: Directory) -> Splits:
    files = [
        file
        for file in directory.other_files
        if _BATCH_NAME.fullmatch(file.name) and file.is_file()
    ]
    if not all(file.suffix for file in files):
        raise LookThemError(
            f"{directory} is the Python version of CIFAR-10, which is pickled and could run code. "
            "Give the name cifar10 to download the binary version, or cifar-10-binary.tar.gz."
        )
    with wrap_read_errors(directory):
        if sum(file.stat().st_size for file in files) > MAX_BYTES:
            raise LookThemError(
                f"{directory} holds more than CIFAR-10's limit of {MAX_BYTES:,} bytes."
            )
    splits = {}
    for split, prefix in (("train", "data"), ("test", "test")):
        batches = [_read_records(file) for file in files if file.name.lower().startswith(prefix)]
        if split == "train" and 0 < len(batches) < 5:
            logger.warning("%s has %d of CIFAR-10's 5 training batches.", directory, len(batches))
        if batches:
            labels = np.concatenate([batch[:, 0] for batch in batches])
            images = np.empty((len(labels), 32, 32, 3), np.uint8)
            planes = [batch[:, 1:].reshape(-1, 3, 32, 32) for batch in batches]
            np.concatenate(planes, out=images.transpose(0, 3, 1, 2))
            splits[split] = build_array_split(Path(directory.path), split, images, labels, CLASSES)
    return splits


def _read_records(path: Path) -> np.ndarray:
    with wrap_read_errors(path):
        data = path.read_bytes()
    if not data or len(data) % _RECORD_BYTES:
        raise LookThemError(
            f"{path} is damaged: its {len(data):,} bytes are not a multiple of the record size, "
            f"{_RECORD_BYTES:,}."
        )
    records = np.frombuffer(data, np.uint8).reshape(-1, _RECORD_BYTES)
    if (max_label := records[:, 0].max()) >= len(CLASSES):
        raise LookThemError(f"{path} is damaged: it has the label {max_label}, outside 0 to 9.")
    return records
