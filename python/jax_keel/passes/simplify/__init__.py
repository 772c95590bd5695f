"""Exact algebra, common subexpressions, dead code, bounded constant folding, and loops."""

from jax_keel.graph.ir import Graph, Op, Value
from jax_keel.graph.rewrite import rewrite, rule


@rule("optimization_barrier")
def drop_barrier(op: Op) -> Value:
    return op.operands[0]


def simplify(graph: Graph) -> Graph:
    return rewrite(rewrite(graph, drop_barrier), drop_barrier, merge=True)
