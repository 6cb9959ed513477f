"""Rejects a run that cannot fit in memory, before the operating system kills it.

Both estimates are lower bounds, so no run that could fit is rejected.
"""

import torch
from torch import Tensor, nn

from lookthem.checkpoint.config import ModelConfig
from lookthem.training.precision import enable_autocast
from lookthem.utils.distributed import World
from lookthem.utils.errors import LookThemError
from lookthem.utils.resources import get_memory_limit

_BYTES_PER_PARAMETER = 12  # Its value, its gradient and its momentum.
_HOST_BYTES_PER_PARAMETER = 16  # Saving makes two copies of its value and its momentum.


def check_parameter_memory(config: ModelConfig, world: World) -> None:
    with torch.device("meta"):
        count = sum(parameter.numel() for parameter in config.build_model().parameters())
    description = f"{count:,} parameters", "--width or --depth"
    _check_memory(count * _BYTES_PER_PARAMETER, world, *description)
    _check_memory(count * _HOST_BYTES_PER_PARAMETER, World(torch.device("cpu")), *description)


def check_batch_memory(
    model: nn.Module, image: Tensor, batch_size: int, precision: torch.dtype, world: World
) -> None:
    """Measure what one `image` [1, C, H, W] saves for the backward pass. Leaves `model` in eval."""

    def measure_saved_bytes(image_count: int) -> int:
        storages = {}

        def record_storage(tensor: Tensor) -> None:
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

        hooks = torch.autograd.graph.saved_tensors_hooks(record_storage, lambda _: image)
        with hooks, enable_autocast(image.device, precision):
            model.eval()(torch.cat([image] * image_count))
        return sum(storage.nbytes() for storage in storages.values())

    byte_count = (measure_saved_bytes(2) - measure_saved_bytes(1)) * (batch_size // world.size)
    _check_memory(byte_count, world, f"batches of {batch_size:,}", "--batch-size or --image-size")


def _check_memory(byte_count: int, world: World, cause: str, options: str) -> None:
    if world.device.type == "cuda":
        kind, limit = "GPU memory", torch.cuda.get_device_properties(world.device).total_memory
    else:
        kind, limit, byte_count = "memory", get_memory_limit(), byte_count * world.local_size
    if byte_count > limit:
        raise LookThemError(
            f"Training with {cause} needs over {byte_count / 1e9:,.1f} GB of {kind}, and the limit "
            f"is {limit / 1e9:,.1f} GB. Try a smaller {options}."
        )
