"""Training hyperparameters, and the default preset and hyperparameters for a data set."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any

from lookthem.models.architecture import Architecture
from lookthem.models.presets import PRESETS
from lookthem.training.config import MIN_IMAGE_SIZE

_MAX_DEFAULT_SIDE = 64
_MAX_VALUE = 1e38  # float32's
_FRACTIONS = "momentum", "warmup", "label_smoothing", "shift", "zoom", "cutout", "grow", "freeze"


@dataclass(frozen=True)
class Recipe:
    """How a model is trained. A new field's default must train as saved runs did without it.

    Attributes:
        learning_rate: Muon's peak rate, for the hidden matrices.
        adam_rate: Adam's peak rate, for the head, biases, norms and positions.
        warmup: Fraction of the run over which both rates rise. They then fall linearly to 0.
        grow: Fraction of the run that uses downscaled images, which is faster: half size for
            the first third of it, then three quarters.
        freeze: Fraction of the run by which the rate of the patch embedding's weights has fallen to
            0, after which it takes no gradient. 0 never freezes it.
        flip, shift, zoom, rotate, cutout: See `lookthem.data.augmentation.augment`.
    """

    epochs: int
    batch_size: int
    learning_rate: float = 0.04
    adam_rate: float = 0.01
    weight_decay: float = 0.05
    momentum: float = 0.9
    warmup: float = 0.02
    label_smoothing: float = 0.2
    flip: bool = False
    shift: float = 0.0625
    zoom: float = 0.0
    rotate: float = 0.0
    cutout: float = 0.0
    grow: float = 0.0
    freeze: float = 0.0

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            low = 1 if field.type is int else 0
            if not low <= value <= _MAX_VALUE:
                raise ValueError(f"{field.name} must be from {low} to {_MAX_VALUE:g}, not {value}")
            if field.name in _FRACTIONS and value >= 1:
                raise ValueError(f"{field.name} must be below 1, not {value}")

    @property
    def augmentation(self) -> dict[str, Any]:
        """The keyword arguments for `augment`."""
        return {name: getattr(self, name) for name in ("flip", "shift", "zoom", "rotate", "cutout")}


def select_image_size(native: tuple[int, int]) -> tuple[int, int]:
    """The (height, width) to train at, from the images' own."""
    if max(native) > _MAX_DEFAULT_SIDE:
        return _MAX_DEFAULT_SIDE, _MAX_DEFAULT_SIDE
    return max(native[0], MIN_IMAGE_SIZE), max(native[1], MIN_IMAGE_SIZE)


def select_recipe(
    shape: tuple[int, ...],
    *,
    is_mirror_safe: bool,
    architecture: Architecture | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    is_fine_tuning: bool = False,
) -> tuple[Architecture, Recipe]:
    """An architecture, unless one is given, and a recipe for images of `shape` [N, H, W, C]."""
    count, height, width, channels = shape
    side = math.sqrt(height * width)
    are_glyphs = channels == 1 and side <= 32
    if architecture is None:
        name = "hybrid-small-64px" if side >= 48 else "hybrid-small"
        architecture = PRESETS["hybrid-tiny" if are_glyphs and count <= 10_000 else name]
    if epochs is None:  # On a small data set, about a minute on a laptop, or less.
        image_budget = 10_000 if is_fine_tuning else 30_000 if are_glyphs else 60_000
        epochs = round(min(max(image_budget / count, 6 if are_glyphs else 10), 100))
    if batch_size is None:  # A short run needs small batches to take enough steps.
        batch_size = 2 ** round(math.log2(min(max(epochs * count / 1500, 32), 512)))
    steps = max(100, epochs * count / batch_size)
    use_strong_augmentation = is_mirror_safe and epochs >= 20  # A shorter run does not overfit.
    recipe = Recipe(
        epochs=epochs,
        batch_size=batch_size,
        learning_rate=0.05 if architecture.family == "hybrid" else 0.04,
        weight_decay=round(4 / math.sqrt(steps), 3),
        flip=is_mirror_safe,
        shift=0.125 if use_strong_augmentation else 0.0625,
        cutout=0.375 if use_strong_augmentation else 0.0,
    )
    if are_glyphs and not is_mirror_safe:
        recipe = replace(recipe, zoom=0.1, rotate=10.0, label_smoothing=0.1)
    if is_fine_tuning:
        recipe = replace(recipe, learning_rate=0.005, weight_decay=0.0, warmup=0.1, cutout=0.0)
    return architecture, recipe
