"""Replaces each call by a copy of its function."""

from __future__ import annotations

from collections.abc import Sequence

from jax_keel.ir import ops
from jax_keel.ir.graph import Graph, Op, Source, Value
from jax_keel.ir.stablehlo.sources import called_from


def inline(graph: Graph) -> Graph:
    listed, graph.ops = graph.ops, []
    graph.results = _expand(Graph(graph.parameters, listed, graph.results), graph.parameters, graph.ops, None)
    return graph


def _expand(graph: Graph, arguments: Sequence[Value], out: list[Op], caller: Source | None) -> list[Value]:
    """Appends the graph's ops to `out`. Those of a function are copied, and those of the program itself moved."""
    values = dict(zip(graph.parameters, arguments, strict=True))
    for op in graph.ops:
        operands = [values[operand] for operand in op.operands]
        source = op.source if caller is None else called_from(caller, op.source)
        if isinstance(op, ops.Call):
            values.update(zip(op.results, _expand(op.callee, operands, out, source or Source()), strict=True))
            continue
        made = op if caller is None else op.like(operands)
        made.operands, made.source = operands, source
        if op.regions:
            regions, made.regions = op.regions, [Graph([Value(*x.type) for x in old.parameters]) for old in op.regions]
            for old, new in zip(regions, made.regions, strict=True):
                new.results = _expand(old, new.parameters, new.ops, caller)
        out.append(made)
        values.update(zip(op.results, made.results, strict=True))
    return [values[result] for result in graph.results]
