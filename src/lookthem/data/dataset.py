"""A listing of labelled images, before any of them is decoded."""

import json
import logging
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import compress

import numpy as np
from PIL import Image

from lookthem.data.cache import LoadedImages
from lookthem.data.color import fit_color_settings
from lookthem.data.decoding import ImageError, MissingDecoderError, open_image
from lookthem.data.imageset import ImageSet, RowView, SkippedFile, compute_digest
from lookthem.data.names import match_classes, merge_spellings, normalize_class_name
from lookthem.data.parallel import log_skipped_image
from lookthem.data.preprocessing import Preprocessing, Shape
from lookthem.data.stores import Store
from lookthem.utils.errors import LookThemError, format_truncated_list

logger = logging.getLogger("lookthem")

SPLIT_NAMES = ("train", "val", "test")

_SHAPE_SAMPLE_SIZE = 100


class Split:
    """The images of one split, with a name and a class name for each.

    `origin` is the file or directory that supplies the labels, and `label_source` the part of it
    that does. Classes are sorted by name unless the source gives a `class_order`.
    """

    def __init__(
        self,
        origin: object,
        store: Store,
        names: Sequence[str],
        labels: Sequence[str],
        class_order: Sequence[str] = (),
        label_source: str = "the labels",
    ) -> None:
        self.origin, self.store, self.names = str(origin), store, names
        self.label_source = label_source
        class_names = merge_spellings(labels)
        ranks = {normalize_class_name(name): rank for rank, name in enumerate(class_order)}
        self.classes = tuple(
            sorted(set(class_names.values()), key=lambda name: (ranks.get(name, 0), name))
        )
        indices = {name: index for index, name in enumerate(self.classes)}
        self.labels = np.array([indices[class_names[label]] for label in labels], np.int64)
        self._fitted_load: dict[tuple, tuple[LoadedImages, list[SkippedFile]]] = {}

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def image_size(self) -> tuple[int, int]:
        """The median native height and width of a sample."""
        return self._sample_shape[:2]

    @cached_property
    def _sample_shape(self) -> Shape:
        evenly_spaced = np.linspace(0, len(self) - 1, _SHAPE_SAMPLE_SIZE).astype(np.int64)
        first_of_each_class = np.unique(self.labels, return_index=True)[1]
        indices = np.union1d(evenly_spaced, first_of_each_class).tolist()
        if not (shapes := list(self.store.read_shapes(indices))):
            return 32, 32, 3  # `load` reports each image's error.
        heights, widths, channels = map(sorted, zip(*shapes, strict=True))
        return heights[len(shapes) // 2], widths[len(shapes) // 2], channels[-1]

    def fit_preprocessing(
        self, height: int, width: int, initial: Preprocessing | None = None
    ) -> Preprocessing:
        """Choose `channels`, `white_level` and `background` from all the images.

        `initial` belongs to a model to fine-tune, and fixes `channels`, `mean` and `std`. The
        images are decoded with provisional settings, which `load` reuses if they prove right.
        """
        if initial:
            provisional = replace(initial, height=height, width=width)
        else:
            provisional = Preprocessing(height, width, self._sample_shape[2])
        loaded, skipped_files = self._load_images(provisional)
        self._fitted_load = {provisional.decoding_settings: (loaded, skipped_files)}
        if not len(loaded.indices):
            return provisional
        result = fit_color_settings(provisional, loaded.statistics, self.labels[loaded.indices])
        if loaded.statistics[:, 0].max() > result.channels:
            if initial:
                logger.warning("The model to fine-tune takes greyscale, so colour is discarded.")
            else:
                result = replace(result, channels=3, mean=(), std=())
        return result

    def load(self, preprocessing: Preprocessing, classes: Sequence[str] | None = None) -> ImageSet:
        """Decode the images, and index their labels by name into `classes`.

        Unreadable images, and those of a class not in `classes`, are logged and skipped. Without
        `classes`, the split's own are used, and each must have a readable image.
        """
        if classes is None:
            class_indices = np.arange(len(self.classes))
        else:
            class_indices = np.array(match_classes(self.classes, classes), np.int64)
            self._check_unknown_classes(class_indices < 0, classes)
        fitted_load = self._fitted_load.pop(preprocessing.decoding_settings, None)
        loaded, skipped_files = fitted_load or self._load_images(preprocessing)
        for file in skipped_files:
            log_skipped_image(ImageError(*file))
        labels = class_indices[self.labels[loaded.indices]]
        if not len(known := np.flatnonzero(labels >= 0)):
            raise LookThemError(f"None of the images in {self.origin} could be read.")
        if classes is None:
            self._check_empty_classes(labels, skipped_files)
        classes = tuple(self.classes if classes is None else classes)
        metadata = json.dumps([classes, loaded.images.shape]).encode()
        skipped_files += [
            SkippedFile(self.names[i], f"the model has no class {self.classes[self.labels[i]]}")
            for i in loaded.indices[labels < 0].tolist()
        ]
        return ImageSet(
            loaded.images if len(known) == len(labels) else RowView(loaded.images, known),
            labels[known],
            classes,
            [self.names[index] for index in loaded.indices[known].tolist()],
            fingerprint=compute_digest(loaded.digest, labels, metadata).hex(),
            skipped=len(self) - len(known),
            skipped_files=tuple(skipped_files),
            open_source=partial(self._open_original, preprocessing),
            source_indices=loaded.indices[known],
        )

    def _load_images(self, preprocessing: Preprocessing) -> tuple[LoadedImages, list[SkippedFile]]:
        skipped_files = []

        def record_error(index: int, error: ImageError) -> None:
            if isinstance(error, MissingDecoderError):
                raise MissingDecoderError(self.names[index], error.reason)
            skipped_files.append(SkippedFile(self.names[index], error.reason))

        return self.store.load_images(preprocessing, record_error), skipped_files

    def _open_original(self, preprocessing: Preprocessing, index: int) -> Image.Image:
        (source,) = self.store.read_images([index])
        return open_image(source, preprocessing)

    def _check_empty_classes(self, labels: np.ndarray, skipped_files: list[SkippedFile]) -> None:
        is_empty = np.bincount(labels, minlength=len(self.classes)) == 0
        if is_empty.any():
            name = self.names[np.flatnonzero(is_empty[self.labels])[0]]
            raise LookThemError(
                f"These classes in {self.origin} have no readable image: "
                f"{format_truncated_list(compress(self.classes, is_empty))}. For example, {name}: "
                f"{dict(skipped_files).get(name)}. Repair their files, or remove those classes."
            )

    def _check_unknown_classes(self, is_unknown: np.ndarray, classes: Sequence[str]) -> None:
        names = list(compress(self.classes, is_unknown))
        if is_unknown.all():
            raise LookThemError(
                f"The model has none of the classes in {self.origin}: "
                f"{format_truncated_list(names)}. Its classes are {format_truncated_list(classes)}."
            )
        if names:
            logger.warning(
                "Skipped %d of the %d images in %s, whose classes the model lacks: %s",
                *(is_unknown[self.labels].sum(), len(self), self.origin, ", ".join(names)),
            )


@dataclass(frozen=True)
class Dataset:
    """Up to three splits. Data that has no split is all in `train`."""

    name: str
    train: Split | None = None
    val: Split | None = None
    test: Split | None = None
    unlabelled_count: int = 0  # Images and rows that are excluded for having no label.
    exclusions: tuple[str, ...] = ()  # A description of each part of the data that is not used.

    @property
    def evaluation(self) -> Split:
        """The split to score a model on: test, else val, else train."""
        return next(split for split in (self.test, self.val, self.train) if split)

    @property
    def classes(self) -> tuple[str, ...]:
        """The classes that have training images."""
        return (self.train or self.evaluation).classes

    def format_summary(self) -> str:
        """Describe the splits, classes, counts, label sources and exclusions."""
        lines = [f"Data: {self.name}"]
        for name in SPLIT_NAMES:
            if split := getattr(self, name):
                counts = zip(split.classes, np.bincount(split.labels), strict=True)
                classes = format_truncated_list(f"{label}: {count:,}" for label, count in counts)
                lines += [
                    f"  {name}: {len(split):,} images, {len(split.classes):,} classes ({classes})",
                    f"    from {split.label_source} in {split.origin}",
                ]
        lines += [f"  not used: {text}" for text in self.exclusions]
        # File names can contain terminal control characters.
        return "\n".join(
            "".join(
                c if c.isprintable() or unicodedata.category(c) == "Zs" else ascii(c)[1:-1]
                for c in line
            )
            for line in lines
        )
