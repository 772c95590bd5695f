"""Identities of maps. Each holds for NaN, infinity and signed zero too."""

from __future__ import annotations

import functools
import math
from typing import Any

from jax_keel.graph import ops
from jax_keel.graph.dtypes import BF16, BOOL, F16, F32, F64, I64, DType, Kind
from jax_keel.graph.ir import Op, Value
from jax_keel.graph.rewrite import rule, rules_in

_FLOATS = (F16, BF16, F32, F64)


def number(x: Value) -> Any:
    """The Python bool, int or float that every element is known to be, or None. Exotic types give None."""
    value = ops.splat_value(x)
    if value is None:
        return None
    if x.dtype in _FLOATS:
        return float(value)
    return int(value) if x.dtype.is_integer else bool(value) if x.dtype is BOOL else None


@functools.cache
def _identity(name: str, dtype: DType) -> Any:
    return ops.identity(name, dtype).item()


@rule("add", "multiply", "maximum", "minimum", "and", "or", "xor")
def drop_neutral_operand(op: Op) -> Value | None:
    """x + 0 = x (for floats only -0), x * 1 = x, and so on; and x * 0 = 0 for integers, and its like."""
    name, dtype = op.name, op.result.dtype
    for x, y in (op.operands, op.operands[::-1]):
        value = number(y)
        if value is None:
            continue
        if value == _identity(name, dtype) and not (name == "add" and dtype.is_float and math.copysign(1, value) > 0):
            return x
        if dtype.is_float:
            if name == "multiply" and value == -1:
                return ops.map("negate", x)
        elif (name in ("multiply", "and") and value == 0) or (name == "or" and value == _identity("and", dtype)):
            return y
    return op.operands[0] if op.operands[0] is op.operands[1] and name in ("maximum", "minimum", "and", "or") else None


@rule("subtract", "shift_left", "shift_right_logical", "shift_right_arithmetic")
def drop_zero_operand(op: Op) -> Value | None:
    value = number(op.operands[1])
    return op.operands[0] if value == 0 and math.copysign(1, value) > 0 else None


@rule("add", "subtract")
def absorb_negation(op: Op) -> Value | None:
    """x + -y = x - y, and x - -y = x + y"""
    x, y = op.operands
    if y.producer.name == "negate":
        return ops.map("subtract" if op.name == "add" else "add", x, y.producer.operands[0])
    if x.producer.name == "negate" and op.name == "add":
        return ops.map("subtract", y, x.producer.operands[0])
    return None


@rule("negate", "not")
def cancel_involution(op: Op) -> Value | None:
    inner = op.operands[0].producer
    return inner.operands[0] if inner.name == op.name else None


@rule("divide")
def multiply_by_exact_reciprocal(op: Op) -> Value | None:
    """x / 2^n = x * 2^-n"""
    x, value = op.operands[0], number(op.operands[1])
    if value == 1:
        return x
    if value is None or not x.dtype.is_float:
        return None
    fraction, exponent = math.frexp(value)
    if abs(fraction) != 0.5 or abs(exponent) > (13 if x.dtype is F16 else 100):
        return None
    return ops.map("multiply", x, ops.splat_like(1 / value, x))


def _multiplied(x: Value, exponent: float) -> Value:
    square = ops.map("multiply", x, x)
    return ops.map("multiply", square, x if exponent == 3 else square)


def _split(x: Value, exponent: float) -> Value:
    """x^n = h^n + (x - h)(x^(n-1) + ... + h^(n-1)) in float64, where h is x's first 13 bits, so that h^n is exact."""
    times, plus = (functools.partial(ops.map, name) for name in ("multiply", "add"))
    bits = ops.bitcast_convert(x, I64)
    head = ops.bitcast_convert(ops.map("and", bits, ops.splat_like(-1 << 40, bits)), F64)
    if exponent == 3:
        slope = plus(times(x, plus(x, head)), times(head, head))
    else:
        slope = times(plus(x, head), plus(times(x, x), times(head, head)))
    close = plus(_multiplied(head, exponent), times(ops.map("subtract", x, head), slope))
    # Near the ends of the range the second term would vanish or be NaN.
    plain = _multiplied(x, exponent)
    is_large = ops.compare("GT", ops.map("abs", plain), ops.splat_like(1e-290, x))
    return ops.select(ops.map("and", is_large, ops.map("is_finite", plain)), close, plain)


@rule("power")
def expand_small_power(op: Op) -> Value | None:
    """Only forms that round once in the result's type, and so are no worse than the general power."""
    x, exponent = op.operands[0], number(op.operands[1])
    if exponent in (0, 1):
        return x if exponent else ops.splat_like(1, x)
    if exponent == 2:
        return ops.map("multiply", x, x)
    if x.dtype not in (F32, F64):
        return None
    if exponent in (3, 4):
        return ops.convert(_multiplied(ops.convert(x, F64), exponent), F32) if x.dtype is F32 else _split(x, exponent)
    if exponent == -1:
        return ops.map("divide", ops.splat_like(1, x), x)
    if exponent == 0.5:
        # Unlike the square root, the power takes -0 to 0 and -inf to inf.
        is_lowest = ops.compare("EQ", x, ops.splat_like(-math.inf, x))
        return ops.select(is_lowest, ops.splat_like(math.inf, x), ops.map("abs", ops.map("sqrt", x)))
    return None


@rule("select")
def decide_select(op: Op) -> Value | None:
    predicate, on_true, on_false = op.operands
    if (decided := number(predicate)) is not None:
        return on_true if decided else on_false
    if on_true is on_false:
        return on_true
    if predicate.producer.name == "not":
        return ops.select(predicate.producer.operands[0], on_false, on_true)
    if on_true.producer.name == "select" and on_true.producer.operands[0] is predicate:
        return ops.select(predicate, on_true.producer.operands[1], on_false)
    if on_false.producer.name == "select" and on_false.producer.operands[0] is predicate:
        return ops.select(predicate, on_true, on_false.producer.operands[2])
    return None


@rule("compare")
def compare_boolean(op: Op) -> Value | None:
    """(p != 0) = p, also if p was converted first."""
    x, direction = op.operands[0], op.comparison_direction
    if x.producer.name == "convert":
        x = x.producer.operands[0]
    if x.dtype is not BOOL or direction not in ("EQ", "NE") or op.compare_type:
        return None
    if (value := number(op.operands[1])) not in (0, 1):
        return None
    return x if (direction == "EQ") == bool(value) else ops.map("not", x)


def _keeps_values(source: DType, target: DType) -> bool:
    if source is BOOL:
        return target.is_integer or target in _FLOATS
    if source.is_integer and target.is_integer:
        return target.bits > source.bits and (target.kind is Kind.SIGNED or source.kind is Kind.UNSIGNED)
    return source in _FLOATS and target in _FLOATS and target.bits > source.bits


@rule("convert")
def merge_conversions(op: Op) -> Value | None:
    inner = op.operands[0].producer
    if inner.name == "convert" and _keeps_values(inner.operands[0].dtype, inner.result.dtype):
        return ops.convert(inner.operands[0], op.result.dtype)
    return None


@rule("bitcast_convert")
def merge_bitcasts(op: Op) -> Value | None:
    inner = op.operands[0].producer
    return ops.bitcast_convert(inner.operands[0], op.result.dtype) if inner.name == op.name else None


@rule("real", "imag")
def take_part_of_complex(op: Op) -> Value | None:
    inner = op.operands[0].producer
    return inner.operands[op.name == "imag"] if inner.name == "complex" else None


RULES = rules_in(globals())
