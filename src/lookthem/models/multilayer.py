"""A timm backbone with one linear head on pooled features from all its depths."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

MAX_FEATURES = 1 << 15
VARIANCE_EPSILON = 1e-6

# Receives each feature layer's output during one forward pass, so threads can share a model.
_output_handler: ContextVar[Callable[[Any, Tensor], None] | None] = ContextVar(
    "output_handler", default=None
)


@torch.overrides.wrap_torch_function(lambda tokens: (tokens,))  # So that inference can fuse it.
def compute_channel_moments(tokens: Tensor) -> Tensor:
    """[B, N, C] to float32 [B, 2C]: the channels' means, then their variances' fourth roots."""
    mean = tokens.float().mean(1, keepdim=True)
    centered = tokens - mean
    variance = (centered * centered).mean(1) + VARIANCE_EPSILON
    return torch.cat([mean[:, 0], variance.sqrt().sqrt()], 1)


class MultiLayerClassifier(nn.Module):
    """Classifies by the outputs of the norm layers `layer_names` and of the whole `backbone`.

    Each output gives its channels' mean over the image, the square root of their standard
    deviation and, in a transformer with a class token, that token. The backbone's head is unused.
    """

    feature_mean: Tensor
    feature_scale: Tensor

    def __init__(self, backbone: Any, layer_names: Sequence[str], class_count: int) -> None:
        super().__init__()
        # Up to half of this family's weights are in its head's hidden layer. In some others, this
        # method also removes layers that `forward_features` runs.
        if type(backbone).__name__ == "MobileNetV3":
            backbone.prune_intermediate_layers()
        self.backbone, self.layer_names = backbone, tuple(layer_names)
        self.has_class_token = getattr(backbone, "num_prefix_tokens", 0) > 0
        layers = _list_norm_layers(backbone)
        if unknown := [name for name in layer_names if name not in layers]:
            raise ValueError(f"the backbone has no norm layer named {unknown[0]}")
        for name in layer_names:
            layers[name].register_forward_hook(_handle_output)
        widths = [*(len(layers[name].weight) for name in layer_names), backbone.num_features]
        # The features are in groups of one statistic of one layer, from the input to the output.
        self.group_sizes = [width for width in widths for _ in range(2 + self.has_class_token)]
        self.head = nn.Linear(sum(self.group_sizes), class_count)
        self.register_buffer("feature_mean", torch.zeros(self.head.in_features))
        self.register_buffer("feature_scale", torch.ones(self.head.in_features))

    def get_classifier(self) -> nn.Linear:
        return self.head

    def forward_features(self, images: Tensor) -> Tensor:
        """The pooled features, [B, D], before standardisation."""
        groups: list[Tensor] = []

        def pool_channels(channels_last: Tensor) -> None:
            tokens = channels_last.reshape(images.shape[0], -1, channels_last.shape[-1])
            groups.append(compute_channel_moments(tokens))
            if self.has_class_token:
                groups.append(tokens[:, 0].clone())

        token = _output_handler.set(lambda layer, x: pool_channels(_move_channels_last(layer, x)))
        try:
            output = self.backbone.forward_features(images)
        finally:
            _output_handler.reset(token)
        pool_channels(_move_output_channels_last(self.backbone, output))
        return torch.cat(groups, 1)

    def forward_head(self, features: Tensor, pre_logits: bool = False) -> Tensor:
        features = (features - self.feature_mean) / self.feature_scale
        return features if pre_logits else self.head(features)

    def forward(self, images: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(images))


@torch.no_grad()
def select_feature_layers(backbone: Any, image: Tensor) -> tuple[str, ...]:
    """The norm layers to pool, in the order that they run on `image` [1, C, H, W].

    If they have more than about `MAX_FEATURES` features, evenly spaced ones are selected.
    """
    names = {layer: name for name, layer in _list_norm_layers(backbone).items()}

    def record_outputs(images: Tensor) -> tuple[list[tuple[Any, Any]], Any]:
        calls: list[tuple[Any, Any]] = []
        with ExitStack() as hooks:
            for layer in names:
                hooks.enter_context(
                    layer.register_forward_hook(lambda m, _, x: calls.append((m, x)))
                )
            return calls, backbone.forward_features(images)

    (single, output), (double, _) = record_outputs(image), record_outputs(torch.cat([image] * 2))
    if not isinstance(output, Tensor):
        raise ValueError("its forward_features returns several tensors")
    if _move_output_channels_last(backbone, output).shape[-1] != backbone.num_features:
        raise ValueError(f"its output {list(output.shape)} lacks {backbone.num_features} channels")
    call_counts = Counter(layer for layer, _ in single)
    layers = [
        layer
        for (layer, x), (_, doubled) in zip(single, double, strict=True)
        if call_counts[layer] == 1
        and isinstance(x, Tensor)
        and x is not output
        and len(doubled) == 2 * len(x)  # Unlike the norm of a learned query or of positions.
        and _move_channels_last(layer, x).shape[-1] == len(layer.weight)
    ]
    statistic_count = 2 + (getattr(backbone, "num_prefix_tokens", 0) > 0)
    stride = 1 + statistic_count * sum(len(layer.weight) for layer in layers) // MAX_FEATURES
    return tuple(names[layer] for layer in layers[::-stride][::-1])


def _list_norm_layers(model: nn.Module) -> dict[str, Any]:
    """timm's norm layers have no common base class."""
    return {
        name: module
        for name, module in model.named_modules()
        if "Norm" in type(module).__name__ and getattr(module, "weight", None) is not None
        if getattr(module.weight, "ndim", None) == 1
    }


def _move_channels_last(layer: nn.Module, x: Tensor) -> Tensor:
    is_first = "2d" in type(layer).__name__ or isinstance(layer, nn.BatchNorm2d | nn.GroupNorm)
    return x.permute(0, *range(2, x.ndim), 1) if is_first else x


def _move_output_channels_last(backbone: nn.Module, output: Tensor) -> Tensor:
    is_last = output.ndim != 4 or getattr(backbone, "output_fmt", "") == "NHWC"
    return output if is_last else output.permute(0, 2, 3, 1)


def _handle_output(layer: nn.Module, inputs: object, output: Tensor) -> None:
    if handler := _output_handler.get():
        handler(layer, output)
