"""The logarithm of the gamma function and its derivative, which most probability densities need.

For positive arguments both keep their relative accuracy at their roots. Other arguments are out of line.
"""

from __future__ import annotations

import math

from jax_keel.codegen.elements import coefficients, floats, trigonometric
from jax_keel.codegen.elements.exponential import log, positive_log
from jax_keel.codegen.elements.floats import fma, polynomial
from jax_keel.codegen.llvm.instructions import Reg
from jax_keel.codegen.types import F32, F64

# The positive root of digamma, less 1, times 2**112.
_ROOT_BITS = 0x762D86356BE3F6E1A9C8865E0A4F


def _stirling(x: Reg, logarithm: Reg) -> Reg:
    """lgamma from 5.25 on."""
    inverse = 1 / x
    terms = polynomial(inverse * inverse, coefficients.STIRLING[x.type.bits])
    return fma(x - 0.5, logarithm - 1, fma(inverse, terms, math.log(math.tau) / 2 - 0.5))


def _positive_lgamma(x: Reg) -> Reg:
    """Stirling's series for large arguments. A small one is brought near 2 by gamma(x + 1) = x gamma(x)."""
    b, width = x.builder, x.type.bits
    is_large = x >= 5.25
    n = b.intrinsic("floor", x + 0.75)
    t = x - n
    factors = b.select(n < 1, fma(x, x, x), b.select(n < 2, x, 1))
    for k in (1, 2, 3):
        factors *= b.select(n > k + 1, x - k, 1)
    # For infinity this is large and finite, which does as well.
    logarithm = positive_log(b.select(is_large, x, factors))
    small = fma(t, polynomial(t + 0.25, coefficients.LGAMMA[width]), b.select(n < 2, -logarithm, logarithm))
    return b.select(is_large, _stirling(x, logarithm), small)


@floats.out_of_line
def _reflected_lgamma(x: Reg) -> Reg:
    """lgamma(x) = -log|sin(pi x) / pi| - lgamma(1 - x), in F64 since the terms cancel near each root."""
    b, type_, x = x.builder, x.type, x.to(F64)
    fraction = floats.absolute(x - b.intrinsic("rint", x))
    half_angle = fraction * (math.pi / 2)
    ratio, cosine = trigonometric.near_zero(half_angle * half_angle)
    sine = fraction * ratio * cosine
    if type_ is F32:
        # There are bits to spare for a shorter way: gamma(1 - x) = gamma(6 - x) / ((1 - x) (2 - x) ... (5 - x)).
        square = (3 - x) * (3 - x)
        result = positive_log((square - 1) * (square - 4) * (3 - x) / sine) - _stirling(6 - x, positive_log(6 - x))
    else:
        mirror = _positive_lgamma(1 - x)
        result = -positive_log(sine) - mirror
        # Nothing wider is at hand where they do. The C library answers at once for the other lanes' 1.
        cancels = (floats.absolute(result) < mirror * 0.5) & (x < 0) & (fraction > 0)
        result = floats.unless(cancels, result, "lgamma", b.select(cancels, x, 1))
    return b.select(fraction > 0, result, math.inf).to(type_)


def lgamma(x: Reg) -> Reg:
    b = x.builder
    return b.rarely(x <= 0, _reflected_lgamma(x), [x], _positive_lgamma(x))


def _positive_digamma(x: Reg) -> Reg:
    """A small argument is brought between 1 and 2 by digamma(x + 1) = digamma(x) + 1 / x."""
    b, width = x.builder, x.type.bits
    is_large = x >= 5
    t = x - b.intrinsic("floor", x)
    # The reciprocals are summed as one fraction. A large argument needs only 1 / x.
    top, bottom = b.select(x < 1, x.like(-1), 0), b.select(x < 1, x, 1)
    for k in (1, 2, 3):
        top = b.select(x >= k + 1, fma(top, x - k, bottom), top)
        bottom = b.select(x >= k + 1, bottom * (x - k), bottom)
    quotient = b.select(is_large, 1, top) / b.select(is_large, x, bottom)
    high, low = floats.pieces(_ROOT_BITS, 112, (24, 24) if x.type is F32 else (53, 53))
    small = fma(t - high - low, polynomial(t - 0.5, coefficients.DIGAMMA[width]), quotient)
    series = fma(quotient, polynomial(quotient * quotient, coefficients.DIGAMMA_TAIL[width]), 0.5)
    return b.select(is_large, fma(-quotient, series, log(x)), small)


@floats.out_of_line
def _reflected_digamma(x: Reg) -> Reg:
    """digamma(x) = digamma(1 - x) - pi / tan(pi x), in F64 since the terms cancel near each root."""
    b, type_, x = x.builder, x.type, x.to(F64)
    fraction = x - b.intrinsic("rint", x)
    result = _positive_digamma(1 - x) - math.pi / trigonometric.tan(math.pi * fraction)
    return b.select(fraction.eq(0), math.nan, result).to(type_)


def digamma(x: Reg) -> Reg:
    b = x.builder
    return b.rarely(x < 0, _reflected_digamma(x), [x], _positive_digamma(x))
