"""The contraction family: dots, and so convolutions, by register tiles.

`problem` sees a dot as a batch of matrix products, `tiling` cuts it up, and `blocks` writes a small kernel that
prepares `operands`, calls the shared functions of `micro`, and finishes the `results` with the `epilogue`.
`winograd` is another such kernel, for the dots that `filters` recognises.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from jax_keel.codegen.lowering import Lowering
from jax_keel.ir.dtypes import I32, U32
from jax_keel.ir.graph import Op
from jax_keel.ir.kernel import Kernel
from jax_keel.machine.target import Target

# Fewer multiplications than this, in all and in each matrix product of a batch, do not repay the tables and calls.
_LEAST_PRODUCTS, _LEAST_PRODUCTS_EACH = 4096, 1024
# Winograd's algorithm takes longer to compile and rounds differently, so it must save a good part of a long time.
_LEAST_WINOGRAD_CYCLES = 1_000_000
_WINOGRAD_SHARE = 0.8


class Sizes(NamedTuple):
    """What a dot's shapes alone say."""

    batch: int
    lhs: int
    rhs: int
    depth: int

    @property
    def products(self) -> int:
        return self.batch * self.lhs * self.rhs * self.depth


def sizes(dot: Op) -> Sizes:
    lhs, rhs = dot.operands
    batch = math.prod(lhs.shape[axis] for axis in dot.lhs.batch)
    depth = math.prod(lhs.shape[axis] for axis in dot.lhs.contracting)
    return Sizes(batch, lhs.size // (batch * depth), rhs.size // (batch * depth), depth)


def accepts(dot: Op, target: Target) -> bool:
    """Whether tiles pay: each element of both operands must be used several times, by vectors that are mostly full."""
    operand, result = dot.operands[0].dtype, dot.result.dtype
    if not (operand.is_float and result.is_float) and not (operand.is_integer and result in (I32, U32)):
        return False
    size = dot.sizes
    narrow, wide = sorted((size.lhs, size.rhs))
    if narrow < 2 or wide < 6 or narrow * size.depth < 32 or size.depth < 3:
        return False
    if size.products < max(_LEAST_PRODUCTS, size.batch * _LEAST_PRODUCTS_EACH):
        return False
    innermost = [max(axis for axis, extent in enumerate(x.shape) if extent > 1) for x in dot.operands]
    if innermost[0] in dot.lhs.batch and innermost[1] in dot.rhs.batch:
        # A loop nest runs its vectors along the batch, where tiles would gather every element.
        return wide > 64 and narrow > 32
    # Likewise along the depth, which fills vectors that a few columns do not.
    is_along = innermost[0] in dot.lhs.contracting and innermost[1] in dot.rhs.contracting
    return not (is_along and narrow <= 4 and size.depth >= 4 * target.lanes(result.size))


def schedule(fusion: Op, target: Target) -> Kernel:
    # A program whose dots are all declined does not wait for these.
    from jax_keel.codegen.families.contraction import blocks, filters, problem, tiling

    region = fusion.regions[0]
    dot = region.ops[fusion.roots[0]]
    lowering = Lowering(region)
    plain = tiling.choose(problem.pose(dot, lowering, target), target)
    if plain.cycles > _LEAST_WINOGRAD_CYCLES and (filtering := filters.recognise(dot, lowering)):
        from jax_keel.codegen.families.contraction import winograd

        fewer = winograd.choose(filtering, target)
        if fewer and fewer.score < _WINOGRAD_SHARE * plain.score:
            return winograd.Patches(filtering, fewer, region, dot, target).kernel()
    return blocks.Blocks(plain, region, dot, target).kernel()
