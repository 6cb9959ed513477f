"""Image files that test each step of preprocessing, by name."""

import struct
import zlib

import numpy as np
from PIL import Image, ImageCms, PngImagePlugin
from saved_models import generate_pixels, write_image


def write_image_variants(directory):
    directory.mkdir()
    write_image(directory / "small.png", 1, (7, 11))
    write_image(directory / "large.png", 2, (701, 997))
    for orientation, suffix in [(6, "jpg"), (8, "png"), *((i, "webp") for i in range(2, 9))]:
        exif = Image.Exif()
        exif[0x0112] = orientation
        write_image(directory / f"exif-{orientation}.{suffix}", 2, exif=exif, lossless=True)

    # Swapping two primaries of sRGB gives a valid profile with an unmistakable effect.
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = srgb.replace(b"rXYZ", b"?XYZ").replace(b"gXYZ", b"rXYZ").replace(b"?XYZ", b"gXYZ")
    for suffix in ("png", "jpg", "webp"):
        write_image(directory / f"profile.{suffix}", 4, icc_profile=profile, lossless=True)
    gamma = PngImagePlugin.PngInfo()
    gamma.add(b"gAMA", struct.pack(">I", 100_000))
    write_image(directory / "gamma.png", 5, pnginfo=gamma)

    pixels = generate_pixels(3, (50, 50, 3))
    alpha = np.tri(50, dtype=np.uint8) * 255
    Image.fromarray(np.dstack([pixels, alpha])).save(directory / "transparent.png")
    ten_bit = pixels.astype(np.uint16) * 4 + 3
    Image.fromarray(ten_bit[..., 0]).save(directory / "ten-bit-gray.png")
    write_16_bit_rgb_png(directory / "ten-bit-color.png", ten_bit)
    return {path.name: path for path in sorted(directory.iterdir())}


def write_16_bit_rgb_png(path, pixels):
    """Pillow cannot write this. Rows use the filters None, Sub, Up and Average in turn."""
    height, width, _ = pixels.shape
    rows = pixels.astype(">u2").view(np.uint8).reshape(height, -1).astype(int)
    left, up = np.pad(rows, [(0, 0), (6, 0)])[:, :-6], np.pad(rows, [(1, 0), (0, 0)])[:-1]
    filters = np.arange(height)[:, None] % 4
    residuals = rows - np.choose(filters, [0, left, up, (left + up) // 2])
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", width, height, 16, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(np.hstack([filters, residuals]).astype(np.uint8).tobytes()),
        b"IEND",
    ]
    encoded = (struct.pack(f">I{len(c)}sI", len(c) - 4, c, zlib.crc32(c)) for c in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(encoded))
