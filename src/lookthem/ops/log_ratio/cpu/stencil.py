"""Moves one token's vector or scalar to or from its consecutive nodes.

These are instructions, so that the token's weights stay in registers for all of its channels.
"""

from collections.abc import Iterator
from typing import Any

import torch
from numba.core import cgutils, types

from lookthem.ops.cpu.simd import (
    Emitter,
    Vector,
    define_instruction,
    returns_nothing,
    returns_vector,
)
from lookthem.ops.log_ratio.nodes import NODE_GRIDS


def _get_order(vector: Vector) -> int:
    return NODE_GRIDS[torch.float32 if vector.dtype.bitwidth == 32 else torch.float64].order


def _iterate_nodes(
    emit: Emitter, array_type: Any, weights: Any, array: Any, first: Any, *column: Any
) -> Iterator[tuple[Any, Any]]:
    """Each weight, with the address of its node in `array`."""
    for node, weight in enumerate(cgutils.unpack_tuple(emit.builder, weights)):
        row = emit.builder.add(first, first.type(node))
        yield weight, emit.get_address(array_type, array, [row, *column])


@define_instruction(lambda vector: types.UniTuple(vector.dtype, _get_order(vector)))
def load_weights(emit: Emitter, argument_types: Any, basis: Any, token: Any) -> Any:
    """The first rows of column `token` of `basis`."""
    addresses = (
        emit.get_address(argument_types[0], basis, [token.type(node), token])
        for node in range(_get_order(emit.kind))
    )
    return cgutils.pack_array(emit.builder, [emit.builder.load(each) for each in addresses])


@returns_nothing
def scatter_vector(emit: Emitter, argument_types: Any, value: Any, *nodes: Any) -> None:
    """`scatter_vector(value, weights, array, first, column)`, and likewise the others."""
    for weight, address in _iterate_nodes(emit, argument_types[2], *nodes):
        emit.store(emit.fma(value, emit.splat(weight), emit.load(address)), address)


@returns_nothing
def scatter_scalar(emit: Emitter, argument_types: Any, value: Any, *nodes: Any) -> None:
    for weight, address in _iterate_nodes(emit, argument_types[2], *nodes):
        emit.builder.store(emit.fma(value, weight, emit.builder.load(address)), address)


@returns_vector
def gather_vector(emit: Emitter, argument_types: Any, total: Any, *nodes: Any) -> Any:
    for weight, address in _iterate_nodes(emit, argument_types[2], *nodes):
        total = emit.fma(emit.load(address), emit.splat(weight), total)
    return total


@define_instruction(lambda vector: vector.dtype)
def gather_scalar(emit: Emitter, argument_types: Any, total: Any, *nodes: Any) -> Any:
    for weight, address in _iterate_nodes(emit, argument_types[2], *nodes):
        total = emit.fma(emit.builder.load(address), weight, total)
    return total
