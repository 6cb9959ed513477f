"""A run's architecture and recipe: the defaults for its data with the user's overrides applied."""

import math
from collections.abc import Mapping
from dataclasses import MISSING, asdict, fields, replace
from typing import Any

from lookthem.data import ImageSet
from lookthem.models.architecture import Architecture
from lookthem.models.backbone import Backbone
from lookthem.models.classifier import check_activation
from lookthem.models.presets import PRESETS
from lookthem.training.backbone.recipe import (
    FROZEN_SETTINGS,
    BackboneRecipe,
    is_fine_tuning_better,
    select_fine_tuning_recipe,
    select_frozen_recipe,
)
from lookthem.training.config import NAMED_OVERRIDES, TrainConfig
from lookthem.training.recipes import Recipe, select_recipe
from lookthem.training.state import describe_differences
from lookthem.utils.errors import LookThemError, wrap_value_errors

_FIELDS = (*fields(BackboneRecipe), *fields(Architecture))
_BACKBONE_NAMES = [field.name for field in fields(BackboneRecipe)[len(fields(Recipe)) :]]
_ACCEPTED_TYPES: dict[Any, tuple[type, ...]] = {int: (int,), float: (int, float), bool: (bool,)}
# For a saved run whose release did not have some of the fields.
DEFAULT_SETTINGS = {field.name: field.default for field in _FIELDS if field.default is not MISSING}


def validate_overrides(options: TrainConfig) -> None:
    """Reject values that are invalid for any data, before it is downloaded or decoded."""
    overrides, names = options.overrides, [field.name for field in _FIELDS]
    if unknown := [name for name in overrides if name not in names]:
        raise LookThemError(
            f"There is no setting named {', '.join(unknown)}. Choose from {', '.join(names)}."
        )
    _apply_overrides(Recipe(epochs=1, batch_size=1), overrides)
    backbone_overrides = {name: overrides[name] for name in _BACKBONE_NAMES if name in overrides}
    _apply_overrides(BackboneRecipe(epochs=1, batch_size=1, fine_tune=False), backbone_overrides)
    if options.model and not options.resume:  # A saved run has its own architecture.
        _apply_overrides(PRESETS[options.model], overrides)
    if "activation" in overrides:
        with wrap_value_errors():
            check_activation(overrides["activation"])


def select_settings(
    shape: tuple[int, ...], is_mirror_safe: bool, options: TrainConfig, initial: Architecture | None
) -> tuple[Architecture, Recipe]:
    """The settings for training images of `shape` [N, H, W, C], to fine-tune `initial` if given."""
    overrides = options.overrides
    if names := [name for name in overrides if name in _BACKBONE_NAMES]:
        raise LookThemError(f"Setting {' or '.join(names)} needs a timm model as --init.")
    for _ in range(2 if options.steps else 1):  # batch_size and epochs depend on each other.
        architecture, recipe = select_recipe(
            shape,
            is_mirror_safe=is_mirror_safe,
            architecture=initial or PRESETS.get(options.model or ""),
            epochs=overrides.get("epochs"),
            batch_size=overrides.get("batch_size"),
            is_fine_tuning=bool(initial),
        )
        recipe = _apply_overrides(recipe, options.overrides)
        recipe = replace(recipe, batch_size=max(2, min(recipe.batch_size, shape[0])))
        if options.steps:
            overrides["epochs"] = math.ceil(options.steps / math.ceil(shape[0] / recipe.batch_size))
            recipe = replace(recipe, epochs=overrides["epochs"])
    architecture = _apply_overrides(architecture, overrides)
    if initial and architecture != initial:
        changed = [name for name, v in asdict(architecture).items() if v != getattr(initial, name)]
        raise LookThemError(f"Fine-tuning cannot change the model's {' or '.join(changed)}.")
    return architecture, recipe


def select_backbone_settings(
    backbone: Backbone,
    images: ImageSet,
    flop_count: int,
    is_mirror_safe: bool,
    options: TrainConfig,
) -> BackboneRecipe:
    """The recipe for a backbone whose forward pass takes `flop_count` operations an image."""
    overrides, image_count = options.overrides, len(images)
    if changed := _select_fields(overrides, Architecture):
        raise LookThemError(f"Fine-tuning cannot change the model's {' or '.join(changed)}.")
    has_enough_images = is_fine_tuning_better(image_count, len(images.classes), flop_count)
    if not _should_fine_tune(backbone, has_enough_images, options):
        frozen = select_frozen_recipe(
            image_count,
            flop_count,
            is_mirror_safe=is_mirror_safe,
            view_count=overrides.get("views"),
        )
        return _apply_overrides(frozen, overrides)
    recipe = select_fine_tuning_recipe(
        image_count,
        flop_count,
        is_mirror_safe=is_mirror_safe,
        has_fixed_length=bool(options.steps) or "epochs" in overrides,
    )
    recipe = _apply_overrides(recipe, overrides)
    batch_size = max(2, min(recipe.batch_size, image_count))
    epochs = math.ceil(options.steps / math.ceil(image_count / batch_size)) if options.steps else 0
    return replace(recipe, batch_size=batch_size, epochs=epochs or recipe.epochs)


def restore_settings(
    record: dict[str, Any], options: TrainConfig, initial: Architecture | Backbone | None
) -> tuple[Architecture | Backbone, Recipe] | None:
    """A saved run's settings, if it had the same options. Presets and defaults may have changed."""
    current = {name: getattr(options, name) for name in (*NAMED_OVERRIDES, "model", "steps", "set")}
    if describe_differences({name: record["options"].get(name) for name in current}, current):
        return None
    try:
        if isinstance(initial, Backbone):
            return initial, BackboneRecipe(**_select_fields(record["settings"], BackboneRecipe))
        architecture = Architecture(**_select_fields(record["settings"], Architecture))
        return architecture, Recipe(**_select_fields(record["settings"], Recipe))
    except (TypeError, ValueError):  # Comparing the settings will name the damaged one.
        return None


def _should_fine_tune(backbone: Backbone, has_enough_images: bool, options: TrainConfig) -> bool:
    """By default, only with enough images or with an option that needs it."""
    names = [name for name in options.overrides if name not in (*FROZEN_SETTINGS, "batch_size")]
    names += ["steps"] if options.steps else []
    has_timm_head = backbone.feature_layers is None
    default = bool(names) or (
        has_enough_images and has_timm_head and not options.overrides.get("turns")
    )
    fine_tune = options.overrides.get("fine_tune", default)
    if names and not fine_tune:
        raise LookThemError(f"With fine_tune=false, {' and '.join(names)} would have no effect.")
    if fine_tune and not has_timm_head:
        raise LookThemError(
            f"{options.init} is a head on a frozen {backbone.name}, so its layers cannot be "
            "fine-tuned. Pass the timm model that it started from as --init."
        )
    return bool(fine_tune)


def _apply_overrides[T: (Architecture, Recipe, BackboneRecipe)](
    values: T, overrides: Mapping[str, Any]
) -> T:
    changes = _select_fields(overrides, values)
    for field in fields(values):
        types, value = _ACCEPTED_TYPES.get(field.type), changes.get(field.name)
        if types and field.name in changes and type(value) not in types:
            raise LookThemError(f"{field.name} must be {types[-1].__name__}, not {value!r}.")
    with wrap_value_errors():
        return replace(values, **changes)


def _select_fields(values: Mapping[str, Any], dataclass: Any) -> dict[str, Any]:
    return {field.name: values[field.name] for field in fields(dataclass) if field.name in values}
