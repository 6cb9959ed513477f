"""Extracts .zip and .tar archives into the cache, as regular files only and within limits."""

import io
import logging
import lzma
import os
import re
import shutil
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

from lookthem.data.cache import lock_cache_directory
from lookthem.data.imageset import compute_digest
from lookthem.data.sources.common import wrap_read_errors
from lookthem.data.stores import compute_file_key
from lookthem.utils.errors import LookThemError
from lookthem.utils.files import get_cache_directory

logger = logging.getLogger("lookthem")

MAX_MEMBERS = 2_000_000
MAX_EXPANSION = 100  # The extracted size over the archive's, above MIN_SIZE_LIMIT.
MIN_SIZE_LIMIT = 2**30

_MAX_PATH_DEPTH = 64
_MAX_TAR_HEADER_BYTES = 2**20
_ARCHIVE_NAME = re.compile(r".*\.(zip|tar|tar\.(gz|bz2|xz|zst)|tgz|tbz2?|txz|rar|7z)", re.I | re.S)
_READ_ERRORS = (
    *(tarfile.TarError, zipfile.BadZipFile, lzma.LZMAError, ValueError, OverflowError, KeyError),
    RuntimeError,  # Encryption, or an unsupported compression method.
)


class _Member(NamedTuple):
    name: str
    open: Callable[[], IO[bytes] | None]


def is_archive(path: Path) -> bool:
    return bool(_ARCHIVE_NAME.fullmatch(path.name)) and path.is_file()


def extract_archive(path: Path, encoding: str | None) -> Path:
    """Return the directory of the archive's contents. It appears only once it is complete."""
    if path.suffix.lower() in (".rar", ".7z", ".zst"):
        raise LookThemError(
            f"{path.suffix} archives are not read. Unpack {path}, and give its directory."
        )
    real_path = os.path.realpath(path)
    parent = get_cache_directory() / "archives" / compute_digest(os.fsencode(real_path)).hex()[:16]
    version = compute_digest(compute_file_key(real_path), str(encoding).encode()).hex()[:8]
    if not (directory := parent / version).is_dir():
        with lock_cache_directory(parent):
            if not directory.is_dir():
                logger.info("Extracting %s into %s", path, directory)
                for stale_directory in filter(Path.is_dir, parent.iterdir()):
                    shutil.rmtree(stale_directory)
                (staging := parent / "staging").mkdir()
                try:
                    _extract_members(path, staging, encoding)
                    staging.rename(directory)
                finally:
                    shutil.rmtree(staging, ignore_errors=True)
    return directory


def _extract_members(path: Path, destination: Path, encoding: str | None) -> None:
    size_limit = max(MIN_SIZE_LIMIT, MAX_EXPANSION * path.stat().st_size)
    free_bytes = shutil.disk_usage(destination).free

    def check_limits(member_count: int, size: int) -> None:
        if member_count > MAX_MEMBERS or size > size_limit:
            raise LookThemError(
                f"{path} exceeds the limit of {MAX_MEMBERS:,} files or {size_limit:,} extracted "
                "bytes. If you trust it, unpack it and give its directory."
            )
        if size > free_bytes:
            raise LookThemError(
                f"Extracting {path} needs more than the {free_bytes:,} bytes that are free in "
                f"{get_cache_directory()}. Set LOOKTHEM_CACHE to a directory on another disk."
            )

    is_zip = path.suffix.lower() == ".zip"
    with wrap_read_errors(path, *_READ_ERRORS):
        for member in (
            _iterate_zip(path, encoding, check_limits)
            if is_zip
            else _iterate_tar(path, destination, check_limits)
        ):
            parts = [part for part in re.split(r"[/\\]", member.name) if part not in ("", ".")]
            is_drive = os.name == "nt" and ":" in member.name
            if not 0 < len(parts) <= _MAX_PATH_DEPTH or ".." in parts or is_drive:
                raise LookThemError(f"{path} has a member with an unsafe path: {member.name!r}.")
            target = destination.joinpath(*parts)
            if target.exists():
                raise LookThemError(f"{path} has two members named {member.name!r}.")
            target.parent.mkdir(parents=True, exist_ok=True)
            if source := member.open():
                with source, target.open("xb") as file:
                    shutil.copyfileobj(source, file)


def _iterate_zip(
    path: Path, encoding: str | None, check_limits: Callable[[int, int], None]
) -> Iterator[_Member]:
    try:
        archive = zipfile.ZipFile(path, metadata_encoding="utf-8")  # macOS does not declare it.
    except UnicodeError as error:
        if encoding is None:
            raise LookThemError(
                f"The file names in {path} are not UTF-8. Pass their encoding, such as "
                "--encoding cp850 (Western European) or --encoding cp866 (Cyrillic)."
            ) from error
        archive = zipfile.ZipFile(path, metadata_encoding=encoding)
    with archive:
        members = [m for m in archive.infolist() if not m.filename.endswith(("/", "\\"))]
        check_limits(len(members), sum(member.file_size for member in members))
        for member in members:
            yield _Member(member.filename, partial(archive.open, member))


class _BoundedTarInfo(tarfile.TarInfo):
    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        """tarfile's hook for subclasses. It reads an extended header into memory whole."""
        if not self.isreg() and self.size > _MAX_TAR_HEADER_BYTES:
            raise ValueError(f"a member's header declares {self.size:,} bytes")
        return super()._proc_member(archive)  # type: ignore[misc]


def _iterate_tar(
    path: Path, destination: Path, check_limits: Callable[[int, int], None]
) -> Iterator[_Member]:
    """Yield the regular files, and then for each link a copy of its extracted target.

    tarfile would search all members and decompress the stream again for each link.
    """
    links, count, size = [], 0, 0
    with tarfile.open(path, tarinfo=_BoundedTarInfo) as archive:
        for count, member in enumerate(archive, 1):
            size += member.size + member.offset_data - member.offset
            check_limits(count, size)
            if member.islnk() or member.issym():
                links.append(member)
            elif member.isreg():
                yield _Member(member.name, partial(archive.extractfile, member))
        archive.fileobj.read(2**20)  # Reaching the end verifies the stream's checksum.
    for link in links:
        base = destination / os.path.dirname(link.name) if link.issym() else destination
        target = Path(os.path.normpath(base / link.linkname))
        if not target.is_relative_to(os.path.normpath(destination)) or not target.is_file():
            raise LookThemError(
                f"{path} links {link.name!r} to {link.linkname!r}, which is not a file in the "
                "archive. Unpack it, and give its directory."
            )
        size += target.stat().st_size
        check_limits(count, size)
        yield _Member(link.name, partial(io.FileIO, target))
