"""What a trained model learns last: its temperature, and the statistics of its training images.

Temperature scaling is from Guo et al. (2017).
"""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lookthem.checkpoint.sources import resolve_model_directory
from lookthem.checkpoint.statistics import Statistics, write_statistics
from lookthem.checkpoint.storage import read_model, write_config
from lookthem.checkpoint.training_images import read_training_signatures
from lookthem.data import ImageSet, open_dataset
from lookthem.data.augmentation import augment
from lookthem.inference.classifier import Classifier, check_logits, compute_head_inputs
from lookthem.inference.unfamiliarity import (
    Descriptors,
    compute_pixel_features,
    describe_images,
    fit_statistics,
)
from lookthem.models.backbone import get_linear_head
from lookthem.training.chunks import map_chunks
from lookthem.utils.devices import select_device
from lookthem.utils.distributed import World
from lookthem.utils.errors import LookThemError

HeadInputFunction = Callable[[ImageSet, np.ndarray], Tensor]

MIN_CALIBRATION_IMAGES = 10
_MIN_THRESHOLD_IMAGES = 20  # Fewer have no 95th percentile.
_MAX_HELD_OUT_IMAGES, _MAX_TRAINING_IMAGES = 5000, 512
_CANDIDATE_TEMPERATURES = np.geomspace(1 / 8, 8, 241).round(3).tolist()
# Distorted training images are a proxy for held-out ones. It gives a threshold, but a temperature
# only if there are too many images to memorise.
_DISTORTION: dict[str, Any] = {"shift": 0.15, "zoom": 0.3, "rotate": 25.0}
_MIN_UNMEMORISED_IMAGES = 10_000
_THRESHOLD_PROXY_IMAGES, _TEMPERATURE_PROXY_IMAGES = 128, 2000


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """The divisor of `logits` [N, classes] that minimizes the cross-entropy.

    The targets are smoothed by 1 / (N + 2), as in Platt scaling. Otherwise a few images that are
    all classified correctly would drive every probability to 0 or 1.
    """
    smoothing = 1 / (len(labels) + 2)

    def compute_loss(temperature: float) -> tuple[float, float]:
        loss = F.cross_entropy(logits / temperature, labels, label_smoothing=smoothing)
        return loss.item(), abs(temperature - 1)

    return min(_CANDIDATE_TEMPERATURES, key=compute_loss)


def calibrate_classifier(
    classifier: Classifier,
    train: ImageSet,
    validation: ImageSet,
    held_out_indices: np.ndarray,
    world: World,
    extract: HeadInputFunction,
) -> tuple[float, Statistics]:
    """The temperature and the statistics of `classifier`. Every process must call this.

    Args:
        held_out_indices: Those of `validation` that are not training images. There may be none.
        extract: As `extract_head_inputs`, but it may answer from a cache.
    """

    def describe_sample(images: ImageSet, indices: np.ndarray) -> tuple[Descriptors, Tensor]:
        return _describe_sample(classifier, images, indices, extract(images, indices))

    generator, temperature, reference = np.random.default_rng(0), None, None
    order = generator.permutation(len(train))
    if len(held_out_indices) >= MIN_CALIBRATION_IMAGES:
        indices = np.sort(generator.permutation(held_out_indices)[:_MAX_HELD_OUT_IMAGES])
        reference, logits = describe_sample(validation, indices)
        temperature = fit_temperature(logits, torch.from_numpy(validation.labels[indices]))
    if reference is None or len(reference.margins) < _MIN_THRESHOLD_IMAGES:
        fits_temperature = temperature is None and len(train) >= _MIN_UNMEMORISED_IMAGES
        count = _TEMPERATURE_PROXY_IMAGES if fits_temperature else _THRESHOLD_PROXY_IMAGES
        indices, order = np.split(order, [min(count, max(1, len(train) // 3))])
        head_inputs = extract_head_inputs(classifier, world, train, indices, is_distorted=True)
        # The distortion blurs, so the pixel statistics are those of the original images.
        reference, logits = _describe_sample(classifier, train, indices, head_inputs)
        if fits_temperature:
            temperature = fit_temperature(logits, torch.from_numpy(train.labels[indices]))
    training, _ = describe_sample(train, np.sort(order[:_MAX_TRAINING_IMAGES]))
    return world.run_on_main(lambda: (temperature or 1.0, fit_statistics(training, reference)))


def extract_head_inputs(
    classifier: Classifier,
    world: World,
    images: ImageSet,
    indices: np.ndarray,
    *,
    is_distorted: bool = False,
) -> Tensor:
    """The head's input for the `images` at `indices`, on the CPU, sharded over processes."""

    def run_batch(batch: np.ndarray) -> Tensor:
        pixels = torch.from_numpy(images.images[batch])
        if is_distorted:
            pixels = augment(pixels, seed=0, epoch=0, indices=torch.tensor(batch), **_DISTORTION)
        x = classifier.preprocessing.normalize(classifier.match_polarity(pixels.to(world.device)))
        return compute_head_inputs(classifier.network, x)

    return map_chunks(run_batch, indices, classifier.batch_size, world)


def calibrate_saved_model(
    directory: str | os.PathLike[str], data: str | os.PathLike[str], **data_options: Any
) -> None:
    """Add statistics, and a temperature if it has none, to a model that was trained on `data`.

    Its weights are not written. `data_options` are the fields of `DataOptions`.
    """
    path = resolve_model_directory(Path(directory))
    classifier = Classifier(*read_model(path))  # Its present statistics may be damaged.
    classifier.network.to(select_device("auto"), memory_format=torch.channels_last)  # type: ignore[call-overload]
    dataset = open_dataset(data, **data_options)
    if dataset.train is None:
        raise LookThemError(f"{dataset.name} has no training images, only a test split.")
    config, held_out = classifier.config, np.arange(0)
    train = images = dataset.train.load(config.preprocessing, config.classes)
    if (signatures := read_training_signatures(path)) is not None:
        if (is_training := train.find_duplicates(signatures)).sum() < 2:
            raise LookThemError(f"The model in {path} was not trained on {data}.")
        train, held_out = images.subset(np.flatnonzero(is_training)), np.flatnonzero(~is_training)
    world = World(classifier.device)
    extract = partial(extract_head_inputs, classifier, world)
    temperature, statistics = calibrate_classifier(
        classifier, train, images, held_out, world, extract
    )
    write_statistics(path, statistics, classifier.network)
    if config.temperature == 1 != temperature:
        write_config(path, replace(config, temperature=temperature))


@torch.no_grad()
def _describe_sample(
    classifier: Classifier, images: ImageSet, indices: np.ndarray, head_inputs: Tensor
) -> tuple[Descriptors, Tensor]:
    """The descriptors and the uncalibrated logits of the `images` at `indices`."""
    logits = get_linear_head(classifier.network)(head_inputs.to(classifier.device)).cpu()
    check_logits(logits)
    batch_size = classifier.batch_size
    pixel_features = [
        compute_pixel_features(classifier.match_polarity(torch.from_numpy(images.images[batch])))
        for batch in np.split(indices, range(batch_size, len(indices), batch_size))
    ]
    return describe_images(torch.cat(pixel_features), head_inputs, logits), logits
