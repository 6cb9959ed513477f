"""Checks of users' arguments, so that nothing broadcasts in silence."""

import torch
from torch import Tensor

Shape = tuple[int | str, ...]  # a string stands for any size


def check_shape(name: str, tensor: Tensor, *allowed: Shape) -> None:
    for shape in allowed:
        if len(shape) == tensor.ndim and all(
            isinstance(expected_size, str) or expected_size == size
            for expected_size, size in zip(shape, tensor.shape, strict=True)
        ):
            return
    expected = " or ".join(f"[{', '.join(map(str, shape))}]" for shape in allowed)
    raise ValueError(f"{name} must have shape {expected}, got {list(tensor.shape)}")


def check_tokens(x: Tensor, mask: Tensor | None, *allowed: Shape) -> None:
    """Check tokens whose last two dimensions are length and features, and their mask."""
    check_shape("x", x, *allowed)
    if not x.is_floating_point():
        raise ValueError(f"x must have a floating-point dtype, got {x.dtype}")
    if mask is not None:
        if mask.dtype != torch.bool:
            raise ValueError(f"mask must be torch.bool (True for a real token), got {mask.dtype}")
        check_shape("mask", mask, (x.shape[0], x.shape[-2]))
        check_device("mask", mask, x)


def check_device(name: str, tensor: Tensor, x: Tensor) -> None:
    if tensor.device != x.device:
        raise ValueError(f"{name} must be on x's device, {x.device}, got {tensor.device}")


def check_positive(**sizes: int) -> None:
    for name, size in sizes.items():
        if size < 1:
            raise ValueError(f"{name} must be at least 1, got {size}")


def check_heads(dim: int, num_heads: int) -> None:
    check_positive(dim=dim, num_heads=num_heads)
    if dim % num_heads:
        raise ValueError(f"dim ({dim}) must be a multiple of num_heads ({num_heads})")
