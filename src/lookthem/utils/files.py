"""The cache directory, the installed version, and writing files safely."""

import os
import uuid
from contextlib import suppress
from importlib.metadata import distributions
from pathlib import Path

import platformdirs

from lookthem.utils.errors import LookThemError


def get_cache_directory() -> Path:
    """The directory for downloads and decoded images. `LOOKTHEM_CACHE` overrides it."""
    return Path(os.environ.get("LOOKTHEM_CACHE") or platformdirs.user_cache_dir("lookthem"))


def check_output_path(path: Path, overwrite: bool) -> None:
    if path.is_dir():
        raise LookThemError(f"{path} is a directory; name a file to write")
    if path.exists() and not overwrite:
        raise LookThemError(
            f"{path} already exists. Choose another name, or ask to replace it "
            "(--overwrite, or overwrite=True)."
        )
    if blocker := next((parent for parent in path.parents if parent.is_file()), None):
        raise LookThemError(f"cannot write {path}, as {blocker} is a file")


def write_atomically(path: Path, data: bytes) -> None:
    """Write a temporary file beside `path`, flush it to disk, and rename it to `path`."""
    partial = path.with_name(f".{uuid.uuid4().hex[:12]}.partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def get_installed_version() -> str:
    return next((found.version for found in distributions(name="lookthem")), "not installed")
