"""The table from each map's name and kind of type to its meaning."""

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

Table = dict[str, Callable[..., Any]]


def _intrinsic(name: str) -> Callable[..., Reg]:
    return lambda x, *rest: x.builder.intrinsic(name, x, *rest)


_BITWISE: Table = {"and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": operator.invert}
_RING: Table = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul, "negate": operator.neg}
_BOOL: Table = {
    **_BITWISE,
    **dict.fromkeys(("add", "maximum"), operator.or_),
    **dict.fromkeys(("multiply", "minimum"), operator.and_),
    "abs": lambda x: x,
    "sign": lambda x: x,
    "subtract": operator.xor,
}
_INTEGER: Table = {
    **_BITWISE,
    **_RING,
    "abs": integers.absolute,
    "divide": integers.divide,
    "fma": floats.fma,
    "maximum": lambda x, y: x.builder.maximum(x, y),
    "minimum": lambda x, y: x.builder.minimum(x, y),
    "power": integers.power,
    "remainder": integers.remainder,
    "sign": integers.sign,
}
# These also take the number of bits, which may be less than the register's.
_BY_WIDTH: Table = {
    "count_leading_zeros": integers.count_leading_zeros,
    "popcnt": integers.popcnt,
    "shift_left": integers.shift_left,
    "shift_right_arithmetic": integers.shift_right_arithmetic,
    "shift_right_logical": integers.shift_right_logical,
}
_FLOAT: Table = {
    **_RING,
    "abs": floats.absolute,
    "atan2": trigonometric.atan2,
    "cbrt": exponential.cbrt,
    "ceil": _intrinsic("ceil"),
    "complex": Complex,
    "cosine": trigonometric.cos,
    "digamma": gamma.digamma,
    "divide": operator.truediv,
    "erf": exponential.erf,
    "erf_inv": exponential.erf_inv,
    "exp2": exponential.exp2,
    "exponential": exponential.exp,
    "exponential_minus_one": exponential.expm1,
    "floor": _intrinsic("floor"),
    "fma": _intrinsic("fma"),
    "imag": lambda x: x.like(0),
    "is_finite": floats.is_finite,
    "lgamma": gamma.lgamma,
    "log": exponential.log,
    "log2": exponential.log2,
    "log_plus_one": exponential.log1p,
    "logistic": exponential.logistic,
    "maximum": floats.maximum,
    "minimum": floats.minimum,
    "power": exponential.power,
    "real": lambda x: x,
    "remainder": floats.remainder,
    "round_nearest_afz": floats.round_half_away,
    "round_nearest_even": _intrinsic("rint"),
    "rsqrt": lambda x: 1 / floats.sqrt(x),
    "sign": floats.sign,
    "sine": trigonometric.sin,
    "sqrt": floats.sqrt,
    "tan": trigonometric.tan,
    "tanh": exponential.tanh,
}
_COMPLEX: Table = {
    "abs": complexes.modulus,
    "add": complexes.add,
    "atan2": complexes.atan2,
    "cbrt": complexes.cbrt,
    "cosine": complexes.cos,
    "divide": complexes.divide,
    "exp2": complexes.exp2,
    "exponential": complexes.exp,
    "exponential_minus_one": complexes.expm1,
    "fma": lambda z, w, addend: complexes.add(complexes.multiply(z, w), addend),
    "imag": lambda z: z.imag,
    "log": complexes.log,
    "log2": complexes.log2,
    "log_plus_one": complexes.log1p,
    "logistic": complexes.logistic,
    "maximum": lambda z, w: complexes.select(complexes.is_below(w, z), z, w),
    "minimum": lambda z, w: complexes.select(complexes.is_below(z, w), z, w),
    "multiply": complexes.multiply,
    "negate": complexes.negate,
    "power": complexes.power,
    "real": lambda z: z.real,
    "rsqrt": complexes.rsqrt,
    "sign": complexes.sign,
    "sine": complexes.sin,
    "sqrt": complexes.sqrt,
    "subtract": complexes.subtract,
    "tan": complexes.tan,
    "tanh": complexes.tanh,
}
_TABLES = {Kind.BOOL: _BOOL, Kind.SIGNED: _INTEGER, Kind.UNSIGNED: _INTEGER, Kind.FLOAT: _FLOAT, Kind.COMPLEX: _COMPLEX}
# Of floats, these give a value that the operands' type has, or one of another type, so nothing is rounded.
_EXACT = frozenset(("abs", "complex", "is_finite", "maximum", "minimum", "negate", "real"))

# Rough cycles for a vector of float32. Whatever is not listed takes half a cycle.
_CYCLES = {
    **dict.fromkeys(("clamp", "convert", "maximum", "minimum", "round_nearest_afz", "sign"), 1.0),
    **dict.fromkeys(("count_leading_zeros", "divide", "popcnt", "reduce_precision", "sqrt"), 4.0),
    **dict.fromkeys(("exp2", "exponential", "exponential_minus_one", "remainder", "rsqrt"), 8.0),
    **dict.fromkeys(("cosine", "log", "log2", "log_plus_one", "logistic", "sine", "tanh"), 11.0),
    **dict.fromkeys(("atan2", "erf", "erf_inv", "tan"), 16.0),
    **dict.fromkeys(("cbrt", "digamma", "lgamma", "threefry2x32"), 35.0),
    "power": 50.0,
}


def cost(op: Op) -> float:
    """Rough cycles for one full vector register of a map's results."""
    cycles = _CYCLES.get(op.name, 0.5)
    dtype = op.operands[0].dtype if op.operands else op.result.dtype
    if dtype.is_complex:
        return cycles * (6 if cycles > 1 or isinstance(op, ops.Multiply) else 2)
    return cycles + 2 if dtype.is_float and dtype.bits < 32 else cycles


def _compute(b: Builder, name: str, dtype: DType, arguments: Sequence[Element]) -> Any:
    """A map without attributes, on operands of `dtype`."""
    if name in _BY_WIDTH and dtype.is_integer:
        return fit(b, dtype, _BY_WIDTH[name](*arguments, dtype.bits))
    function = _TABLES[dtype.kind].get(name)
    if function is None:
        raise KeelError(f"StableHLO does not define {name} for {dtype}. Convert the operands to a type that it takes.")
    result = function(*arguments)
    return exact(dtype, result) if dtype.is_float and name in _EXACT else fit(b, dtype, result)


def _compare(b: Builder, op: Op, x: Element, y: Element) -> Reg:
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
    name, dtype = op.name, op.operands[0].dtype
    if only_here and name in latency.VARIANTS and dtype.is_float and all(x.lanes == 1 for x in arguments):
        return [fit(b, dtype, latency.VARIANTS[name](*arguments))]
    if name == "compare":
        return [_compare(b, op, *arguments)]
    if name == "select":
        return [exact(op.result.dtype, select(b, *arguments))]
    if name == "convert":
        return [conversion.convert(b, dtype, op.result.dtype, arguments[0])]
    if name == "bitcast_convert":
        return [conversion.bitcast(b, dtype, op.result.dtype, arguments[0])]
    if name == "clamp":
        return [_compute(b, "minimum", dtype, [_compute(b, "maximum", dtype, arguments[:2]), arguments[2]])]
    if name == "reduce_precision":
        return [fit(b, dtype, conversion.reduce_precision(b, dtype, arguments[0], op.exponent_bits, op.mantissa_bits))]
    if name == "threefry2x32":
        return [*integers.threefry2x32(*arguments)]
    return [_compute(b, name, dtype, arguments)]


def combine(b: Builder, combiner: str, dtype: DType, left: Element, right: Element) -> Element:
    """A combiner of one operand, or "assign". Those of two operands are applied by their regions."""
    return right if combiner == "assign" else _compute(b, combiner, dtype, (left, right))


def apply_region(b: Builder, region: Graph, arguments: Sequence[Element]) -> list[Element]:
    """A region whose values all have one element."""
    known: dict[Value, Element] = dict(zip(region.parameters, arguments, strict=True))
    for op in region.ops:
        operands = [known[operand] for operand in op.operands]
        if isinstance(op, ops.Constant):
            operands = [constant(b, op.result.dtype, op.value.reshape(())[()])]
        elif not isinstance(op, (ops.Reshape, ops.BroadcastInDim)):
            operands = apply(b, op, operands)
        known.update(zip(op.results, operands, strict=True))
    return [known[result] for result in region.results]
