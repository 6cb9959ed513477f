"""Small files in each of the formats that lookthem reads."""

import io
import struct
import tarfile
import zlib

import numpy as np
from PIL import Image

from lookthem.data import Preprocessing

PREPROCESSING = Preprocessing(4, 4, 3)


def write_grey_image(path, level):
    """Write an image of one grey level, by which a test recognises it after loading."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (8, 6), (level,) * 3).save(path, "PNG")
    return path


def write_images(root, levels):
    for name, level in levels.items():
        write_grey_image(root / name, level)
    return root


def load_contents(split, classes=None):
    """Return each loaded image's grey level, with its class name."""
    loaded = split.load(PREPROCESSING, classes)
    levels = loaded.images[:][:, 0, 0, 0].tolist()
    return sorted(zip(levels, (loaded.classes[i] for i in loaded.labels), strict=True))


def make_photo(width=96, height=64):
    """Return smooth colour at several scales, with no symmetry."""
    rng = np.random.default_rng(0)
    layers = [
        Image.fromarray(rng.integers(0, 256, (n, n, 3), np.uint8)).resize((width, height), 3)
        for n in (4, 12)
    ]
    return Image.blend(*layers, 0.3)


def encode_image(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def encode_idx(array, shape=None):
    shape = shape or array.shape
    header = bytes([0, 0, 8, len(shape)]) + struct.pack(f">{len(shape)}I", *shape)
    return header + array.astype(np.uint8).tobytes()


def encode_cifar_batch(images, labels):
    planes = images.transpose(0, 3, 1, 2).reshape(len(images), -1)
    return np.column_stack([labels, planes]).astype(np.uint8).tobytes()


def encode_tar(members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def write_tiny_imagenet(root):
    write_images(root / "train", {"n00000001/images/a.JPEG": 10, "n00000002/images/b.JPEG": 20})
    write_images(root / "val/images", {"val_0.JPEG": 21, "val_1.JPEG": 11})
    write_grey_image(root / "test/images/test_0.JPEG", 99)
    (root / "train/n00000001/n00000001_boxes.txt").write_text("a.JPEG\t0\t0\t1\t1\n")
    (root / "words.txt").write_text("n00000001\tcrane, bird\nn00000002\tcrane\n")
    (root / "val/val_annotations.txt").write_text(
        "val_0.JPEG\tn00000002\t0\t0\t1\t1\nval_1.JPEG\tn00000001\t0\t0\t1\t1\n"
    )
    return root


def encode_png(width, height, depth, color_type=2, **chunks):
    """Encode a PNG in forms that Pillow does not write."""
    header = struct.pack(">IIBBBBB", width, height, depth, color_type, 0, 0, 0)
    data = b"\x89PNG\r\n\x1a\n"
    for name, body in {"IHDR": header, **chunks, "IEND": b""}.items():
        chunk = name.encode() + body
        data += struct.pack(">I", len(body)) + chunk + struct.pack(">I", zlib.crc32(chunk))
    return data


def make_texture(seed, side=32):
    """Return a smooth random image, different for each seed."""
    pixels = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), np.uint8)
    return Image.fromarray(pixels).resize((side, side), Image.Resampling.BICUBIC)
