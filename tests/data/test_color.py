import io
import struct
import sys
import zlib

import numpy as np
import pillow_heif
import pytest
from data_files import encode_image, encode_png, make_photo, make_texture
from PIL import Image, ImageCms

from lookthem.data import MissingDecoderError, Preprocessing, decode_image, open_dataset, parallel

GRADIENT = np.arange(256).reshape(16, 16)


def load_fitted(root, files, initial=None):
    """Write encoded `files` into two classes, and return their preprocessing and images."""
    for index, data in enumerate(files):
        path = root / "ab"[2 * index // len(files)] / f"{index:04}.img"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(data)
    split = open_dataset(root).train
    preprocessing = split.fit_preprocessing(16, 16, initial)
    return preprocessing, split.load(preprocessing)


def encode_grey_16(values, format="PNG", **options):
    return encode_image(Image.fromarray(values.astype(np.uint16)), format, **options)


def encode_png_16(values, color_type):
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    return encode_png(16, 16, 16, color_type, IDAT=zlib.compress(rows))


def encode_rgb_tiff_16(values, byte_order, is_compressed):
    data = values.astype(f"{byte_order}u2").tobytes()
    data = zlib.compress(data) if is_compressed else data
    tags = {256: 16, 257: 16, 258: 16, 259: 8 if is_compressed else 1, 262: 2, 273: 8, 277: 3}
    entries = [
        struct.pack(f"{byte_order}HHIHH", tag, 3, 1, value, 0)
        for tag, value in (tags | {279: len(data)}).items()
    ]
    header = (b"II" if byte_order == "<" else b"MM") + struct.pack(
        f"{byte_order}HI", 42, 8 + len(data)
    )
    return (
        header + data + struct.pack(f"{byte_order}H", len(entries)) + b"".join(entries) + bytes(4)
    )


ENCODERS = {
    "grey PNG": lambda values: encode_grey_16(values),
    "grey TIFF": lambda values: encode_grey_16(values, "TIFF", compression="tiff_lzw"),
    "RGB PNG": lambda values: encode_png_16(np.dstack([values] * 3), 2),
    "LA PNG": lambda values: encode_png_16(np.dstack([values, values * 0 + 65535]), 4),
    "RGBA PNG": lambda values: encode_png_16(np.dstack([values] * 3 + [values * 0 + 65535]), 6),
    "RGB TIFF": lambda values: encode_rgb_tiff_16(np.dstack([values] * 3), "<", False),
    "big-endian TIFF": lambda values: encode_rgb_tiff_16(np.dstack([values] * 3), ">", False),
    "deflated TIFF": lambda values: encode_rgb_tiff_16(np.dstack([values] * 3), ">", True),
}


@pytest.mark.parametrize("bit_depth", [10, 12, 16])
@pytest.mark.parametrize("encoder", ENCODERS)
def test_one_16_bit_scale_keeps_contrast_and_relative_brightness(tmp_path, encoder, bit_depth):
    white_level = 2**bit_depth - 1
    expected = [GRADIENT // 4, GRADIENT]
    files = [ENCODERS[encoder]((levels * white_level / 255).round()) for levels in expected]
    preprocessing, loaded = load_fitted(tmp_path, files)
    assert preprocessing.white_level == white_level
    assert (loaded.images[:] == np.array(expected)[..., None]).all()
    assert np.array_equal(
        decode_image(Image.open(io.BytesIO(files[1])), preprocessing), loaded.images[1]
    )
    assert np.array_equal(loaded.subset([1]).open_original(0).getchannel("G"), GRADIENT)


def test_hot_pixels_and_one_stray_file_do_not_set_the_scale(tmp_path):
    values = np.where(GRADIENT == 7, 65535, GRADIENT * 4)
    files = [encode_grey_16(GRADIENT * 200)] + [encode_grey_16(values)] * 239
    assert load_fitted(tmp_path, files)[0].white_level == 1023


def encode_strokes(level):
    image = Image.new("RGBA", (16, 16), (level,) * 3)
    image.putalpha(Image.fromarray(GRADIENT % 5 == 0))
    return encode_image(image)


@pytest.mark.parametrize(
    ("levels", "background"), [((0, 60), 255), ((255, 250), 0), ((0, 255), 128)]
)
def test_the_background_keeps_strokes_visible(tmp_path, levels, background):
    preprocessing, loaded = load_fitted(tmp_path, [encode_strokes(level) for level in levels])
    assert preprocessing.background == background
    for pixels, level in zip(loaded.images[:], levels, strict=True):
        assert np.array_equal(pixels[..., 0], np.where(GRADIENT % 5 == 0, level, background))


def test_fine_tuning_keeps_the_settings_that_the_data_does_not_affect(tmp_path, caplog):
    initial = Preprocessing(16, 16, 1, (0.1,), (0.2,), white_level=4095, background=0)
    assert load_fitted(tmp_path, [encode_image(make_photo())] * 2, initial)[0] == initial
    assert "colour is discarded" in caplog.text


@pytest.mark.parametrize(("color_index", "channels"), [(None, 1), (2, 3)])
def test_channels_are_decided_from_every_image(tmp_path, color_index, channels):
    files = [
        encode_image(Image.new("RGB" if i == color_index else "L", (4, 4))) for i in range(400)
    ]
    for _ in ("decoded", "cached"):
        assert load_fitted(tmp_path, files)[1].images.shape[-1] == channels


def test_fitting_and_loading_decode_each_image_once(tmp_path, monkeypatch):
    sources, decode = [], parallel.decode_with_statistics
    monkeypatch.setattr(
        parallel, "decode_with_statistics", lambda *a: sources.append(a) or decode(*a)
    )
    _, loaded = load_fitted(tmp_path, [encode_image(make_photo())] * 3 + [b"\x89PNG\r\n\x1a\n"])
    assert len(sources) == len(loaded) == 3


def build_wide_gamut_profile():
    """Return Pillow's sRGB profile with the primaries of Display P3."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    primaries = {
        b"rXYZ": (0.5151, 0.2412, -0.0011),
        b"gXYZ": (0.2920, 0.6922, 0.0419),
        b"bXYZ": (0.1571, 0.0666, 0.7841),
    }
    for tag, xyz in primaries.items():
        (offset,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, offset + 8, *(round(value * 65536) for value in xyz))
    return bytes(profile)


@pytest.mark.parametrize(
    ("format", "mode", "side"),
    [("PNG", "RGB", 64), ("PNG", "RGBA", 64), ("TIFF", "RGB", 64), ("JPEG", "RGB", 600)],
)
def test_rgb_profiles_are_applied(format, mode, side):
    image, profile = make_texture(0, side), build_wide_gamut_profile()
    stored = ImageCms.profileToProfile(image, ImageCms.createProfile("sRGB"), io.BytesIO(profile))
    data = encode_image(
        stored.convert(mode), format, icc_profile=profile, quality=98 if format == "JPEG" else None
    )
    preprocessing, legacy = Preprocessing(32, 32), Preprocessing(32, 32, apply_profiles=False)
    expected = decode_image(image, preprocessing).astype(int)
    assert np.abs(decode_image(data, preprocessing) - expected).mean() < 1
    assert np.abs(decode_image(data, legacy) - expected).mean() > 5


@pytest.mark.parametrize(
    "profile",
    [b"damaged", ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()],
    ids=["damaged", "sRGB"],
)
def test_srgb_and_damaged_profiles_change_nothing(profile):
    image = make_texture(0)
    assert np.array_equal(
        decode_image(encode_image(image, icc_profile=profile), Preprocessing(32, 32)), image
    )


def test_loading_stops_at_heic_without_its_decoder(tmp_path, monkeypatch):
    buffer = io.BytesIO()
    pillow_heif.from_pillow(make_photo()).save(buffer)
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(MissingDecoderError, match=r"0003\.img.*pip install pillow-heif"):
        load_fitted(tmp_path, [encode_image(make_photo())] * 3 + [buffer.getvalue()])
