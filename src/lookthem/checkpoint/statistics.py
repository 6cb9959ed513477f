"""The statistics of a model's training images, by which `predict` flags unfamiliar ones.

They are moments over all classes, and nothing in them is specific to an image or a class.
"""

import logging
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lookthem.checkpoint.config import STATISTICS_FILE, wrap_read_errors
from lookthem.checkpoint.tensors import compute_checksum, read_tensors, write_tensors
from lookthem.models.backbone import get_linear_head

logger = logging.getLogger("lookthem")

PIXEL_FEATURE_COUNT, TERM_COUNT = 12, 3
_MAX_FEATURE_COUNT = 1024


class Statistics(NamedTuple):
    """float32 tensors, which `lookthem.inference.unfamiliarity` defines."""

    feature_mean: Tensor  # [features]
    feature_basis: Tensor  # [features, rank]
    pixel_mean: Tensor  # [PIXEL_FEATURE_COUNT]
    pixel_basis: Tensor  # [PIXEL_FEATURE_COUNT, rank]
    term_scale: Tensor  # [TERM_COUNT]
    term_shift: Tensor  # [TERM_COUNT]
    threshold: Tensor  # []
    blank_variance: Tensor  # []


def get_feature_stride(head_input_count: int) -> int:
    """The statistics cover every k-th input of the head, so that their size is bounded."""
    return -(-head_input_count // _MAX_FEATURE_COUNT)


def write_statistics(directory: Path, statistics: Statistics, model: nn.Module) -> None:
    """Write the statistics of `model`, which has the weights as `read_model` returns them."""
    tensors = {name: t.contiguous() for name, t in statistics._asdict().items()}
    write_tensors(directory / STATISTICS_FILE, tensors | {"weights_crc32": _hash_weights(model)})


def read_statistics(directory: Path, model: nn.Module) -> Statistics | None:
    """The statistics in `directory`, or None if it has none for `model`."""
    if not (path := directory / STATISTICS_FILE).exists():
        return None
    with wrap_read_errors(path):
        tensors, _ = read_tensors(path)
        if tensors["weights_crc32"].tolist() != _hash_weights(model).tolist():
            logger.warning("%s is for other weights, so no image is flagged as unfamiliar.", path)
            return None
        statistics = Statistics(*(tensors[name].float().clone() for name in Statistics._fields))
        _validate_statistics(statistics, get_linear_head(model).in_features)
    return statistics


def _hash_weights(model: nn.Module) -> Tensor:
    return torch.tensor(int(compute_checksum(model.state_dict()), 16))


def _validate_statistics(statistics: Statistics, head_input_count: int) -> None:
    feature_count = len(range(0, head_input_count, get_feature_stride(head_input_count)))
    lengths = 2 * [feature_count] + 2 * [PIXEL_FEATURE_COUNT] + 2 * [TERM_COUNT]
    shapes = [(length,) for length in lengths] + [(), ()]
    for (name, tensor), shape in zip(statistics._asdict().items(), shapes, strict=True):
        if tensor.shape[: -1 if name.endswith("basis") else None] != shape:
            raise ValueError(f"{name} has the wrong shape, {list(tensor.shape)}")
        if not tensor.isfinite().all():
            raise ValueError(f"{name} contains NaN or infinity")
    if statistics.threshold <= 0:
        raise ValueError(f"threshold must be positive, not {statistics.threshold:g}")
