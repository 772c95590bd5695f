"""Chooses each op's kernel family, and gives it the form in which that family runs it well."""

from __future__ import annotations

from jax_keel.ir import ops
from jax_keel.ir.graph import Graph
from jax_keel.ir.rewrite import rewrite
from jax_keel.machine.target import Target
from jax_keel.passes.select import assembly, folds, histograms, residuals

# A program within both is compiled for any shape, since it would wait for LLVM far longer than it runs.
SMALL_OPS = 48
SMALL_ELEMENTS = 1 << 16

_RULES = folds.RULES + assembly.RULES + histograms.RULES


def is_small(graph: Graph) -> bool:
    return len(graph.ops) <= SMALL_OPS and all(
        not isinstance(op, ops.Control) and all(value.size <= SMALL_ELEMENTS for value in (*op.operands, *op.results))
        for op in graph.ops
    )


def select(graph: Graph, target: Target) -> Graph:
    if any(isinstance(op, ops.Product) for body in graph.bodies() for op in body.ops):
        from jax_keel.passes.select.dots import arrange_dots

        arrange_dots(graph, target)
    for body in graph.bodies():
        residuals.compare_the_clipped_value(body)
        residuals.read_from_the_padded_copy(body)
        assembly.join_concatenations(body)
    return rewrite(graph, _RULES)
