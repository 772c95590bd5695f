"""Exact algebra, common subexpressions, dead code, bounded constant folding, loop invariants and counted loops."""

from functools import partial

from jax_keel.graph.ir import Graph, Op, Value
from jax_keel.graph.rewrite import rewrite, rule
from jax_keel.passes.simplify import algebra, control, folding, hoisting, indexing, loops, views
from jax_keel.passes.simplify.liveness import remove_dead_values
from jax_keel.passes.simplify.ranges import Ranges

_RULES = views.RULES + folding.RULES + algebra.RULES + indexing.RULES


@rule("optimization_barrier")
def _drop_barrier(op: Op) -> Value:
    return op.operands[0]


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
    # The barriers have kept what `jax.checkpoint` recomputes from being merged with the original.
    if any(op.name == "optimization_barrier" for op in graph.walk()):
        rewrite(graph, _drop_barrier, scalar_regions=True)
    return graph
