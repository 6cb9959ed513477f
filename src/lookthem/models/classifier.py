"""The image classifier: a patch embedding, convolutional stages, mixer blocks, a pooled head."""

import math
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.types import Device

from lookthem.layers.activations import ACTIVATIONS
from lookthem.models.architecture import Architecture
from lookthem.models.mixers import get_output_parameters
from lookthem.models.stages import ConvStage, MixerBlock, MixerStage
from lookthem.models.whitening import compute_whitening_matrix


def check_activation(name: object) -> None:
    if not isinstance(name, str) or name not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {', '.join(ACTIVATIONS)}, not {name!r}")


class ParameterGroups(NamedTuple):
    patch_embedding: nn.Conv2d  # Its weight is trained on whitened patches. It can be frozen.
    hidden_matrices: list[Tensor]  # Weights whose updates are orthogonalized.
    others: list[Tensor]  # The head, norms, positions and biases, the patch embedding's included.


class ImageClassifier(nn.Module):
    """Maps normalised images [B, in_chans, H, W] to logits [B, num_classes].

    `stem` and each of `stages` map NCHW to NCHW. `feature_info` describes the stages as timm does.
    Images of any size run, unless the architecture has `per_token_weights`.
    """

    def __init__(
        self,
        architecture: Architecture,
        num_classes: int,
        in_chans: int = 3,
        image_size: int | tuple[int, int] = 32,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        a = self.architecture = architecture
        check_activation(a.activation)
        self.in_chans = in_chans
        self.num_features = self.head_hidden_size = a.width
        widths = (*a.channels, a.width)
        padding = max(0, a.patch - a.stride + 1) // 2
        self.stem = nn.Conv2d(in_chans, widths[0], a.patch, a.stride, padding, **factory)
        self.stages = nn.Sequential(*(ConvStage(a, i, **factory) for i in range(len(a.channels))))
        sides = (image_size, image_size) if isinstance(image_size, int) else image_size
        patches = [(side + 2 * padding - a.patch) // a.stride + 1 for side in sides]
        if min(patches) < 1:
            raise ValueError(f"images of {sides[1]}x{sides[0]} are too small for this model")
        token_count = math.prod(-(-n // math.prod(a.pools)) for n in patches)
        self.stages.append(MixerStage(a, token_count, **factory))
        self.feature_info = [
            {
                "num_chs": channels,
                "reduction": a.stride * math.prod(a.pools[: i + 1]),
                "module": f"stages.{i}",
            }
            for i, channels in enumerate((*widths[1:], a.width))
        ]
        self.reset_classifier(num_classes, "avg")

    def group_parameters(self) -> ParameterGroups:
        """The parameters by how they are optimized, each group in the order of `parameters()`."""
        layers = [m for m in self.stages.modules() if isinstance(m, nn.Conv2d | nn.Linear)]
        matrices = [layer.weight for layer in layers]
        grouped = {self.stem.weight, *matrices}
        others: list[Tensor] = [p for p in self.parameters() if p not in grouped]
        return ParameterGroups(self.stem, matrices, others)

    @torch.no_grad()
    def initialize_weights(self, images: Tensor) -> None:
        """Prepare a new model for training, given a sample of normalised training images.

        The patch embedding is whitened. The head and the mixers' output projections start at 0.
        """
        weight = self.stem.weight
        whitening = compute_whitening_matrix(images, weight.shape[-1])
        weight.copy_((weight.flatten(1) @ whitening).view(weight.shape))
        mixers = [m.mixer for m in self.modules() if isinstance(m, MixerBlock) and m.mixer]
        for parameter in chain(self.head.parameters(), *map(get_output_parameters, mixers)):
            parameter.zero_()

    def transfer_from(self, source: "ImageClassifier") -> None:
        """Copy `source`'s weights, except those tied to its image size. The head starts at 0."""
        tensors = self.state_dict()
        for name, value in source.state_dict().items():
            if value.shape == tensors[name].shape:
                tensors[name].copy_(value)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)

    def get_classifier(self) -> nn.Module:
        return self.head

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        """Replace the head. No classes gives pooled features; `global_pool=""` skips pooling."""
        if global_pool not in (None, "", "avg"):
            raise ValueError(f'global_pool must be "avg" or "", not {global_pool!r}')
        if global_pool is not None:
            self.global_pool = global_pool
        self.num_classes = num_classes
        self.head: nn.Module = nn.Identity()
        if num_classes:
            device, dtype = self.stem.weight.device, self.stem.weight.dtype
            self.head = nn.Linear(self.num_features, num_classes, device=device, dtype=dtype)

    def forward_features(self, x: Tensor) -> Tensor:
        return self.stages(self.stem(x))

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        if self.global_pool:
            x = x.permute(0, 2, 3, 1).mean((1, 2))  # Its gradient is then channels-last too.
        return x if pre_logits else self.head(x.movedim(1, -1)).movedim(-1, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(x))
