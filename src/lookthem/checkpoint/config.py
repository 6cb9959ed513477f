"""config.json, with the keys that timm's `local-dir:` and `hf-hub:` loaders also read."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Literal, get_args

from torch import nn

from lookthem.data.preprocessing import Preprocessing
from lookthem.models.architecture import Architecture
from lookthem.models.backbone import Backbone
from lookthem.models.classifier import ImageClassifier
from lookthem.utils.errors import LookThemError

CONFIG_FILE, WEIGHTS_FILE, CARD_FILE = "config.json", "model.safetensors", "README.md"
STATISTICS_FILE = "statistics.safetensors"  # Optional: what `predict` flags unfamiliar images by.
HUB_PREFIX = "hf-hub:"
FORMAT_VERSION = 2
# The timm entry point that builds a network from `model_args` alone, independent of the presets.
TIMM_NAME = "lookthem"
MULTILAYER_NAME = "lookthem_multilayer"  # The architecture of a `MultiLayerClassifier`.
RESIZING = {"interpolation": "bilinear", "crop_mode": "squash", "crop_pct": 1.0}
# A default for one of these, such as `stride`, could match the weights and still be wrong.
_REQUIRED_MODEL_ARGS = (
    *("width", "depth", "heads", "mixer", "activation", "mlp_ratio", "patch", "stride"),
    *("channels", "convolutions", "pools", "positions", "per_token_weights"),
)
# timm records these, but other keys give the sizes, and a new head uses the default pooling.
_IGNORED_TIMM_ARGS = {"num_classes", "in_chans", "img_size", "global_pool"}
# Format 1 has no "preprocessing" section, and always behaved like this.
_FORMAT_1_SETTINGS: dict[str, Any] = {"white_level": 65535, "background": 255, "polarity": None}
MAX_CONFIG_BYTES = 64 << 20
# Bounds the memory for one image, which the weight shapes do not.
MAX_PATCHES = 512 * 512
_BACKBONE_STRIDE = 2  # The smallest in common use.
_MIN_TEMPERATURE, _MAX_TEMPERATURE = 0.01, 100

Polarity = Literal["light_on_dark", "dark_on_light"]


@dataclass(frozen=True)
class ModelConfig:
    """Everything that defines a classifier, except its weights."""

    architecture: Architecture | Backbone
    classes: tuple[str, ...]
    preprocessing: Preprocessing
    polarity: Polarity | None = None  # See `lookthem.inference.polarity`.
    temperature: float = 1.0  # The divisor of the logits, which calibrates the probabilities.

    def __post_init__(self) -> None:
        names = self.classes
        if not isinstance(names, list | tuple) or not all(isinstance(n, str) for n in names):
            raise ValueError("label_names must be a list of strings")
        if not names or len(set(names)) < len(names):
            raise ValueError("label_names must be distinct and not empty")
        object.__setattr__(self, "classes", tuple(names))
        mean, std = self.preprocessing.mean, self.preprocessing.std
        if max(map(abs, (*mean, *std))) > 1e6 or min(std) < 1e-6:
            raise ValueError(f"mean {mean} and std {std} are far outside the range 0 to 1")
        height, width, channels = self.preprocessing.shape
        if self.polarity not in (None, *(get_args(Polarity) if channels == 1 else ())):
            raise ValueError(f"polarity {self.polarity!r} is invalid for {channels} channels")
        value = self.temperature
        if type(value) not in (int, float) or not _MIN_TEMPERATURE <= value <= _MAX_TEMPERATURE:
            raise ValueError(
                f"temperature must be from {_MIN_TEMPERATURE} to {_MAX_TEMPERATURE}, not {value!r}"
            )
        architecture = self.architecture
        stride = _BACKBONE_STRIDE if isinstance(architecture, Backbone) else architecture.stride
        if height * width > MAX_PATCHES * stride**2:
            raise LookThemError(
                f"image size {height}x{width} is too large: it exceeds {MAX_PATCHES:,} patches"
            )

    def build_model(self) -> nn.Module:
        """Build the network with randomly initialized weights."""
        if isinstance(self.architecture, Backbone):
            return self.architecture.build_model(len(self.classes), self.preprocessing.shape)
        height, width, channels = self.preprocessing.shape
        return ImageClassifier(self.architecture, len(self.classes), channels, (height, width))

    def to_json(self) -> dict[str, Any]:
        height, width, channels = self.preprocessing.shape
        backbone = self.architecture if isinstance(self.architecture, Backbone) else None
        return {
            "format_version": FORMAT_VERSION,
            **_serialize_architecture(self.architecture),
            "pretrained_cfg": {
                "input_size": [channels, height, width],
                "fixed_input_size": backbone.fixed_input_size if backbone else True,
                **RESIZING,
                "mean": list(self.preprocessing.mean),
                "std": list(self.preprocessing.std),
            },
            "preprocessing": {
                "white_level": self.preprocessing.white_level,
                "background": self.preprocessing.background,
                "polarity": self.polarity,
            },
            "calibration": {"temperature": self.temperature},
            "num_classes": len(self.classes),
            "label_names": list(self.classes),
        }

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "ModelConfig":
        inputs, is_format_1 = values["pretrained_cfg"], values["format_version"] == 1
        settings = _FORMAT_1_SETTINGS if is_format_1 else values["preprocessing"]
        for key, value in RESIZING.items():
            if inputs[key] != value:
                raise ValueError(f"{key} must be {value!r}, not {inputs[key]!r}")
        levels = {name: settings[name] for name in ("white_level", "background")}
        is_backbone = not is_format_1 and values["architecture"] != TIMM_NAME
        config = cls(
            parse_backbone(values) if is_backbone else _parse_architecture(values["model_args"]),
            values["label_names"],
            parse_preprocessing(inputs, **levels),
            settings["polarity"],
            values["calibration"]["temperature"] if "calibration" in values else 1.0,
        )
        if values["num_classes"] != len(config.classes):
            raise ValueError(f"{len(config.classes)} names for {values['num_classes']!r} classes")
        return config


def parse_preprocessing(inputs: dict[str, Any], **settings: Any) -> Preprocessing:
    """Read the size and the normalisation in a `pretrained_cfg`."""
    (channels, height, width), mean, std = inputs["input_size"], inputs["mean"], inputs["std"]
    if not all(isinstance(part, list) and part for part in (mean, std)):
        raise ValueError("mean and std must list a value for each channel")
    if not all(type(size) is int for size in (channels, height, width)):
        raise ValueError("input_size must be three integers")
    return Preprocessing(height, width, channels, tuple(mean), tuple(std), **settings)


def parse_backbone(values: dict[str, Any]) -> Backbone:
    inputs = dict(values["pretrained_cfg"])
    is_fixed = inputs.get("fixed_input_size", False)
    if values["architecture"] == MULTILAYER_NAME:
        model_args = values["model_args"]
        return Backbone(model_args["backbone"], is_fixed, model_args["feature_layers"] or ())
    backbone = Backbone(values["architecture"], is_fixed)
    if arguments := set(values.get("model_args") or ()) - _IGNORED_TIMM_ARGS:
        raise ValueError(f"lookthem passes no model_args to timm, but it has {sorted(arguments)}")
    return backbone


def _serialize_architecture(architecture: Architecture | Backbone) -> dict[str, Any]:
    if isinstance(architecture, Architecture):
        return {"architecture": TIMM_NAME, "model_args": asdict(architecture)}
    if architecture.feature_layers is None:
        return {"architecture": architecture.name, "model_args": {}}
    arguments = {"backbone": architecture.name, "feature_layers": architecture.feature_layers}
    return {"architecture": MULTILAYER_NAME, "model_args": arguments}


def _parse_architecture(arguments: dict[str, Any]) -> Architecture:
    if unknown := set(arguments) - {field.name for field in fields(Architecture)}:
        raise ValueError(f"unknown model_args {sorted(unknown)}, possibly of a newer lookthem")
    if missing := [name for name in _REQUIRED_MODEL_ARGS if name not in arguments]:
        raise KeyError(missing[0])
    return Architecture(**arguments)


def is_timm_config(values: dict[str, Any]) -> bool:
    """Whether timm, and not lookthem, wrote this config."""
    is_backbone = values.get("architecture", TIMM_NAME) != TIMM_NAME
    return is_backbone and "pretrained_cfg" in values and "format_version" not in values


@contextmanager
def wrap_read_errors(path: Path) -> Iterator[None]:
    """Report a model file as missing, unreadable or damaged, according to the exception."""
    try:
        yield
    except FileNotFoundError as error:
        message = f"the model in {path.parent} is incomplete: {path.name} is missing"
        raise LookThemError(message) from error
    except OSError as error:
        raise LookThemError(f"cannot read {path}: {error.strerror or error}") from error
    except KeyError as error:
        raise LookThemError(f"{path} is damaged: it has no {error}") from error
    except (LookThemError, ValueError, TypeError, RecursionError, OverflowError) as error:
        raise LookThemError(f"{path} is damaged: {error}") from error


def read_json(path: Path) -> dict[str, Any]:
    with wrap_read_errors(path):
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise ValueError(f"it is larger than {MAX_CONFIG_BYTES >> 20} MB")
        values = json.loads(path.read_bytes())
        if not isinstance(values, dict):
            raise ValueError("it is not a JSON object")
    return values


def read_config(path: Path) -> ModelConfig:
    values = read_json(path)
    if is_timm_config(values):
        raise LookThemError(
            f"{path} describes a timm model, not a lookthem model. To fine-tune it, pass it to "
            "`lookthem train` as --init."
        )
    if (version := values.get("format_version")) is None:
        raise LookThemError(f"{path} has no format_version, so this is not a lookthem model")
    with wrap_read_errors(path):
        if type(version) is not int or version < 1:
            raise ValueError(f"format_version is {version!r}")
        if version <= FORMAT_VERSION:
            return ModelConfig.from_json(values)
    raise LookThemError(
        f"{path} is in format {version}, from a newer lookthem, and this one reads up to "
        f"format {FORMAT_VERSION}. Upgrade lookthem to open it."
    )
