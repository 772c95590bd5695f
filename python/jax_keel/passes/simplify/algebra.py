"""Identities of maps. Each holds for NaN, infinity and signed zero too."""

from __future__ import annotations

import functools
import math
from typing import Any

from jax_keel.ir import ops, regions
from jax_keel.ir.dtypes import BOOL, F16, F32, F64, I64, PLAIN_FLOATS, DType, Kind
from jax_keel.ir.graph import Value
from jax_keel.ir.rewrite import rule, rules_in


@functools.cache
def _identity(name: ops.Combiner, dtype: DType) -> Any:
    return ops.identity(name, dtype).item()


@rule(*regions.COMBINING_MAPS)
def drop_neutral_operand(op: ops.Op) -> Value | None:
    """x + 0 = x (for floats only -0), x * 1 = x, and so on; and x * 0 = 0 for integers, and its like."""
    dtype = op.result.dtype
    for x, y in (op.operands, op.operands[::-1]):
        value = ops.number(y)
        if value is None:
            continue
        is_positive_zero = isinstance(op, ops.Add) and dtype.is_float and math.copysign(1, value) > 0
        if value == _identity(regions.combiner_of(op), dtype) and not is_positive_zero:
            return x
        if dtype.is_float:
            if isinstance(op, ops.Multiply) and value == -1:
                return ops.Negate.of(x)
        elif isinstance(op, (ops.Multiply, ops.And)) and value == 0:
            return y
        elif isinstance(op, ops.Or) and value == _identity("and", dtype):
            return y
    is_idempotent = isinstance(op, (ops.Maximum, ops.Minimum, ops.And, ops.Or))
    return op.operand if is_idempotent and op.operands[0] is op.operands[1] else None


@rule(ops.Subtract, ops.ShiftLeft, ops.ShiftRightLogical, ops.ShiftRightArithmetic)
def drop_zero_operand(op: ops.Op) -> Value | None:
    value = ops.number(op.operands[1])
    return op.operands[0] if value == 0 and math.copysign(1, value) > 0 else None


@rule(ops.Add, ops.Subtract)
def absorb_negation(op: ops.Add | ops.Subtract) -> Value | None:
    """x + -y = x - y, and x - -y = x + y"""
    x, y = op.operands
    if isinstance(y.producer, ops.Negate):
        return (ops.Subtract if isinstance(op, ops.Add) else ops.Add).of(x, y.producer.operands[0])
    if isinstance(x.producer, ops.Negate) and isinstance(op, ops.Add):
        return ops.Subtract.of(y, x.producer.operands[0])
    return None


@rule(ops.Negate, ops.Not)
def cancel_involution(op: ops.Negate | ops.Not) -> Value | None:
    inner = op.operands[0].producer
    return inner.operands[0] if type(inner) is type(op) else None


@rule(ops.Divide)
def multiply_by_exact_reciprocal(op: ops.Divide) -> Value | None:
    """x / 2^n = x * 2^-n"""
    x, value = op.operands[0], ops.number(op.operands[1])
    if value == 1:
        return x
    if value is None or not x.dtype.is_float:
        return None
    fraction, exponent = math.frexp(value)
    if abs(fraction) != 0.5 or abs(exponent) > (13 if x.dtype is F16 else 100):
        return None
    return ops.Multiply.of(x, ops.splat_like(1 / value, x))


def _multiplied(x: Value, exponent: float) -> Value:
    square = ops.Multiply.of(x, x)
    return ops.Multiply.of(square, x if exponent == 3 else square)


def _split(x: Value, exponent: float) -> Value:
    """x^n = h^n + (x - h)(x^(n-1) + ... + h^(n-1)) in float64, where h is x's first 13 bits, so that h^n is exact."""
    times, plus = ops.Multiply.of, ops.Add.of
    bits = ops.bitcast_convert(x, I64)
    head = ops.bitcast_convert(ops.And.of(bits, ops.splat_like(-1 << 40, bits)), F64)
    if exponent == 3:
        slope = plus(times(x, plus(x, head)), times(head, head))
    else:
        slope = times(plus(x, head), plus(times(x, x), times(head, head)))
    close = plus(_multiplied(head, exponent), times(ops.Subtract.of(x, head), slope))
    # Near the ends of the range the second term would vanish or be NaN.
    plain = _multiplied(x, exponent)
    is_large = ops.compare("GT", ops.Abs.of(plain), ops.splat_like(1e-290, x))
    return ops.select(ops.And.of(is_large, ops.IsFinite.of(plain)), close, plain)


@rule(ops.Power)
def expand_small_power(op: ops.Power) -> Value | None:
    """Only forms that round once in the result's type, and so are no worse than the general power."""
    x, exponent = op.operands[0], ops.number(op.operands[1])
    if exponent in (0, 1):
        return x if exponent else ops.splat_like(1, x)
    if exponent == 2:
        return ops.Multiply.of(x, x)
    if x.dtype not in (F32, F64):
        return None
    if exponent in (3, 4):
        return ops.convert(_multiplied(ops.convert(x, F64), exponent), F32) if x.dtype is F32 else _split(x, exponent)
    if exponent == -1:
        return ops.Divide.of(ops.splat_like(1, x), x)
    if exponent == 0.5:
        # Unlike the square root, the power takes -0 to 0 and -inf to inf.
        is_lowest = ops.compare("EQ", x, ops.splat_like(-math.inf, x))
        return ops.select(is_lowest, ops.splat_like(math.inf, x), ops.Abs.of(ops.Sqrt.of(x)))
    return None


@rule(ops.Select)
def decide_select(op: ops.Select) -> Value | None:
    predicate, on_true, on_false = op.operands
    if (decided := ops.number(predicate)) is not None:
        return on_true if decided else on_false
    if on_true is on_false:
        return on_true
    if isinstance(predicate.producer, ops.Not):
        return ops.select(predicate.producer.operands[0], on_false, on_true)
    if isinstance(on_true.producer, ops.Select) and on_true.producer.operands[0] is predicate:
        return ops.select(predicate, on_true.producer.operands[1], on_false)
    if isinstance(on_false.producer, ops.Select) and on_false.producer.operands[0] is predicate:
        return ops.select(predicate, on_true, on_false.producer.operands[2])
    return None


@rule(ops.Compare)
def compare_boolean(op: ops.Compare) -> Value | None:
    """(p != 0) = p, also if p was converted first."""
    x, direction = op.operands[0], op.comparison_direction
    if isinstance(x.producer, ops.Convert):
        x = x.producer.operands[0]
    if x.dtype is not BOOL or direction not in ("EQ", "NE") or op.compare_type:
        return None
    if (value := ops.number(op.operands[1])) not in (0, 1):
        return None
    return x if (direction == "EQ") == bool(value) else ops.Not.of(x)


def _keeps_values(source: DType, target: DType) -> bool:
    if source is BOOL:
        return target.is_integer or target in PLAIN_FLOATS
    if source.is_integer and target.is_integer:
        return target.bits > source.bits and (target.kind is Kind.SIGNED or source.kind is Kind.UNSIGNED)
    return source in PLAIN_FLOATS and target in PLAIN_FLOATS and target.bits > source.bits


@rule(ops.Convert)
def merge_conversions(op: ops.Convert) -> Value | None:
    inner = op.operands[0].producer
    if isinstance(inner, ops.Convert) and _keeps_values(inner.operands[0].dtype, inner.result.dtype):
        return ops.convert(inner.operands[0], op.result.dtype)
    return None


@rule(ops.BitcastConvert)
def merge_bitcasts(op: ops.BitcastConvert) -> Value | None:
    inner = op.operands[0].producer
    return ops.bitcast_convert(inner.operands[0], op.result.dtype) if type(inner) is type(op) else None


@rule(ops.Real, ops.Imag)
def take_part_of_complex(op: ops.Real | ops.Imag) -> Value | None:
    inner = op.operands[0].producer
    return inner.operands[isinstance(op, ops.Imag)] if isinstance(inner, ops.Complex) else None


RULES = rules_in(globals())
