"""Variants for a lone scalar on a chain of dependent steps, where a predicted branch is free and depth is what costs.

Their last bit may differ from the vector functions', so they are only for values that are computed in one place.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from jax_keel.codegen.elements import coefficients, exponential, floats, trigonometric
from jax_keel.codegen.elements.floats import absolute, fma
from jax_keel.codegen.llvm.instructions import Reg
from jax_keel.ir import ops
from jax_keel.ir.graph import Op


def _estrin(x: Reg, terms: Sequence[float]) -> Reg:
    """A polynomial of logarithmic depth."""
    sums = [x.like(term) for term in terms]
    while len(sums) > 1:
        sums = [fma(sums[k + 1], x, sums[k]) if k + 1 < len(sums) else sums[k] for k in range(0, len(sums), 2)]
        x = x * x
    return sums[0]


def _sin(x: Reg) -> Reg:
    z = x * x
    # Adding zero makes the cube of -0 positive, so that the sum is -0.
    near = fma(fma(x, z, 0), _estrin(z, coefficients.NEAR_SIN[x.type.bits]), x)
    return floats.unless(absolute(x) > 1.5, near, "sin", x)


def _cos(x: Reg) -> Reg:
    z = x * x
    return floats.unless(absolute(x) > 0.79, fma(z, _estrin(z, trigonometric.COS[x.type.bits]), 1), "cos", x)


def _tanh(x: Reg) -> Reg:
    # The largest term comes last, so that only one sum is rounded at the result's size.
    return exponential.tanh(x, lambda r, terms: fma(_estrin(r, terms[1:]), r, terms[0]))


def _power(x: Reg, y: Reg) -> Reg:
    if y.constant in exponential.SIMPLE_EXPONENTS:
        return exponential.power(x, y)
    return floats.from_libm(x.builder, "pow", [x, y])


VARIANTS: dict[type[Op], Callable[..., Reg]] = {ops.Sine: _sin, ops.Cosine: _cos, ops.Tanh: _tanh, ops.Power: _power}
