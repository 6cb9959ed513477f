"""Scoring a model on labelled images."""

import logging
import os
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from lookthem.checkpoint.sources import ModelSource
from lookthem.checkpoint.training_images import read_training_signatures
from lookthem.data import ImageSet, open_dataset
from lookthem.inference.classifier import Classifier, load
from lookthem.inference.metrics import Evaluation
from lookthem.utils.devices import select_device
from lookthem.utils.distributed import World, join_process_group
from lookthem.utils.errors import LookThemError
from lookthem.utils.subprocesses import protect_child_processes

logger = logging.getLogger("lookthem")


def summarize_logits(
    logits: torch.Tensor, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each image's predicted class, confidence and loss."""
    log_p = logits.log_softmax(1).numpy()
    return log_p.argmax(1), np.exp(log_p.max(1)), -log_p[np.arange(len(log_p)), labels]


def score_images(
    classifier: Classifier, images: ImageSet, world: World | None = None, *, progress: bool = False
) -> Evaluation:
    """Score a non-empty image set. The batches are sharded over the processes of `world`."""
    world = world or World(classifier.device)
    batch_size = classifier.batch_size
    starts = range(0, len(images), batch_size)[world.rank :: world.size]
    disable = None if progress and world.is_main else True  # None: only on a terminal.
    batches = []
    for start in tqdm(starts, "Scoring", unit="batch", leave=False, delay=1, disable=disable):
        batch = slice(start, start + batch_size)
        logits = classifier.compute_logits(images.images[batch])
        batches.append((start, *summarize_logits(logits, images.labels[batch])))
    _, *columns = zip(*sorted(world.gather(batches), key=lambda row: row[0]), strict=True)
    predicted, confidence, losses = map(np.concatenate, columns)
    return Evaluation(images, predicted, confidence, losses)


@protect_child_processes()
def evaluate(
    model: ModelSource | Classifier,
    data: str | os.PathLike[str] | None = None,
    *,
    device: str | torch.device = "auto",
    include_training: bool = False,
    **data_options: Any,
) -> Evaluation:
    """Score `model` on the test split of `data`, else its validation split, else all of it.

    In data with no such split, the model's training images are excluded unless `include_training`
    is true. `data_options` are the fields of `DataOptions`. Under a launcher, every
    process must call this, and each gets the whole result.
    """
    keep_device = isinstance(model, Classifier) and device == "auto"
    target = load(model).device if keep_device else select_device(device)
    with join_process_group(target) as world:
        classifier = load(model, device=world.device)
        signatures = read_training_signatures(classifier.directory)
        dataset = open_dataset(data, **data_options)
        is_unsplit = dataset.evaluation is dataset.train
        if world.is_main:
            logger.info("%s", dataset.format_summary())
            if data is None:
                logger.info("The bundled digits are from MNIST's training split.")
            if is_unsplit and signatures is None:
                logger.warning(
                    "The model has no record of its training images. If any are in %s, "
                    "accuracy is overestimated.",
                    data,
                )
        images = dataset.evaluation.load(classifier.preprocessing, classifier.classes)
        mask = None if signatures is None else images.find_duplicates(signatures)
        if mask is None or include_training or not is_unsplit:
            result = score_images(classifier, images, world, progress=True)
            return replace(result, is_training_image=mask)
        if mask.all():
            raise LookThemError(
                f"all {len(images):,} images in {data} are training images of this model. Score "
                "other data, or pass --include-training (include_training=True)."
            )
        unseen = images.subset(np.flatnonzero(~mask))
        result = score_images(classifier, unseen, world, progress=True)
        return replace(result, excluded_training_count=int(mask.sum()))
