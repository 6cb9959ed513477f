"""exp, tanh and softplus of SIMD vectors, each with a small relative error."""

import math
from collections.abc import Sequence
from typing import Any

from numba.core import cgutils, types

from lookthem.ops.cpu.simd import Emitter, define_instruction, returns_vector

SATURATED = 20.0  # tanh rounds to 1 beyond this, in float64 too
_EXP_LIMIT = 80.0  # within ± this, exp is a normal float32

returns_pair = define_instruction(lambda vector: types.UniTuple(vector, 2))


def emit_polynomial(emit: Emitter, coefficients: Sequence[float], value: Any) -> Any:
    """Horner's rule. `coefficients` begins with the constant term."""
    result = emit.make_constant(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = emit.fma(result, value, coefficient)
    return result


def _get_float_format(emit: Emitter) -> tuple[int, float]:
    """The mantissa's bits, and the number whose addition leaves an exponent in the low bits."""
    mantissa_bits, bias = (23, 127) if emit.kind.dtype.bitwidth == 32 else (52, 1023)
    return mantissa_bits, 1.5 * 2.0**mantissa_bits + bias


def _emit_power(emit: Emitter, rounded: Any) -> Any:
    shift = emit.make_constant(_get_float_format(emit)[0], emit.bits)
    shifted = emit.builder.shl(emit.builder.bitcast(rounded, emit.bits), shift)
    return emit.builder.bitcast(shifted, rounded.type)


def emit_power_of_two(emit: Emitter, exponent: Any) -> Any:
    """2 ** `exponent`, which is a whole number in the dtype's range."""
    return _emit_power(emit, emit.compute("fadd", exponent, _get_float_format(emit)[1]))


def _emit_exp(emit: Emitter, value: Any, factor: float) -> tuple[Any, Any]:
    """exp(factor * value), and that minus 1, as 2^n 2^f for a whole n and |f| <= 1/2."""
    to_base_two, rounder = factor / math.log(2), _get_float_format(emit)[1]
    rounded = emit.fma(value, to_base_two, rounder)
    fraction = emit.fma(value, to_base_two, emit.compute("fsub", rounder, rounded))
    power, term_count = _emit_power(emit, rounded), 7 if emit.kind.dtype.bitwidth == 32 else 13
    terms = [math.log(2) ** k / math.factorial(k) for k in range(1, term_count + 1)]
    series, scaled = emit_polynomial(emit, terms, fraction), emit.compute("fmul", power, fraction)
    return emit.fma(series, scaled, power), emit.fma(
        series, scaled, emit.compute("fsub", power, 1.0)
    )


@returns_vector
def compute_exp(emit: Emitter, argument_types: Any, value: Any) -> Any:
    """exp(`value`). It is 0 below -80, and constant above 80."""
    limit = emit.make_constant(_EXP_LIMIT)
    value = emit.builder.select(emit.builder.fcmp_ordered(">", value, limit), limit, value)
    is_zero = emit.builder.fcmp_ordered("<", value, emit.make_constant(-_EXP_LIMIT))
    return emit.builder.select(is_zero, emit.make_constant(0.0), _emit_exp(emit, value, 1.0)[0])


@returns_vector
def compute_log1p(emit: Emitter, argument_types: Any, value: Any) -> Any:
    """log(1 + `value`), for values from 0 to 1, as 2 atanh(value / (2 + value))."""
    ratio = emit.compute("fdiv", value, emit.compute("fadd", value, 2.0))
    terms = [2 / (2 * k + 1) for k in range(7 if emit.kind.dtype.bitwidth == 32 else 17)]
    series = emit_polynomial(emit, terms, emit.compute("fmul", ratio, ratio))
    return emit.compute("fmul", series, ratio)


def emit_tanh_and_slope(emit: Emitter, z: Any) -> tuple[Any, Any]:
    builder, compute = emit.builder, emit.compute
    size = emit.call("fabs", z.type, z)
    is_saturated = builder.fcmp_ordered(">", size, emit.make_constant(SATURATED))
    size = builder.select(is_saturated, emit.make_constant(SATURATED), size)
    exp, exp_minus_one = _emit_exp(emit, size, -2.0)
    tanh = emit.call(
        "copysign", z.type, compute("fdiv", exp_minus_one, compute("fadd", exp, 1.0)), z
    )
    sum_with_one = compute("fadd", emit.call("fabs", z.type, tanh), 1.0)  # 2 / (1 + exp)
    slope = compute("fmul", compute("fmul", sum_with_one, sum_with_one), exp)
    return tanh, builder.select(is_saturated, emit.make_constant(0.0), slope)


@returns_pair
def compute_tanh_and_slope(emit: Emitter, argument_types: Any, z: Any) -> Any:
    """tanh(z) and sech²(z), both from exp(-2|z|).

    The slope is exactly 0 once tanh saturates, since gradients multiply it by 1e14 or more.
    """
    return cgutils.pack_array(emit.builder, emit_tanh_and_slope(emit, z))
