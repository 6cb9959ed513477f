"""Loads and stores of bfloat16 tensors, which kernels widen as they read and round as they write.

A kernel is compiled for float32 or float64 alone. It sees a *packed* tensor, one that really holds
bfloat16, as an array of that dtype, which only these instructions may touch.
"""

from typing import Any

from llvmlite import ir

from lookthem.ops.cpu.simd import INDEX, Emitter, returns_nothing, returns_vector

_HALF = ir.IntType(16)
_NAN = 0x7FC0


def _get_vector_types(emit: Emitter) -> list[Any]:
    return [ir.VectorType(kind, emit.kind.lanes) for kind in (_HALF, INDEX, ir.FloatType())]


def _get_address(emit: Emitter, kind: Any, array: Any, index: Any) -> Any:
    builder, size = emit.builder, index[0].type
    start, element = (
        emit.get_address(kind, array, i) for i in ([size(0)] * len(index), list(index))
    )
    distance = builder.sub(builder.ptrtoint(element, size), builder.ptrtoint(start, size))
    count = builder.udiv(distance, size(kind.dtype.bitwidth // 8))
    return builder.gep(builder.bitcast(start, _HALF.as_pointer()), [count])


@returns_vector
def load_packed(emit: Emitter, argument_types: Any, count: Any, array: Any, *index: Any) -> Any:
    """As `load_first`."""
    builder, (halves, words, floats) = emit.builder, _get_vector_types(emit)
    address = _get_address(emit, argument_types[1], array, index)
    arguments = address, INDEX(2), emit.mask_first_lanes(count), emit.make_constant(0, halves)
    bits = emit.call("masked.load", halves, *arguments, element="i16", suffix=".p0")
    value = builder.bitcast(
        builder.shl(builder.zext(bits, words), emit.make_constant(16, words)), floats
    )
    return builder.fpext(value, emit.kind.llvm)


@returns_nothing
def store_packed(
    emit: Emitter, argument_types: Any, count: Any, value: Any, array: Any, *index: Any
) -> None:
    """As `store_first`. It rounds to the nearest, and ties to even, as PyTorch does."""
    builder, (halves, words, floats) = emit.builder, _get_vector_types(emit)
    value = builder.fptrunc(value, floats)
    bits, sixteen = builder.bitcast(value, words), emit.make_constant(16, words)
    odd = builder.and_(builder.lshr(bits, sixteen), emit.make_constant(1, words))
    bits = builder.lshr(
        builder.add(builder.add(bits, odd), emit.make_constant(0x7FFF, words)), sixteen
    )
    is_nan = builder.fcmp_unordered("uno", value, value)
    bits = builder.trunc(builder.select(is_nan, emit.make_constant(_NAN, words), bits), halves)
    arguments = (
        bits,
        _get_address(emit, argument_types[2], array, index),
        INDEX(2),
        emit.mask_first_lanes(count),
    )
    emit.call("masked.store", ir.VoidType(), *arguments, element="i16", suffix=".p0")
