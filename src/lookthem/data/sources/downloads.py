"""The named data sets. Each is downloaded into the cache once."""

import sys
from dataclasses import dataclass
from pathlib import Path

from lookthem.data.cache import lock_cache_directory
from lookthem.utils.errors import LookThemError
from lookthem.utils.files import get_cache_directory
from lookthem.utils.subprocesses import protect_child_processes

TIMEOUT_SECONDS = 30.0  # To connect, and between two chunks of the response.


@dataclass(frozen=True)
class Download:
    mirrors: tuple[str, ...]
    checksums: dict[str, str]  # By file name.


DOWNLOADS = {
    "mnist": Download(
        (
            "https://ossci-datasets.s3.amazonaws.com/mnist/",
            "https://storage.googleapis.com/cvdf-datasets/mnist/",
        ),
        {
            "train-images-idx3-ubyte.gz": "md5:f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "train-labels-idx1-ubyte.gz": "md5:d53e105ee54ea40749a09fcbcd1e9432",
            "t10k-images-idx3-ubyte.gz": "md5:9fb629c4189551a2d022fa330f9573f3",
            "t10k-labels-idx1-ubyte.gz": "md5:ec29112dd5afa0611ce80d1b7f02629c",
        },
    ),
    "cifar10": Download(
        ("https://www.cs.toronto.edu/~kriz/", "https://cave.cs.toronto.edu/kriz/"),
        {
            "cifar-10-binary.tar.gz": (
                "sha256:c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"
            )
        },
    ),
    "tiny-imagenet": Download(
        ("https://cs231n.stanford.edu/", "http://cs231n.stanford.edu/"),
        {"tiny-imagenet-200.zip": "md5:90528d7ca1a48142e341f4ef8d21d0de"},
    ),
}


def download_dataset(name: str) -> Path:
    """Return a named data set's directory. It appears only once it is complete and verified."""
    parent = get_cache_directory() / "downloads" / name
    directory, staging = parent / "files", parent / "partial"
    if not directory.is_dir():
        with lock_cache_directory(parent):
            if not directory.is_dir():
                for file, checksum in DOWNLOADS[name].checksums.items():
                    _download_file(DOWNLOADS[name].mirrors, file, checksum, staging)
                staging.rename(directory)
    return directory


@protect_child_processes()
def _download_file(mirrors: tuple[str, ...], file: str, checksum: str, directory: Path) -> None:
    import pooch
    import requests

    downloader = pooch.HTTPDownloader(
        progressbar=sys.stderr.isatty(), chunk_size=2**16, timeout=TIMEOUT_SECONDS
    )
    failures = []
    for url in (mirror + file for mirror in mirrors):
        try:
            pooch.retrieve(url, checksum, fname=file, path=directory, downloader=downloader)
            return
        except requests.HTTPError as error:
            failures.append(f"{url}: {error}".partition(" for url")[0])
        except requests.RequestException as error:
            failures.append(f"{url}: no complete response ({type(error).__name__})")
        except ValueError:
            failures.append(f"{url}: the checksum is wrong")
    hint = "Check the connection, or give the directory of a copy as the data."
    raise LookThemError("\n  ".join([f"Could not download {file}. {hint}", *failures]))
