"""Reading the model that a run starts from: a lookthem model, or one that timm saved."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from lookthem.checkpoint.config import (
    CONFIG_FILE,
    WEIGHTS_FILE,
    is_timm_config,
    parse_backbone,
    parse_preprocessing,
    read_json,
    wrap_read_errors,
)
from lookthem.checkpoint.sources import ModelSource, resolve_model_directory
from lookthem.checkpoint.storage import read_model
from lookthem.checkpoint.tensors import read_tensors
from lookthem.data import Preprocessing
from lookthem.models.architecture import Architecture
from lookthem.models.backbone import Backbone
from lookthem.models.multilayer import MultiLayerClassifier

logger = logging.getLogger("lookthem")

# A transformer such as DINOv2 takes about 8 times as long at its own 518 pixels as at 224.
_MAX_TRANSFORMER_SIDE, _REDUCED_SIDE = 512, 224


@dataclass(frozen=True)
class InitialModel:
    model: nn.Module  # For a backbone, timm's network.
    architecture: Architecture | Backbone
    preprocessing: Preprocessing
    directory: Path


def read_initial_model(source: ModelSource, image_size: int | None) -> InitialModel:
    """Read `source`. A backbone's weights are adapted to `image_size`, if that is given."""
    directory = resolve_model_directory(source, allow_timm=True)
    values = read_json(path := directory / CONFIG_FILE)
    if is_timm_config(values):
        with wrap_read_errors(path):
            backbone, class_count = parse_backbone(values), values["num_classes"]
            preprocessing = parse_preprocessing(values["pretrained_cfg"])
        weights, side = _read_timm_weights(directory / WEIGHTS_FILE), preprocessing.height
        if not image_size and backbone.fixed_input_size and side > _MAX_TRANSFORMER_SIDE:
            image_size = _REDUCED_SIDE
            logger.info(
                f"Using images of {image_size} pixels, which is much faster than the model's own "
                f"{side}. For those, add --image-size {side}."
            )
    else:
        model, config = read_model(directory)
        preprocessing, class_count = config.preprocessing, len(config.classes)
        if isinstance(config.architecture, Architecture):
            return InitialModel(model, config.architecture, preprocessing, directory)
        backbone, weights = config.architecture, model.state_dict()
        if isinstance(model, MultiLayerClassifier):  # Zeros stand for the layers that it removed.
            with torch.device("meta"):
                shapes = backbone.build_timm_model(class_count, preprocessing.shape).state_dict()
            weights = {name: torch.zeros_like(t, device="cpu") for name, t in shapes.items()}
            weights |= model.backbone.state_dict()
    if image_size:
        preprocessing = replace(preprocessing, height=image_size, width=image_size)
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        model = backbone.build_timm_model(class_count, preprocessing.shape, weights).float()
    return InitialModel(model.eval(), backbone, preprocessing, directory)


def _read_timm_weights(path: Path) -> dict[str, Tensor]:
    with wrap_read_errors(path):
        weights, _ = read_tensors(path)
        if not weights:
            raise ValueError("it has no tensors")
        weights = {name: t.float() if t.is_floating_point() else t for name, t in weights.items()}
        if names := [name for name, tensor in weights.items() if not tensor.isfinite().all()]:
            raise ValueError(f"{names[0]} contains NaN or infinity")
    return weights
