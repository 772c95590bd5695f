"""Edits of a graph, and of what crosses the borders of control flow."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from jax_keel.ir import ops
from jax_keel.ir.graph import PARAMETER, Control, Graph, Op, Value, clone, new_ops


def remove_dead(graph: Graph) -> None:
    """Drops the ops of this one graph that neither a result nor an effect needs. An emptied barrier stays."""
    needed = {result.producer for result in graph.results}
    kept = []
    for op in reversed(graph.ops):
        if op in needed or op.has_effect or (not op.results and isinstance(op, ops.Barrier)):
            kept.append(op)
            for operand in op.operands:
                needed.add(operand.producer)
    kept.reverse()
    graph.ops = kept


def release(dead: Iterable[Op]) -> None:
    """For ops that nothing will look at again. An op and its results refer to each other, and would wait for Python's
    cycle collector, which takes several times as long over them.
    """
    for op in dead:
        op.results = []


def substitute(graph: Graph, replaced: Mapping[Value, Value]) -> None:
    """Makes the ops and the results of this one graph read other values."""
    for op in graph.ops:
        op.operands = [replaced.get(x, x) for x in op.operands]
    graph.results = [replaced.get(x, x) for x in graph.results]


def list_new_ops(graph: Graph) -> None:
    """Lists each free-standing op that this one graph reads before its first reader, whose source it gets."""
    known: set[Op] = {PARAMETER}
    ordered = []
    for op in graph.ops:
        # An earlier op may already have needed it.
        if op not in known:
            for operand in op.operands:
                if operand.producer not in known:
                    for created in new_ops([operand], known):
                        created.source = created.source or op.source
                        ordered.append(created)
            known.add(op)
            ordered.append(op)
    graph.ops = ordered + new_ops(graph.results, known)


def set_results(op: Op, results: Sequence[Value]) -> None:
    op.results = list(results)
    for index, result in enumerate(results):
        result.producer, result.index = op, index


def take_over(old: Op, new: Op) -> Op:
    """Makes `new` the producer of the very values that `old` made, so that their readers need no change."""
    set_results(new, old.results)
    new.source = new.source or old.source
    return new


def add_input(op: Control, value: Value) -> list[Value]:
    """Hands a value to each region, and gives their new parameters."""
    op.operands.append(value)
    for region in op.regions:
        region.parameters.append(Value(*value.type))
    return [region.parameters[-1] for region in op.regions]


@dataclass(eq=False)
class Input:
    """An operand of a loop, and what the condition and the body call it."""

    first: Value
    tested: Value
    current: Value

    @property
    def parameters(self) -> tuple[Value, Value]:
        return self.tested, self.current


@dataclass(eq=False)
class Carry(Input):
    """Also what the body gives for the next trip, and the loop's result."""

    following: Value
    final: Value


class LoopEditor:
    """A loop as lists of carries and invariants, which may be changed freely until `apply` or `rebuild`."""

    def __init__(self, loop: ops.While) -> None:
        self.loop = loop
        inputs = list(zip(loop.operands, loop.condition.parameters, loop.body.parameters, strict=True))
        self.carries = [
            Carry(*x, following, final) for x, following, final in zip(inputs, loop.body.results, loop.results)
        ]
        self.invariants = [Input(*x) for x in inputs[len(self.carries) :]]

    def add_carry(self, first: Value) -> Carry:
        """It keeps its value until `following` is set."""
        tested, current, final = (Value(*first.type) for _ in range(3))
        self.carries.append(Carry(first, tested, current, current, final))
        return self.carries[-1]

    def apply(self) -> None:
        """Changes the loop in place."""
        loop, inputs = self.loop, [*self.carries, *self.invariants]
        loop.operands = [x.first for x in inputs]
        loop.condition.parameters, loop.body.parameters = [x.tested for x in inputs], [x.current for x in inputs]
        loop.body.results = [carry.following for carry in self.carries]
        set_results(loop, [carry.final for carry in self.carries])

    def rebuild(self, replaced: Mapping[Value, Value] | None = None, *, revisit: bool = True) -> ops.While:
        """For a rule: moves the regions to a new loop, whose results the carries' `final` then are.

        The regions read other values where `replaced` says so, and may read free-standing ops. With `revisit`, the
        sweep enters them again.
        """
        self.loop = self.loop.like(self.loop.operands)
        if revisit:
            self.loop.regions = [Graph(x.parameters, x.ops, x.results) for x in self.loop.regions]
        for carry in self.carries:
            carry.final = Value(*carry.first.type)
        self.apply()
        for region in self.loop.regions if replaced is not None else ():
            substitute(region, replaced or {})
            list_new_ops(region)
            remove_dead(region)
        return self.loop


# A region makes a constant of up to this many elements again, and is given a larger one.
_REMADE_ELEMENTS = 64


def is_free(x: Value) -> bool:
    """Whether a region had better make this value again than be given it."""
    op = x.producer
    is_small_constant = isinstance(op, ops.Constant) and x.size <= _REMADE_ELEMENTS
    return isinstance(op, (ops.Iota, ops.BroadcastInDim)) or is_small_constant or not x.size


def needed_for(values: Sequence[Value]) -> list[Value]:
    """What a region must be given to have all these values."""
    needed: dict[Value, None] = {}
    for x in values:
        while isinstance(x.producer, ops.BroadcastInDim):
            x = x.producer.operand
        if not is_free(x):
            needed[x] = None
    return list(needed)


def receive(parameters: Sequence[Value], values: Sequence[Value]) -> tuple[list[Value], dict[Value, Value]]:
    """For parameters that stand for `values`: parameters for `needed_for(values)`, and what replaces each old one."""
    own = dict(zip(reversed(values), reversed(parameters), strict=True))
    given = {x: own.get(x) or Value(*x.type) for x in needed_for(values)}

    def remake(x: Value) -> Value:
        if x in given:
            return given[x]
        return clone(x.producer, list(map(remake, x.producer.operands))).result if x.size else ops.nothing(x)

    return list(given.values()), {parameter: remake(x) for parameter, x in zip(parameters, values, strict=True)}


def rebind(region: Graph, parameters: list[Value], replaced: Mapping[Value, Value], results: Sequence[Value]) -> Graph:
    """Moves the region's ops into a new graph, which the sweep will therefore visit again."""
    graph = Graph(parameters, new_ops(replaced.values(), {PARAMETER}) + region.ops, list(results))
    substitute(graph, replaced)
    return graph
