"""Decides whether training may mirror a data set's images: a cat, but not a digit or an arrow.

Two tests look for a class that differs from its mirror image: in coarse layout, and in local
patches at every scale. They can miss a faint detail, so a third requires positive evidence: classes
that differ in mirror-invariant features cannot be mirror images of each other.
"""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lookthem.data.imageset import RowView
from lookthem.data.separability import compute_invariant_features, measure_separations

_MIN_CLASS_SAMPLE, _MAX_CLASS_SAMPLE = 10, 64
_LAYOUT_IMAGE_BUDGET = 3200  # Over all classes, but at least _MIN_CLASS_SAMPLE for each.
_MAX_DETAIL_CLASSES = 12  # The detail test is slow, so only the least separated classes get it.
_MAX_CLASSES = 1000  # The time to compare all pairs is quadratic.
_MAX_UNTESTED_FRACTION = 0.25  # Of the images, in classes too small to test.
_DIRECTION_WORDS = re.compile(
    r"(?<![a-z])(left|right|east|west|(counter|anti)?.?clockwise|c?cw)(?![a-z])", re.I
)

_SEPARATION_SAMPLES = 48, 96, 160, 256, 512  # Only unseparated classes get the next size.
# Separations are z-scores. A small sample is held to less, and least if there are many classes:
# some pair of those is always close.
_MIN_SEPARATION, _LARGE_CLASS_SIZE = 4.0, 100
_MIN_SMALL_CLASS_SEPARATION, _MANY_CLASSES = 2.5, 5
_MIN_MANY_CLASS_SEPARATION = 0.5

_RGB_TO_PLANES = torch.tensor([[1 / 3, 1 / 3, 1 / 3], [1, -1, 0], [0.5, 0.5, -1]])
_PATCH_SIDE = 7
_MAX_KEYPOINTS = 48  # For each image and scale.
_TEMPLATE_IMAGE_COUNT = 12
_MIN_SCALE_SIDE = 15  # Scales are a factor of the square root of 2 apart.


@dataclass(frozen=True)
class MirrorDecision:
    is_safe: bool
    reason: str

    def __str__(self) -> str:
        return f"Mirroring is {'on' if self.is_safe else 'off'}: {self.reason}."


def decide_mirroring(
    images: np.ndarray | RowView, labels: np.ndarray, classes: Sequence[str] | None = None
) -> MirrorDecision:
    """Decide from uint8 `images` [N, H, W, C]. Without enough evidence, mirroring is off."""
    if pair := _find_opposite_names(classes or ()):
        return MirrorDecision(False, f"the classes {pair[0]} and {pair[1]} differ by direction")
    present_labels, counts = np.unique(labels, return_counts=True)
    is_testable = counts >= _MIN_CLASS_SAMPLE
    if counts[~is_testable].sum() >= _MAX_UNTESTED_FRACTION * len(labels):
        return MirrorDecision(
            False, f"a class needs {_MIN_CLASS_SAMPLE} images to show that it is symmetric"
        )
    if len(present_labels) > _MAX_CLASSES:
        return MirrorDecision(False, f"over {_MAX_CLASSES:,} classes are too many to compare")
    present_labels, counts = present_labels[is_testable], counts[is_testable]
    names = [classes[label] if classes else label for label in present_labels]
    rng = np.random.default_rng(0)
    rows = [rng.permutation(np.flatnonzero(labels == label)) for label in present_labels]

    def load_planes(index: int, start: int, stop: int) -> Tensor:
        return _convert_to_planes(images[np.sort(rows[index][start:stop])])

    size = int(np.clip(_LAYOUT_IMAGE_BUDGET // len(rows), _MIN_CLASS_SAMPLE, _MAX_CLASS_SAMPLE))
    for index, name in enumerate(names):
        if _measure_layout(load_planes(index, 0, size)[:, :1]) > 1:
            return MirrorDecision(False, f"it changes the layout of the class {name}")
    separations, neighbors = _find_nearest_classes(load_planes, counts)
    min_separations = np.where(
        np.minimum(counts, counts[neighbors]) >= _LARGE_CLASS_SIZE,
        _MIN_SEPARATION,
        _MIN_SMALL_CLASS_SEPARATION if len(rows) < _MANY_CLASSES else _MIN_MANY_CLASS_SEPARATION,
    )
    for index in np.flatnonzero(separations < min_separations).tolist():
        pair_names = f"{names[index]} and {names[neighbors[index]]}"
        return MirrorDecision(False, f"the classes {pair_names} may differ only by direction")
    for index in np.argsort(separations)[:_MAX_DETAIL_CLASSES].tolist():
        planes = load_planes(index, 0, _MAX_CLASS_SAMPLE)
        # Chroma is smooth in photos, so a coloured detail has few competing keypoints there.
        if any(
            group.any() and _measure_details(group) > 1 for group in (planes[:, :1], planes[:, 1:])
        ):
            return MirrorDecision(False, f"it changes the details of the class {names[index]}")
    return MirrorDecision(True, "the classes differ in colour or texture, and not by direction")


def _convert_to_planes(pixels: np.ndarray) -> Tensor:
    """Convert uint8 [N, H, W, C] to float [N, C, H, W]: intensity, then two chroma planes."""
    planes = torch.tensor(pixels.transpose(0, 3, 1, 2).copy(), dtype=torch.float32)
    return planes if planes.shape[1] == 1 else (_RGB_TO_PLANES @ planes.flatten(2)).view_as(planes)


def _find_nearest_classes(
    load_planes: Callable[[int, int, int], Tensor], counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each class's lowest separation from another class, and that class's index."""
    separations, neighbors = np.full(len(counts), np.inf), np.arange(len(counts))
    features: list[list[Tensor]] = [[] for _ in counts]
    pending = np.arange(len(counts))
    for start, stop in pairwise((0, *_SEPARATION_SAMPLES)):
        if len(pending) < 2:
            break
        for index in pending.tolist():
            for offset in range(start, min(stop, counts[index]), _MAX_CLASS_SAMPLE):
                planes = load_planes(index, offset, min(stop, offset + _MAX_CLASS_SAMPLE))
                features[index].append(compute_invariant_features(planes))
        scores = measure_separations([torch.cat(features[index]) for index in pending]).numpy()
        separations[pending], neighbors[pending] = scores.min(1), pending[scores.argmin(1)]
        pending = pending[separations[pending] < _MIN_SEPARATION]
    return separations, neighbors


def _find_opposite_names(classes: Sequence[str]) -> tuple[str, str] | None:
    """Find two names that differ only in a direction, such as `turn_left` and `turn_right`."""
    names_by_pattern: dict[str, str] = {}
    for name in classes:
        pattern = _DIRECTION_WORDS.sub("*", re.sub("(?<=[a-z])(?=[A-Z])", " ", name))
        if "*" in pattern and (other := names_by_pattern.setdefault(pattern, name)) != name:
            return other, name
    return None


def _measure_layout(grey: Tensor) -> float:
    """Return the asymmetry in where edges are and how they lean, relative to its threshold.

    Mirroring displaces an image's features. The displacements' mean cosine similarity is 0.3 to
    0.8 within a class of digits, and up to 0.25 in photos of posed objects.
    """
    filters = torch.randn(32, 1, 5, 5, generator=torch.Generator().manual_seed(0))
    filters -= filters.mean((2, 3), keepdim=True)
    grey = F.adaptive_avg_pool2d(grey, 32)
    maps = F.conv2d(torch.cat([grey, grey.flip(3)]), filters).relu_()
    count, similarities = len(grey), []
    for features in (F.avg_pool2d(maps, 14).flatten(1), maps.norm(dim=(2, 3))):
        # With eps=1, a displacement that is only rounding error counts as 0.
        units = F.normalize(features[:count] - features[count:], dim=1, eps=1.0)
        similarities.append(float(units.sum(0).square().sum() - units.square().sum()))
    return max(similarities) / (count * (count - 1)) / (0.27 + 2.5 / count)


def _measure_details(planes: Tensor) -> float:
    """Return the asymmetry of local patterns at any position and scale, relative to its threshold.

    Patches of a few images serve as templates. Each other image is searched for each template and
    for its mirror image. In a symmetric class, neither matches consistently better.
    """
    count, _, height, width = planes.shape
    scale_count = 1 + max(0, int(2 * math.log2(max(height, width) / _MIN_SCALE_SIDE)))
    sizes = [
        [math.ceil(side / 2 ** (i / 2)) for side in (height, width)] for i in range(scale_count)
    ]
    scaled = (F.interpolate(planes, size, mode="bilinear", antialias=True) for size in sizes)
    advantages = torch.cat([_match_templates(_extract_patches(images)) for images in scaled], dim=1)
    # One template suffices for a pattern that repeats exactly.
    single_effect = (advantages.mean(0) / (advantages.std(0) + 0.1)).max()
    # One that varies needs several. Each image is scored with weights from the other images.
    advantages /= advantages.square().mean(0).sqrt() + 0.05
    t_values = (advantages.sum(0) - advantages) / math.sqrt(count - 1)
    scores = (F.softshrink(t_values, 1.5).square() * t_values.sign() * advantages).sum(1)
    pooled_effect = scores.mean() / (scores.std() + 1)
    return float(
        max(single_effect / (0.5 + 5 / math.sqrt(count)), pooled_effect / (0.3 + 20 / count))
    )


def _match_templates(patches: Tensor) -> Tensor:
    """Return [images, templates]: how much better each template matches than its mirror image."""
    templates = patches[:_TEMPLATE_IMAGE_COUNT]
    is_other_image = 1 - torch.eye(len(patches), len(templates))
    templates = torch.cat([templates, templates.flip(3)]).flatten(0, 1).flatten(1)
    similarities = (patches.flatten(2) @ templates.T).abs_().amax(1)
    original, mirrored = (1.05 - similarities).log().chunk(2, dim=1)
    return (mirrored - original) * is_other_image.repeat_interleave(patches.shape[1], dim=1)


def _extract_patches(planes: Tensor) -> Tensor:
    """Return [images, keypoints, side, side] normalized patches at the strongest contrasts."""
    count, _, height, width = planes.shape
    planes = planes - _blur_images(_blur_images(planes))  # A smooth background would dominate.
    edges = planes - _blur_images(planes)
    contrast = edges.square().sum(1, keepdim=True)
    is_peak = contrast >= _reduce_neighborhoods(F.pad(contrast, (1,) * 4), torch.maximum)
    keypoint_count = min(_MAX_KEYPOINTS, math.ceil(height * width / 16))
    keypoints = (contrast * is_peak).flatten(1).topk(keypoint_count)
    padded = F.pad(planes, (_PATCH_SIDE // 2,) * 4, mode="replicate")
    windows = padded.unfold(2, _PATCH_SIDE, 1).unfold(3, _PATCH_SIDE, 1)
    rows, columns = keypoints.indices // width, keypoints.indices % width
    indices = torch.arange(count)[:, None], slice(None), rows, columns
    # Projecting on the keypoint's own hue makes a patch independent of it.
    patches = (windows[indices] * F.normalize(edges[indices], dim=2)[..., None, None]).sum(2)
    patches -= patches.mean((2, 3), keepdim=True)
    patches *= (keypoints.values > 1)[..., None, None]  # A flat image has too few keypoints.
    return F.normalize(patches, dim=(2, 3), eps=1.0)


def _blur_images(planes: Tensor) -> Tensor:
    return _reduce_neighborhoods(F.pad(planes, (1,) * 4, mode="replicate"), torch.add) / 9


def _reduce_neighborhoods(padded: Tensor, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Reduce each 3x3 neighbourhood. For one channel, this is faster than pooling."""
    rows = combine(combine(padded[..., :-2], padded[..., 1:-1]), padded[..., 2:])
    return combine(combine(rows[..., :-2, :], rows[..., 1:-1, :]), rows[..., 2:, :])
