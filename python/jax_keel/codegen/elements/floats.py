"""Exact operations on F32 and F64 registers, and the pieces that the elementary functions are made of."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from jax_keel.codegen import isa
from jax_keel.codegen.builder import Builder
from jax_keel.codegen.llvm.instructions import Operand, Reg
from jax_keel.codegen.types import F32, I32, I64, Type
from jax_keel.ir.kernel import Code
from jax_keel.machine.target import Target


def out_of_line(build: Callable[..., Reg]) -> Callable[..., Code]:
    """Makes `build(*registers, **options)` a function of its own, for the registers that are given as a pattern.

    It is compiled for two of the CPU's vectors at most, and wider ones call that piece by piece.
    """

    @functools.cache
    def compiled(target: Target, type_: Type, lanes: int, count: int, **options: Any) -> Code:
        b = Builder(target, [(type_, lanes)] * count)
        if lanes <= 2 * target.lanes(type_.size) or lanes % 2:
            return b.function(build(*b.parameters, **options))
        half = lanes // 2
        code = compiled(target, type_, half, count, **options)
        halves = [[b.shuffle(x, range(at, at + half)) for x in b.parameters] for at in (0, half)]
        low, high = (b.evaluate(code, arguments, type_, half) for arguments in halves)
        return b.function(b.shuffle(low, range(lanes), high))

    def like(*registers: Reg, **options: Any) -> Code:
        x = registers[0]
        return compiled(x.builder.target, x.type, max(y.lanes for y in registers), len(registers), **options)

    return like


def mantissa_bits(x: Reg) -> int:
    return 23 if x.type is F32 else 52


def bias(x: Reg) -> int:
    return 127 if x.type is F32 else 1023


def smallest_normal(x: Reg) -> float:
    return 2.0 ** (1 - bias(x))


def bits(x: Reg) -> Reg:
    return x.bitcast(I32 if x.type is F32 else I64)


def absolute(x: Reg) -> Reg:
    return x.like(abs(x.constant)) if x.constant is not None else x.builder.intrinsic("fabs", x)


def sqrt(x: Reg) -> Reg:
    return x.builder.intrinsic("sqrt", x)


def with_sign(magnitude: Reg, sign: Reg) -> Reg:
    return magnitude.builder.intrinsic("copysign", magnitude, sign)


def is_finite(x: Reg) -> Reg:
    return absolute(x) < math.inf


def is_infinite(x: Reg) -> Reg:
    return absolute(x).eq(math.inf)


def at_least(x: Reg, low: float) -> Reg:
    """One instruction, and it keeps NaN."""
    return x.builder.maximum(x.like(low), x)


def at_most(x: Reg, high: float) -> Reg:
    return x.builder.minimum(x.like(high), x)


def maximum(x: Reg, y: Reg) -> Reg:
    """NaN if either is, and -0 is below +0."""
    b = x.builder
    if isa.has(b.target, "ieee_minimum"):
        return b.intrinsic("maximum", x, y)
    if x.constant is not None:
        x, y = y, x
    if y.constant is not None and not math.isnan(y.constant):
        is_positive_zero = y.constant == 0 and math.copysign(1, y.constant) > 0
        return b.select(x <= y, y, x) if is_positive_zero else at_least(x, y.constant)
    both = bits(b.maximum(x, y)) & bits(b.maximum(y, x))
    return b.select(b.is_nan(x, y), math.nan, both.bitcast(x.type))


def minimum(x: Reg, y: Reg) -> Reg:
    b = x.builder
    if isa.has(b.target, "ieee_minimum"):
        return b.intrinsic("minimum", x, y)
    if x.constant is not None:
        x, y = y, x
    if y.constant is not None and not math.isnan(y.constant):
        is_negative_zero = y.constant == 0 and math.copysign(1, y.constant) < 0
        return b.select(x >= y, y, x) if is_negative_zero else at_most(x, y.constant)
    # The two orders differ only for zeros and NaN, and then a union of bits is -0 or NaN.
    return (bits(b.minimum(x, y)) | bits(b.minimum(y, x))).bitcast(x.type)


def total_order_key(x: Reg) -> Reg:
    """A signed integer that orders -NaN < -inf < -0 < +0 < +inf < +NaN."""
    word = bits(x)
    return x.builder.select(word < 0, word ^ ((1 << (x.type.bits - 1)) - 1), word)


def sign(x: Reg) -> Reg:
    b = x.builder
    return b.select(b.is_nan(x), x, with_sign(b.select(x.ne(0), x.like(1), 0), x))


def next_after(x: Reg, toward: Reg) -> Reg:
    """It steps the bits, so that it reaches denormals, which arithmetic flushes."""
    b, own, other = x.builder, bits(x), bits(toward)
    largest = (1 << (x.type.bits - 1)) - 1
    shrinks = ((own ^ other) < 0) | ((own & largest) > (other & largest))
    stepped = b.select((own & largest).eq(0), other & ~largest | 1, own + b.select(shrinks, own.like(-1), 1))
    return b.select(b.is_nan(x, toward), math.nan, b.select(x.eq(toward), other, stepped).bitcast(x.type))


def round_half_away(x: Reg) -> Reg:
    almost_half = 0.5 - 2.0 ** -(mantissa_bits(x) + 2)
    return x.builder.intrinsic("trunc", x + with_sign(x.like(almost_half), x))


def _small_remainder(top: Reg, bottom: Reg) -> tuple[Reg, Reg]:
    """Of positive numbers, with their quotient, which must fit the mantissa."""
    b = top.builder
    quotient = b.intrinsic("trunc", top / bottom)
    # Rounding can make the quotient one too large, and never too small.
    rest = fma(-quotient, bottom, top)
    return b.select(bits(rest) < 0, rest + bottom, rest), quotient


@out_of_line
def _long_remainder(top: Reg, bottom: Reg) -> Reg:
    """Long division of the mantissas, by nearly a mantissa's bits at a time."""
    b, type_ = top.builder, top.type
    width, one, field = mantissa_bits(top), bits(top.like(1)), bits(top.like(math.inf))
    rest, divisor = ((bits(x) & (1 << width) - 1 | one).bitcast(type_) for x in (top, bottom))

    def step(state: list[Reg]) -> list[Reg]:
        rest, gap = state
        taken = b.minimum(gap, width - 2 << width)
        return [_small_remainder(rest * (taken + one).bitcast(type_), divisor)[0], gap - taken]

    is_defined = (top < math.inf) & (bottom >= smallest_normal(bottom))
    gap = b.select(is_defined, b.maximum((bits(top) & field) - (bits(bottom) & field), 0), 0)
    rest = b.repeat([rest, gap], lambda state: b.any(state[1] > 0), step)[0] * (bits(bottom) & field).bitcast(type_)
    return b.select(is_defined, b.select(top < bottom, top, rest), math.nan)


def remainder(x: Reg, y: Reg) -> Reg:
    """Exact, with the sign of `x`."""
    b = x.builder
    if not b.target.has_fma:
        return x % y
    top, bottom = absolute(x), absolute(y)
    rest, quotient = _small_remainder(top, bottom)
    is_usual = (quotient < 2.0 ** mantissa_bits(x)) & (bottom < math.inf)
    return with_sign(b.rarely(~is_usual, _long_remainder(top, bottom), b.unify(top, bottom), rest), x)


def fma(x: Reg, y: Operand, z: Operand) -> Reg:
    return x.builder.multiply_add(x, y, z)


def polynomial(x: Reg, coefficients: Sequence[float]) -> Reg:
    """Lowest power first. A long one runs as two chains, of even and odd powers, which halves its latency."""
    if len(coefficients) > 8:
        square = x * x
        rest = fma(_horner(square, coefficients[3::2]), x, _horner(square, coefficients[2::2]))
        return fma(fma(rest, x, coefficients[1]), x, coefficients[0])
    return _horner(x, coefficients)


def _horner(x: Reg, coefficients: Sequence[float]) -> Reg:
    result = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        result = fma(result, x, coefficient)
    return result


def integer_shifter(x: Reg) -> float:
    """Adding this rounds a number to an integer, and leaves that integer in the low bits of the sum."""
    return 1.5 * 2.0 ** mantissa_bits(x)


@functools.cache
def pieces(numerator: int, scale: int, widths: tuple[int, ...]) -> list[float]:
    """Positive floats of these many significant bits, whose sum is nearly `numerator / 2**scale`."""
    found = []
    for width in widths:
        dropped = numerator.bit_length() - width
        found.append(math.ldexp(numerator >> dropped, dropped - scale))
        numerator &= (1 << dropped) - 1
    return found


def from_libm(b: Builder, name: str, operands: Sequence[Reg]) -> Reg:
    """The C library's function, called for each lane."""
    type_, operands = operands[0].type, b.unify(*operands)
    symbol = name + "f" * (type_ is F32)
    lanes = range(operands[0].lanes)
    return b.pack([b.pure_call(symbol, [b.extract(x, lane) for x in operands], type_, 1) for lane in lanes])


@out_of_line
def _lane_by_lane(*operands: Reg, name: str) -> Reg:
    return from_libm(operands[0].builder, name, operands)


def unless(is_rare: Reg, usual: Reg, name: str, *operands: Reg) -> Reg:
    """`usual`, except in rare lanes, which get the C library's function. Other lanes never affect a lane's result."""
    b = usual.builder
    arguments = [b.splat(x, usual.lanes) for x in operands]
    function = name + "f" * (usual.type is F32)
    code = _lane_by_lane(*arguments, name=name) if usual.lanes > 1 else function
    return b.rarely(is_rare, code, arguments, usual)
