"""Replaces each call by a copy of its function."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Hashable, Sequence

from jax_keel.analysis.hashing import operation
from jax_keel.ir import ops
from jax_keel.ir.editing import release
from jax_keel.ir.graph import Graph, Op, Source, Value
from jax_keel.ir.stablehlo.sources import called_from

# JAX writes a constant and its broadcast again for each use, and so a third of a program's ops are repeats.
_MERGED = (ops.Map, ops.View, ops.Constant)


def inline(graph: Graph, *, merge: bool = True, kept: Container[Graph] = (), spare: bool = False) -> Graph:
    """With `merge`, a map, a view or a constant that repeats an earlier one is left out.

    Calls of the functions that are `kept` stay, except within a region. A function with one call is used up, unless
    told to `spare` it.
    """
    body = _Body(merge, () if spare else _called_once(graph), kept)
    graph.results, graph.ops = body.expand(graph, graph.parameters, None, True), body.ops
    return graph


def _called_once(graph: Graph) -> set[Graph]:
    calls, functions = Counter[Graph](), [graph]
    for function in functions:
        for callee in [op.callee for op in function.walk() if type(op) is ops.Call]:
            calls[callee] += 1
            functions += [callee] * (calls[callee] == 1)
    return {function for function, count in calls.items() if count == 1}


class _Body:
    """The ops of one region, as they are gathered."""

    def __init__(self, merge: bool, called_once: Container[Graph], kept: Container[Graph] = ()) -> None:
        self.merge, self.called_once, self.kept = merge, called_once, kept
        self.ops: list[Op] = []
        self.seen: dict[Hashable, Op] = {}

    def expand(self, graph: Graph, arguments: Sequence[Value], caller: Source | None, moves: bool) -> list[Value]:
        """Appends the graph's ops if it `moves` them, or else copies."""
        values = dict(zip(graph.parameters, arguments, strict=True))
        dropped: list[Op] = []
        for op in graph.ops:
            operands = [values[operand] for operand in op.operands]
            if self.merge and isinstance(op, _MERGED):
                first = op.results[0]
                key = operation(op), first.dtype, first.shape, *operands
                if (made := self.seen.get(key)) is None:
                    made = self.seen[key] = self._append(op, operands, caller, moves)
                else:
                    dropped.append(op)
                results = made.results
            elif type(op) is ops.Call and op.callee not in self.kept:
                source = op.source if caller is None else called_from(caller, op.source)
                results = self.expand(op.callee, operands, source or Source(), moves and op.callee in self.called_once)
                dropped.append(op)
            else:
                results = self._append(op, operands, caller, moves).results
            for index, result in enumerate(op.results):
                values[result] = results[index]
        release(dropped if moves else ())
        return [values[result] for result in graph.results]

    def _append(self, op: Op, operands: list[Value], caller: Source | None, moves: bool) -> Op:
        if moves:
            op.operands = operands
        else:
            op = op.like(operands)
        if caller is not None:
            op.source = called_from(caller, op.source)
        # A kernel's region is never edited, so its copies share it.
        if op.regions and not isinstance(op, ops.Fusion):
            op.regions = [self._region(op, region, caller, moves) for region in op.regions]
        self.ops.append(op)
        return op

    def _region(self, owner: Op, region: Graph, caller: Source | None, moves: bool) -> Graph:
        # Rules know a comparator or a combiner by the form in which JAX writes it.
        body = _Body(self.merge and isinstance(owner, ops.Control), self.called_once)
        parameters = [Value(x.dtype, x.shape) for x in region.parameters]
        return Graph(parameters, body.ops, body.expand(region, parameters, caller, moves))
