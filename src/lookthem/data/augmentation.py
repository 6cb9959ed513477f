"""Per-sample augmentation of whole uint8 batches, on any device, with no random state."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

_UINT32_MASK = 0xFFFFFFFF


def augment(
    images: Tensor,
    *,
    seed: int,
    epoch: int | Tensor,
    indices: Tensor,
    flip: bool = False,
    shift: float = 0.0,
    zoom: float = 0.0,
    rotate: float = 0.0,
    cutout: float = 0.0,
) -> Tensor:
    """Augment uint8 `images` [B, H, W, C]. A sample's result depends on (seed, epoch, index) alone.

    Args:
        flip: Mirror each sample in every other epoch, so that two epochs show both sides.
        shift: Largest translation, as a fraction of the side. Edge pixels are replicated.
        zoom: Largest change of scale along each axis, as a fraction.
        rotate: Largest rotation, in degrees.
        cutout: Side of a square that is filled with grey, as a fraction of the side.
    """
    sample_hash = _hash_uint32(_hash_uint32(indices.long() + 1) ^ (seed & _UINT32_MASK))
    streams = torch.arange(7, device=images.device)
    uniforms = (
        _hash_uint32(_hash_uint32(sample_hash + epoch + 1)[:, None] + streams) / 2**31 - 1
    )  # [B, 7] in [-1, 1]
    mirror = 1 - 2 * ((sample_hash + epoch) & int(flip))  # [B], -1 to mirror
    if zoom or rotate:
        scale, angle = 1 + zoom * uniforms[:, 2:4], math.radians(rotate) * uniforms[:, 4]
        images = _warp_images(images, mirror, shift * uniforms[:, :2], scale, angle)
    elif flip or shift:
        images = _translate_images(images, mirror, shift, uniforms[:, :2])
    if cutout:
        rows, columns = (
            (_compute_pixel_centers(side, images.device) - uniforms[:, 5 + axis, None]).abs()
            < cutout
            for axis, side in enumerate(images.shape[1:3])
        )
        images = images.masked_fill(rows[:, :, None, None] & columns[:, None, :, None], 127)
    return images


def _hash_uint32(x: Tensor) -> Tensor:
    """Hash 32-bit integers. They are held in int64, where the products cannot overflow."""
    for _ in range(2):
        x = ((x ^ (x >> 16)) & _UINT32_MASK) * 0x45D9F3B & _UINT32_MASK
    return x ^ (x >> 16)


def _compute_pixel_centers(side: int, device: torch.device) -> Tensor:
    """Return the pixel centres on an axis that runs from -1 to 1."""
    return torch.linspace(1 / side - 1, 1 - 1 / side, side, device=device)


def _translate_images(images: Tensor, mirror: Tensor, shift: float, uniforms: Tensor) -> Tensor:
    """Shift by whole pixels, without interpolation: one gather of rows, and one within rows."""
    count, height, width, channels = images.shape
    source_indices = []
    for axis, side in enumerate((height, width)):
        max_offset = round(shift * side)
        offset = (uniforms[:, axis, None] * (max_offset + 0.499)).round().long()
        source_indices.append(
            (torch.arange(side, device=images.device) + offset).clamp(0, side - 1)
        )
    rows, columns = source_indices
    rows = rows + height * torch.arange(count, device=images.device)[:, None]
    columns = torch.where(mirror[:, None] < 0, width - 1 - columns, columns)
    columns = columns[:, :, None] * channels + torch.arange(channels, device=images.device)
    shifted = images.reshape(count * height, width * channels).index_select(0, rows.flatten())
    shifted = shifted.view(count, height, width * channels)
    return shifted.gather(2, columns.flatten(1)[:, None].expand_as(shifted)).view(images.shape)


def _warp_images(
    images: Tensor, mirror: Tensor, offset: Tensor, scale: Tensor, angle: Tensor
) -> Tensor:
    _, height, width, _ = images.shape
    x = (_compute_pixel_centers(width, images.device) * (mirror * scale[:, 0])[:, None])[:, None, :]
    y = (_compute_pixel_centers(height, images.device) * scale[:, 1, None])[:, :, None]
    cos, sin = angle.cos()[:, None, None], angle.sin()[:, None, None]
    offset = 2 * offset[:, :, None, None]
    aspect = height / width
    grid = torch.stack(
        [
            (cos * x + offset[:, 0]) - sin * aspect * y,
            sin / aspect * x + (cos * y + offset[:, 1]),
        ],
        dim=-1,
    )
    pixels = images.permute(0, 3, 1, 2).float()
    warped = F.grid_sample(pixels, grid, padding_mode="border", align_corners=False)
    return warped.round_().to(torch.uint8).permute(0, 2, 3, 1).contiguous()
