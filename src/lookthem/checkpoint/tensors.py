"""Safetensors files that carry a checksum of their tensors."""

import zlib
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from lookthem.utils.files import write_atomically


def compute_checksum(weights: dict[str, Tensor]) -> str:
    value = 0
    for name in sorted(weights):
        data = weights[name].cpu().contiguous().flatten().view(torch.uint8).numpy().data
        value = zlib.crc32(data, value)
    return f"{value:08x}"


def write_tensors(path: Path, tensors: dict[str, Tensor], **metadata: str) -> None:
    metadata["crc32"] = compute_checksum(tensors)
    write_atomically(path, safetensors.torch.save(tensors, metadata))


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Read the tensors, possibly memory-mapped, and metadata. Corruption raises `ValueError`."""
    with path.open("rb") as stream:  # safetensors reports any failure to open as a missing file.
        if stream.read(24) == b"version https://git-lfs.":
            raise ValueError("it is a Git LFS pointer, so run `git lfs pull`")
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            metadata = file.metadata() or {}
    except safetensors.SafetensorError as error:
        raise ValueError(str(error)) from error
    # A file that another tool wrote has no checksum.
    if metadata.get("crc32") not in (None, compute_checksum(tensors)):
        raise ValueError("its contents do not match its checksum")
    return tensors, metadata
