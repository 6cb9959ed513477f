"""A model's predictions for labelled images, and the metrics derived from them."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from lookthem.data import ImageSet

_Z_95 = NormalDist().inv_cdf(0.975)
_CALIBRATION_BINS = 10


class ClassScore(NamedTuple):
    accuracy: float  # The class's recall.
    count: int  # type: ignore[assignment]
    precision: float | None  # None if the class is never predicted.
    f1: float


class Confusion(NamedTuple):
    label: str
    predicted: str
    count: int  # type: ignore[assignment]


class CalibrationBin(NamedTuple):
    confidence: float
    accuracy: float
    count: int  # type: ignore[assignment]


def compute_accuracy_interval(accuracy: float, count: int) -> tuple[float, float]:
    """The 95% Wilson score interval of an accuracy measured on `count` independent images."""
    k = _Z_95**2 / count
    center, radius = accuracy + k / 2, math.sqrt(k * accuracy * (1 - accuracy) + k * k / 4)
    return max(0.0, (center - radius) / (1 + k)), min(1.0, (center + radius) / (1 + k))


def format_accuracy(accuracy: float, count: int) -> str:
    low, high = compute_accuracy_interval(accuracy, count)
    return f"{accuracy:.2%} of {count:,} images (95% CI {low:.1%} to {high:.1%})"


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """Predictions for `images`. Each array has one entry per image."""

    images: ImageSet
    predicted: np.ndarray  # Indices into `images.classes`.
    confidence: np.ndarray  # The probability of the predicted class.
    losses: np.ndarray  # Cross-entropy.
    is_training_image: np.ndarray | None = None  # True for a duplicate of a training image.
    excluded_training_count: int = 0  # Training images that were removed before scoring.

    @property
    def count(self) -> int:
        return len(self.images)

    @property
    def skipped(self) -> int:
        return self.images.skipped

    @property
    def is_correct(self) -> np.ndarray:
        return self.images.labels == self.predicted

    @property
    def accuracy(self) -> float:
        return float(self.is_correct.mean())

    @property
    def accuracy_interval(self) -> tuple[float, float]:
        return compute_accuracy_interval(self.accuracy, self.count)

    @property
    def loss(self) -> float:
        return float(self.losses.mean(dtype=np.float64))

    @property
    def duplicate_count(self) -> int:
        """How many of the scored images duplicate training images."""
        return 0 if self.is_training_image is None else int(self.is_training_image.sum())

    @cached_property
    def without_training_images(self) -> "Evaluation | None":
        """The evaluation of the other images, if some but not all duplicate training images."""
        if self.is_training_image is None or self.duplicate_count in (0, self.count):
            return None
        rows = np.flatnonzero(~self.is_training_image)
        images = self.images.subset(rows)
        return Evaluation(images, self.predicted[rows], self.confidence[rows], self.losses[rows])

    @cached_property
    def by_class(self) -> dict[str, ClassScore]:
        """The score of each class that has images."""
        labels, classes = self.images.labels, self.images.classes
        counts = np.bincount(labels).tolist()
        correct = np.bincount(labels, self.is_correct).tolist()
        predicted = np.bincount(self.predicted, minlength=len(classes)).tolist()
        return {
            classes[i]: ClassScore(
                accuracy=correct[i] / count,
                count=count,
                precision=correct[i] / predicted[i] if predicted[i] else None,
                f1=2 * correct[i] / (count + predicted[i]),
            )
            for i, count in enumerate(counts)
            if count
        }

    @property
    def mean_class_accuracy(self) -> float:
        return float(np.mean([score.accuracy for score in self.by_class.values()]))

    def confusions(self, limit: int | None = 10) -> list[Confusion]:
        """The misclassified (label, prediction) pairs, most frequent first."""
        pairs = np.stack([self.images.labels, self.predicted], 1)[~self.is_correct].tolist()
        return [
            Confusion(self.images.classes[label], self.images.classes[predicted], count)
            for (label, predicted), count in Counter(map(tuple, pairs)).most_common(limit)
        ]

    def compute_calibration(self) -> list[CalibrationBin]:
        """Mean confidence and accuracy in equally populated bins, by ascending confidence."""
        bin_count = min(_CALIBRATION_BINS, math.isqrt(self.count) // 2 or 1)
        return [
            CalibrationBin(float(self.confidence[i].mean()), self.is_correct[i].mean(), len(i))
            for i in np.array_split(np.argsort(self.confidence, kind="stable"), bin_count)
        ]

    def to_json(self) -> dict[str, Any]:
        names = ("accuracy", "accuracy_interval", "count", "mean_class_accuracy")
        counts = ("skipped", "excluded_training_count", "duplicate_count")
        unseen = self.without_training_images
        return {name: getattr(self, name) for name in (*names, *counts)} | {
            "without_training_images": unseen and {name: getattr(unseen, name) for name in names},
            "by_class": {name: score._asdict() for name, score in self.by_class.items()},
            "confusions": [confusion._asdict() for confusion in self.confusions()],
        }

    def __repr__(self) -> str:
        return f"<Evaluation: accuracy {format_accuracy(self.accuracy, self.count)}>"
