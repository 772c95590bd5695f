"""The contraction family: dots, and so convolutions, by register tiles.

`problem` sees a dot as a batch of matrix products, `tiling` cuts it up, and `blocks` writes a small kernel that
prepares `operands`, calls the shared functions of `micro`, and finishes the `results` with the `epilogue`.
`winograd` is another such kernel, for the dots that `filters` recognises.
`streams` takes a few rows times a large matrix.
"""

from __future__ import annotations

from jax_keel.codegen.families.contraction import blocks, filters, problem, streams, tiling, winograd
from jax_keel.codegen.lowering import Lowering
from jax_keel.ir import ops
from jax_keel.ir.kernel import Kernel
from jax_keel.machine.target import Target

# Winograd's algorithm takes longer to compile and rounds differently, so it must save a good part of a long time.
_LEAST_WINOGRAD_CYCLES = 1_000_000
_WINOGRAD_SHARE = 0.8


def schedule(fusion: ops.Fusion, target: Target, *, threads: int = 1) -> Kernel:
    region = fusion.regions[0]
    dot = fusion.lead
    assert isinstance(dot, ops.Contraction)
    if dot.stream and dot.stream.is_along:
        return streams.Along(region, dot, target).kernel()
    if dot.stream:
        return streams.Across(region, dot, target, threads).kernel()
    lowering = Lowering(region)
    plain = tiling.choose(problem.pose(dot, lowering, target), target)
    if plain.cycles > _LEAST_WINOGRAD_CYCLES and (filtering := filters.recognise(dot, lowering, target)):
        fewer = winograd.choose(filtering, target)
        if fewer and fewer.score < _WINOGRAD_SHARE * plain.score:
            return winograd.Patches(filtering, fewer, region, dot, target).kernel()
    return blocks.Blocks(tiling.cut_finer(plain, target, threads), region, dot, target, threads).kernel()
