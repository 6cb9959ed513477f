"""The hyperparameters for training from a backbone, and their defaults."""

from dataclasses import dataclass

from lookthem.training.backbone.head import MAX_ROWS
from lookthem.training.recipes import Recipe

_TRAINABLE_FLOPS = 2.5e8  # Of one image's forward pass: the last two thirds of a mobile network.
_PLATEAU_TOLERANCE = 0.05
_MIN_UNFREEZE = 0.1  # The last block of a 12-block transformer.
_MAX_CHEAP_FLOPS = 2e9  # Each view costs a forward pass, so a larger backbone sees only one.
_MAX_VIEWS, _TURNS = 5, 2
_IMAGE_BUDGET, _MIN_EPOCHS, _MAX_EPOCHS = 12_000, 3, 8
_MIN_FINE_TUNING_IMAGES, _MIN_FINE_TUNING_IMAGES_PER_CLASS = 1500, 100
FROZEN_SETTINGS = ("fine_tune", "views", "turns", "flip", "shift", "zoom", "rotate", "cutout")


@dataclass(frozen=True)
class BackboneRecipe(Recipe):
    """In fine-tuning, AdamW has `learning_rate` for the backbone and `adam_rate` for the head.

    Attributes:
        fine_tune: Train the last layers and timm's own head by gradient descent. If false, fit a
            head to the frozen features of all depths, for which only `FROZEN_SETTINGS` apply.
        unfreeze: The largest fraction of the forward pass, in FLOPs, whose layers are trained.
        views: Number of augmented copies of each image. In fine-tuning, successive epochs cycle
            through them. Otherwise the first is the plain image.
        turns: Without fine-tuning, the number of further views, each rotated by 90 degrees more.
        early_stopping: Stop after this many epochs with no new minimum of the validation loss,
            if it is within 5% of that minimum. 0 never stops early.
    """

    fine_tune: bool = True
    unfreeze: float = 0.0
    views: int = 1
    turns: float = 0
    early_stopping: float = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.unfreeze > 1:
            raise ValueError(f"unfreeze must be from 0 to 1, not {self.unfreeze}")
        if self.turns not in ((0,) if self.fine_tune else (0, 1, 2, 3)):
            raise ValueError(f"turns must be 0, 1, 2 or 3, and 0 with fine_tune, not {self.turns}")
        if self.grow or self.freeze:
            raise ValueError("grow and freeze do not apply to a timm model; see unfreeze")


def is_plateau(losses: list[float], epoch_count: float) -> bool:
    """Whether the last `epoch_count` of `losses` have no new minimum, and the last is close to it.

    A spike is no plateau: the last weights are the ones saved, and the falling rate will undo it.
    """
    if not epoch_count or not losses:
        return False
    is_stale = len(losses) - 1 - losses.index(min(losses)) >= epoch_count
    return is_stale and losses[-1] <= (1 + _PLATEAU_TOLERANCE) * min(losses)


def is_fine_tuning_better(image_count: int, class_count: int, flop_count: int) -> bool:
    """Whether there are enough images for fine-tuning to beat a head on frozen features."""
    minimum = max(_MIN_FINE_TUNING_IMAGES, _MIN_FINE_TUNING_IMAGES_PER_CLASS * class_count)
    return image_count > MAX_ROWS or (flop_count <= _MAX_CHEAP_FLOPS and image_count >= minimum)


def select_frozen_recipe(
    image_count: int, flop_count: int, *, is_mirror_safe: bool, view_count: int | None
) -> BackboneRecipe:
    """The defaults for a backbone whose forward pass takes `flop_count` operations an image."""
    turn_count = 0
    if view_count is None:
        limit = max(MAX_ROWS // image_count, 1) if flop_count <= _MAX_CHEAP_FLOPS else 1
        view_count = min(limit, _MAX_VIEWS)
        turn_count = min(limit - view_count, _TURNS) if is_mirror_safe else 0
    return BackboneRecipe(
        epochs=1,
        batch_size=32,
        fine_tune=False,
        views=view_count,
        turns=turn_count,
        flip=is_mirror_safe and view_count != 1,
        shift=0.15,
        zoom=0.35,
        rotate=45.0 if is_mirror_safe else 15.0,  # Orientation may tell the classes apart.
    )


def select_fine_tuning_recipe(
    image_count: int, flop_count: int, *, is_mirror_safe: bool, has_fixed_length: bool
) -> BackboneRecipe:
    """The defaults for a backbone whose forward pass takes `flop_count` operations an image."""
    is_augmented = flop_count <= _MAX_CHEAP_FLOPS
    return BackboneRecipe(
        epochs=min(max(_IMAGE_BUDGET // image_count, _MIN_EPOCHS), _MAX_EPOCHS),
        batch_size=32,
        learning_rate=2e-4,
        adam_rate=2e-4,
        weight_decay=0.0,
        warmup=0.1,
        label_smoothing=0.1,
        flip=is_mirror_safe and is_augmented,
        shift=0.1 * is_augmented,
        zoom=0.2 * is_augmented,
        rotate=15.0 * is_augmented,
        unfreeze=round(min(max(_TRAINABLE_FLOPS / flop_count, _MIN_UNFREEZE), 1.0), 2),
        views=4 if is_augmented else 1,
        early_stopping=0 if has_fixed_length else 3,
    )
