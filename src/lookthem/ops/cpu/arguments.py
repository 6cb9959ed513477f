"""A kernel's named arguments, as the C struct that Numba reads as a `NamedTuple`.

A kernel's arguments are a `NamedTuple` class. Each field is annotated as `int`, `bool` (an integer
in the kernel), one of the array types below, or another such class. An array field takes a
contiguous CPU tensor, or None for an array with no elements.
"""

import math
import struct
from functools import cache, lru_cache
from typing import Annotated, Any, get_type_hints

import numpy as np
import torch
from numba.core import types
from numba.np.arrayobj import populate_array

from lookthem.ops.cpu.simd import intrinsic

# Arrays of the kernel's dtype, by their number of dimensions.
Float1 = Annotated[Any, "float", 1]
Float2 = Annotated[Any, "float", 2]
Float3 = Annotated[Any, "float", 3]
Float4 = Annotated[Any, "float", 4]
# A tensor of the kernel's dtype or of bfloat16, as a pair of an array and a flag for the latter.
# Only `read_rows` and `write_rows` touch its elements.
Packed4 = Annotated[Any, "packed", 4]
Mask2 = Annotated[Any, torch.bool, 2]
Index1 = Annotated[Any, torch.int32, 1]

# Numba compiles a routine again for each literal that it is called with. These are not literals.
ZERO, TRUE, FALSE = np.intp(0), np.True_, np.False_

_pack_word = struct.Struct("q").pack
_ELEMENT_TYPES: dict[torch.dtype, Any] = {
    torch.float32: types.float32,
    torch.float64: types.float64,
    torch.int32: types.int32,
    torch.bool: types.uint8,
}


@intrinsic
def view_rows(_: Any, array: Any, matrix_count: Any, column_count: Any) -> Any:
    """A float array as a `Packed4` of shape [matrix_count, rows, 1, column_count].

    It does not keep `array` alive. `reshape` would take longer to compile.
    """
    view_type = types.Array(array.dtype, 4, "C")

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        source = context.make_array(array)(context, builder, values[0])
        _, matrices, columns = values
        rows = builder.udiv(source.nitems, builder.mul(matrices, columns))
        row_stride = builder.mul(columns, source.itemsize)
        shape = [matrices, rows, rows.type(1), columns]
        strides = [builder.mul(rows, row_stride), row_stride, row_stride, source.itemsize]
        view = context.make_array(view_type)(context, builder)
        populate_array(view, source.data, shape, strides, source.itemsize, None)
        return context.make_tuple(builder, signature.return_type, [view._getvalue(), rows.type(0)])

    return types.Tuple([view_type, types.int64])(array, types.intp, types.intp), lower


@cache
def _get_fields(arguments_class: Any) -> dict[str, Any]:
    """For each field, its class, or the element kind and rank of its array."""
    hints = get_type_hints(arguments_class, include_extras=True)
    return {name: getattr(hint, "__metadata__", hint) for name, hint in hints.items()}


def build_numba_type(field: Any, dtype: torch.dtype) -> Any:
    if field in (int, bool):
        return types.int64
    if isinstance(field, tuple):
        kind, ndim = field
        array = types.Array(_ELEMENT_TYPES[dtype if isinstance(kind, str) else kind], ndim, "C")
        return types.Tuple([array, types.int64]) if kind == "packed" else array
    members = [build_numba_type(member, dtype) for member in _get_fields(field).values()]
    return types.BaseTuple.from_types(members, field)


@lru_cache(maxsize=1024)
def _build_array_struct(
    name: str, field: Any, dtype: torch.dtype, tensor_dtype: Any, shape: tuple[int, ...]
) -> tuple[bytes, bytes]:
    """Numba's array struct around its data pointer: null owners, size, itemsize; shape, strides."""
    kind, ndim = field
    dtype = dtype if isinstance(kind, str) else kind
    is_bfloat16 = kind == "packed" and tensor_dtype == torch.bfloat16
    if len(shape) != ndim or not (is_bfloat16 or tensor_dtype in (dtype, None)):
        raise ValueError(
            f"a kernel's {name} must be {dtype} of rank {ndim}, got {list(shape)} of {tensor_dtype}"
        )
    strides = [dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(ndim)]
    head = 0, 0, math.prod(shape), dtype.itemsize
    tail = *shape, *strides, *[is_bfloat16] * (kind == "packed")
    return b"".join(map(_pack_word, head)), b"".join(map(_pack_word, tail))


def append_arguments(parts: list[bytes], arguments: Any, dtype: torch.dtype) -> None:
    """Append the struct of `arguments` to `parts`."""
    for (name, field), value in zip(
        _get_fields(arguments.__class__).items(), arguments, strict=True
    ):
        if value is None:
            head, tail = _build_array_struct(name, field, dtype, None, (0,) * field[1])
            parts += head, _pack_word(0), tail
        elif type(field) is tuple:
            if not (value.is_cpu and value.is_contiguous()):
                raise ValueError(
                    f"a kernel's {name} must be contiguous and on the CPU, "
                    f"got strides {value.stride()} on {value.device}"
                )
            head, tail = _build_array_struct(name, field, dtype, value.dtype, value.shape)
            parts += head, _pack_word(value.data_ptr()), tail
        elif field is int or field is bool:
            parts.append(_pack_word(value))
        else:
            append_arguments(parts, value, dtype)
