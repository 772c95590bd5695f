"""The steps of a fold that holds its running value as its accumulator says."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from jax_keel.codegen import elements
from jax_keel.codegen.builder import Builder
from jax_keel.codegen.elements import Element
from jax_keel.codegen.elements.floats import absolute
from jax_keel.codegen.llvm.instructions import Reg
from jax_keel.codegen.types import F64
from jax_keel.ir import ops
from jax_keel.ir.dtypes import DType


def advance(
    b: Builder, op: ops.Cumulative, held: ops.Accumulator, running: Sequence[Element], term: Element
) -> list[Element]:
    """One step of a cumulative op. A region need not commute, so it gets its operands in the order of the array."""
    if held.is_compensated:
        return add_compensated(held.dtype, running, [term])
    if op.combiner:
        return [elements.combine(b, op.combiner, held.dtype, running[0], term)]
    return elements.apply_region(b, op.regions[0], [term, *running] if op.reverse else [*running, term])


def _difference(x: Reg, y: Reg) -> Reg:
    """Exactly x - y, but on the multipliers, which AMD's CPUs have beside their adders and a sum leaves idle."""
    b = x.builder
    if not b.target.has_fma or max(x.lanes, y.lanes) == 1:
        return x - y
    # LLVM would make a subtraction of a factor that it knows.
    return b.multiply_add(y, b.load(F64, b.table(np.array([-1.0])), fixed=True), x)


def _rounded_away(x: Reg, y: Reg, total: Reg) -> Reg:
    """Knuth's two-sum: exactly x + y - total, or NaN if anything overflows."""
    share = _difference(total, x)
    return _difference(x, total - share) + _difference(y, share)


def add_compensated(dtype: DType, held: Sequence[Element], term: Sequence[Element]) -> list[Element]:
    """`held` is a sum and its error. So is `term`, or else it is one number."""
    totals, errors = [], []
    for x, error, y, *more in zip(*map(elements.parts, (*held, *term)), strict=True):
        totals.append(x + y)
        errors.append(error + sum(more, _rounded_away(x, y, totals[-1])))
    return [elements.assemble(dtype, totals), elements.assemble(dtype, errors)]


def settle(dtype: DType, held: Sequence[Element]) -> Element:
    """A sum with its error put back. An error of NaN or 0 is left out, which keeps infinities and -0."""
    pairs = zip(*map(elements.parts, held), strict=True)
    return elements.assemble(dtype, [x.builder.select(absolute(error) > 0, x + error, x) for x, error in pairs])
