"""Running a function over chunks of images, sharded over the processes."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from lookthem.utils.distributed import World


@torch.no_grad()
def map_chunks(
    function: Callable[[np.ndarray], Tensor], indices: np.ndarray, chunk_size: int, world: World
) -> Tensor:
    """Concatenate `function` of each chunk of `indices`, on the CPU. Every process must call it."""
    starts = range(0, len(indices), chunk_size)[world.rank :: world.size]
    disable = None if world.is_main else True  # None: only on a terminal.
    results = [
        (start, function(indices[start : start + chunk_size]).float().cpu())
        for start in tqdm(starts, unit="batch", leave=False, delay=3, disable=disable)
    ]
    return torch.cat([x for _, x in sorted(world.gather(results), key=lambda item: item[0])])
