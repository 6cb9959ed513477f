"""Loads a data set as training, validation and test images. No later stage reads the data set."""

import logging
from dataclasses import dataclass, replace

import numpy as np

from lookthem.checkpoint.initial_model import InitialModel
from lookthem.checkpoint.training_images import read_training_signatures
from lookthem.data import Dataset, ImageSet, MissingDecoderError, Preprocessing
from lookthem.training.config import TrainConfig
from lookthem.training.recipes import select_image_size
from lookthem.utils.errors import LookThemError

logger = logging.getLogger("lookthem")

_VALIDATION_FRACTION, _MAX_VALIDATION_IMAGES = 0.1, 2000


@dataclass(frozen=True)
class Splits:
    preprocessing: Preprocessing
    train: ImageSet
    validation: ImageSet | None
    test: ImageSet | None
    signatures: np.ndarray  # Of the training images, including those of the model to fine-tune.
    duplicate_masks: dict[str, np.ndarray]  # By split, True for a duplicate of a training image.
    skipped_count: int  # Files that are unreadable, or of a class with no training image.
    unlabelled_count: int


def load_splits(
    dataset: Dataset,
    options: TrainConfig,
    initial_model: InitialModel | None,
    format_1_channels: int | None,
) -> Splits:
    """Decode `dataset`, and hold out validation images if it has none.

    Args:
        initial_model: The model to fine-tune.
        format_1_channels: Given to resume a format 1 run, on the pixels and the split that it had.
    """
    if dataset.train is None:
        raise LookThemError(f"{dataset.name} has no training images, only a test split.")
    initial = initial_model.preprocessing if initial_model else None
    height, width = initial.shape[:2] if initial else select_image_size(dataset.train.image_size)
    if options.image_size:
        height = width = options.image_size
    if format_1_channels:
        base = initial or Preprocessing(height, width, format_1_channels)
        preprocessing = replace(base, height=height, width=width, apply_profiles=False)
    else:
        preprocessing = dataset.train.fit_preprocessing(height, width, initial)
    train = dataset.train.load(preprocessing)
    if len(train.classes) < 2:
        raise LookThemError(
            f"Training needs two classes or more, and every image in {dataset.train.origin} is of "
            f"the class {train.classes[0]!r}. Put each class in its own directory."
        )
    fraction, validation, test, skipped_count = options.validation, None, None, train.skipped
    may_overlap = bool(format_1_channels)
    if dataset.val and not fraction:
        validation, may_overlap = dataset.val.load(preprocessing, train.classes), True
        skipped_count += validation.skipped
    else:
        if fraction is None:
            fraction = min(_VALIDATION_FRACTION, _MAX_VALIDATION_IMAGES / len(train))
        parts = train.split_validation(fraction, options.seed, exact_only=bool(format_1_channels))
        if all(parts):
            train, validation = parts
    if options.test and dataset.test:
        try:
            test = dataset.test.load(preprocessing, train.classes)
        except MissingDecoderError:
            raise
        except LookThemError as error:
            logger.warning("The test split will not be scored. %s", error)
        skipped_count += len(dataset.test) - len(test or ())
    masks, signatures = {}, train.signatures
    inherited = read_training_signatures(initial_model.directory) if initial_model else None
    if inherited is not None:
        signatures, may_overlap = np.unique(np.vstack([inherited, signatures]), axis=0), True
    for name, images in (("validation", validation if may_overlap else None), ("test", test)):
        if images and (mask := images.find_duplicates(signatures)).any():
            masks[name] = mask
            logger.warning(
                f"{mask.sum():,} of {len(images):,} {name} images duplicate training images, so "
                f"{name} accuracy is overestimated."
            )
    if initial is None:
        preprocessing = preprocessing.fit_normalization(train.images)
    counts = skipped_count, dataset.unlabelled_count
    return Splits(preprocessing, train, validation, test, signatures, masks, *counts)


def format_fingerprint(images: ImageSet | None) -> str | None:
    return f"{len(images):,} images (fingerprint {images.fingerprint[:12]})" if images else None
