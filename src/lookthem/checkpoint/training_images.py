"""The record of a model's training images, by which `eval` recognizes them.

Signatures are tiny thumbnails, so this file is never published or exported.
"""

from pathlib import Path

import numpy as np
import torch

from lookthem.checkpoint.config import wrap_read_errors
from lookthem.checkpoint.tensors import read_tensors, write_tensors
from lookthem.data import SIGNATURE_SIZE

TRAINING_IMAGES_FILE = "training-images.signatures"


def write_training_signatures(directory: Path, signatures: np.ndarray) -> None:
    write_tensors(directory / TRAINING_IMAGES_FILE, {"signatures": torch.tensor(signatures)})


def read_training_signatures(directory: Path | None) -> np.ndarray | None:
    """The training images' signatures, or None if the model has no record of them."""
    if directory is None or not (path := directory / TRAINING_IMAGES_FILE).exists():
        return None
    with wrap_read_errors(path):
        signatures = read_tensors(path)[0]["signatures"].numpy()
        if signatures.dtype != np.uint8 or signatures.shape[1:] != (SIGNATURE_SIZE,):
            raise ValueError(f"signatures must be uint8 [N, {SIGNATURE_SIZE}]")
    return signatures
