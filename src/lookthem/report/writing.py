"""One self-contained HTML page about an evaluation and, optionally, the training run."""

import os
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

import numpy as np
from PIL import Image

from lookthem.data import ImageError, ImageSet
from lookthem.inference.metrics import Evaluation
from lookthem.report.charts import Row, build_calibration_chart, build_learning_curves
from lookthem.report.templating import render_template
from lookthem.utils.files import write_atomically

_MAX_MISTAKES, _MAX_SUSPECTS, _MAX_SKIPPED_FILES = 32, 12, 200
_THUMBNAIL_SIZE = (400, 400)
_MAX_MATRIX_CLASSES = 250  # A browser slows down on a larger table.
_MAX_CLASSES_WITHOUT_OVERVIEW = 25  # With more, the table no longer fits on a screen.
_CORRECT_COLOR, _ERROR_COLOR = (90, 150, 230), (235, 85, 70)


def write_report(
    path: Path,
    evaluation: Evaluation,
    *,
    title: str = "Training report",
    split: str = "test",
    details: Row | None = None,
    history: Sequence[Row] = (),
    training: Evaluation | None = None,
) -> None:
    """Write a report on `evaluation`, whose images are of `split`.

    Args:
        details: Names and values to list at the end.
        history: Rows with `epoch`, and any of `train_` and `val_` `loss` and `accuracy`.
        training: The evaluation of the training images. Those with the highest `losses` are
            shown as likely to be mislabelled.
    """
    errors = np.flatnonzero(~evaluation.is_correct)
    errors = errors[np.argsort(-evaluation.confidence[errors], kind="stable")]
    suspects = training and _describe_images(
        training, np.argsort(-training.losses, kind="stable")[:_MAX_SUSPECTS]
    )
    root = _find_data_root(evaluation.images)
    skipped_files = evaluation.images.skipped_files[:_MAX_SKIPPED_FILES]
    page = render_template(
        "lookthem.report",
        "report.html",
        title=title,
        split=split,
        details=details,
        evaluation=evaluation,
        learning_curves=build_learning_curves(history),
        calibration=build_calibration_chart(evaluation),
        mistake_count=len(errors),
        mistakes=_describe_images(evaluation, errors[:_MAX_MISTAKES]),
        suspects=suspects,
        skipped_files=[(name.removeprefix(root), reason) for name, reason in skipped_files],
        matrix=_build_confusion_matrix(evaluation),
    )
    write_atomically(path, page)


def _find_data_root(images: ImageSet) -> str:
    """The directories above the data, which a report omits from names because it is shared."""
    names = [*images.names, *(name for name, _ in images.skipped_files)]
    # `os.path.commonpath` would reject these names, since not all are paths.
    levels = zip(min(names).split(os.sep)[:-1], max(names).split(os.sep)[:-1], strict=False)
    common = [name for name, _ in takewhile(lambda pair: pair[0] == pair[1], levels)]
    return os.sep.join(common[:-1]) + os.sep


def _describe_images(evaluation: Evaluation, indices: np.ndarray) -> list[Row]:
    images = evaluation.images
    root = _find_data_root(images)
    return [
        {
            "image": _make_thumbnail(images, i),
            "name": images.names[i].removeprefix(root),
            "label": images.classes[images.labels[i]],
            "predicted": images.classes[evaluation.predicted[i]],
            "confidence": evaluation.confidence[i],
            "loss": evaluation.losses[i],
        }
        for i in indices.tolist()
    ]


def _make_thumbnail(images: ImageSet, index: int) -> Image.Image:
    try:
        image = images.open_original(index)
    except ImageError:  # The file was moved or deleted after it was decoded.
        image = replace(images, open_source=None).open_original(index)
    image.thumbnail(_THUMBNAIL_SIZE)
    return image


def _build_confusion_matrix(evaluation: Evaluation) -> Row:
    images = evaluation.images
    pairs, total = np.stack([images.labels, evaluation.predicted]), len(images.classes)
    mistakes = np.bincount(pairs[:, pairs[0] != pairs[1]].ravel(), minlength=total)
    indices = np.sort(np.argsort(-mistakes, kind="stable")[:_MAX_MATRIX_CLASSES])
    counts = np.zeros((len(indices), len(indices)), np.int64)
    np.add.at(counts, tuple(np.searchsorted(indices, pairs[:, np.isin(pairs, indices).all(0)])), 1)

    # The square root keeps a rare confusion visible beside the diagonal.
    intensity = np.sqrt(counts / np.bincount(pairs[0], minlength=total)[indices, None].clip(min=1))
    hue = np.where(np.eye(len(indices), dtype=bool)[..., None], _CORRECT_COLOR, _ERROR_COLOR)
    colors = (255 + (hue - 255) * intensity[..., None]).astype(np.uint8)
    names = [images.classes[i] for i in indices]
    rows = [
        (name, zip(names, row, (color.tobytes().hex() for color in row_colors), strict=True))
        for name, row, row_colors in zip(names, counts.tolist(), colors, strict=True)
    ]
    overview = Image.fromarray(colors) if len(indices) > _MAX_CLASSES_WITHOUT_OVERVIEW else None
    return {
        "names": names,
        "rows": rows,
        "overview": overview,
        "omitted_count": total - len(indices),
    }
