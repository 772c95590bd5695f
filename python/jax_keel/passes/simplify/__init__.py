"""Exact algebra, common subexpressions, dead code, bounded constant folding, loop invariants and counted loops."""

from functools import partial

from jax_keel.graph.ir import Graph
from jax_keel.graph.rewrite import rewrite, rule
from jax_keel.passes.simplify import algebra, control, folding, hoisting, indexing, loops, views
from jax_keel.passes.simplify.liveness import remove_dead_values
from jax_keel.passes.simplify.ranges import Ranges

_RULES = views.RULES + folding.RULES + algebra.RULES + indexing.RULES


def simplify(graph: Graph) -> Graph:
    ranges = Ranges()
    control_rules = (
        rule("case")(control.take_known_branch)
        + rule("case")(partial(control.narrow_case, ranges))
        + rule("while")(partial(loops.narrow_loop, ranges))
        + rule("while")(loops.unroll_short_loop)
        + rule("while")(hoisting.hoist_invariants)
    )
    rewrite(graph, _RULES + (ranges.rules() + control_rules), merge=True)
    remove_dead_values(graph)
    return graph
