"""Converts any bit depth, colour space and transparency to 8-bit greyscale or sRGB.

The 16-bit scale and the background are chosen once for a data set, from each image's statistics.
"""

import io
import re
import sys
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms

from lookthem.data.preprocessing import MAX_WHITE_LEVEL, Preprocessing

GREYSCALE_MODES = ("1", "L", "LA", "I", "F", "I;16", "I;16L", "I;16B", "I;16N")

_BACKGROUNDS = (255, 0, 128)  # In order of preference.
_MIN_CONTRAST = 24  # Grey levels between a visible pixel and the background.
_MAX_INVISIBLE_FRACTION = 0.3  # Of an image's opaque pixels.
_MIN_TRANSPARENT_FRACTION = 0.05  # Less is a rounded corner or a border.
_CLASS_TOLERANCE = 0.05  # The fraction of a class that may be invisible on a preferred background.
_BIT_DEPTH_QUANTILE = 0.99  # One stray file in a large class does not set the scale.

_COLOR_16_BIT_RAW_MODE = re.compile(r"(RGB[AX]?|LA);16([BLN])")
_SWAPPED_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


class PixelStatistics(NamedTuple):
    """The properties of an image that `fit_color_settings` needs. Each fits in one byte."""

    channels: int
    bit_depth: int  # The bits that a 16-bit file uses, or 0 for any other file.
    invisible_mask: int  # Bit i is set if the foreground has no contrast with _BACKGROUNDS[i].


def fit_color_settings(
    preprocessing: Preprocessing, statistics: np.ndarray, labels: np.ndarray
) -> Preprocessing:
    """Set `white_level` and `background` from [N, 3] `PixelStatistics`, where they matter."""
    _, bit_depths, invisible_masks = statistics.T
    if bit_depths.any():
        bit_depth = max(
            np.quantile(
                bit_depths[(labels == label) & (bit_depths > 0)],
                _BIT_DEPTH_QUANTILE,
                method="higher",
            )
            for label in np.unique(labels[bit_depths > 0])
        )
        preprocessing = replace(preprocessing, white_level=2 ** int(bit_depth) - 1)
    class_sizes = np.bincount(labels).clip(min=1)
    costs = {
        background: (np.bincount(labels, invisible_masks >> bit & 1) / class_sizes).max()
        for bit, background in enumerate(_BACKGROUNDS)
    }
    max_cost = min(costs.values()) + _CLASS_TOLERANCE
    candidates = (preprocessing.background, *_BACKGROUNDS)
    background = next(level for level in candidates if costs.get(level, 0) <= max_cost)
    return replace(preprocessing, background=background)


def convert_to_8_bit(
    image: Image.Image, preprocessing: Preprocessing
) -> tuple[Image.Image, PixelStatistics]:
    """Return the image in mode L or RGB, which may be `image` itself, and its statistics."""
    channels = 1 if image.mode in GREYSCALE_MODES else 3
    low_bytes = _read_low_bytes(image)
    image.load()
    profile = image.info.get("icc_profile")
    bit_depth = invisible_mask = 0
    if image.mode == "F" or image.mode.startswith("I"):
        image, bit_depth = _scale_greyscale(image, preprocessing.white_level)
    elif low_bytes is not None:
        image, bit_depth = _scale_color(image, low_bytes, preprocessing.white_level)
    if image.has_transparency_data:
        image = image.convert("RGBA")
    elif image.mode not in ("L", "RGB", "CMYK"):
        image = image.convert("RGB")
    if isinstance(profile, bytes) and channels == 3:
        is_enabled = preprocessing.apply_profiles or image.mode == "CMYK"
        if is_enabled and (transform := _build_srgb_transform(profile, image.mode)):
            image = transform.apply(image)
    if image.mode == "RGBA":
        invisible_mask = _find_invisible_backgrounds(image)
        foreground, image = image, Image.new("RGB", image.size, (preprocessing.background,) * 3)
        image.paste(foreground, mask=foreground)
    elif image.mode == "CMYK":
        image = image.convert("RGB")
    return image, PixelStatistics(channels, bit_depth, invisible_mask)


@lru_cache(maxsize=32)
def _build_srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return None for a profile that is damaged, is for another mode, or is sRGB already."""
    output_mode = "RGB" if mode == "CMYK" else mode
    try:
        srgb = ImageCms.createProfile("sRGB")
        transform = ImageCms.buildTransform(io.BytesIO(profile), srgb, mode, output_mode)
    except ImageCms.PyCMSError:
        return None
    if mode == "CMYK":
        return transform
    colors = np.indices((16, 16, 16), np.uint8).reshape(3, 1, -1).transpose(1, 2, 0) * 17
    converted = np.asarray(transform.apply(Image.fromarray(colors).convert(mode)), int)
    return transform if np.abs(converted[..., :3] - colors).max() > 1 else None


def _find_invisible_backgrounds(image: Image.Image) -> int:
    """Return `PixelStatistics.invisible_mask` for an RGBA image."""
    alpha = image.getchannel("A")
    if sum(alpha.histogram()[:128]) < _MIN_TRANSPARENT_FRACTION * image.width * image.height:
        return 0
    histogram = image.convert("L").histogram(mask=alpha)
    limit = _MAX_INVISIBLE_FRACTION * sum(histogram)
    return sum(
        (sum(histogram[max(level - _MIN_CONTRAST, 0) : level + _MIN_CONTRAST]) > limit) << bit
        for bit, level in enumerate(_BACKGROUNDS)
    )


def _read_low_bytes(image: Any) -> np.ndarray | None:
    """Return the low bytes of an unloaded 16-bit colour image as [H, W, 3], else None.

    Pillow keeps only the high bytes. Decoding with the opposite byte order gives the low ones.
    """
    if image.format not in ("PNG", "TIFF") or not image.tile or image.fp is None:
        return None
    is_png, arguments = image.format == "PNG", image.tile[0].args
    if not (match := _COLOR_16_BIT_RAW_MODE.fullmatch(arguments if is_png else arguments[0])):
        return None
    is_grey = match[1] == "LA"  # Read as RGBA, its second byte is the low byte of the grey value.
    raw_mode = "RGBA" if is_grey else f"{match[1]};16{_SWAPPED_BYTE_ORDER[match[2]]}"
    copy = Image.open(image.fp, formats=[image.format])
    copy.seek(image.tell())
    copy.tile = [
        tile._replace(args=raw_mode if is_png else (raw_mode, *tile.args[1:]))  # type: ignore[index]
        for tile in copy.tile
    ]
    return np.asarray(copy)[..., [1, 1, 1] if is_grey else [0, 1, 2]]


def _scale_color(
    image: Image.Image, low_bytes: np.ndarray, white_level: int
) -> tuple[Image.Image, int]:
    pixels = np.array(image)
    values = pixels[..., :3].astype(np.uint16) << 8 | low_bytes
    if white_level != MAX_WHITE_LEVEL:  # At full scale, the high byte is the result.
        pixels[..., :3] = _scale_values(values, white_level)
    result = Image.fromarray(pixels)
    if (color_key := image.info.get("transparency")) is not None:
        result.putalpha(Image.fromarray((values != color_key).any(axis=2)))
    return result, _measure_bit_depth(values)


def _scale_greyscale(image: Image.Image, white_level: int) -> tuple[Image.Image, int]:
    """Scale 16-bit or 32-bit greyscale, which Pillow's own conversion would clip at 255."""
    values = np.nan_to_num(np.asarray(image, np.float32))
    tags = getattr(image, "tag_v2", {})
    is_signed = image.mode == "I" and tags.get(ExifTags.Base.BitsPerSample) == (16,)
    if is_signed or image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        bit_depth = _measure_bit_depth(values)
    else:
        bit_depth, white_level = 0, _infer_32_bit_white_level(values)
    is_inverted = tags.get(ExifTags.Base.PhotometricInterpretation) == 0  # 0 is white.
    result = Image.fromarray(
        _scale_values(white_level - values if is_inverted else values, white_level)
    )
    if (color_key := image.info.get("transparency")) is not None:
        result.putalpha(Image.fromarray(values != color_key))
    return result, bit_depth


def _scale_values(values: np.ndarray, white_level: int) -> np.ndarray:
    return (values * np.float32(255 / white_level)).clip(0, 255).round().astype(np.uint8)


def _measure_bit_depth(values: np.ndarray) -> int:
    """Count the bits in use. 65,535 marks hot pixels and overlays, and is white at any scale."""
    maximum = int(values.max(where=values < MAX_WHITE_LEVEL, initial=0))
    return max(8, maximum.bit_length()) if maximum else 0


def _infer_32_bit_white_level(values: np.ndarray) -> int:
    """A 32-bit file declares no scale, so its maximum must fit one of the conventional ones."""
    maximum, is_integral = values.max(), np.array_equal(values, values.round())
    for white_level, lower_bound in ((1, 0), (255, 0 if is_integral else 16), (65535, 4096)):
        if lower_bound <= maximum < 1.5 * white_level:
            return white_level
    raise ValueError(
        f"its 32-bit values reach {maximum:g}, which fits no scale of 0 to 1, 255 or 65,535; "
        "save it with 8 or 16 bits"
    )
