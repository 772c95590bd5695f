"""Replaces each call by a copy of its function."""

from __future__ import annotations

from collections.abc import Container, Hashable, Sequence

from jax_keel.analysis.hashing import operation
from jax_keel.ir import ops
from jax_keel.ir.graph import Graph, Op, Source, Value
from jax_keel.ir.stablehlo.sources import called_from

# JAX writes a constant and its broadcast again for each use, and so a third of a program's ops are repeats.
_MERGED = (ops.Map, ops.View, ops.Constant)


def inline(graph: Graph, *, merge: bool = True, kept: Container[Graph] = ()) -> Graph:
    """With `merge`, a map, a view or a constant that repeats an earlier one is left out.

    Calls of the functions that are `kept` stay, except within a region.
    """
    body = _Body(merge, kept)
    graph.results, graph.ops = body.expand(graph, graph.parameters, None), body.ops
    return graph


class _Body:
    """The ops of one region, as they are gathered."""

    def __init__(self, merge: bool, kept: Container[Graph] = ()) -> None:
        self.merge, self.kept = merge, kept
        self.ops: list[Op] = []
        self.seen: dict[Hashable, Op] = {}

    def expand(self, graph: Graph, arguments: Sequence[Value], caller: Source | None) -> list[Value]:
        """Appends the graph's ops. Those of a function are copied, and those of the program itself moved."""
        values = dict(zip(graph.parameters, arguments, strict=True))
        for op in graph.ops:
            operands = [values[operand] for operand in op.operands]
            if self.merge and isinstance(op, _MERGED):
                first = op.results[0]
                key = operation(op), first.dtype, first.shape, *operands
                if (made := self.seen.get(key)) is None:
                    made = self.seen[key] = self._append(op, operands, caller)
                results = made.results
            elif isinstance(op, ops.Call) and op.callee not in self.kept:
                source = op.source if caller is None else called_from(caller, op.source)
                results = self.expand(op.callee, operands, source or Source())
            else:
                results = self._append(op, operands, caller).results
            for index, result in enumerate(op.results):
                values[result] = results[index]
        return [values[result] for result in graph.results]

    def _append(self, op: Op, operands: list[Value], caller: Source | None) -> Op:
        if caller is None:
            op.operands = operands
        else:
            op = op.like(operands)
            op.source = called_from(caller, op.source)
        # A kernel's region is never edited, so its copies share it.
        if op.regions and not isinstance(op, ops.Fusion):
            op.regions = [self._region(op, region, caller) for region in op.regions]
        self.ops.append(op)
        return op

    def _region(self, owner: Op, region: Graph, caller: Source | None) -> Graph:
        # Rules know a comparator or a combiner by the form in which JAX writes it.
        body = _Body(self.merge and isinstance(owner, ops.Control))
        parameters = [Value(x.dtype, x.shape) for x in region.parameters]
        return Graph(parameters, body.ops, body.expand(region, parameters, caller))
