"""Types and helpers that the readers share."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from lookthem.data.dataset import Split
from lookthem.data.stores import ArrayStore
from lookthem.utils.errors import LookThemError, format_truncated_list

Splits = dict[str, Split]  # By "train", "val" and "test".


class NoDataError(LookThemError):
    """A file or directory that has no labelled images, as opposed to damaged or ambiguous ones."""


class UnusableTableError(LookThemError):
    """A table that may hold the labels, but is a spreadsheet or has no clear column of them."""


@dataclass
class Exclusions:
    """The parts of the data that are not used, for the summary."""

    descriptions: list[str] = field(default_factory=list)
    unlabelled_count: int = 0

    def add(self, reason: str, items: Iterable[object]) -> None:
        if names := format_truncated_list(items):
            self.descriptions.append(f"{reason}: {names}")

    def add_unlabelled(self, names: Sequence[str]) -> None:
        self.unlabelled_count += len(names)
        self.add(f"{len(names):,} with no label", names)


@contextmanager
def wrap_read_errors(path: object, *error_types: type[Exception]) -> Iterator[None]:
    """Convert a failure to read or decompress `path` to a `LookThemError`."""
    error_types += (OSError, EOFError, zlib.error, UnicodeError)
    try:
        yield
    except error_types as error:
        reason = getattr(error, "strerror", None) or error
        raise LookThemError(f"Cannot read {path}: {reason}") from error


def build_array_split(
    origin: Path, split: str, images: np.ndarray, labels: np.ndarray, classes: Sequence[str]
) -> Split:
    """Build a split from uint8 [N, H, W, C] pixels, and labels that index `classes`."""
    names = [f"{split} #{index}" for index in range(len(images))]
    return Split(origin, ArrayStore(images), names, [classes[i] for i in labels.tolist()], classes)
