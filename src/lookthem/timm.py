"""Importing this module registers the presets and the published models with timm.

`hybrid-small` becomes `lookthem_hybrid_small`, and the published `mnist` `lookthem_mnist`.
Saved models then load as `local-dir:PATH`, and Hub repositories as `hf-hub:OWNER/NAME`.
"""

from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.types import Device

from lookthem.checkpoint.config import (
    CONFIG_FILE,
    TIMM_NAME,
    WEIGHTS_FILE,
    ModelConfig,
    read_config,
)
from lookthem.checkpoint.sources import list_published_models
from lookthem.data import Preprocessing
from lookthem.models.architecture import Architecture
from lookthem.models.classifier import ImageClassifier
from lookthem.models.presets import PRESETS, PRESETS_BY_IMAGE_SIZE
from lookthem.models.stages import MixerStage
from lookthem.utils.errors import import_optional

_timm = import_optional("timm.models", packages="timm", purpose="lookthem.timm")

# timm reads each model's defaults from this name as it registers the model.
default_cfgs: dict[str, dict[str, Any]] = {}

_LAYER_NAMES = {"first_conv": "stem", "classifier": "head"}


class TimmClassifier(ImageClassifier):
    """An `ImageClassifier` that takes timm's arguments and lists more levels of features."""

    def __init__(
        self,
        cfg: Architecture,
        *,
        num_classes: int = 1000,
        in_chans: int = 3,
        img_size: int | tuple[int, int] = 32,
        global_pool: str = "avg",
        drop_rate: float = 0.0,
        drop_path_rate: float = 0.0,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if drop_path_rate:
            raise ValueError("lookthem's models have no stochastic depth: drop_path_rate must be 0")
        super().__init__(cfg, num_classes, in_chans, img_size, device=device, dtype=dtype)
        self.reset_classifier(num_classes, global_pool)
        self.drop_rate = drop_rate
        stem: Any = {"num_chs": self.stem.out_channels, "reduction": cfg.stride, "module": "stem"}
        *stages, last = self.feature_info
        blocks = [last | {"module": f"{last['module']}.blocks.{i}"} for i in range(cfg.depth - 1)]
        self.feature_info = [stem, *stages, *blocks, last]

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        x = F.dropout(super().forward_head(x, pre_logits=True), self.drop_rate, self.training)
        return x if pre_logits else self.head(x.movedim(1, -1)).movedim(-1, 1)


def _compute_pool_size(architecture: Architecture, sides: tuple[int, int]) -> tuple[int, ...]:
    with torch.device("meta"):
        model = ImageClassifier(architecture, 0, 1, sides).eval()
        return tuple(model.forward_features(torch.empty(1, 1, *sides)).shape[2:])


def _register_model(name: str, architecture: Architecture, defaults: dict[str, Any]) -> None:
    def create_model(pretrained: bool = False, **options: Any) -> nn.Module:
        changes = {f.name: options.pop(f.name) for f in fields(Architecture) if f.name in options}
        cfg = replace(architecture, **changes)
        overlay = _LAYER_NAMES | (options.pop("pretrained_cfg_overlay", None) or {})
        with torch.device("meta"):
            level_count = len(TimmClassifier(cfg).feature_info)
        model = _timm.build_model_with_cfg(
            TimmClassifier,
            name,
            pretrained,
            model_cfg=cfg,
            pretrained_cfg_overlay=overlay,
            feature_cfg={
                "feature_cls": "hook",
                "no_rewrite": True,
                "out_indices": tuple(range(level_count)),
            },
            **options,
        )
        if isinstance(model, TimmClassifier):
            pretrained_cfg: Any = model.pretrained_cfg
            pretrained_cfg["pool_size"] = _compute_pool_size(cfg, pretrained_cfg["input_size"][1:])
        return model

    create_model.__name__ = name = name.replace("-", "_")
    default_cfgs[name] = defaults | _LAYER_NAMES
    globals()[name] = _timm.register_model(create_model)


def _register_models() -> None:
    # A saved model names the first of these, and overrides its whole architecture.
    untrained = [(TIMM_NAME, PRESETS["pure-tiny"], 32)]
    for side, presets in PRESETS_BY_IMAGE_SIZE.items():
        untrained += [(f"{TIMM_NAME}_{name}", preset, side) for name, preset in presets.items()]
    for name, architecture, side in untrained:
        config = ModelConfig(architecture, ("any",), Preprocessing(side, side))
        _register_model(name, architecture, config.to_json()["pretrained_cfg"])
    for name, directory in list_published_models().items():
        config = read_config(directory / CONFIG_FILE)
        assert isinstance(config.architecture, Architecture)
        saved = config.to_json()
        classes = {key: saved[key] for key in ("num_classes", "label_names")}
        defaults = saved["pretrained_cfg"] | classes | {"file": str(directory / WEIGHTS_FILE)}
        _register_model(f"{TIMM_NAME}_{name}", config.architecture, defaults)
    _timm.register_notrace_module(MixerStage)  # It branches on shapes, which torch.fx cannot trace.


_register_models()
