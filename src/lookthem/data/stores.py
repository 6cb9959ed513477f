"""The storage of a split's images: raw pixels in memory, or encoded files."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Protocol

import numpy as np
from PIL import Image

from lookthem.data.cache import LoadedImages, load_through_cache
from lookthem.data.color import PixelStatistics
from lookthem.data.decoding import (
    DecodedImage,
    EncodedImage,
    ImageError,
    decode_with_statistics,
    read_native_shape,
)
from lookthem.data.imageset import compute_digest
from lookthem.data.parallel import decode_images
from lookthem.data.preprocessing import Preprocessing, Shape
from lookthem.utils.subprocesses import protect_child_processes

ErrorHandler = Callable[[int, ImageError], None]  # Receives an unreadable image's index.


class Store(Protocol):
    """Every list of `indices` is in ascending order."""

    def read_images(self, indices: list[int]) -> Iterable[EncodedImage | Image.Image]: ...

    def read_shapes(self, indices: list[int]) -> Iterable[Shape]:
        """Return the native shapes of the readable images among `indices`."""

    def load_images(self, preprocessing: Preprocessing, on_error: ErrorHandler) -> LoadedImages: ...


class ArrayStore:
    """Images of one size, uint8 [N, H, W, C]."""

    def __init__(self, images: np.ndarray) -> None:
        self.images = np.ascontiguousarray(images)

    def read_images(self, indices: list[int]) -> Iterator[Image.Image]:
        images = self.images[..., 0] if self.images.shape[-1] == 1 else self.images
        return (Image.fromarray(images[index]) for index in indices)

    def read_shapes(self, indices: list[int]) -> Iterable[Shape]:
        return [self.images.shape[1:]]

    def load_images(self, preprocessing: Preprocessing, on_error: ErrorHandler) -> LoadedImages:
        images, digest = self.images, compute_digest(self.images)
        if images.shape[1:] == preprocessing.shape:
            statistics = np.tile(PixelStatistics(images.shape[-1], 0, 0), (len(images), 1))
            return LoadedImages(images, np.arange(len(images)), statistics, digest)

        def resize_images(indices: list[int]) -> Iterator[tuple[int, DecodedImage]]:
            for index, image in zip(indices, self.read_images(indices), strict=True):
                yield index, decode_with_statistics(image, preprocessing)

        name, keys = f"{digest.hex()}{images.shape}", [i.to_bytes(16) for i in range(len(images))]
        return load_through_cache(name, preprocessing, keys, resize_images)


class EncodedStore(ABC):
    """Images that need decoding, which go through the cache `cache_name`."""

    cache_name: str

    @abstractmethod
    def get_cache_keys(self) -> list[bytes]:
        """Return 16 bytes for each image, which change whenever it does."""

    @abstractmethod
    def read_images(self, indices: list[int]) -> Iterable[EncodedImage]: ...

    def read_shapes(self, indices: list[int]) -> Iterator[Shape]:
        for source in self.read_images(indices):
            with suppress(ImageError):  # `load_images` reports it.
                yield read_native_shape(source)

    def load_images(self, preprocessing: Preprocessing, on_error: ErrorHandler) -> LoadedImages:
        def decode_missing(indices: list[int]) -> Iterator[tuple[int, DecodedImage]]:
            from tqdm import tqdm

            results = decode_images(self.read_images(indices), preprocessing, len(indices))
            with protect_child_processes():  # tqdm's lock starts the resource tracker.
                progress = tqdm(
                    results, "Decoding", len(indices), False, unit="image", disable=None, delay=1
                )
            with progress:
                for result, index in zip(progress, indices, strict=True):
                    if isinstance(result, ImageError):
                        on_error(index, result)
                    else:
                        yield index, result

        keys = self.get_cache_keys()
        return load_through_cache(self.cache_name, preprocessing, keys, decode_missing)


class FileStore(EncodedStore):
    """One file for each image. `origin` is the directory or table that lists them."""

    def __init__(self, origin: str | os.PathLike[str], paths: list[str], split: str = "") -> None:
        self.cache_name = f"{os.path.realpath(origin)}\n{split}"
        self.paths = paths

    def get_cache_keys(self) -> list[bytes]:
        return [compute_file_key(path) for path in self.paths]

    def read_images(self, indices: list[int]) -> Iterator[str]:
        return (self.paths[index] for index in indices)


def compute_file_key(path: str) -> bytes:
    """Identify a file's current contents by its absolute path, size and timestamps."""
    try:
        status = os.stat(path)
        # The change time detects a copy that preserved the size and the modification time.
        version = (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    except (OSError, ValueError):  # Decoding reports it.
        version = (0, 0, 0)
    encoded_path = os.path.abspath(path).encode(errors="surrogatepass")
    return compute_digest(encoded_path, b"\0%d %d %d" % version)
