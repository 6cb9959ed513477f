"""A timm architecture as an image classifier."""

import re
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from torch import nn

from lookthem.models.multilayer import MultiLayerClassifier
from lookthem.utils.errors import LookThemError, import_optional


@dataclass(frozen=True)
class Backbone:
    """A timm architecture with its default arguments, so a config cannot select code or files.

    Attributes:
        name: A name in timm's registry, without a pretrained tag or a source prefix.
        fixed_input_size: Whether the architecture is built for one image size, as a ViT is.
        feature_layers: The norm layers of a `MultiLayerClassifier`, or None for timm's own head.
    """

    name: str
    fixed_input_size: bool = False
    feature_layers: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(r"\w+", self.name, re.ASCII):
            raise ValueError(f"architecture must be a timm architecture's name, not {self.name!r}")
        if not isinstance(self.fixed_input_size, bool):
            raise ValueError(f"fixed_input_size must be a boolean, not {self.fixed_input_size!r}")
        if (names := self.feature_layers) is not None:
            if not isinstance(names, list | tuple) or not all(isinstance(n, str) for n in names):
                raise ValueError("feature_layers must be a list of strings")
            if len(set(names)) < len(names):
                raise ValueError("feature_layers must be distinct")
            object.__setattr__(self, "feature_layers", tuple(names))

    def import_timm(self) -> ModuleType:
        """Import timm, and check that it has registered this architecture."""
        timm = import_optional("timm", packages="timm", purpose=f"The architecture {self.name}")
        if not timm.is_model(self.name):
            raise LookThemError(
                f"timm {timm.__version__} has no architecture named {self.name}. If it is a new "
                "one, upgrade timm."
            )
        return timm

    def build_model(self, class_count: int, shape: tuple[int, int, int]) -> nn.Module:
        """Build the classifier for images of `shape` [H, W, C], with random weights."""
        if self.feature_layers is None:
            return self.build_timm_model(class_count, shape)
        backbone = self.build_timm_model(0, shape)
        return MultiLayerClassifier(backbone, self.feature_layers, class_count)

    def build_timm_model(
        self, class_count: int, shape: tuple[int, int, int], weights: dict[str, Any] | None = None
    ) -> nn.Module:
        """Build timm's network for images of `shape` [H, W, C]. Nothing is downloaded.

        timm adapts `weights` to the image size, for example by resampling position embeddings.
        """
        height, width, channels = shape
        overlay = {
            "input_size": (channels, height, width),
            "fixed_input_size": self.fixed_input_size,
            "num_classes": class_count,
            "custom_load": False,
            "label_offset": None,
            "state_dict": weights,
        }
        try:
            return self.import_timm().create_model(
                self.name, pretrained=bool(weights), pretrained_cfg_overlay=overlay
            )
        except (AssertionError, TypeError, KeyError, RuntimeError, ValueError) as error:
            raise LookThemError(
                f"timm cannot build {self.name} for {width}x{height} images"
                f"{' from these weights' if weights else ''}: {str(error)[:300]}"
            ) from error


def get_linear_head(model: Any) -> nn.Linear:
    """The layer of a timm model that outputs the logits."""
    if not isinstance(head := model.get_classifier(), nn.Linear):
        raise LookThemError(
            f"{type(model).__name__} cannot be fine-tuned: its classifier is not one linear layer."
        )
    return head


def transfer_backbone(source: nn.Module, target: nn.Module) -> None:
    """Copy every weight of `source` except its head's into `target`."""
    if isinstance(target, MultiLayerClassifier):
        weights = source.state_dict()
        target.backbone.load_state_dict({n: weights[n] for n in target.backbone.state_dict()})
        return
    head = get_linear_head(target)
    prefix = next(f"{name}." for name, module in target.named_modules() if module is head)
    weights = {name: t for name, t in source.state_dict().items() if not name.startswith(prefix)}
    try:
        target.load_state_dict(weights | head.state_dict(prefix=prefix))
    except RuntimeError as error:
        raise LookThemError(f"The backbone's layers depend on its class count: {error}") from error
