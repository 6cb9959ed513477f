"""The inputs of a backbone's frozen layers: views of images, in chunks."""

import numpy as np
import torch
from torch import Tensor

from lookthem.data import ImageSet
from lookthem.data.augmentation import augment
from lookthem.training.plan import Plan

# A CPU is fastest while a chunk's activations stay in its cache.
_CPU_CHUNK_PIXELS, _ACCELERATOR_CHUNK_PIXELS = 1 << 18, 1 << 22


def select_chunk_size(plan: Plan, device: torch.device) -> int:
    height, width, _ = plan.config.preprocessing.shape
    pixel_count = _CPU_CHUNK_PIXELS if device.type == "cpu" else _ACCELERATOR_CHUNK_PIXELS
    return min(max(1, pixel_count // (height * width)), plan.recipe.batch_size)


def load_view(
    plan: Plan, images: ImageSet, indices: np.ndarray, view: int | None, device: torch.device
) -> Tensor:
    """The normalised `images` at `indices`, augmented unless `view` is None."""
    pixels = torch.from_numpy(images.images[indices]).to(device)
    if view is not None:
        keys, augmentation = torch.from_numpy(indices).to(device), plan.recipe.augmentation
        pixels = augment(pixels, seed=plan.options.seed, epoch=view, indices=keys, **augmentation)
    return plan.config.preprocessing.normalize(pixels)
