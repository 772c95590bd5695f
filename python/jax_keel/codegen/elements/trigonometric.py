"""Circular functions, within 4 ULP."""

from __future__ import annotations

import math

from jax_keel.codegen.elements import coefficients, floats
from jax_keel.codegen.elements.floats import absolute, bits, fma, polynomial
from jax_keel.codegen.llvm.instructions import Reg

# Half of pi, times 2**255.
_HALF_PI_BITS = 0xC90FDAA22168C234C4C6628B80DC1CD129024E088A67CC74020BBEA63B139B22
# By width and whether there is FMA: the largest argument that is reduced in line, and the widths of the pieces of
# pi / 2. Without FMA, a piece leaves room for its product to be exact.
_REDUCTIONS = {
    (32, True): (2.0**16, (24, 24, 24)),
    (64, True): (2.0**36, (53, 53, 53)),
    (32, False): (2.0**11, (13, 13, 13, 13, 24)),
    (64, False): (2.0**20, (33, 33, 33, 53)),
}


def _reduced(x: Reg) -> tuple[Reg, Reg, Reg, Reg]:
    """For `x = n pi / 2 + r`: sin r, cos r, an integer with the low bits of n, and whether `x` is too large."""
    limit, widths = _REDUCTIONS[x.type.bits, x.builder.target.has_fma]
    shifter = floats.integer_shifter(x)
    shifted = fma(x, 2 / math.pi, shifter)
    n, r = shifted - shifter, x
    for piece in floats.pieces(_HALF_PI_BITS, 255, widths):
        r = fma(n, -piece, r)
    z = r * r
    sine = r * polynomial(z, (1, *coefficients.SIN[x.type.bits]))
    return sine, polynomial(z, (1, *coefficients.COS[x.type.bits])), bits(shifted), absolute(x) > limit


def _is_odd(n: Reg) -> Reg:
    return n << (n.type.bits - 1) < 0


def _negate_if_second_bit(x: Reg, n: Reg) -> Reg:
    width = x.type.bits
    return (bits(x) ^ (n << (width - 2) & 1 << (width - 1))).bitcast(x.type)


def sin(x: Reg) -> Reg:
    sine, cosine, n, is_huge = _reduced(x)
    return floats.unless(is_huge, _negate_if_second_bit(x.builder.blend(_is_odd(n), cosine, sine), n), "sin", x)


def cos(x: Reg) -> Reg:
    sine, cosine, n, is_huge = _reduced(x)
    return floats.unless(is_huge, _negate_if_second_bit(x.builder.blend(_is_odd(n), sine, cosine), n + 1), "cos", x)


def tan(x: Reg) -> Reg:
    b = x.builder
    sine, cosine, n, is_huge = _reduced(x)
    is_odd = _is_odd(n)
    return floats.unless(is_huge, b.blend(is_odd, -cosine, sine) / b.blend(is_odd, sine, cosine), "tan", x)


def atan2(y: Reg, x: Reg) -> Reg:
    b = x.builder
    rise, run = absolute(y), absolute(x)
    is_steep = rise > run
    ratio = b.select(is_steep, run, rise) / b.select(is_steep, rise, run)
    # Two zeros, or two infinities.
    ratio = b.select(rise.eq(run), b.select(run.eq(0), 0, x.like(1)), ratio)
    z = ratio * ratio
    angle = fma(ratio * z, polynomial(z, coefficients.ATAN[x.type.bits]), ratio)
    angle = b.select(is_steep, math.pi / 2 - angle, angle)
    return floats.with_sign(b.select(bits(x) < 0, math.pi - angle, angle), y)
