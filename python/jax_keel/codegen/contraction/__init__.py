"""The contraction family: dots, and so convolutions, by register tiles.

`problem` sees a dot as a batch of matrix products, `tiling` cuts it up, and `blocks` writes a small kernel that
prepares `operands`, calls the shared functions of `micro`, and finishes the `results` with the `epilogue`.
`winograd` is another such kernel, for the dots that `filters` recognises.
"""

from __future__ import annotations

from jax_keel.codegen.contraction import filters, problem, tiling
from jax_keel.codegen.contraction.blocks import Blocks
from jax_keel.codegen.kernel import Kernel
from jax_keel.codegen.lowering import Lowering
from jax_keel.graph.ir import Op
from jax_keel.target import Target

# A matrix product with fewer multiplications than this does not repay its tables and calls.
_LEAST_PRODUCTS = 4096
# Winograd's algorithm takes longer to compile and rounds differently, so it must save a good part of a long time.
_LEAST_WINOGRAD_CYCLES = 1_000_000
_WINOGRAD_SHARE = 0.8


def accepts(dot: Op, target: Target) -> bool:
    """Whether tiles pay: each element of both operands must be used several times."""
    if not (dot.operands[0].dtype.is_float and dot.result.dtype.is_float):
        return False
    sizes = problem.sizes(dot)
    narrow, wide = sorted((sizes.lhs, sizes.rhs))
    return narrow >= 2 and wide >= 8 and sizes.depth >= 4 and sizes.products >= _LEAST_PRODUCTS * sizes.batch


def schedule(fusion: Op, target: Target) -> Kernel:
    region = fusion.regions[0]
    dot = region.ops[fusion.roots[0]]
    lowering = Lowering(region)
    plain = tiling.choose(problem.pose(dot, lowering, target), target)
    if plain.cycles > _LEAST_WINOGRAD_CYCLES and (filtering := filters.recognise(dot, lowering)):
        from jax_keel.codegen.contraction import winograd

        fewer = winograd.choose(filtering, target)
        if fewer and fewer.score < _WINOGRAD_SHARE * plain.score:
            return winograd.Patches(filtering, fewer, region, dot, target).kernel()
    return Blocks(plain, region, dot, target).kernel()
