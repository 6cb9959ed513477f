import io
import struct
import sys
import zlib

import numpy as np
import pillow_heif
import pytest
import torch
from data_files import encode_image, encode_png, make_photo
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps

from lookthem.data import ImageError, Preprocessing, decode_image, open_image
from lookthem.data.decoding import read_native_shape
from lookthem.utils.errors import LookThemError

SIZE = Preprocessing(24, 32, 3)
FORMATS = ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "HEIF", "PPM"]


def encode_any_format(image, format, **options):
    if format != "HEIF":
        return encode_image(image, format, **options)
    buffer = io.BytesIO()
    image = image.copy()
    image.info["exif"] = options.pop("exif", None)
    heif = pillow_heif.from_bytes(image.mode, image.size, image.tobytes())
    heif.save(buffer, exif=image.info["exif"], **options)
    return buffer.getvalue()


def compute_difference(a, b, preprocessing=SIZE):
    return np.abs(decode_image(a, preprocessing).astype(int) - decode_image(b, preprocessing))


def store_with_orientation(image, orientation):
    """Pixels as a camera stores them, and the EXIF block that makes them `image` again."""
    exif = Image.Exif()
    exif[274] = {6: 8, 8: 6}.get(orientation, orientation)
    stored = ImageOps.exif_transpose(Image.open(io.BytesIO(encode_image(image, exif=exif))))
    exif[274] = orientation
    return Image.fromarray(np.asarray(stored)), exif.tobytes()


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_opens_under_a_wrong_extension(format, tmp_path):
    path = tmp_path / "Photo.JPG"
    image = make_photo().quantize().convert("RGB")  # GIF has 256 colours.
    path.write_bytes(encode_any_format(image, format, quality=95))
    assert compute_difference(path, image).mean() < 2


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_exif_rotation_is_applied_once(format, orientation):
    stored, exif = store_with_orientation(make_photo(), orientation)
    data = encode_any_format(stored, format, exif=exif, quality=95)
    assert compute_difference(data, make_photo()).mean() < 2
    assert open_image(data).size == (96, 64)
    if format != "PNG":
        assert read_native_shape(data) == (64, 96, 3)


@pytest.mark.parametrize("orientation", [1, 3, 6, 7])
@pytest.mark.parametrize("channels", [1, 3])
def test_a_large_jpeg_matches_its_lossless_copy(orientation, channels):
    noise = np.random.default_rng(0).integers(0, 256, (1203, 1605, 3), np.uint8)
    stored, exif = store_with_orientation(
        Image.blend(make_photo(1605, 1203), Image.fromarray(noise), 0.2), orientation
    )
    data = encode_image(stored, "JPEG", exif=exif)
    copy = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    difference = compute_difference(data, copy, Preprocessing(24, 32, channels))
    assert difference.max() <= 2
    assert difference.mean() < 0.5


@pytest.mark.parametrize(
    ("format", "convert"),
    [
        ("PNG", lambda grey: grey.astype(np.uint16) * 257),
        ("TIFF", lambda grey: grey.astype(np.uint16) * 257),
        ("TIFF", lambda grey: (grey.astype(np.uint16) * 257).astype(">u2")),
        ("PPM", lambda grey: grey.astype(np.uint16) * 257),
        ("TIFF", lambda grey: grey.astype(np.int32) * 257),
        ("TIFF", lambda grey: grey.astype(np.float32) / 255),
        ("TIFF", lambda grey: grey.astype(np.float32)),
    ],
)
def test_16_and_32_bit_greyscale_is_scaled_not_clipped(format, convert):
    grey = make_photo().convert("L")
    assert not compute_difference(
        encode_image(Image.fromarray(convert(np.asarray(grey))), format), grey
    ).any()


@pytest.mark.parametrize(
    "maximum", [np.float32(1.6), np.int32(390), np.int32(10**6), np.float32(-3)]
)
def test_32_bit_values_on_no_usual_scale_are_refused_not_blackened(maximum):
    with pytest.raises(ImageError, match="fits no scale"):
        open_image(encode_image(Image.fromarray(np.full((8, 8), maximum)), "TIFF"))


def test_dark_frames_keep_their_scale():
    dark = Image.fromarray(np.full((8, 8), 12, np.float32))
    assert open_image(encode_image(dark, "TIFF")).getpixel((0, 0)) == (12, 12, 12)
    signed = io.BytesIO()
    Image.fromarray(np.full((8, 8), 12 * 257, np.uint16)).save(signed, "TIFF", tiffinfo={339: 2})
    assert Image.open(signed).mode == "I"
    assert open_image(signed.getvalue()).getpixel((0, 0)) == (12, 12, 12)


@pytest.mark.parametrize(
    ("mode", "format"), [("CMYK", "TIFF"), ("P", "PNG"), ("P", "GIF"), ("L", "BMP"), ("1", "PNG")]
)
def test_other_modes_equal_their_rgb_copy(mode, format):
    image = make_photo().convert(mode)
    assert not compute_difference(encode_image(image, format), image.convert("RGB")).any()


@pytest.mark.parametrize("size", [(96, 64), (900, 700)])
def test_cmyk_jpeg_with_a_leftover_rgb_profile(size):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    data = encode_image(make_photo(*size).convert("CMYK"), "JPEG", quality=95, icc_profile=profile)
    assert compute_difference(data, make_photo(*size)).mean() < 1


@pytest.mark.parametrize("hidden_level", [0, 200])
@pytest.mark.parametrize("kind", ["RGBA", "LA", "P", "RGB key", "16-bit key", "WEBP", "GIF"])
def test_the_colour_under_transparency_never_matters(kind, hidden_level):
    grey = np.asarray(make_photo().convert("L")).clip(1, 199)
    is_transparent = np.arange(96) % 7 < 3
    color_layer = Image.fromarray(np.where(is_transparent, hidden_level, grey).astype(np.uint8))
    layer = color_layer.convert("LA")
    layer.putalpha(
        Image.fromarray(np.broadcast_to(~is_transparent, grey.shape).copy()).convert("L")
    )
    image_16_bit = Image.fromarray(np.asarray(color_layer, np.uint16) * 257)
    data = {
        "RGBA": encode_image(layer.convert("RGBA")),
        "LA": encode_image(layer),
        "P": encode_image(color_layer.convert("P"), transparency=hidden_level),
        "RGB key": encode_image(color_layer.convert("RGB"), transparency=(hidden_level,) * 3),
        "16-bit key": encode_image(image_16_bit, transparency=hidden_level * 257),
        "WEBP": encode_image(layer.convert("RGBA"), "WEBP", lossless=True, exact=True),
        "GIF": encode_image(color_layer.convert("P"), "GIF", transparency=hidden_level),
    }[kind]
    assert not compute_difference(
        data, Image.fromarray(np.where(is_transparent, 255, grey).astype(np.uint8))
    ).any()


def test_16_bit_colour_with_a_transparent_key():
    row = struct.pack(">B6H", 0, 1000, 2000, 3000, 10 * 257, 20 * 257, 30 * 257)
    data = encode_png(2, 1, 16, tRNS=row[1:7], IDAT=zlib.compress(row))
    assert decode_image(data, Preprocessing(1, 2)).tolist() == [[[255, 255, 255], [10, 20, 30]]]


def test_a_16_bit_scan_in_which_zero_is_white():
    grey = make_photo().convert("L")
    data = encode_image(Image.fromarray(65535 - np.asarray(grey, np.uint16) * 257), "TIFF")
    black_is_zero, white_is_zero = (struct.pack("<HHIH", 262, 3, 1, value) for value in (1, 0))
    assert not compute_difference(data.replace(black_is_zero, white_is_zero), grey).any()


def test_damaged_exif_does_not_prevent_decoding():
    data = encode_image(make_photo(), "JPEG", quality=95, exif=b"Exif\0\0nonsense")
    assert compute_difference(data, make_photo()).mean() < 2


def test_the_callers_image_is_not_modified():
    image = Image.open(io.BytesIO(encode_image(make_photo(900, 700), "JPEG")))
    decode_image(image, SIZE)
    assert image.size == (900, 700)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [(20_000, 20_000), (60_000, 60_000), (1, 100_000)])
def test_the_pixel_limit_is_read_from_the_header(size, tmp_path):
    path = tmp_path / "huge.png"
    path.write_bytes(encode_png(*size, 8, IDAT=b""))
    with pytest.raises(ImageError, match=r"huge\.png.*limit of 250 megapixels"):
        decode_image(path, SIZE)


def test_a_200_megapixel_photo_is_within_the_limit():
    data = encode_image(make_photo(), "JPEG").replace(
        struct.pack(">BHH", 8, 64, 96), struct.pack(">BHH", 8, 12240, 16320)
    )
    default_limit = Image.MAX_IMAGE_PIXELS
    assert read_native_shape(data) == (12240, 16320, 3)
    assert Image.MAX_IMAGE_PIXELS == default_limit < 10**8


@pytest.mark.parametrize("format", FORMATS)
def test_a_truncated_file_is_an_error(format, tmp_path):
    data = encode_any_format(make_photo(), format)
    (tmp_path / "cut").write_bytes(data[: len(data) * 2 // 3])
    with pytest.raises(ImageError, match="cut"):
        decode_image(tmp_path / "cut", SIZE)


def test_postscript_is_never_passed_to_an_interpreter():
    with pytest.raises(ImageError, match="not a JPEG"):
        decode_image(encode_image(make_photo(), "EPS"), SIZE)


def test_heic_without_its_extra_gives_the_install_command(monkeypatch):
    data = encode_any_format(make_photo(), "HEIF")
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(ImageError, match="pip install pillow-heif"):
        decode_image(data, SIZE)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(*[st.integers(1, 70)] * 4)
def test_preprocessing_is_timms_squash_transform(width, height, to_width, to_height):
    from timm.data import create_transform

    mean, std = (0.1, 0.5, 0.6), (0.2, 0.3, 0.4)
    preprocessing = Preprocessing(to_height, to_width, 3, mean, std)
    timm_transform = create_transform(
        (3, to_height, to_width),
        mean=mean,
        std=std,
        crop_pct=1.0,
        crop_mode="squash",
        interpolation="bilinear",
    )
    image = make_photo(width, height)
    result = preprocessing.normalize(
        torch.from_numpy(decode_image(encode_image(image), preprocessing))[None]
    )
    torch.testing.assert_close(result[0], timm_transform(image))
    assert result.is_contiguous(memory_format=torch.channels_last)


def test_fitting_standardises_each_channel():
    images = np.random.default_rng(0).integers(0, [100, 200, 1], (50, 8, 8, 3), np.uint8)
    x = Preprocessing(8, 8).fit_normalization(images).normalize(torch.from_numpy(images))
    torch.testing.assert_close(x.mean((0, 2, 3)), torch.zeros(3), atol=1e-3, rtol=0)
    torch.testing.assert_close(x.std((0, 2, 3)), torch.tensor([1.0, 1, 0]), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "fields",
    [
        {"height": 0},
        {"width": 10**6},
        {"height": 8.0},
        {"channels": 2},
        {"channels": 3.0},
        {"mean": (0.5,)},
        {"mean": ("a", "b", "c")},
        {"mean": None},
        {"std": (1, 0, 1)},
        {"std": (1, float("nan"), 1)},
    ],
)
def test_bad_preprocessing_is_refused(fields):
    with pytest.raises(LookThemError):
        Preprocessing(**{"height": 8, "width": 8} | fields)


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
def test_a_dark_16_bit_image_stays_dark(format):
    dark = Image.fromarray(np.full((4, 4), 257, np.uint16))
    assert (decode_image(encode_image(dark, format), Preprocessing(4, 4, 1)) == 1).all()
