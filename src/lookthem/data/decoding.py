"""Decodes one image file to upright 8-bit pixels."""

import io
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, JpegImagePlugin, UnidentifiedImageError

from lookthem.data.color import GREYSCALE_MODES, PixelStatistics, convert_to_8_bit
from lookthem.data.preprocessing import Preprocessing, Shape
from lookthem.utils.errors import LookThemError, import_optional

EncodedImage = str | os.PathLike[str] | bytes  # A file's path, or its contents.

MAX_PIXELS = 250_000_000  # The largest phone sensors have 200 million.
MAX_SIDE = 65_535
UNNAMED_IMAGE = "<image>"  # The name, in messages, of an image that has no path.

# Only these Pillow plugins read a user's file. Some of the others start external programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "PPM")
_HEIF_SIGNATURES = (b"ftyphei", b"ftyphev", b"ftypmif1", b"ftypmsf1")  # At byte offset 4.
_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)

# libjpeg can downscale while it decodes. Stopping at this multiple of the final size leaves the
# last step to the same filter as in every other format, and the result within a few grey levels.
_DRAFT_MARGIN = 8


class ImageError(LookThemError):
    """An image that cannot be read."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(name, reason)
        self.name, self.reason = name, reason

    def __str__(self) -> str:
        return f"{self.name}: {self.reason}"


class MissingDecoderError(ImageError):
    """An image whose format needs an optional package that is not installed."""


class DecodedImage(NamedTuple):
    pixels: np.ndarray  # uint8 [H, W, C]
    statistics: PixelStatistics


def decode_image(source: EncodedImage | Image.Image, preprocessing: Preprocessing) -> np.ndarray:
    """Return uint8 [H, W, C] pixels at the model's size, or raise `ImageError`."""
    return decode_with_statistics(source, preprocessing).pixels


def decode_with_statistics(
    source: EncodedImage | Image.Image, preprocessing: Preprocessing
) -> DecodedImage:
    size = preprocessing.width, preprocessing.height
    with _open_source(source) as image:
        draft = None
        if (
            isinstance(image, JpegImagePlugin.JpegImageFile)
            and image is not source  # Drafting would modify the caller's image.
            and min(image.size) >= 2 * _DRAFT_MARGIN * min(size)
        ):
            width, height = size[::-1] if _is_transposed(image) else size
            draft = image.draft(None, (_DRAFT_MARGIN * width, _DRAFT_MARGIN * height))
        result, statistics = convert_to_8_bit(image, preprocessing)
        if draft:
            result = result.resize((width, height), Image.Resampling.BILINEAR, draft[1])
        result = _apply_orientation(result, _read_orientation(image))
        mode = "RGB" if preprocessing.channels == 3 else "L"
        result = result if result.mode == mode else result.convert(mode)
        if result.size != size:
            result = result.resize(size, Image.Resampling.BILINEAR)
        pixels = np.frombuffer(bytearray(result.tobytes()), np.uint8)
        return DecodedImage(pixels.reshape(preprocessing.shape), statistics)


def open_image(
    source: EncodedImage | Image.Image, preprocessing: Preprocessing | None = None
) -> Image.Image:
    """Return an upright RGB image at its native size, with `preprocessing`'s colour settings."""
    with _open_source(source) as image:
        result, _ = convert_to_8_bit(image, preprocessing or Preprocessing(1, 1))
        return _apply_orientation(result, _read_orientation(image)).convert("RGB")


def read_native_shape(source: EncodedImage) -> Shape:
    """Return the upright height and width, and 1 or 3 channels, from the header alone."""
    with _open_source(source) as image:
        # A PNG has to be decoded to find its EXIF block, and a TIFF reports its upright size.
        is_transposed = image.format not in ("PNG", "TIFF") and _is_transposed(image)
        height, width = image.size if is_transposed else image.size[::-1]
        return height, width, 1 if image.mode in GREYSCALE_MODES else 3


def has_image_header(path: str) -> bool:
    try:
        with _open_source(path):
            return True
    except ImageError as error:
        return isinstance(error, MissingDecoderError)


class _PixelLimitOverride:
    """Sets Pillow's global limit, which refuses some phones' photos, while any thread decodes."""

    def __init__(self) -> None:
        self._lock, self._thread_count = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._thread_count:
                self._previous_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PIXELS
            self._thread_count += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._thread_count -= 1
            if not self._thread_count:
                Image.MAX_IMAGE_PIXELS = self._previous_limit


_pixel_limit_override = _PixelLimitOverride()


@contextmanager
def _open_source(source: EncodedImage | Image.Image) -> Iterator[Image.Image]:
    """Yield the undecoded image, and convert any exception in the block to `ImageError`."""
    try:
        if isinstance(source, Image.Image):
            yield source
        else:
            file = io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb")  # noqa: SIM115
            with file, _pixel_limit_override:
                image = _read_header(file)
                if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
                    raise Image.DecompressionBombError
                yield image
    except Exception as error:  # Damaged files raise nearly every exception type in Pillow.
        name = os.fspath(source) if isinstance(source, str | os.PathLike) else UNNAMED_IMAGE
        reason = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
        if isinstance(error, Image.DecompressionBombError | Image.DecompressionBombWarning):
            reason = f"exceeds the limit of {MAX_PIXELS // 10**6} megapixels or {MAX_SIDE:,} a side"
        if isinstance(error.__cause__, ImportError):
            raise MissingDecoderError(name, reason) from error
        raise ImageError(name, reason) from error


def _read_header(file: IO[bytes]) -> Image.Image:
    with suppress(UnidentifiedImageError):
        return Image.open(file, formats=_FORMATS)
    file.seek(0)
    if not (prefix := file.read(12)):
        raise ValueError("the file is empty")
    if not prefix.startswith(_HEIF_SIGNATURES, 4):
        raise ValueError("not a JPEG, PNG, WebP, TIFF, BMP, GIF, AVIF, HEIC or PPM image")
    file.seek(0)
    heif = import_optional("pillow_heif", packages="pillow-heif", purpose="Reading HEIC")
    return heif.HeifImageFile(file)


def _read_orientation(image: Image.Image) -> int:
    if image.format == "JPEG" and image.info.keys().isdisjoint(("exif", "xmp")):
        return 1  # `getexif` takes a twentieth of a thumbnail's decoding time.
    with suppress(Exception):  # Damaged metadata leaves the pixels usable.
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    return 1


def _is_transposed(image: Image.Image) -> bool:
    return _read_orientation(image) in _TRANSPOSED_ORIENTATIONS


def _apply_orientation(image: Image.Image, orientation: int) -> Image.Image:
    if orientation != 1:
        image = image.copy()
        image.info = {}  # Pillow would serialize the other tags again, and fail on damaged ones.
        image.getexif()[ExifTags.Base.Orientation] = orientation
        ImageOps.exif_transpose(image, in_place=True)
    return image
