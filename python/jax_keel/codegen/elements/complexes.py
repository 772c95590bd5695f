"""Complex maps, on separate registers for the two parts. Infinities and NaN follow C99's annex G where XLA does."""

from __future__ import annotations

import math

from jax_keel.codegen.elements import exponential, floats, trigonometric
from jax_keel.codegen.elements.floats import absolute, fma, is_finite, is_infinite, with_sign
from jax_keel.codegen.elements.representation import Complex
from jax_keel.codegen.llvm.instructions import Operand, Reg


def select(condition: Reg, then: tuple[Operand, Operand], otherwise: Complex) -> Complex:
    b = condition.builder
    return Complex(b.select(condition, then[0], otherwise.real), b.select(condition, then[1], otherwise.imag))


def _real(like: Complex, value: float) -> Complex:
    return Complex(like.real.like(value), like.real.like(0))


def add(z: Complex, w: Complex) -> Complex:
    return Complex(z.real + w.real, z.imag + w.imag)


def subtract(z: Complex, w: Complex) -> Complex:
    return Complex(z.real - w.real, z.imag - w.imag)


def negate(z: Complex) -> Complex:
    return Complex(-z.real, -z.imag)


def multiply(z: Complex, w: Complex) -> Complex:
    """Without FMA, so that the order of the factors does not matter and `z * conj(z)` is real."""
    return Complex(z.real * w.real - z.imag * w.imag, z.real * w.imag + z.imag * w.real)


def divide(z: Complex, w: Complex) -> Complex:
    """Smith's method, which scales by the divisor's larger part."""
    b, (p, q), (r, s) = z.real.builder, z, w
    is_steep = absolute(r) < absolute(s)
    large, small = select(is_steep, (s, r), w)
    first, second = select(is_steep, (q, p), z)
    ratio = small / large
    scale = fma(small, ratio, large)
    imag = b.select(is_steep, fma(first, ratio, -second), fma(-first, ratio, second))
    quotient = Complex(fma(second, ratio, first) / scale, imag / scale)

    def unit(x: Reg) -> Reg:
        return with_sign(b.select(is_infinite(x), x.like(1), 0), x)

    def scaled(factor: float, left: Complex, right: Complex) -> Complex:
        product = multiply(left, Complex(right.real, -right.imag))
        return Complex(product.real * factor, product.imag * factor)

    def recover() -> list[Reg]:
        infinity = with_sign(r.like(math.inf), r)
        vanishes = (is_infinite(r) | is_infinite(s)) & is_finite(p) & is_finite(q)
        result = select(vanishes, scaled(0, z, Complex(unit(r), unit(s))), quotient)
        grows = (is_infinite(p) | is_infinite(q)) & is_finite(r) & is_finite(s)
        result = select(grows, scaled(math.inf, Complex(unit(p), unit(q)), w), result)
        result = select(r.eq(0) & s.eq(0), (infinity * p, infinity * q), result)
        return list(select(is_lost, result, quotient))

    is_lost = b.is_nan(quotient.real) & b.is_nan(quotient.imag)
    return Complex(*b.choose(b.any(is_lost), recover, lambda: quotient))


def is_equal(z: Complex, w: Complex) -> Reg:
    return z.real.eq(w.real) & z.imag.eq(w.imag)


def is_below(z: Complex, w: Complex) -> Reg:
    """By real part, then by imaginary part."""
    return (z.real < w.real) | (z.real.eq(w.real) & (z.imag < w.imag))


def _by_size(z: Complex) -> tuple[Reg, Reg]:
    x, y = absolute(z.real), absolute(z.imag)
    return floats.maximum(x, y), floats.minimum(x, y)


def _ratio(large: Reg, small: Reg) -> Reg:
    return large.builder.select(large.eq(small), 1, small / large)


def modulus(z: Complex) -> Reg:
    large, small = _by_size(z)
    ratio = _ratio(large, small)
    size = large * floats.sqrt(fma(ratio, ratio, 1))
    return size.builder.select(is_infinite(z.real) | is_infinite(z.imag), math.inf, size)


def sign(z: Complex) -> Complex:
    size = modulus(z)
    return select(size.eq(0), (0, 0), Complex(z.real / size, z.imag / size))


def _times_exp(x: Reg, factors: tuple[Reg, Reg]) -> list[Reg]:
    """Each factor times exp(x), which by itself may overflow."""
    b = x.builder
    is_large = x > floats.bias(x) * math.log(2)
    first = exponential.exp(b.select(is_large, x * 0.5, x))
    second = b.select(is_large, first, 1)
    return [first * factor * second for factor in factors]


def exp(z: Complex) -> Complex:
    x, y = z
    real, imag = _times_exp(x, (trigonometric.cos(y), trigonometric.sin(y)))
    return Complex(real, x.builder.select(y.eq(0), y, imag))


def exp2(z: Complex) -> Complex:
    return exp(Complex(z.real * math.log(2), z.imag * math.log(2)))


def expm1(z: Complex) -> Complex:
    """The real part is expm1(x) cos y - 2 sin(y / 2)**2, which does not cancel near zero."""
    x, y = z
    half, whole = trigonometric.sin(y * 0.5), exp(z)
    near = fma(exponential.expm1(x), trigonometric.cos(y), -2 * half * half)
    return Complex(x.builder.select(x > 1, whole.real - 1, near), whole.imag)


def _log_modulus(z: Complex) -> Reg:
    b = z.real.builder
    large, small = _by_size(z)
    ratio = _ratio(large, small)
    # Near the unit circle, the two logarithms of the general form would cancel.
    is_near = (large > 0.5) & (large < 2)
    excess = b.select(is_near, _sum_of_squares(large, small, large.like(-1)), ratio * ratio)
    result = fma(exponential.log1p(excess), 0.5, b.select(is_near, 0, exponential.log(large)))
    return b.select(is_infinite(z.real) | is_infinite(z.imag), math.inf, result)


def _sum_of_squares(x: Reg, y: Reg, addend: Reg) -> Reg:
    """`addend + x**2 + y**2`, with the rounding errors of its terms carried along."""
    total, error = addend, x.like(0)
    for factor in (x, y):
        square = factor * factor
        grown = total + square
        taken = grown - total
        error += (total - (grown - taken)) + (square - taken) + fma(factor, factor, -square)
        total = grown
    return total + error


def log(z: Complex) -> Complex:
    return Complex(_log_modulus(z), trigonometric.atan2(z.imag, z.real))


def log2(z: Complex) -> Complex:
    return Complex(*(part * (1 / math.log(2)) for part in log(z)))


def log1p(z: Complex) -> Complex:
    x, y = z
    far = log(Complex(x + 1, y))
    near = exponential.log1p(_sum_of_squares(y, x, x + x)) * 0.5
    return Complex(x.builder.select((x > -0.5) & (x < 1) & (absolute(y) < 1), near, far.real), far.imag)


def sqrt(z: Complex) -> Complex:
    b, (x, y) = z.real.builder, z
    # Scaling by an even power of two keeps the sum below clear of overflow and underflow.
    is_large = _by_size(z)[0] > 1
    scale = b.select(is_large, x.like(0.125), 8)
    small = Complex(x * scale, y * scale)
    major = floats.sqrt(absolute(small.real) + modulus(small)) * b.select(is_large, x.like(2), 0.25)
    minor = b.select(major.eq(0), 0, absolute(y) / (major + major))
    real, imag = select(x < 0, (minor, major), Complex(major, minor))
    real, imag = select(is_infinite(y), (math.inf, math.inf), Complex(real, imag))
    return Complex(real, with_sign(imag, y))


def rsqrt(z: Complex) -> Complex:
    root = sqrt(z)
    size = modulus(root)
    result = Complex(root.real / size / size, -root.imag / size / size)
    result = select(size.eq(math.inf), (0, with_sign(size.like(0), -z.imag)), result)
    return select(size.eq(0), (math.inf, math.nan), result)


def power(z: Complex, w: Complex) -> Complex:
    size, angle = modulus(z), trigonometric.atan2(z.imag, z.real)
    length = exponential.power(size, w.real) * exponential.exp(-w.imag * angle)
    turn = fma(w.real, angle, size.builder.select(w.imag.eq(0), 0, w.imag * exponential.log(size)))
    result = Complex(length * trigonometric.cos(turn), length * trigonometric.sin(turn))
    result = select(size.eq(math.inf) | size.eq(0), (math.nan, math.nan), result)
    is_real_power = w.imag.eq(0)
    result = select(size.eq(0) & (w.real > 0) & is_real_power, (0, 0), result)
    result = select(z.real.eq(math.inf) & z.imag.eq(0) & is_real_power, (length, 0), result)
    return select(is_equal(w, _real(w, 0)) | is_equal(z, _real(z, 1)), (1, 0), result)


def cbrt(z: Complex) -> Complex:
    length, turn = exponential.cbrt(modulus(z)), trigonometric.atan2(z.imag, z.real) / 3
    return Complex(length * trigonometric.cos(turn), length * trigonometric.sin(turn))


def _hyperbolic(y: Reg, even: Reg, odd: Reg) -> Complex:
    """(even cosh y, odd sinh y)"""
    b, size = y.builder, absolute(y)
    odd = odd * with_sign(y.like(1), y)
    grown = exponential.expm1(size)
    sinh = (grown + grown / (grown + 1)) * 0.5
    near = Complex(even * (sinh + 1 / (grown + 1)), odd * sinh)
    far = [b.select(x.eq(0), x, y) for x, y in zip((even, odd), _times_exp(size, (even * 0.5, odd * 0.5)), strict=True)]
    return select(size > 40, (far[0], far[1]), near)


def sin(z: Complex) -> Complex:
    return _hyperbolic(z.imag, trigonometric.sin(z.real), trigonometric.cos(z.real))


def cos(z: Complex) -> Complex:
    return _hyperbolic(z.imag, trigonometric.cos(z.real), -trigonometric.sin(z.real))


def tanh(z: Complex) -> Complex:
    """(sinh x cosh x + i sin y cos y) / (sinh(x)**2 + cos(y)**2), in which nothing cancels."""
    b, (x, y) = z.real.builder, z
    sine, cosine = trigonometric.sin(y), trigonometric.cos(y)
    cosh, sinh = _hyperbolic(x, x.like(1), x.like(1))
    scale = fma(sinh, sinh, cosine * cosine)
    real = b.select(absolute(x) > 20, with_sign(x.like(1), x), sinh * cosh / scale)
    imag = b.select(y.eq(0), y, b.select(is_infinite(x) & ~is_finite(y), 0, sine * cosine / scale))
    return Complex(b.select(is_finite(x) & ~is_finite(y), math.nan, real), imag)


def tan(z: Complex) -> Complex:
    turned = tanh(Complex(-z.imag, z.real))
    return Complex(turned.imag, -turned.real)


def logistic(z: Complex) -> Complex:
    return divide(_real(z, 1), add(_real(z, 1), exp(negate(z))))


def atan2(y: Complex, x: Complex) -> Complex:
    """-i log((x + i y) / sqrt(x**2 + y**2))"""
    radius = sqrt(add(multiply(x, x), multiply(y, y)))
    turned = log(divide(Complex(x.real - y.imag, x.imag + y.real), radius))
    return Complex(turned.imag, -turned.real)
