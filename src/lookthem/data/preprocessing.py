"""How an image becomes a model's input, in training, evaluation and prediction alike."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from lookthem.utils.errors import LookThemError

if TYPE_CHECKING:
    import torch

    from lookthem.data.imageset import RowView

Shape = tuple[int, int, int]  # height, width, channels

MAX_INPUT_SIDE = 4096
MAX_WHITE_LEVEL = 65535
_STATISTICS_VALUES = 2**23  # Enough to estimate a mean to within one grey level.
_MIN_STD = 0.01  # A constant channel must not be divided by zero.


@dataclass(frozen=True)
class Preprocessing:
    """The input size and normalisation of a model.

    There is one resizing rule: the whole image is scaled to `height` by `width` with an
    antialiased bilinear filter, and nothing is cropped. `mean` and `std` are per channel, on a
    scale of 0 to 1, and are 0.5 if left out.

    Attributes:
        white_level: The value in a 16-bit file that becomes 255. Larger values are clipped.
        background: The grey level that transparent pixels are composited on.
        apply_profiles: Convert RGB images from their ICC profile to sRGB. It is false only to
            resume a format 1 run, and is not saved with a model.
    """

    height: int
    width: int
    channels: int = 3
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    white_level: int = MAX_WHITE_LEVEL
    background: int = 255
    apply_profiles: bool = True

    def __post_init__(self) -> None:
        if not all(isinstance(n, int) and 1 <= n <= MAX_INPUT_SIDE for n in self.shape[:2]):
            raise LookThemError(
                f"The image size must be from 1 to {MAX_INPUT_SIDE} pixels a side, "
                f"not {self.height}x{self.width}."
            )
        if not isinstance(self.channels, int) or self.channels not in (1, 3):
            raise LookThemError(f"Images have 1 or 3 channels, not {self.channels}.")
        for name, low, high in (("white_level", 1, MAX_WHITE_LEVEL), ("background", 0, 255)):
            if type(value := getattr(self, name)) is not int or not low <= value <= high:
                raise LookThemError(
                    f"{name} must be an integer from {low} to {high}, not {value!r}."
                )
        for name in ("mean", "std"):
            argument = getattr(self, name)
            try:
                values = tuple(map(float, argument)) or (0.5,) * self.channels
            except (TypeError, ValueError, OverflowError):
                values = ()
            if len(values) != self.channels or not all(map(math.isfinite, values)):
                raise LookThemError(f"{name} needs {self.channels} finite numbers, not {argument}.")
            object.__setattr__(self, name, values)
        if min(self.std) <= 0:
            raise LookThemError(f"std must be positive, not {self.std}.")

    @property
    def shape(self) -> Shape:
        return self.height, self.width, self.channels

    @property
    def decoding_settings(self) -> tuple[int, ...]:
        """The fields that determine an image's uint8 pixels."""
        return *self.shape, self.white_level, self.background, self.apply_profiles

    def fit_normalization(self, images: np.ndarray | RowView) -> Preprocessing:
        """Return a copy with the mean and std of a sample of uint8 [N, H, W, C] `images`."""
        step = math.ceil(math.prod(images.shape) / _STATISTICS_VALUES)
        planes = np.moveaxis(images[::step], -1, 0).reshape(self.channels, -1) / 255
        return replace(
            self,
            mean=tuple(planes.mean(axis=1).round(4)),
            std=tuple(planes.std(axis=1).clip(min=_MIN_STD).round(4)),
        )

    def normalize(self, pixels: torch.Tensor) -> torch.Tensor:
        """Convert 0 to 255 [B, H, W, C] to float32 [B, C, H, W], channels-last in memory."""
        import torch

        def build_row(values: list[float]) -> torch.Tensor:
            # Filled on the device, as a CUDA graph cannot copy from the host. A whole row,
            # since broadcasting over three channels does not vectorise.
            return torch.stack([x.new_full(x.shape[2:3], value) for value in values], dim=1)

        x = pixels.float()
        scale = build_row([1 / (255 * std) for std in self.std])
        shift = build_row([-mean / std for mean, std in zip(self.mean, self.std, strict=True)])
        return torch.addcmul(shift, x, scale).permute(0, 3, 1, 2)
