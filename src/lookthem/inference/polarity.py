"""Reading digits and letters in either polarity: light on dark, or dark on light.

A model that was trained on one polarity records it, and inputs of the other are inverted.
"""

import torch
from torch import Tensor

from lookthem.checkpoint.config import Polarity
from lookthem.data import ImageSet

_BATCH_PIXELS = 1 << 22
_INK_THRESHOLD = 64  # Fainter values are shading and noise on the paper.
_CHARACTER_STD = 0.2  # Of the ink along a character's longer axis, as a fraction of the side.
_MIN_SCALE, _MAX_SCALE = 0.2, 0.8  # The range of relative character sizes that are enlarged.


def detect_polarity(images: ImageSet) -> Polarity | None:
    """The polarity that all `images` share, if they are grayscale single characters.

    `match_polarity` therefore never changes a training image.
    """
    _, height, width, channels = images.images.shape
    if channels != 1 or any(len(name) != 1 for name in images.classes):
        return None
    has_light = has_dark = False
    batch_size = max(1, _BATCH_PIXELS // (height * width))
    for start in range(0, len(images), batch_size):
        pixels = torch.tensor(images.images[start : start + batch_size], dtype=torch.float32)
        border, low, high = _measure_levels(pixels)
        has_light |= bool((2 * border > low + high).any())
        has_dark |= bool((2 * border < low + high).any())
    if has_light == has_dark:
        return None
    return "dark_on_light" if has_light else "light_on_dark"


def match_polarity(pixels: Tensor, polarity: Polarity) -> Tensor:
    """Invert those of the [B, H, W, 1] images, from 0 to 255, that have the opposite polarity.

    Such an image is a scan or a drawing, so its contrast is stretched and its margins are cropped.
    """
    pixels = pixels.float()
    if polarity == "dark_on_light":
        return 255 - match_polarity(255 - pixels, "light_on_dark")
    border, low, high = _measure_levels(pixels)
    is_opposite = 2 * border > low + high
    if not torch.compiler.is_exporting() and not is_opposite.any():
        return pixels
    inverted = (255 * (border - pixels) / (border - low).clamp(min=1)).clamp(0, 255)
    return torch.where(is_opposite, _enlarge_character(inverted), pixels)


def _enlarge_character(pixels: Tensor) -> Tensor:
    """Zoom in on a light character that is small in its frame, and center it, as MNIST does."""
    ink = (pixels[..., 0] - _INK_THRESHOLD).clamp(min=1e-6)
    ink = ink / ink.sum((1, 2), keepdim=True)
    axes = []
    for profile in (ink.sum(2), ink.sum(1)):  # Positions are fractions of the side, from -1/2.
        length = profile.shape[1]
        positions = (torch.arange(length, device=ink.device) + 0.5) / length - 0.5
        center = (profile * positions).sum(1, keepdim=True)
        variance = (profile * (positions - center) ** 2).sum(1, keepdim=True)
        axes.append((positions, center, variance))
    scale = (torch.maximum(axes[0][2], axes[1][2]).sqrt() / _CHARACTER_STD).clamp(min=_MIN_SCALE)
    rows, columns = (  # Linear interpolation matrices.
        (1 - ((center + scale * x)[..., None] - x).abs() * len(x)).clamp(min=0)
        for x, center, _ in axes
    )
    enlarged = (rows @ pixels[..., 0] @ columns.mT)[..., None]
    return torch.where(scale[..., None, None] < _MAX_SCALE, enlarged, pixels)


def _measure_levels(pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each image's mean border value, minimum and maximum, as [B, 1, 1, 1]."""
    border = torch.cat([pixels[:, 0], pixels[:, -1], pixels[:, :, 0], pixels[:, :, -1]], 1)
    return (
        border.mean(1)[:, None, None],
        pixels.amin((1, 2), keepdim=True),
        pixels.amax((1, 2), keepdim=True),
    )
