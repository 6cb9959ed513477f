"""Shuffling, sharding and the transfer of batches to the device."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from lookthem.data import ImageSet
from lookthem.utils.distributed import World

_UPLOAD_CHUNK_BYTES = 2**27


class BatchLoader:
    """This process's shard of each batch: uint8 images, labels and indices, on its device."""

    def __init__(self, images: ImageSet, batch_size: int, seed: int, world: World) -> None:
        self.images, self.batch_size, self.seed, self.world = images.images, batch_size, seed, world
        self.labels = torch.from_numpy(images.labels).to(world.device)
        self.is_cuda = world.device.type == "cuda"
        fits = self.is_cuda and self.images.nbytes < torch.cuda.mem_get_info(world.device)[0] / 2
        self.resident = self._upload_images() if fits else None

    def iterate_epoch(self, epoch: int, start: int, stop: int) -> Iterator[tuple[Tensor, ...]]:
        """Batches `start` to `stop`. The last one wraps around, so that all have one shape."""
        order = np.random.default_rng([self.seed, epoch]).permutation(len(self.labels))
        order = np.resize(order, (-(-len(order) // self.batch_size), self.batch_size))
        shard = order[start:stop, self.world.rank :: self.world.size].copy()
        for rows, indices in zip(shard, torch.from_numpy(shard).to(self.world.device), strict=True):
            images = self._read_images(rows) if self.resident is None else self.resident[indices]
            yield images, self.labels[indices], indices

    def _read_images(self, rows: np.ndarray) -> Tensor:
        images = torch.from_numpy(self.images[rows])
        if self.is_cuda:
            return images.pin_memory().to(self.world.device, non_blocking=True)
        return images.to(self.world.device)

    def _upload_images(self) -> Tensor:
        resident = torch.empty(self.images.shape, dtype=torch.uint8, device=self.world.device)
        chunk_count = min(1 + self.images.nbytes // _UPLOAD_CHUNK_BYTES, len(resident))
        for rows in np.array_split(np.arange(len(resident)), chunk_count):
            resident[rows[0] : rows[-1] + 1] = torch.from_numpy(self.images[rows])
        return resident
