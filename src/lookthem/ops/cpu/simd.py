"""A SIMD vector type for Numba, whose vectoriser keeps no tile in registers and has no tanh.

A vector is 64 bytes on every processor: LLVM makes it one AVX-512 register, two of AVX2 or four of
NEON. Vectors take `+ - * /` with each other and with numbers. Products and sums may be fused, but
there is no other fast maths, so NaN always survives.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import lower_builtin, models, register_model, type_callable

VECTOR_BYTES = 64
INDEX = ir.IntType(32)

# Decorators for functions that only kernels call. A plain routine skips reference counting.
_jit: Callable[..., Any] = partial(
    numba.njit, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True
)
allocating_routine, routine = _jit(), _jit(_nrt=False)
inlined_routine = _jit(_nrt=False, forceinline=True)
intrinsic: Callable[..., Any] = numba.extending.intrinsic


class Vector(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype, self.lanes = dtype, 8 * VECTOR_BYTES // dtype.bitwidth
        self.llvm = ir.VectorType(
            ir.FloatType() if dtype.bitwidth == 32 else ir.DoubleType(), self.lanes
        )
        super().__init__(f"Vector({dtype})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, kind.llvm)


class Emitter:
    """Writes the LLVM instructions for vectors of one dtype."""

    def __init__(self, context: Any, builder: Any, dtype: Any) -> None:
        self.context, self.builder, self.kind = context, builder, Vector(dtype)
        self.bits = ir.VectorType(ir.IntType(dtype.bitwidth), self.kind.lanes)

    def make_constant(self, value: float, llvm: Any = None) -> Any:
        return ir.Constant(llvm or self.kind.llvm, [value] * self.kind.lanes)

    def shuffle(self, first: Any, second: Any, order: list[int]) -> Any:
        indices = ir.Constant(ir.VectorType(INDEX, len(order)), order)
        return self.builder.shuffle_vector(first, second, indices)

    def splat(self, scalar: Any) -> Any:
        empty = ir.Constant(ir.VectorType(scalar.type, self.kind.lanes), ir.Undefined)
        first = self.builder.insert_element(empty, scalar, INDEX(0))
        return self.shuffle(first, empty, [0] * self.kind.lanes)

    def to_vector(self, value: Any, kind: Any) -> Any:
        if isinstance(kind, Vector):
            return value
        return self.splat(self.context.cast(self.builder, value, kind, self.kind.dtype))

    def compute(self, name: str, left: Any, right: Any) -> Any:
        left, right = (self.make_constant(v) if isinstance(v, float) else v for v in (left, right))
        return getattr(self.builder, name)(left, right, flags=("contract",))

    def fma(self, left: Any, right: Any, addend: Any) -> Any:
        return self.compute("fadd", self.compute("fmul", left, right), addend)

    def call(
        self, name: str, result: Any, *arguments: Any, element: str = "", suffix: str = ""
    ) -> Any:
        element = element or f"f{self.kind.dtype.bitwidth}"
        name = f"llvm.{name}.v{self.kind.lanes}{element}{suffix}"
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return self.builder.call(function, arguments)

    def get_address(self, kind: Any, array: Any, index: list[Any]) -> Any:
        array = self.context.make_array(kind)(self.context, self.builder, array)
        return cgutils.get_item_pointer(self.context, self.builder, kind, array, index)

    def load(self, address: Any) -> Any:
        return self.builder.load(
            self.builder.bitcast(address, self.kind.llvm.as_pointer()), align=4
        )

    def store(self, value: Any, address: Any) -> None:
        self.builder.store(value, self.builder.bitcast(address, value.type.as_pointer()), align=4)

    def store_first(self, count: Any, value: Any, address: Any) -> None:
        arguments = value, address, INDEX(4), self.mask_first_lanes(count)
        self.call("masked.store", ir.VoidType(), *arguments, suffix=".p0")

    def mask_first_lanes(self, count: Any) -> Any:
        lanes = ir.Constant(ir.VectorType(INDEX, self.kind.lanes), list(range(self.kind.lanes)))
        return self.builder.icmp_signed("<", lanes, self.splat(self.builder.trunc(count, INDEX)))


def define_instruction(result: Callable[[Vector], Any]) -> Callable[..., Any]:
    """Turn `emit(emitter, argument_types, *values)` into a function that kernels can call.

    The first array or vector sets the dtype. `result` maps that vector type to the result's.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        def infer_types(_: Any, *argument_types: Any) -> Any:
            argument_types = tuple(types.unliteral(kind) for kind in argument_types)
            dtype = next(k.dtype for k in argument_types if isinstance(k, Vector | types.Array))

            def lower(context: Any, builder: Any, _: Any, packed: Any) -> Any:
                values = cgutils.unpack_tuple(builder, packed[0])
                value = emit(Emitter(context, builder, dtype), argument_types, *values)
                return context.get_dummy_value() if value is None else value

            return result(Vector(dtype))(types.StarArgTuple.from_types(argument_types)), lower

        infer_types.__name__ = infer_types.__qualname__ = emit.__name__
        return intrinsic(infer_types)

    return decorate


returns_vector = define_instruction(lambda vector: vector)
returns_nothing = define_instruction(lambda _: types.void)


def _define_operator(function: Any, name: str) -> None:
    @type_callable(function)
    def _(context: Any) -> Any:
        return lambda left, right: next((k for k in (left, right) if isinstance(k, Vector)), None)

    @lower_builtin(function, Vector, Vector)
    @lower_builtin(function, Vector, types.Number)
    @lower_builtin(function, types.Number, Vector)
    def _(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        emit = Emitter(context, builder, signature.return_type.dtype)
        return emit.compute(name, *map(emit.to_vector, values, signature.args))


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define_operator(getattr(operator, _name), _instruction)
    _define_operator(getattr(operator, f"i{_name}"), _instruction)


@define_instruction(lambda _: types.intp)
def get_lane_count(emit: Emitter, argument_types: Any, array: Any) -> Any:
    """How many of the array's elements fill a vector."""
    return emit.context.get_constant(types.intp, emit.kind.lanes)


@returns_vector
def zeros(emit: Emitter, argument_types: Any, like: Any) -> Any:
    return emit.make_constant(0.0)


@returns_vector
def get_lane_indices(emit: Emitter, argument_types: Any, like: Any) -> Any:
    """0, 1, 2, ..."""
    return ir.Constant(emit.kind.llvm, [float(lane) for lane in range(emit.kind.lanes)])


@returns_vector
def load(emit: Emitter, argument_types: Any, array: Any, *index: Any) -> Any:
    """`load(array, i, j)` is `array[i, j : j + lanes]`. Nothing here checks bounds."""
    return emit.load(emit.get_address(argument_types[0], array, list(index)))


@returns_nothing
def store(emit: Emitter, argument_types: Any, value: Any, array: Any, *index: Any) -> None:
    emit.store(value, emit.get_address(argument_types[1], array, list(index)))


@returns_nothing
def add_to(emit: Emitter, argument_types: Any, value: Any, array: Any, *index: Any) -> None:
    address = emit.get_address(argument_types[1], array, list(index))
    emit.store(emit.compute("fadd", value, emit.load(address)), address)


@returns_vector
def load_first(emit: Emitter, argument_types: Any, count: Any, array: Any, *index: Any) -> Any:
    """Load `count` elements at most, and fill the other lanes with 0."""
    address = emit.get_address(argument_types[1], array, list(index))
    arguments = address, INDEX(4), emit.mask_first_lanes(count), emit.make_constant(0.0)
    return emit.call("masked.load", emit.kind.llvm, *arguments, suffix=".p0")


@returns_nothing
def store_first(
    emit: Emitter, argument_types: Any, count: Any, value: Any, array: Any, *index: Any
) -> None:
    emit.store_first(count, value, emit.get_address(argument_types[2], array, list(index)))


@returns_vector
def absolute(emit: Emitter, argument_types: Any, value: Any) -> Any:
    return emit.call("fabs", value.type, value)


@returns_vector
def where_positive(emit: Emitter, argument_types: Any, *values: Any) -> Any:
    """`where_positive(key, if_true, if_false)`, lane by lane. A NaN key gives `if_false`."""
    key, if_true, if_false = map(emit.to_vector, values, argument_types)
    return emit.builder.select(
        emit.builder.fcmp_ordered(">", key, emit.make_constant(0.0)), if_true, if_false
    )


@define_instruction(lambda vector: vector.dtype)
def sum_lanes(emit: Emitter, argument_types: Any, value: Any) -> Any:
    """The sum of the lanes."""
    while (half := value.type.count // 2) > 0:
        parts = (
            emit.shuffle(value, value, list(range(start, start + half))) for start in (0, half)
        )
        value = emit.builder.fadd(*parts)
    return emit.builder.extract_element(value, INDEX(0))


@returns_vector
def minimum(emit: Emitter, argument_types: Any, *values: Any) -> Any:
    """`minimum(value, limit)`, lane by lane. A NaN value stays."""
    value, limit = map(emit.to_vector, values, argument_types)
    return emit.builder.select(emit.builder.fcmp_ordered("<", limit, value), limit, value)


@returns_vector
def maximum(emit: Emitter, argument_types: Any, *values: Any) -> Any:
    """`maximum(value, limit)`, lane by lane. A NaN value stays."""
    value, limit = map(emit.to_vector, values, argument_types)
    return emit.builder.select(emit.builder.fcmp_ordered(">", limit, value), limit, value)
