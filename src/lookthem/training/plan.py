"""Everything that determines a run's weights: its splits, its settings and its initial model."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any, cast

import numpy as np
import torch

from lookthem.checkpoint.config import ModelConfig
from lookthem.checkpoint.initial_model import InitialModel, read_initial_model
from lookthem.checkpoint.tensors import compute_checksum
from lookthem.data import Dataset
from lookthem.data.symmetry import MirrorDecision, decide_mirroring
from lookthem.inference.polarity import detect_polarity
from lookthem.models.architecture import Architecture
from lookthem.models.backbone import Backbone, transfer_backbone
from lookthem.models.classifier import ImageClassifier
from lookthem.models.multilayer import select_feature_layers
from lookthem.training.backbone.partition import count_flops
from lookthem.training.backbone.recipe import BackboneRecipe
from lookthem.training.config import TrainConfig
from lookthem.training.recipes import Recipe
from lookthem.training.settings import restore_settings, select_backbone_settings, select_settings
from lookthem.training.splits import Splits, format_fingerprint, load_splits
from lookthem.utils.errors import LookThemError

_MAX_SAMPLE_IMAGES, _MAX_SAMPLE_VALUES = 1000, 2**24


@dataclass(frozen=True)
class Plan:
    options: TrainConfig
    config: ModelConfig
    recipe: Recipe
    splits: Splits
    initial_model: torch.nn.Module | None
    mirroring: MirrorDecision
    data_format: int  # 1 if the data is decoded and split as in lookthem 0.2.0, else 2.

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.splits.train) / self.recipe.batch_size)

    @property
    def step_count(self) -> int:
        return self.options.steps or self.recipe.epochs * self.steps_per_epoch

    def compute_image_size(self, step: int) -> tuple[int, ...]:
        """The height and width that `step` trains at. A reduced size is a multiple of a token's."""
        architecture, sides = self.config.architecture, self.config.preprocessing.shape[:2]
        progress = step / self.step_count
        if isinstance(architecture, Backbone):
            return sides
        if progress >= self.recipe.grow or architecture.per_token_weights:
            return sides
        token = architecture.stride * math.prod(architecture.pools)
        scale = 0.75 if progress >= self.recipe.grow / 3 else 0.5
        return tuple(min(side, token * max(2, round(side * scale / token))) for side in sides)

    def serialize_settings(self) -> dict[str, Any]:
        """The values that must be unchanged for a run to resume."""
        initial, architecture = self.initial_model, self.config.architecture
        layers = (
            {"backbone": architecture.name}
            if isinstance(architecture, Backbone)
            else asdict(architecture)
        )
        return {
            **{name: getattr(self.options, name) for name in ("model", "seed", "validation")},
            "init": initial and f"weights {compute_checksum(initial.state_dict())}",
            "image_size": self.config.preprocessing.shape,
            "data_format": self.data_format,
            "classes": self.config.classes,
            "training data": format_fingerprint(self.splits.train),
            "validation data": format_fingerprint(self.splits.validation),
            **layers,
            **asdict(self.recipe),
            "steps": self.step_count,
            "precision": self.options.precision,
            "half": self.options.half,
        }

    def sample_images(self) -> torch.Tensor:
        """Normalised training images, for data-dependent initialisation."""
        preprocessing, train = self.config.preprocessing, self.splits.train
        count = min(_MAX_SAMPLE_IMAGES, 1 + _MAX_SAMPLE_VALUES // math.prod(preprocessing.shape))
        indices = np.random.default_rng(self.options.seed).permutation(len(train))[:count]
        return preprocessing.normalize(torch.from_numpy(train.images[np.sort(indices)]))

    def build_model(self, sample: torch.Tensor) -> torch.nn.Module:
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            torch.default_generator.manual_seed(self.options.seed)
            model = self.config.build_model().float()
            if not isinstance(model, ImageClassifier):
                transfer_backbone(cast("torch.nn.Module", self.initial_model), model)
            elif isinstance(self.initial_model, ImageClassifier):
                model.transfer_from(self.initial_model)
            else:
                model.initialize_weights(sample)
        return model


def build_plan(dataset: Dataset, options: TrainConfig, record: dict[str, Any] | None) -> Plan:
    """Plan a new run, or the rest of the saved run that `record` describes."""
    image_size = options.image_size or (_get_saved_default_size(record) if record else None)
    initial = None if options.init is None else read_initial_model(options.init, image_size)
    format_1_channels = _get_format_1_channels(record["settings"]) if record else None
    splits = load_splits(dataset, options, initial, format_1_channels)
    train = splits.train
    base = initial.architecture if initial else None
    if record and (settings := restore_settings(record, options, base)):
        architecture, recipe = settings
        reason = "the saved run has that setting"
    else:
        decision = decide_mirroring(train.images, train.labels, train.classes)
        shape, is_safe = train.images.shape, decision.is_safe
        if isinstance(base, Backbone):
            architecture, flop_count = base, _count_image_flops(cast("InitialModel", initial))
            recipe = select_backbone_settings(base, train, flop_count, is_safe, options)
        else:
            architecture, recipe = select_settings(shape, is_safe, options, base)
        reason = "the option flip is set" if "flip" in options.overrides else decision.reason
        if is_safe and not recipe.flip and "flip" not in options.overrides:
            reason = "the backbone sees one view of each image"
    if isinstance(recipe, BackboneRecipe) and not recipe.fine_tune:
        architecture = _add_multilayer_head(cast("InitialModel", initial))
    if (
        isinstance(architecture, Architecture)
        and min(train.images.shape[1:3]) < architecture.stride
    ):
        raise LookThemError(f"This model needs an image_size of at least {architecture.stride}.")
    config = ModelConfig(architecture, train.classes, splits.preprocessing, detect_polarity(train))
    model, mirroring = initial.model if initial else None, MirrorDecision(recipe.flip, reason)
    return Plan(options, config, recipe, splits, model, mirroring, 1 if format_1_channels else 2)


def _build_blank_image(initial: InitialModel) -> torch.Tensor:
    height, width, channels = initial.preprocessing.shape
    return torch.zeros(1, channels, height, width, dtype=torch.float32, device="cpu")


def _add_multilayer_head(initial: InitialModel) -> Backbone:
    backbone = cast("Backbone", initial.architecture)
    try:
        layers = select_feature_layers(initial.model, _build_blank_image(initial))
    except ValueError as error:
        raise LookThemError(
            f"No head can be fitted to the features of {backbone.name}: {error}. Add --set "
            "fine_tune=true."
        ) from error
    return replace(backbone, feature_layers=layers)


def _get_saved_default_size(record: dict[str, Any]) -> int | None:
    """The side that a backbone's run chose for its images. The default may have changed since."""
    match record["options"].get("image_size"), record["settings"]:
        case None, {"backbone": _, "image_size": [int(height), width, _]} if height == width:
            return height
    return None


def _count_image_flops(initial: InitialModel) -> int:
    try:
        return count_flops(initial.model, _build_blank_image(initial))
    except (RuntimeError, AssertionError, ValueError) as error:
        height, width, _ = initial.preprocessing.shape
        raise LookThemError(f"This model cannot take {width}x{height} images: {error}") from error


def _get_format_1_channels(settings: dict[str, Any]) -> int | None:
    match settings.get("data_format", 1), settings.get("image_size"):
        case 1, [_, _, (1 | 3) as channels]:
            return int(channels)
    return None
