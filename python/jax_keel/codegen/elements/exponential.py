"""Exponentials, logarithms and what is built on them, within 4 ULP. Subnormal numbers count as zero."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from jax_keel.codegen.elements import coefficients, floats
from jax_keel.codegen.elements.floats import absolute, at_least, at_most, bias, bits, fma, mantissa_bits, polynomial
from jax_keel.codegen.llvm.instructions import Reg
from jax_keel.codegen.types import F32, F64, U64

_LN2 = math.log(2)
# The logarithm of 2, times 2**128.
_LN2_BITS = 0xB17217F7D1CF79ABC9E3B39803F2F6AF


def _ln2_pieces(x: Reg) -> list[float]:
    """The first has room to be multiplied by an exponent exactly."""
    return floats.pieces(_LN2_BITS, 128, (15, 24) if x.type is F32 else (41, 53))


def _split(x: Reg, *, may_overflow: bool = True, scale: float = 1, roughly: bool = False) -> tuple[Reg, Reg]:
    """(2**n, r) such that `scale * x = n log 2 + scale * r`. The caller has bounded `x` below, so that n >= -bias.

    n stops at the largest exponent, and beyond that r grows. So the polynomials reach to log 2, and overflow by
    themselves.
    """
    shifter = floats.integer_shifter(x) + bias(x)
    shifted = fma(x, scale / _LN2, shifter)
    if may_overflow:
        shifted = at_most(shifted, shifter + bias(x))
    n = shifted - shifter
    for piece in [_LN2] if roughly and x.builder.target.has_fma else _ln2_pieces(x):
        x = fma(n, -piece / scale, x)
    return (bits(shifted) << mantissa_bits(x)).bitcast(x.type), x


def exp(x: Reg) -> Reg:
    power, r = _split(at_least(x, -bias(x) * _LN2))
    return polynomial(r, (1, 1, *coefficients.EXP[x.type.bits])) * power


def exp2(x: Reg) -> Reg:
    """Exact for whole numbers."""
    bounded, shifter = at_least(x, -bias(x)), floats.integer_shifter(x) + bias(x)
    shifted = at_most(bounded + shifter, shifter + bias(x))
    fraction = polynomial((bounded - (shifted - shifter)) * _LN2, (1, 1, *coefficients.EXP[x.type.bits]))
    return x.builder.select(x >= bias(x) + 1, math.inf, fraction * (bits(shifted) << mantissa_bits(x)).bitcast(x.type))


def _less_one(power: Reg, fraction: Reg) -> Reg:
    """`power * (1 + fraction) - 1`, in a form that keeps the sign of a zero."""
    return fma(power, fraction, -(1 - power))


def expm1(x: Reg) -> Reg:
    power, r = _split(at_least(x, -64))
    return _less_one(power, r * polynomial(r, (1, *coefficients.EXPM1[x.type.bits])))


def tanh(x: Reg, evaluate: Callable[[Reg, Sequence[float]], Reg] = polynomial) -> Reg:
    """expm1(2x) / (expm1(2x) + 2)"""
    limit = 10 if x.type is F32 else 20
    power, r = _split(at_most(at_least(x, -limit), limit), may_overflow=False, scale=2, roughly=True)
    doubled = [c * 2 ** (k + 1) for k, c in enumerate((1, *coefficients.TANH[x.type.bits]))]
    grown = _less_one(power, r * evaluate(r, doubled))
    return grown / (grown + 2)


def logistic(x: Reg) -> Reg:
    return 1 / (1 + exp(-x))


def erf(x: Reg) -> Reg:
    """1 - exp(-u), where u = -log(erfc |x|) is close to a polynomial."""
    size = at_most(absolute(x), 4 if x.type is F32 else 6)
    u = fma(size, polynomial(size, (coefficients.ERF32 | coefficients.ERF64)[x.type.bits]), size)
    power, r = _split(-u, may_overflow=False, roughly=True)
    fraction = fma(r * r, polynomial(r, coefficients.TANH[x.type.bits]), r)
    return floats.with_sign(_less_one(power, fraction), x)


def _exponent(x: Reg) -> tuple[Reg, Reg]:
    """For the n that puts `x / 2**n` between sqrt(1/2) and sqrt(2): -n as a float, and n in the exponent's place."""
    width = mantissa_bits(x)
    offset = bits(x) - bits(x.like(math.sqrt(0.5)))
    field = offset & -(1 << width)
    if x.type is F32:
        return 0 - (offset >> width).to(F32), field
    # Before AVX-512, x86 can neither convert a vector of I64 nor shift it arithmetically.
    shifter = 2.0**52
    biased = ((offset + (1023 << 52)).bitcast(U64) >> 52 | bits(x.like(shifter))).bitcast(F64)
    return shifter + 1023 - biased, field


def _log_near_one(f: Reg, tail: tuple[float, ...]) -> Reg:
    """log(1 + f) = 2 atanh(s), where s = f / (2 + f) and so 2 s = f - s f."""
    s = f / (f + 2)
    z = s * s
    return fma(-s, fma(-z, polynomial(z, tail), f), f)


def _assemble_log(minus_n: Reg, f: Reg) -> Reg:
    """The logarithm of `2**n (1 + f)`."""
    return fma(minus_n, -_LN2, _log_near_one(f, coefficients.LOG[f.type.bits]))


def _with_special_logs(x: Reg, result: Reg) -> Reg:
    b = x.builder
    result = b.select(x < floats.smallest_normal(x), -math.inf, b.select(x < math.inf, result, x))
    return b.select(x < 0, math.nan, result)


def positive_log(x: Reg) -> Reg:
    """Of a number that is normal, positive and finite."""
    minus_n, field = _exponent(x)
    return _assemble_log(minus_n, (bits(x) - field).bitcast(x.type) - 1)


def log(x: Reg) -> Reg:
    return _with_special_logs(x, positive_log(x))


def log2(x: Reg) -> Reg:
    """Exact for powers of two."""
    minus_n, field = _exponent(x)
    near_one = _log_near_one((bits(x) - field).bitcast(x.type) - 1, coefficients.LOG[x.type.bits])
    return _with_special_logs(x, fma(near_one, 1 / _LN2, -minus_n))


def log1p(x: Reg) -> Reg:
    total = x + 1
    minus_n, field = _exponent(total)
    # 4 / 2**n, since 1 / 2**n may be subnormal.
    scale = (bits(x.like(4)) - field).bitcast(x.type)
    return _with_special_logs(total, _assemble_log(minus_n, fma(x, scale, -(4 - scale)) * 0.25))


def _one_less_square(x: Reg) -> Reg:
    return fma(-x, x, 1) if x.builder.target.has_fma else (1 - x) * (1 + x)


@floats.out_of_line
def _erf_inv_tail(x: Reg) -> Reg:
    rest = _one_less_square(x)
    root = floats.sqrt(-log(rest))
    terms = (coefficients.ERF_INV_TAIL32 | coefficients.ERF_INV_TAIL64)[x.type.bits]
    return x * root * x.builder.select(rest.eq(0), 1, polynomial(1 / root - 0.3125, terms))


def erf_inv(x: Reg) -> Reg:
    """The tails, where 3 in 1,000 uniform numbers fall, and the special values are out of line."""
    b, rest = x.builder, _one_less_square(x)
    minus_n, field = _exponent(rest)
    w = fma(minus_n, _LN2, -_log_near_one((bits(rest) - field).bitcast(x.type) - 1, coefficients.LOG[x.type.bits]))
    central = x * polynomial(w, coefficients.ERF_INV[x.type.bits])
    return b.rarely(rest < math.exp(-5), _erf_inv_tail(x), [x], central)


def cbrt(x: Reg) -> Reg:
    """One Newton step from an estimate, which makes the roots of perfect cubes exact."""
    size = absolute(x)
    y = exp(log(size) * (1 / 3))
    root = y - fma(y, y, -(size / y)) / (3 * y)
    return floats.with_sign(x.builder.select((y > 0) & (y < math.inf), root, y), x)


def _positive_power(x: Reg, y: Reg) -> Reg:
    """Of F32s, in F64, so that it is almost always correctly rounded. `x` is not negative."""
    b, wide = x.builder, x.to(F64)
    minus_n, field = _exponent(wide)
    logarithm = fma(minus_n, -_LN2, _log_near_one((bits(wide) - field).bitcast(F64) - 1, coefficients.POWER_LOG[64]))
    logarithm = b.select(wide.eq(0), -math.inf, b.select(wide < math.inf, logarithm, wide))
    power, r = _split(at_most(at_least(logarithm * y.to(F64), -128), 128), may_overflow=False, roughly=True)
    return (polynomial(r, (1, 1, *coefficients.POWER_EXP[64])) * power).to(F32)


def _sum_and_error(large: Reg, small: Reg) -> tuple[Reg, Reg]:
    total = large + small
    return total, (large - total) + small


def _fine_log(x: Reg) -> tuple[Reg, Reg]:
    """Of a positive F64, as the sum of two, good to about 64 bits. It needs FMA."""
    minus_n, field = _exponent(x)
    f = (bits(x) - field).bitcast(F64) - 1
    divisor, divisor_error = _sum_and_error(x.like(2), f)
    inverse = 1 / divisor
    s = f * inverse
    s_error = fma(-s, divisor_error, fma(-s, divisor, f)) * inverse
    z = s * s
    cube = z * s
    cube_error = fma(fma(s, s, -z), s, fma(z, s, -cube))
    third = cube * (2 / 3)
    third_error = fma(cube_error, 2 / 3, fma(cube, 2.0**-53 / 3, fma(cube, 2 / 3, -third)))
    high, low = _ln2_pieces(x)
    total, first_error = _sum_and_error(minus_n * -high, s + s)
    total, second_error = _sum_and_error(total, third)
    # The slope of 2 atanh is 2 / (1 - z).
    small = fma(s_error, polynomial(z, (2, 2, 2)), fma(minus_n, -low, third_error)) + (first_error + second_error)
    return _sum_and_error(total, fma(cube * z, polynomial(z, coefficients.FINE_LOG[64]), small))


def _positive_double_power(x: Reg, y: Reg) -> Reg:
    """Under one ULP, so that a power that an F64 can hold is exact."""
    b, (logarithm, log_error) = x.builder, _fine_log(x)
    logarithm = b.select(x < floats.smallest_normal(x), -math.inf, b.select(x < math.inf, logarithm, x))
    product = logarithm * y
    error = b.select(absolute(product) < 1024, fma(log_error, y, fma(logarithm, y, -product)), 0)
    product = at_least(product, -1023 * _LN2)
    shifter = floats.integer_shifter(x) + 1023
    shifted = at_most(fma(product, 1 / _LN2, shifter), shifter + 1023)
    n, (high, low) = shifted - shifter, _ln2_pieces(x)
    r, r_error = _sum_and_error(fma(n, -high, at_most(product, 1024)), fma(n, -low, error))
    return (1 + (r + fma(r * r, polynomial(r, coefficients.EXP[64]), r_error))) * (bits(shifted) << 52).bitcast(F64)


SIMPLE_EXPONENTS: dict[float | None, Callable[[Reg], Reg]] = {
    0: lambda x: x.like(1),
    1: lambda x: x,
    2: lambda x: x * x,
    -1: lambda x: 1 / x,
    0.5: lambda x: x.builder.select(x.eq(-math.inf), math.inf, absolute(floats.sqrt(x))),
}


def power(x: Reg, y: Reg) -> Reg:
    """With the special cases of C's pow."""
    b = x.builder
    if y.constant in SIMPLE_EXPONENTS:
        return SIMPLE_EXPONENTS[y.constant](x)
    if x.type is F64 and not b.target.has_fma:
        return floats.from_libm(b, "pow", [x, y])
    size = absolute(x)
    result = _positive_power(size, y) if x.type is F32 else _positive_double_power(size, y)
    result = b.select(y.eq(0) | (size.eq(1) & ~b.is_nan(y)) | x.eq(1), 1, result)
    if x.constant is not None and x.constant > 0:
        return result
    is_whole = b.intrinsic("trunc", y).eq(y)
    is_odd = is_whole & b.intrinsic("trunc", y * 0.5).ne(y * 0.5)
    result = b.select(is_odd, floats.with_sign(result, x), result)
    return b.select((x < 0) & (x > -math.inf) & ~is_whole, math.nan, result)
