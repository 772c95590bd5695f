"""The table from each map and kind of type to its meaning."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from jax_keel.codegen.builder import Builder
from jax_keel.codegen.elements import (
    complexes,
    conversion,
    exponential,
    floats,
    gamma,
    integers,
    latency,
    trigonometric,
)
from jax_keel.codegen.elements.representation import Complex, Element, constant, exact, fit
from jax_keel.codegen.llvm.instructions import Reg
from jax_keel.errors import KeelError
from jax_keel.ir import ops
from jax_keel.ir.dtypes import DType, Kind
from jax_keel.ir.graph import Graph, Op, Value

Table = dict[type[Op], Callable[..., Any]]


def _intrinsic(name: str) -> Callable[..., Reg]:
    return lambda x, *rest: x.builder.intrinsic(name, x, *rest)


_BITWISE: Table = {ops.And: operator.and_, ops.Or: operator.or_, ops.Xor: operator.xor, ops.Not: operator.invert}
_RING: Table = {ops.Add: operator.add, ops.Subtract: operator.sub, ops.Multiply: operator.mul, ops.Negate: operator.neg}
_BOOL: Table = {
    **_BITWISE,
    **dict.fromkeys((ops.Add, ops.Maximum), operator.or_),
    **dict.fromkeys((ops.Multiply, ops.Minimum), operator.and_),
    ops.Abs: lambda x: x,
    ops.Sign: lambda x: x,
    ops.Subtract: operator.xor,
}
_INTEGER: Table = {
    **_BITWISE,
    **_RING,
    ops.Abs: integers.absolute,
    ops.Divide: integers.divide,
    ops.Fma: floats.fma,
    ops.Maximum: lambda x, y: x.builder.maximum(x, y),
    ops.Minimum: lambda x, y: x.builder.minimum(x, y),
    ops.Power: integers.power,
    ops.Remainder: integers.remainder,
    ops.Sign: integers.sign,
}
# These also take the number of bits, which may be less than the register's.
_BY_WIDTH: Table = {
    ops.CountLeadingZeros: integers.count_leading_zeros,
    ops.Popcnt: integers.popcnt,
    ops.ShiftLeft: integers.shift_left,
    ops.ShiftRightArithmetic: integers.shift_right_arithmetic,
    ops.ShiftRightLogical: integers.shift_right_logical,
}
_FLOAT: Table = {
    **_RING,
    ops.Abs: floats.absolute,
    ops.Atan2: trigonometric.atan2,
    ops.Cbrt: exponential.cbrt,
    ops.Ceil: _intrinsic("ceil"),
    ops.Complex: Complex,
    ops.Cosine: trigonometric.cos,
    ops.Digamma: gamma.digamma,
    ops.Divide: operator.truediv,
    ops.Erf: exponential.erf,
    ops.ErfInv: exponential.erf_inv,
    ops.Exp2: exponential.exp2,
    ops.Exponential: exponential.exp,
    ops.ExponentialMinusOne: exponential.expm1,
    ops.Floor: _intrinsic("floor"),
    ops.Fma: _intrinsic("fma"),
    ops.Imag: lambda x: x.like(0),
    ops.IsFinite: floats.is_finite,
    ops.Lgamma: gamma.lgamma,
    ops.Log: exponential.log,
    ops.Log2: exponential.log2,
    ops.LogPlusOne: exponential.log1p,
    ops.Logistic: exponential.logistic,
    ops.Maximum: floats.maximum,
    ops.Minimum: floats.minimum,
    ops.NextAfter: floats.next_after,
    ops.Power: exponential.power,
    ops.Real: lambda x: x,
    ops.Remainder: floats.remainder,
    ops.RoundNearestAfz: floats.round_half_away,
    ops.RoundNearestEven: _intrinsic("rint"),
    ops.Rsqrt: lambda x: 1 / floats.sqrt(x),
    ops.Sign: floats.sign,
    ops.Sine: trigonometric.sin,
    ops.Sqrt: floats.sqrt,
    ops.Tan: trigonometric.tan,
    ops.Tanh: exponential.tanh,
}
_COMPLEX: Table = {
    ops.Abs: complexes.modulus,
    ops.Add: complexes.add,
    ops.Atan2: complexes.atan2,
    ops.Cbrt: complexes.cbrt,
    ops.Cosine: complexes.cos,
    ops.Divide: complexes.divide,
    ops.Exp2: complexes.exp2,
    ops.Exponential: complexes.exp,
    ops.ExponentialMinusOne: complexes.expm1,
    ops.Fma: lambda z, w, addend: complexes.add(complexes.multiply(z, w), addend),
    ops.Imag: lambda z: z.imag,
    ops.Log: complexes.log,
    ops.Log2: complexes.log2,
    ops.LogPlusOne: complexes.log1p,
    ops.Logistic: complexes.logistic,
    ops.Maximum: lambda z, w: complexes.select(complexes.is_below(w, z), z, w),
    ops.Minimum: lambda z, w: complexes.select(complexes.is_below(z, w), z, w),
    ops.Multiply: complexes.multiply,
    ops.Negate: complexes.negate,
    ops.Power: complexes.power,
    ops.Real: lambda z: z.real,
    ops.Rsqrt: complexes.rsqrt,
    ops.Sign: complexes.sign,
    ops.Sine: complexes.sin,
    ops.Sqrt: complexes.sqrt,
    ops.Subtract: complexes.subtract,
    ops.Tan: complexes.tan,
    ops.Tanh: complexes.tanh,
}
_TABLES = {Kind.BOOL: _BOOL, Kind.SIGNED: _INTEGER, Kind.UNSIGNED: _INTEGER, Kind.FLOAT: _FLOAT, Kind.COMPLEX: _COMPLEX}
# Of floats, these give a value that the operands' type has, or one of another type, so nothing is rounded.
_EXACT = frozenset((ops.Abs, ops.Complex, ops.IsFinite, ops.Maximum, ops.Minimum, ops.Negate, ops.Real))


def _compute(b: Builder, kind: type[Op], dtype: DType, arguments: Sequence[Element]) -> Any:
    """A map without attributes, on operands of `dtype`."""
    if kind in _BY_WIDTH and dtype.is_integer:
        return fit(b, dtype, _BY_WIDTH[kind](*arguments, dtype.bits))
    function = _TABLES[dtype.kind].get(kind)
    if function is None:
        raise KeelError(
            f"StableHLO does not define {kind.name} for {dtype}. Convert the operands to a type that it takes."
        )
    result = function(*arguments)
    return exact(dtype, result) if dtype.is_float and kind in _EXACT else fit(b, dtype, result)


def _compare(b: Builder, op: ops.Compare, x: Element, y: Element) -> Reg:
    relation = op.comparison_direction.lower()
    if isinstance(x, Reg) and isinstance(y, Reg):
        if x.type.is_float and op.compare_type == "TOTALORDER":
            x, y = floats.total_order_key(x), floats.total_order_key(y)
        return b.compare(relation, x, y)
    assert isinstance(x, Complex) and isinstance(y, Complex)
    if relation in ("eq", "ne"):
        return complexes.is_equal(x, y) if relation == "eq" else ~complexes.is_equal(x, y)
    strictly = complexes.is_below(x, y) if relation[0] == "l" else complexes.is_below(y, x)
    return strictly | complexes.is_equal(x, y) if relation[1] == "e" else strictly


def select(b: Builder, condition: Reg, then: Element, otherwise: Element) -> Element:
    if isinstance(then, Reg) and isinstance(otherwise, Reg):
        return b.select(condition, then, otherwise)
    assert isinstance(then, Complex) and isinstance(otherwise, Complex)
    return complexes.select(condition, then, otherwise)


def apply(b: Builder, op: Op, arguments: Sequence[Any], *, only_here: bool = False) -> list[Element]:
    """One element of each of a map's results, from that element of each operand. Scalars and vectors may mix.

    A lane's bits do not depend on how many lanes there are, unless the caller computes this element `only_here`.
    """
    kind, dtype = type(op), op.operands[0].dtype
    if only_here and kind in latency.VARIANTS and dtype.is_float and all(x.lanes == 1 for x in arguments):
        return [fit(b, dtype, latency.VARIANTS[kind](*arguments))]
    match op:
        case ops.Compare():
            return [_compare(b, op, *arguments)]
        case ops.Select():
            return [exact(op.result.dtype, select(b, *arguments))]
        case ops.Convert():
            return [conversion.convert(b, dtype, op.result.dtype, arguments[0])]
        case ops.BitcastConvert():
            return [conversion.bitcast(b, dtype, op.result.dtype, arguments[0])]
        case ops.Clamp():
            return [_compute(b, ops.Minimum, dtype, [_compute(b, ops.Maximum, dtype, arguments[:2]), arguments[2]])]
        case ops.ReducePrecision():
            return [
                fit(b, dtype, conversion.reduce_precision(b, dtype, arguments[0], op.exponent_bits, op.mantissa_bits))
            ]
        case ops.Threefry2x32():
            return [*integers.threefry2x32(*arguments)]
    return [_compute(b, kind, dtype, arguments)]


def combine(b: Builder, combiner: str, dtype: DType, left: Element, right: Element) -> Element:
    """A combiner of one operand, or "assign". Those of two operands are applied by their regions."""
    return right if combiner == "assign" else _compute(b, Op.named[combiner], dtype, (left, right))


def apply_region(b: Builder, region: Graph, arguments: Sequence[Element]) -> list[Element]:
    """A region whose values all have one element."""
    known: dict[Value, Element] = dict(zip(region.parameters, arguments, strict=True))
    for op in region.ops:
        operands = [known[operand] for operand in op.operands]
        if isinstance(op, ops.Constant):
            operands = [constant(b, op.result.dtype, op.value.reshape(())[()])]
        else:
            operands = apply(b, op, operands)
        known.update(zip(op.results, operands, strict=True))
    return [known[result] for result in region.results]
