"""Convolution and pooling kernels for float32 images with channels last, each with an activation.

For one small image, a call into oneDNN takes about as long as its arithmetic. These are bound to
their weights once (see `binding`), and a call costs a few microseconds.

A window's taps are looked up in a table of offsets into the image, where -1 is padding. So one loop
serves every kernel size, stride and dilation. A row is one pixel of the output.
"""

import math
from typing import Any, NamedTuple

import torch
from numba.core import cgutils

from lookthem.ops.cpu.arguments import Float1, Float2, Index1
from lookthem.ops.cpu.elementary import compute_exp
from lookthem.ops.cpu.matrices import PADDING, Array
from lookthem.ops.cpu.runtime import Job
from lookthem.ops.cpu.simd import (
    INDEX,
    Emitter,
    absolute,
    inlined_routine,
    load,
    load_first,
    maximum,
    returns_nothing,
    returns_vector,
    routine,
    store,
    store_first,
    where_positive,
    zeros,
)

ACTIVATIONS = ("none", "relu", "gelu", "silu")
_RELU, _GELU, _SILU = range(1, 4)
# The accumulators of a tile, of these rows and `PADDING` channels, stay in registers.
TILE_ROWS = 8 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 6


class WindowArguments(NamedTuple):
    x: Float2  # [images, pixels * channels]
    y: Float2  # [rows, output channels]
    offsets: Index1  # [output pixels * taps]
    weight: Float2
    bias: Float1  # padded to whole vectors, as the weight is
    zeros: Float1  # one input pixel
    tap_count: int
    chunk_count: int  # of rows
    activation: int
    is_max_pool: bool


class MomentArguments(NamedTuple):
    x: Float2  # [images, pixels * channels]
    y: Float2  # [images, 2 * channels]
    epsilon: Float1


@inlined_routine
def _compute_gelu(value: Any) -> Any:
    """The normal tail is formula 26.2.17 of Abramowitz and Stegun, which is within 1e-7."""
    t = 1 / (1 + 0.2316419 * absolute(value))
    series = 0.31938153 + t * (
        -0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))
    )
    tail = compute_exp(-0.5 * value * value) * t * series * (1 / math.sqrt(2 * math.pi))
    return value * where_positive(value, 1 - tail, tail)


@returns_vector
def _propagate_maximum(emit: Emitter, argument_types: Any, value: Any, total: Any) -> Any:
    """As `maximum`, but NaN in either argument stays."""
    builder = emit.builder
    is_nan = builder.fcmp_unordered("uno", value, value)
    larger = builder.select(builder.fcmp_ordered(">", value, total), value, total)
    return builder.select(is_nan, value, larger)


@inlined_routine
def _store_channels(value: Any, y: Array, row: int, channel: int) -> None:
    if channel + PADDING <= y.shape[1]:  # A masked store is slow on some processors.
        store(value, y, row, channel)
    else:
        store_first(y.shape[1] - channel, value, y, row, channel)


@routine
def _activate_rows(y: Array, start: int, stop: int, channel: int, activation: int) -> None:
    for row in range(start, stop if activation else start):
        value = load_first(y.shape[1] - channel, y, row, channel)
        if activation == _RELU:
            value = maximum(value, 0)
        elif activation == _GELU:
            value = _compute_gelu(value)
        elif activation == _SILU:
            value = value / (1 + compute_exp(0 - value))
        _store_channels(value, y, row, channel)


@returns_nothing
def _convolve_tile(emit: Emitter, argument_types: Any, *values: Any) -> None:
    """Write `y[row : row + TILE_ROWS, channel : channel + PADDING]`, up to its edges."""
    builder, index = emit.builder, values[6].type
    first_row, row_count, channel, output_count, input_count, tap_count, pixel_count = values[6:]

    def get_address(name: str, *indices: Any) -> Any:
        number = WindowArguments._fields.index(name)
        return emit.get_address(argument_types[number], values[number], list(indices))

    tile = []
    for i in range(TILE_ROWS):  # Rows past the end repeat the last one.
        row, last_row = builder.add(first_row, index(i)), builder.sub(row_count, index(1))
        row = builder.select(builder.icmp_signed("<", row, last_row), row, last_row)
        image = builder.udiv(builder.trunc(row, INDEX), builder.trunc(pixel_count, INDEX))
        image = builder.zext(image, index)
        first_tap = builder.mul(builder.sub(row, builder.mul(image, pixel_count)), tap_count)
        total = cgutils.alloca_once_value(builder, emit.load(get_address("bias", channel)))
        tile.append((row, image, first_tap, total))
    block = builder.udiv(channel, index(PADDING))
    with cgutils.for_range(builder, tap_count) as taps:
        sources = []
        for _, image, first_tap, _ in tile:
            offset = builder.load(get_address("offsets", builder.add(first_tap, taps.index)))
            is_padding = builder.icmp_signed("<", offset, INDEX(0))
            pixel = get_address("x", image, builder.sext(offset, index))
            sources.append(builder.select(is_padding, get_address("zeros", index(0)), pixel))
        first_input = builder.mul(taps.index, input_count)
        with cgutils.for_range(builder, input_count) as inputs:
            column = builder.mul(builder.add(first_input, inputs.index), index(PADDING))
            weight = emit.load(get_address("weight", block, column))
            for source, (*_, total) in zip(sources, tile, strict=True):
                scalar = emit.splat(builder.load(builder.gep(source, [inputs.index])))
                builder.store(emit.fma(scalar, weight, builder.load(total)), total)
    count = builder.sub(output_count, channel)
    with builder.if_else(builder.icmp_signed(">=", count, index(PADDING))) as (full, partial):
        with full:
            for row, *_, total in tile:
                emit.store(builder.load(total), get_address("y", row, channel))
        with partial:
            for row, *_, total in tile:
                emit.store_first(count, builder.load(total), get_address("y", row, channel))


def dense_kernel(begin: int, end: int, job: Job) -> None:
    """A task is a chunk of rows and a block of channels. `weight` has a row for each block."""
    (x, y, offsets, weight, bias, padding, tap_count, chunk_count, activation, _), _ = job[0]
    (row_count, output_count), pixel_count = y.shape, len(offsets) // tap_count
    tile_count = -(-row_count // TILE_ROWS)
    for task in range(begin, end):
        chunk, block = divmod(task, len(weight))
        start = chunk * tile_count // chunk_count * TILE_ROWS
        stop = min((chunk + 1) * tile_count // chunk_count * TILE_ROWS, row_count)
        for row in range(start, stop, TILE_ROWS):
            _convolve_tile(
                x, y, offsets, weight, bias, padding, row, row_count, block * PADDING,
                output_count, len(padding), tap_count, pixel_count,
            )  # fmt: skip
        _activate_rows(y, start, stop, block * PADDING, activation)


def depthwise_kernel(begin: int, end: int, job: Job) -> None:
    """A task is a chunk of rows. `weight` is [taps, channels], or a max-pool's [1, channels]."""
    (x, y, offsets, weight, bias, _, tap_count, chunk_count, activation, is_max_pool), _ = job[0]
    (row_count, channel_count), pixel_count = y.shape, len(offsets) // tap_count
    for task in range(begin, end):
        start, stop = task * row_count // chunk_count, (task + 1) * row_count // chunk_count
        for row in range(start, stop):
            image, pixel = divmod(row, pixel_count)
            for channel in range(0, channel_count, PADDING):
                total = zeros(y) - math.inf if is_max_pool else zeros(y)
                for tap in range(tap_count):
                    offset = offsets[pixel * tap_count + tap]
                    if offset < 0:
                        continue
                    value = load_first(channel_count - channel, x, image, offset + channel)
                    if is_max_pool:
                        total = _propagate_maximum(value, total)
                    else:
                        total += value * load(weight, tap, channel)
                if is_max_pool:
                    total *= load(weight, 0, channel)
                _store_channels(total + load(bias, channel), y, row, channel)
        for channel in range(0, channel_count, PADDING):
            _activate_rows(y, start, stop, channel, activation)


def moment_kernel(begin: int, end: int, job: Job) -> None:
    """Channels' means and variances' fourth roots. A task is a block of one image's channels."""
    (x, y, epsilon), _ = job[0]
    channel_count = y.shape[1] // 2
    scale = channel_count / x.shape[1]
    for task in range(begin, end):
        image, block = divmod(task, -(-channel_count // PADDING))
        channel, mean, variance = block * PADDING, zeros(y), zeros(y)
        count = min(channel_count - channel, PADDING)
        for offset in range(channel, x.shape[1], channel_count):
            mean += load_first(count, x, image, offset)
        mean *= scale
        for offset in range(channel, x.shape[1], channel_count):
            deviation = load_first(count, x, image, offset) - mean
            variance += deviation * deviation
        store_first(count, mean, y, image, channel)
        store_first(count, variance * scale + epsilon[0], y, image, channel_count + channel)
        for column in range(channel_count + channel, channel_count + channel + count):
            y[image, column] = math.sqrt(math.sqrt(y[image, column]))
