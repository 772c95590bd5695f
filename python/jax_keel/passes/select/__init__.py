"""Chooses each op's kernel family, and gives it the form in which that family runs it well."""

from __future__ import annotations

from jax_keel.analysis.hashing import find_twin
from jax_keel.analysis.numerics import accumulator
from jax_keel.ir import ops
from jax_keel.ir.graph import Graph
from jax_keel.ir.rewrite import rewrite
from jax_keel.machine.target import Target
from jax_keel.passes.canonical.custom_calls import LAYOUT_RULES
from jax_keel.passes.layout import tables
from jax_keel.passes.select import assembly, folds, handlers, histograms, linear_algebra, residuals, running
from jax_keel.passes.select.dots import arrange_dots
from jax_keel.passes.simplify import views

# A program within both is compiled for any shape, since it would wait for LLVM far longer than it runs.
SMALL_OPS = 48
SMALL_ELEMENTS = 1 << 16

_RULES = folds.RULES + running.RULES + assembly.RULES + tables.RULES + histograms.RULES


def is_small(graph: Graph) -> bool:
    return len(graph.ops) <= SMALL_OPS and all(
        not isinstance(op, ops.Control) and all(value.size <= SMALL_ELEMENTS for value in (*op.operands, *op.results))
        for op in graph.ops
    )


def select(graph: Graph, target: Target) -> Graph:
    kinds = {type(op) for body in graph.bodies() for op in body.ops}
    if any(issubclass(kind, ops.LinearAlgebra) for kind in kinds):
        linear_algebra.call_handlers(graph, target)
    if any(issubclass(kind, (ops.LinearAlgebra, ops.Communication)) for kind in kinds):
        # The transposes that LAPACK needs may cancel, or be shared.
        rewrite(graph, handlers.RULES, LAYOUT_RULES, views.RULES, merge=find_twin)
    if ops.Dot in kinds:
        arrange_dots(graph, target)
    for body in graph.bodies():
        residuals.read_stand_ins(body)
        assembly.join_concatenations(body)
    return write_accumulators(rewrite(graph, _RULES))


def write_accumulators(graph: Graph) -> Graph:
    for op in graph.walk():
        if isinstance(op, (ops.Fold, ops.Cumulative)):
            op.accumulator = accumulator(op)
    return graph
