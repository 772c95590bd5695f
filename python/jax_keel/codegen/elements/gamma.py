"""The logarithm of the gamma function and its derivative, which most probability densities need.

For positive arguments both keep their relative accuracy at their roots. Other arguments are out of line.
"""

from __future__ import annotations

import functools
import math

from jax_keel.codegen.builder import Builder
from jax_keel.codegen.elements import coefficients, floats, trigonometric
from jax_keel.codegen.elements.exponential import log
from jax_keel.codegen.elements.floats import fma, polynomial
from jax_keel.codegen.llvm.instructions import Reg
from jax_keel.codegen.types import F32, F64, Type
from jax_keel.ir.kernel import Code
from jax_keel.machine.target import Target

# The positive root of digamma, less 1, times 2**112.
_ROOT_BITS = 0x762D86356BE3F6E1A9C8865E0A4F


def lgamma(x: Reg) -> Reg:
    """Stirling's series for large arguments. A small one is brought near 2 by gamma(x + 1) = x gamma(x)."""
    b, width = x.builder, x.type.bits
    is_large = x >= 5.25
    n = b.intrinsic("floor", x + 0.75)
    t = x - n
    factors = b.select(n < 1, fma(x, x, x), b.select(n < 2, x, 1))
    for k in (1, 2, 3):
        factors *= b.select(n > k + 1, x - k, 1)
    logarithm = log(b.select(is_large, x, factors))
    small = fma(t, polynomial(t + 0.25, coefficients.LGAMMA[width]), b.select(n < 2, -logarithm, logarithm))
    inverse = 1 / x
    series = fma(inverse, polynomial(inverse * inverse, coefficients.STIRLING[width]), math.log(math.tau) / 2 - 0.5)
    return floats.unless(x <= 0, b.select(is_large, fma(x - 0.5, logarithm - 1, series), small), "lgamma", x)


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


@functools.cache
def _reflected_digamma(target: Target, type_: Type, lanes: int) -> Code:
    """digamma(x) = digamma(1 - x) - pi / tan(pi x), in F64 since the terms cancel near each root."""
    b = Builder(target, [(type_, lanes)])
    x = b.parameters[0].to(F64)
    fraction = x - b.intrinsic("rint", x)
    result = _positive_digamma(1 - x) - math.pi / trigonometric.tan(math.pi * fraction)
    return b.function(b.select(fraction.eq(0), math.nan, result).to(type_))


def digamma(x: Reg) -> Reg:
    b = x.builder
    return b.rarely(x < 0, _reflected_digamma(b.target, x.type, x.lanes), [x], _positive_digamma(x))
