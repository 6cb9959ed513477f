"""The description of an image classifier, in plain values. This module loads no torch."""

from dataclasses import dataclass
from typing import Literal, get_args

Mixer = Literal["lookthem", "log-ratio", "softmax", "conv", "mean", "none"]
MIXERS: tuple[Mixer, ...] = get_args(Mixer)

_LIMITS = {
    "width": (1, 4096),
    "depth": (1, 128),
    "heads": (1, 4096),
    "mlp_ratio": (0, 16),
    "patch": (1, 32),
    "stride": (1, 32),
    "positions": (0, 64),
    "mixed_blocks": (0, 128),
}
_STAGE_LIMITS = {"channels": (1, 4096), "convolutions": (1, 32), "pools": (1, 4)}
_MAX_STAGES = 8
_MAX_MIXER_GAIN = 16


@dataclass(frozen=True)
class Architecture:
    """A classifier's layers, apart from its class count and its input shape.

    A patch embedding is followed by the convolutional stages, if any, then by `depth` blocks of a
    mixer and an MLP, and a pooled linear head. With no stage, the model is of the pure family.

    Attributes:
        width: Channels of each token.
        depth: Number of mixer blocks.
        heads: Heads of each mixer; divides `width`.
        mixer: The token mixer of each block.
        activation: The activation of the convolutions and of the blocks' MLPs.
        mlp_ratio: Hidden width of a block's MLP, in multiples of `width`; 0 for no MLP.
        patch: Side of the patch embedding's kernel, in pixels.
        stride: Distance between patches, in pixels.
        channels: Channels that enter each stage. `width` channels leave the last.
        convolutions: Number of 3x3 convolutions in each stage.
        pools: The factor by which each stage lowers the resolution.
        positions: Side of the learned position grid, interpolated to any image size; 0 for none.
        per_token_weights: Use the card's `LookThemLayer`, which ties the model to one image size,
            instead of `LookThemAttention`.
        mixed_blocks: How many of the last blocks have a mixer; 0 for all of them.
        mixer_gain: The factor on a mixer's output. Below 1, it learns more slowly than the MLP.
    """

    width: int
    depth: int
    heads: int
    mixer: Mixer = "lookthem"
    activation: str = "gelu"
    mlp_ratio: int = 2
    patch: int = 8
    stride: int = 4
    channels: tuple[int, ...] = ()
    convolutions: tuple[int, ...] = ()
    pools: tuple[int, ...] = ()
    positions: int = 8
    per_token_weights: bool = False
    mixed_blocks: int = 0
    mixer_gain: float = 0.25

    def __post_init__(self) -> None:
        for name, (low, high) in _LIMITS.items():
            _check_range(name, getattr(self, name), low, high)
        for name, (low, high) in _STAGE_LIMITS.items():
            values = getattr(self, name)
            if not isinstance(values, list | tuple) or len(values) > _MAX_STAGES:
                raise ValueError(f"{name} must list at most {_MAX_STAGES} numbers, not {values!r}")
            object.__setattr__(self, name, tuple(values))
            for value in values:
                _check_range(f"each entry of {name}", value, low, high)
        if not len(self.channels) == len(self.convolutions) == len(self.pools):
            raise ValueError("channels, convolutions and pools must each have one entry per stage")
        if self.width % self.heads:
            raise ValueError(f"heads ({self.heads}) must divide width ({self.width})")
        if self.mixer not in MIXERS:
            raise ValueError(f"mixer must be one of {', '.join(MIXERS)}, not {self.mixer!r}")
        gain = self.mixer_gain
        if type(gain) not in (int, float) or not 0 < gain <= _MAX_MIXER_GAIN:
            raise ValueError(
                f"mixer_gain must be above 0 and at most {_MAX_MIXER_GAIN}, not {gain!r}"
            )
        if not isinstance(self.activation, str):
            raise ValueError(f"activation must be a name, not {self.activation!r}")
        if not isinstance(self.per_token_weights, bool):
            raise ValueError(
                f"per_token_weights must be true or false, not {self.per_token_weights!r}"
            )

    @property
    def family(self) -> Literal["pure", "hybrid"]:
        return "hybrid" if self.convolutions else "pure"


def _check_range(name: str, value: object, low: int, high: int) -> None:
    if type(value) is not int or not low <= value <= high:
        raise ValueError(f"{name} must be an integer from {low} to {high}, not {value!r}")
