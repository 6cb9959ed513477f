"""Decoded images with their labels, and the validation split."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from lookthem.data.duplicates import compute_signatures, find_duplicates, group_duplicates
from lookthem.utils.errors import LookThemError

_MIN_OVERSIZED_GROUP = 10


class RowView:
    """Selected rows of a large array. Indexing copies only the requested rows."""

    def __init__(self, array: "np.ndarray | RowView", rows: np.ndarray) -> None:
        self._array: np.ndarray = array._array if isinstance(array, RowView) else array
        self._rows: np.ndarray = array._rows[rows] if isinstance(array, RowView) else rows
        self.shape: tuple[int, ...] = (len(rows), *array.shape[1:])
        self.dtype = self._array.dtype
        self.nbytes = len(rows) * self._array[:1].nbytes

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> np.ndarray:
        return self._array.take(self._rows[index], axis=0)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)


class SkippedFile(NamedTuple):
    name: str
    reason: str


@dataclass(frozen=True, eq=False)
class ImageSet:
    """Images at a model's size. They may be larger than memory, so index `images` by batch."""

    images: np.ndarray | RowView  # uint8 [N, H, W, C]
    labels: np.ndarray  # int64 [N], indices into `classes`
    classes: tuple[str, ...]
    names: Sequence[str]  # Each image's name in reports.
    fingerprint: str = ""  # Of the pixels, labels and class names; not of paths or timestamps.
    skipped: int = 0  # The number of images that are unreadable or of an unknown class.
    skipped_files: tuple[SkippedFile, ...] = ()
    open_source: Callable[[int], Image.Image] | None = None  # Takes one of `source_indices`.
    source_indices: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def subset(self, indices: np.ndarray) -> "ImageSet":
        """Select the images at `indices`, without copying their pixels."""
        indices = np.asarray(indices, np.int64)
        result = replace(
            self,
            images=RowView(self.images, indices),
            labels=self.labels[indices],
            names=[self.names[index] for index in indices.tolist()],
            fingerprint=compute_digest(self.fingerprint.encode(), indices).hex(),
            source_indices=None if self.source_indices is None else self.source_indices[indices],
        )
        if "signatures" in vars(self):
            vars(result)["signatures"] = self.signatures[indices]
        return result

    def open_original(self, index: int) -> Image.Image:
        """Return an image in RGB at its native size. Raises `ImageError` if its file is gone."""
        if self.open_source is None or self.source_indices is None:
            return Image.fromarray(
                np.broadcast_to(self.images[index], (*self.images.shape[1:3], 3))
            )
        return self.open_source(int(self.source_indices[index]))

    @cached_property
    def signatures(self) -> np.ndarray:
        """uint8 [N, K] thumbnails, by which duplicates are detected."""
        return compute_signatures(self.images)

    def find_duplicates(self, reference_signatures: np.ndarray) -> np.ndarray:
        """Return a mask of the images that have an exact or near duplicate in the reference."""
        return find_duplicates(self.signatures, reference_signatures)

    def split_validation(
        self, fraction: float, seed: int, *, exact_only: bool = False
    ) -> tuple["ImageSet", "ImageSet"]:
        """Return the training and validation images. A group of duplicates stays in one of them.

        `exact_only` groups only images with equal pixels and labels, as format 1 runs did.
        """
        if not fraction:
            groups = np.arange(len(self))
        else:
            groups = self._group_exact_copies() if exact_only else group_duplicates(self.signatures)
        candidates, sizes = np.unique(groups, return_counts=True)
        if not exact_only:  # One huge group must not take most of the training images with it.
            candidates = candidates[sizes <= max(2 * fraction * len(self), _MIN_OVERSIZED_GROUP)]
        selected = candidates[split_validation(self.labels[candidates], fraction, seed)[1]]
        # A group can span classes, and so contain every image of a rare one.
        is_orphan = ~np.isin(self.labels, self.labels[~np.isin(groups, selected)])
        is_held_out = np.isin(groups, np.setdiff1d(selected, groups[is_orphan]))
        validation = self.subset(np.flatnonzero(is_held_out))
        training = self.subset(np.flatnonzero(~is_held_out))
        return training, replace(validation, skipped=0, skipped_files=())

    def _group_exact_copies(self) -> np.ndarray:
        """Return, for each image, the index of the first with the same pixels and label."""
        first_indices: dict[bytes, int] = {}
        keys = (
            compute_digest(self.images[i].tobytes(), label) for i, label in enumerate(self.labels)
        )
        return np.array([first_indices.setdefault(key, i) for i, key in enumerate(keys)], np.int64)


def split_validation(
    labels: np.ndarray, fraction: float, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return training and validation indices into `labels`, stratified by class.

    Each class keeps at least one training image, and has at least one validation image unless
    `fraction` is 0 or it has only one image.
    """
    if not 0 <= fraction < 1:
        raise LookThemError(f"The validation fraction must be in [0, 1), not {fraction}.")
    order = np.random.default_rng(seed % 2**64).permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    _, starts, counts = np.unique(labels[order], return_index=True, return_counts=True)
    quotas = np.minimum(np.maximum(np.round(counts * fraction), fraction > 0), counts - 1)
    is_held_out = np.arange(len(labels)) < np.repeat(starts + quotas, counts)
    return np.sort(order[~is_held_out]), np.sort(order[is_held_out])


def compute_digest(*parts: Any) -> bytes:
    """Return a 16-byte hash of bytes objects or contiguous arrays."""
    sha = hashlib.sha256()
    for part in parts:
        sha.update(part)
    return sha.digest()[:16]
