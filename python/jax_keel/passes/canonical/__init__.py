"""One form for each idea: rewrites what the reader gives into ops that have kernels.

An op that no rule knows stays, for `partition`.
"""

from jax_keel.ir.graph import Graph
from jax_keel.ir.rewrite import rewrite
from jax_keel.passes.canonical import (
    batched_loops,
    bitcasts,
    convolutions,
    custom_calls,
    empty,
    fourier,
    general_regions,
    linear_algebra,
    pooling,
    random_bits,
    reductions,
    sorts,
    sparse,
    synonyms,
    trees,
)

RULES = (
    empty.RULES
    + synonyms.RULES
    + bitcasts.RULES
    + batched_loops.RULES
    + general_regions.BRANCH_RULES
    + trees.RULES
    + general_regions.LOOP_RULES
    + reductions.RULES
    + convolutions.RULES
    + pooling.RULES
    + sorts.RULES
    + fourier.RULES
    + linear_algebra.RULES
    + random_bits.RULES
    + sparse.RULES
    + custom_calls.RULES
    # Last, so that the rules above see a custom call's arrays in their logical order.
    + custom_calls.LAYOUT_RULES
)


def unify(graph: Graph, *, winograd: bool = False) -> Graph:
    return rewrite(graph, *[convolutions.WINOGRAD_RULES] * winograd, RULES, scalar_regions=True)
