"""Binding the kernels to fixed weights and shapes. Each result is a function of one tensor."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lookthem.ops.convolution import cpu
from lookthem.ops.cpu.matrices import PADDING
from lookthem.ops.cpu.runtime import bind_kernel

Layer = Callable[[Tensor], Tensor]
Launch = Callable[[Tensor, Tensor], None]
Pair = tuple[int, int]

_CHUNK_ROWS = 12 * cpu.TILE_ROWS  # Their inputs stay in the cache for every block of channels.
_DEPTHWISE_CHUNK_ROWS = 16
_DEPTHWISE_COST = 8  # Of a multiplication that has no reuse, in those of the dense kernel.
_THREAD_GAIN = 4  # Layers run back to back, so threads are still awake, and cheap to use.


class Window(NamedTuple):
    size: Pair = (1, 1)
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)


class PackedWeights(NamedTuple):
    weight: Tensor
    bias: Tensor
    is_depthwise: bool


def pack_weights(weight: Tensor, bias: Tensor, *, is_depthwise: bool) -> PackedWeights:
    """Rearrange a convolution's [outputs, inputs, height, width] `weight` for its kernel."""
    extra_count = -len(weight) % PADDING
    columns = F.pad(weight.permute(2, 3, 1, 0).flatten(0, 2), (0, extra_count))
    if not is_depthwise:
        columns = columns.unflatten(1, (-1, PADDING)).transpose(0, 1).flatten(1)
    return PackedWeights(columns.contiguous(), F.pad(bias, (0, extra_count)), is_depthwise)


def bind_convolution(
    weights: PackedWeights,
    window: Window,
    input_shape: Sequence[int],
    output_shape: Sequence[int],
    activation: str,
    *,
    is_max_pool: bool = False,
) -> Layer:
    """A convolution of [B, C, H, W] images. With `is_max_pool`, a 1x1 one of windows' maxima."""
    launch = _bind_window_kernel(
        weights, window, input_shape, output_shape, activation, is_max_pool
    )
    return _bind_layer(launch, input_shape, output_shape, torch.channels_last)


def _bind_window_kernel(
    weights: PackedWeights,
    window: Window,
    input_shape: Sequence[int],
    output_shape: Sequence[int],
    activation: str,
    is_max_pool: bool,
) -> Launch:
    (batch, inputs, *input_size), (_, outputs, *output_size) = input_shape, output_shape
    offsets = _build_offsets(window, inputs, tuple(input_size), tuple(output_size))
    rows, taps = batch * math.prod(output_size), math.prod(window.size)
    kernel: Any = cpu.depthwise_kernel if weights.is_depthwise else cpu.dense_kernel
    chunk_count = -(-rows // (_DEPTHWISE_CHUNK_ROWS if weights.is_depthwise else _CHUNK_ROWS))
    task_count = chunk_count * (1 if weights.is_depthwise else len(weights.weight))
    work = rows * outputs * taps * (_DEPTHWISE_COST if weights.is_depthwise else inputs)
    arguments = cpu.WindowArguments(
        _allocate(batch, math.prod(input_shape[1:])),
        _allocate(rows, outputs),
        offsets,
        *weights[:2],
        _allocate(inputs).zero_(),
        taps,
        chunk_count,
        cpu.ACTIVATIONS.index(activation),
        is_max_pool,
    )
    return bind_kernel(kernel, arguments, task_count, max(1, _THREAD_GAIN * work // task_count))


def bind_linear(
    weights: PackedWeights, input_shape: Sequence[int], output_shape: Sequence[int], activation: str
) -> Layer:
    """A linear map of the last axis, by the `weights` of a 1x1 convolution."""
    source, target = ((math.prod(s[:-1]), s[-1], 1, 1) for s in (input_shape, output_shape))
    launch = _bind_window_kernel(weights, Window(), source, target, activation, False)
    return _bind_layer(launch, input_shape, output_shape, torch.contiguous_format)


def bind_moments(input_shape: Sequence[int], epsilon: float) -> Layer:
    """[B, ..., C] to [B, 2 C]: the means, then the fourth roots of the variances plus `epsilon`."""
    batch, channels, size = input_shape[0], input_shape[-1], math.prod(input_shape[1:])
    y, block_count = _allocate(batch, 2 * channels), -(-channels // PADDING)
    arguments = cpu.MomentArguments(_allocate(batch, size), y, _allocate(1).fill_(epsilon))
    work = _THREAD_GAIN * _DEPTHWISE_COST * size // block_count
    launch = bind_kernel(cpu.moment_kernel, arguments, batch * block_count, work)
    return _bind_layer(launch, input_shape, y.shape, torch.contiguous_format)


def _bind_layer(
    launch: Launch,
    input_shape: Sequence[int],
    output_shape: Sequence[int],
    layout: torch.memory_format,
) -> Layer:
    template = torch.empty(output_shape, device="cpu", memory_format=layout)
    strides, allocate = template.stride(), _allocate(0).new_empty_strided
    input_shape, output_shape = torch.Size(input_shape), torch.Size(output_shape)

    def run_layer(x: Tensor) -> Tensor:
        if x.shape != input_shape or x.dtype != torch.float32:  # Kernels check no bounds.
            raise ValueError(
                f"x must be float32 {list(input_shape)}, got {x.dtype} {list(x.shape)}"
            )
        launch(x.contiguous(memory_format=layout), y := allocate(output_shape, strides))
        return y

    return run_layer


def _allocate(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu")


@lru_cache(maxsize=256)
def _build_offsets(window: Window, channels: int, input_size: Pair, output_size: Pair) -> Tensor:
    """For each output pixel and tap, the index of its first value in an image, or -1."""
    rows, columns = (
        np.arange(count)[:, None] * stride - padding + np.arange(size) * dilation
        for count, size, stride, padding, dilation in zip(output_size, *window, strict=True)
    )
    rows, columns, (height, width) = rows[:, None, :, None], columns[None, :, None], input_size
    if height * width * channels >= 2**31:
        raise ValueError(f"an image of {height}x{width}x{channels} values overflows an offset")
    is_inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    offsets = np.where(is_inside, (rows * width + columns) * channels, -1)
    return torch.from_numpy(offsets.astype(np.int32).ravel())
