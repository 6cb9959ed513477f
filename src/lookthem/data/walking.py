"""Lists the image files under a directory."""

import logging
import os
import stat
import sys
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path

from lookthem.data.decoding import has_image_header
from lookthem.utils.errors import LookThemError, format_truncated_list
from lookthem.utils.files import get_cache_directory

logger = logging.getLogger("lookthem")

# Unsupported formats are listed too, so that each such file is reported as skipped.
IMAGE_SUFFIXES = tuple(
    f".{suffix}"
    for suffix in """jpg jpeg jpe jfif png webp tif tiff bmp gif avif heic heif hif ppm pgm pbm
    jxl jp2 psd svg tga ico cr3 raf orf rw2 dcm exr""".split()  # noqa: SIM905
)
_SYSTEM_NAMES = {
    "$recycle.bin",
    "#recycle",
    "#snapshot",
    "@eadir",
    "@recycle",
    "__macosx",
    "__pycache__",
    "desktop.ini",
    "ehthumbs.db",
    "icon\r",
    "lost+found",
    "system volume information",
    "thumbs.db",
}
# A directory that contains one of these is a saved model, a training run or a virtual environment.
_NON_DATA_MARKERS = ("model.safetensors", ".unfinished", "pyvenv.cfg")


class Directory:
    """A node of a data set's directory tree. It is listed once, on first use.

    Saved models, training runs, virtual environments and the cache are not part of the tree.
    """

    def __init__(
        self, path: str | os.PathLike[str], ancestors: frozenset[str] = frozenset()
    ) -> None:
        self.path = os.fspath(path)
        self.name = os.path.basename(os.path.abspath(path))
        self._ancestors = ancestors

    def __str__(self) -> str:
        return self.path

    @cached_property
    def _contents(self) -> "tuple[list[str | Directory], list[Path]]":
        """The images and subdirectories in name order, and the other files."""
        ancestors = self._ancestors | {os.path.realpath(self.path)}
        excluded_paths = ancestors | {os.path.realpath(get_cache_directory())}
        entries: list[str | Directory] = []
        other_files = []
        for entry in list_visible_entries(self.path, is_required=not self._ancestors):
            if _is_directory(entry):
                if os.path.realpath(entry) not in excluded_paths and not _is_non_data(entry):
                    entries.append(Directory(entry, ancestors))
            elif _is_image(entry):
                entries.append(entry.path)
            else:
                other_files.append(Path(entry))
        return entries, other_files

    @cached_property
    def children(self) -> "list[Directory]":
        return [entry for entry in self._contents[0] if isinstance(entry, Directory)]

    @cached_property
    def image_children(self) -> "list[Directory]":
        """The subdirectories that have an image at any depth."""
        return [child for child in self.children if child.images]

    @cached_property
    def direct_images(self) -> list[str]:
        return [entry for entry in self._contents[0] if isinstance(entry, str)]

    @cached_property
    def images(self) -> list[str]:
        """The images at any depth, in depth-first name order."""
        groups = (
            [entry] if isinstance(entry, str) else entry.images for entry in self._contents[0]
        )
        return [image for group in groups for image in group]

    @property
    def other_files(self) -> list[Path]:
        """The entries directly in the directory that are neither images nor directories."""
        return self._contents[1]

    def walk(self) -> "Iterator[Directory]":
        yield self
        for child in self.children:
            yield from child.walk()


def list_visible_entries(
    directory: str | os.PathLike[str], *, is_required: bool = True
) -> list[os.DirEntry[str]]:
    """List a directory by name, without hidden and system entries."""
    try:
        with os.scandir(directory) as entries:
            return sorted((e for e in entries if not _is_hidden(e)), key=lambda entry: entry.name)
    except OSError as error:
        if is_required:
            raise LookThemError(f"Cannot list {directory}: {error.strerror}.") from error
        logger.warning("Skipped the directory %s: %s.", directory, error.strerror)
        return []


def find_images(paths: Iterable[str | os.PathLike[str]]) -> Iterator[str]:
    """Yield each path that is not a directory, and the images under each one that is."""
    other_files: list[str] = []
    for path in (os.fspath(path) for path in paths):
        if os.path.isdir(path):
            yield from _stream_images(path, other_files, frozenset())
        else:
            yield path
    if other_files:
        logger.warning("Ignored files that are not images: %s", format_truncated_list(other_files))


def _stream_images(
    directory: str, other_files: list[str], ancestors: frozenset[str]
) -> Iterator[str]:
    """Unlike `Directory`, keep no listing in memory. Follow links, except to `ancestors`."""
    if (real_path := os.path.realpath(directory)) in ancestors:
        return
    for entry in list_visible_entries(directory, is_required=False):
        if _is_directory(entry):
            yield from _stream_images(entry.path, other_files, ancestors | {real_path})
        elif _is_image(entry):
            yield entry.path
        else:
            other_files.append(entry.path)


def _is_hidden(entry: os.DirEntry[str]) -> bool:
    if entry.name.startswith((".", "~$")) or entry.name.lower() in _SYSTEM_NAMES:
        return True
    if sys.platform == "win32":
        flags = stat.FILE_ATTRIBUTE_HIDDEN | stat.FILE_ATTRIBUTE_SYSTEM
        return bool(entry.stat(follow_symlinks=False).st_file_attributes & flags)
    if sys.platform == "darwin":
        return bool(entry.stat(follow_symlinks=False).st_flags & stat.UF_HIDDEN)
    return False


def _is_directory(entry: os.DirEntry[str]) -> bool:
    # `DirEntry.is_dir` raises on a link that points at itself.
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()


def _is_non_data(entry: os.DirEntry[str]) -> bool:
    if entry.name == "runs" and any(
        map(_is_non_data, list_visible_entries(entry, is_required=False))
    ):
        return True
    return any(os.path.exists(os.path.join(entry, marker)) for marker in _NON_DATA_MARKERS)


def _is_image(entry: os.DirEntry[str]) -> bool:
    """Check the suffix, or else the header."""
    has_image_suffix = entry.name.lower().endswith(IMAGE_SUFFIXES)
    if entry.is_symlink() and not os.path.exists(entry):
        return has_image_suffix  # Decoding reports the broken link.
    return entry.is_file() and (has_image_suffix or has_image_header(entry.path))
