"""A prediction's evidence in the image, and the token mixing that produced it."""

import io
import os
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from lookthem.checkpoint.sources import ModelSource
from lookthem.data import ImageError, decode_image, find_images, log_skipped_image, open_image
from lookthem.inference.classifier import Classifier, ImageSource, load
from lookthem.inference.explanation_figure import draw_explanation
from lookthem.inference.occlusion import compute_evidence
from lookthem.layers.mixer import AttentionLayer, mixing_map
from lookthem.utils.errors import LookThemError
from lookthem.utils.files import check_output_path, write_atomically

FIGURE_SUFFIX = "-explained.png"
# Only this many patches per side are queries, so the cost is linear in the patch count.
_QUERIES_PER_SIDE = 8


@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """One image's prediction and its attribution maps.

    Attributes:
        evidence: [rows, columns] over the image: the decrease in the predicted class's
            log-probability when that cell is occluded. Negative values count against the class.
        looks: For each LookThem layer, [query rows, query columns, rows, columns]: the norm of
            every other patch's contribution to each of some evenly spaced query patches.
        query_indices: For each LookThem layer, the rows and the columns of those patches.
    """

    image: Image.Image
    label: str
    probability: float
    evidence: np.ndarray
    looks: list[np.ndarray]
    query_indices: list[tuple[np.ndarray, np.ndarray]]

    def picture(self) -> Image.Image:
        title = f"{self.label[:200]} ({self.probability:.1%})"
        return draw_explanation(self.image, title, self.evidence, self.looks, self.query_indices)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the figure, in the format that the file's extension names."""
        path = Path(path)
        formats = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}
        if path.suffix.lower() not in formats:
            raise LookThemError(f"{path} must end in one of {', '.join(formats)}")
        check_output_path(path, overwrite)
        path.parent.mkdir(parents=True, exist_ok=True)
        encoded = io.BytesIO()  # Given a path, Pillow's JPEG writer overlooks a full disk.
        self.picture().save(encoded, formats[path.suffix.lower()])
        write_atomically(path, encoded.getvalue())

    def __repr__(self) -> str:
        return f"<Explanation of {self.label!r} ({self.probability:.1%})>"


def explain(
    model: ModelSource | Classifier, image: ImageSource, *, device: str | torch.device = "auto"
) -> Explanation:
    """Classify `image`, a file or a Pillow image, and attribute the prediction to its regions."""
    classifier = load(model, device=device)
    pixels = decode_image(image, classifier.preprocessing)
    logits, calls = _record_mixer_calls(classifier, pixels)
    class_index = int(logits.argmax())
    queries = [(_space_evenly(rows), _space_evenly(columns)) for *_, (rows, columns) in calls]
    return Explanation(
        open_image(image, classifier.preprocessing),
        classifier.classes[class_index],
        float(logits.softmax(1)[0, class_index]),
        compute_evidence(classifier, pixels, class_index),
        [_compute_contributions(call, *q) for call, q in zip(calls, queries, strict=True)],
        queries,
    )


def explain_directory(
    classifier: Classifier, directory: Path, output_directory: Path, *, overwrite: bool = False
) -> Iterator[tuple[Explanation, Path]]:
    """Save a figure for each image, at the same relative path under `output_directory`."""
    if directory.resolve().is_relative_to(output_directory.resolve()):
        raise LookThemError(f"the output directory {output_directory} must not contain the images")
    outputs = {
        path: output_directory / f"{Path(path).relative_to(directory)}{FIGURE_SUFFIX}"
        for path in find_images([directory])
        if not Path(path).resolve().is_relative_to(output_directory.resolve())
    }
    for output in outputs.values():
        check_output_path(output, overwrite)
    has_images = False
    for path, output in outputs.items():
        try:
            explanation = explain(classifier, path)
        except ImageError as error:
            log_skipped_image(error)
            continue
        explanation.save(output, overwrite=overwrite)
        has_images = True
        yield explanation, output
    if not has_images:
        raise LookThemError(f"found no image that could be read in {directory}")


class _MixerCall(NamedTuple):
    layer: AttentionLayer
    tokens: Tensor
    options: dict[str, Any]
    grid: torch.Size  # The rows and columns of the tokens.


def _record_mixer_calls(
    classifier: Classifier, pixels: np.ndarray
) -> tuple[Tensor, list[_MixerCall]]:
    """Compute one image's logits, and record the input of each LookThem layer."""
    calls = []
    grids: list[torch.Size] = []

    def record_call(module: nn.Module, inputs: tuple[Tensor, ...], options: dict[str, Any]) -> None:
        if isinstance(module, AttentionLayer):
            grid = next(grid for grid in reversed(grids) if grid.numel() == inputs[0].shape[1])
            calls.append(_MixerCall(module, inputs[0], options, grid))

    def record_grid_shape(module: nn.Module, inputs: object, output: object) -> None:
        if isinstance(output, Tensor) and output.ndim == 4:
            grids.append(output.shape[2:])

    with ExitStack() as hooks:
        for module in classifier.network.modules():
            hooks.enter_context(module.register_forward_pre_hook(record_call, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(record_grid_shape))
        # A new classifier has no fused graph, which would bypass the hooks.
        return Classifier(classifier.network, classifier.config).compute_logits(pixels[None]), calls


def _space_evenly(length: int) -> np.ndarray:
    count = min(length, _QUERIES_PER_SIDE)
    return ((np.arange(count) + 0.5) * length / count).astype(np.int64)


@torch.no_grad()
def _compute_contributions(call: _MixerCall, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    contributions = []
    for i in (rows[:, None] * call.grid[1] + columns).ravel().tolist():
        weights = mixing_map(call.layer, call.tokens, rows=slice(i, i + 1), **call.options)[0, :, 0]
        weights[:, i] = 0  # The diagonal would dominate the other entries.
        norms = call.tokens[0].unflatten(1, (len(weights), -1)).norm(dim=2).T  # [heads, N]
        contributions.append((weights * norms).norm(dim=0))
    return torch.stack(contributions).view(len(rows), len(columns), *call.grid).cpu().numpy()
