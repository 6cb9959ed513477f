"""The result of a finished run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from lookthem.inference.metrics import format_accuracy
from lookthem.training.run_directory import REPORT_FILE


@dataclass(frozen=True)
class TrainResult:
    """A finished run.

    Attributes:
        path: The model's directory.
        scores: For each split that was scored, "validation" and "test" or else "training", its
            `accuracy`, `mean_class_accuracy`, `loss` and `count`. A split that repeats training
            images also has `duplicate_count` and, unless all do, `accuracy_without_duplicates`.
        history: The rows of metrics.csv, one for each epoch.
        skipped: The number of files that are unreadable, or of a class with no training image.
        unlabelled: The number of images that were excluded for having no label.
    """

    path: Path
    scores: dict[str, dict[str, Any]]
    history: list[dict[str, Any]]
    skipped: int = 0
    unlabelled: int = 0

    @classmethod
    def from_record(cls, path: Path, record: dict[str, Any]) -> Self:
        counts = {name: record.get(name, 0) for name in ("skipped", "unlabelled")}
        return cls(path, record["scores"], record["history"], **counts)

    @property
    def accuracy(self) -> float | None:
        """Test accuracy, else validation accuracy. A split of only training images has none."""
        for score in filter(None, map(self.scores.get, ("test", "validation"))):
            if score.get("duplicate_count") != score["count"]:
                return score["accuracy"]
        return None

    def __str__(self) -> str:
        lines = []
        if self.skipped:
            lines.append(f"Skipped files: {self.skipped:,} (unreadable, or of an unknown class)")
        if self.unlabelled:
            lines.append(f"Unlabelled images, not used: {self.unlabelled:,}")
        for split, score in self.scores.items():
            accuracy, count = score["accuracy"], score["count"]
            # A confidence interval means nothing for the images that the model was fitted to.
            text = f"{accuracy:.2%} of {count:,} images (none was held out)"
            lines.append(
                f"{split.capitalize()} accuracy: "
                f"{text if split == 'training' else format_accuracy(accuracy, count)}, "
                f"{score['mean_class_accuracy']:.2%} mean by class"
            )
            if (duplicate_count := score.get("duplicate_count")) == count:
                lines.append("  All of them duplicate training images.")
            elif duplicate_count:
                text = format_accuracy(
                    score["accuracy_without_duplicates"], count - duplicate_count
                )
                lines.append(
                    f"  Without {duplicate_count:,} that duplicate training images: {text}"
                )
        if (report := self.path / REPORT_FILE).exists():
            lines.append(f"Report: {report}")
        return "\n".join([*lines, f"Model: {self.path}"])
