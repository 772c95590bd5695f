"""Circular functions, within 4 ULP."""

from __future__ import annotations

import functools
import math

from jax_keel.codegen.elements import coefficients, floats
from jax_keel.codegen.elements.floats import absolute, bits, fma, polynomial
from jax_keel.codegen.llvm.instructions import Reg
from jax_keel.codegen.types import F32, F64, I32

# Half of pi, times 2**255.
_HALF_PI_BITS = 0xC90FDAA22168C234C4C6628B80DC1CD129024E088A67CC74020BBEA63B139B22
# By width and whether there is FMA: the largest argument that is reduced in line, and the widths of the pieces of
# pi / 2. Without FMA, a piece leaves room for its product to be exact.
_REDUCTIONS = {
    (32, True): (2.0**22, (24, 24, 24)),
    (64, True): (2.0**45, (53, 53, 53)),
    (32, False): (2.0**11, (13, 13, 13, 13, 24)),
    (64, False): (2.0**20, (33, 33, 33, 53)),
}
SIN, COS = coefficients.SIN32 | coefficients.SIN64, coefficients.COS32 | coefficients.COS64


def _reduced(x: Reg) -> tuple[Reg, Reg, Reg]:
    """For `x = n pi / 2 + r`: r, an integer with the low bits of n, and whether `x` is too large."""
    limit, widths = _REDUCTIONS[x.type.bits, x.builder.target.has_fma]
    shifter = floats.integer_shifter(x)
    shifted = fma(x, 2 / math.pi, shifter)
    n, r = shifted - shifter, x
    for piece in floats.pieces(_HALF_PI_BITS, 255, widths):
        r = fma(n, -piece, r)
    return r, bits(shifted), absolute(x) > limit


def near_zero(z: Reg) -> tuple[Reg, Reg]:
    """sin(r) / r and cos(r), for z = r**2 up to that of pi / 4."""
    return polynomial(z, (1, *SIN[z.type.bits])), polynomial(z, (1, *COS[z.type.bits]))


def _is_odd(n: Reg) -> Reg:
    return n << (n.type.bits - 1) < 0


def _negate_if_second_bit(x: Reg, n: Reg) -> Reg:
    width = x.type.bits
    return (bits(x) ^ (n << (width - 2) & 1 << (width - 1))).bitcast(x.type)


def _of_reduced(name: str, r: Reg, n: Reg) -> Reg:
    b, is_odd = r.builder, _is_odd(n)
    ratio, cosine = near_zero(r * r)
    sine = r * ratio
    if name == "sin":
        return _negate_if_second_bit(b.blend(is_odd, cosine, sine), n)
    if name == "cos":
        return _negate_if_second_bit(b.blend(is_odd, sine, cosine), n + 1)
    return b.blend(is_odd, -cosine, sine) / b.blend(is_odd, sine, cosine)


@floats.out_of_line
def _of_large(x: Reg, name: str) -> Reg:
    """Of F32s, which are reduced in F64."""
    r, n, is_huge = _reduced(x.to(F64))
    return floats.unless(is_huge, _of_reduced(name, r.to(F32), n.to(I32)), name, x)


def _circular(name: str, x: Reg) -> Reg:
    r, n, is_large = _reduced(x)
    usual = _of_reduced(name, r, n)
    if name == "tan" and x.type is F32 and x.builder.target.has_fma:
        # Beyond this r may be well past pi / 4, where the quotient magnifies its error.
        is_large = absolute(x) > 2.0**16
    if x.type is F64:
        return floats.unless(is_large, usual, name, x)
    return x.builder.rarely(is_large, _of_large(x, name=name), [x], usual)


sin, cos, tan = (functools.partial(_circular, name) for name in ("sin", "cos", "tan"))


def atan2(y: Reg, x: Reg) -> Reg:
    b = x.builder
    rise, run = absolute(y), absolute(x)
    is_steep = rise > run
    ratio = b.minimum(run, rise) / b.maximum(rise, run)
    # The plain arctangent has no two zeros or two infinities, and no left half plane.
    is_plain = x.constant is not None and 0 < x.constant < math.inf
    if not is_plain:
        ratio = b.select(rise.eq(run), b.select(run.eq(0), 0, x.like(1)), ratio)
    z = ratio * ratio
    angle = fma(ratio * z, polynomial(z, coefficients.ATAN[x.type.bits]), ratio)
    angle = b.select(is_steep, math.pi / 2 - angle, angle)
    return floats.with_sign(angle if is_plain else b.select(bits(x) < 0, math.pi - angle, angle), y)
