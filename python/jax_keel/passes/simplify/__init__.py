"""Exact algebra, common subexpressions, dead code, bounded constant folding, loop invariants and counted loops."""

from functools import partial

from jax_keel.analysis.hashing import find_twin
from jax_keel.analysis.ranges import Ranges
from jax_keel.ir import ops
from jax_keel.ir.graph import Graph
from jax_keel.ir.rewrite import rewrite, rule
from jax_keel.passes.loops import hoisting
from jax_keel.passes.simplify import algebra, bounds, control, folding, indexing, loops, views
from jax_keel.passes.simplify.liveness import remove_dead_values

_RULES = views.RULES + folding.RULES + algebra.RULES + indexing.RULES


def simplify(graph: Graph) -> Graph:
    ranges = Ranges()
    narrowing = (
        rule(ops.Case)(control.take_known_branch)
        + rule(ops.Case)(partial(control.narrow_case, ranges))
        + rule(ops.While)(partial(loops.narrow_loop, ranges))
    )
    shortening = rule(ops.While)(loops.unroll_short_loop) + rule(ops.While)(hoisting.hoist_invariants)
    rewrite(graph, _RULES, bounds.rules(ranges), narrowing, shortening, merge=find_twin, on_entry=narrowing)
    remove_dead_values(graph)
    return graph
