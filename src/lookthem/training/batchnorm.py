"""Batch norm over the whole batch, when several processes each hold a shard of it.

PyTorch's SyncBatchNorm does this only on GPUs.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lookthem.utils.distributed import World


def synchronize_batch_norm(model: nn.Module, world: World) -> None:
    """Make `model` train as it would in one process. Its weights keep their names."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.forward = partial(_normalize_batch, module, world)  # type: ignore[method-assign]


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, world: World) -> Tensor:
        ctx.world = world
        return world.sum(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.world.sum(gradient.contiguous()), None


def _normalize_batch(norm: Any, world: World, x: Tensor) -> Tensor:
    if not norm.training:
        return type(norm).forward(norm, x)  # timm's subclasses add an activation.
    rows = x.movedim(1, -1).float()  # [B, H, W, C]
    local_count = rows[..., 0].numel()
    local_mean = rows.mean((0, 1, 2))
    centred = rows - local_mean
    # In float64, as the variance will be the difference of two nearly equal numbers.
    first = local_mean.double()
    second = centred.square().mean((0, 1, 2)) + first.square()
    count, first, second = _AllReduce.apply(
        local_count * torch.stack([torch.ones_like(first), first, second]), world
    )
    mean, variance = (first / count).float(), (second / count - (first / count).square()).float()
    with torch.no_grad():
        norm.running_mean.lerp_(mean, norm.momentum)
        norm.running_var.lerp_((variance * count / (count - 1)).float(), norm.momentum)
        norm.num_batches_tracked += 1
    scale = norm.weight * (variance + norm.eps).rsqrt()
    shift = norm.bias + (local_mean - mean) * scale
    return torch.addcmul(shift, centred, scale).to(x.dtype).movedim(-1, 1)
