"""Rewrite rules, and the one linear sweep that applies them.

    @rule("negate")
    def cancel_negations(op: Op) -> Value | None:
        inner = op.operands[0].producer
        return inner.operands[0] if inner.name == "negate" else None

    rewrite(graph, cancel_negations + other_rules)

A rule sees an op whose operands and regions are already rewritten. It gives what replaces the results (values of the
graph, or of free-standing ops that it made), or None to leave the op to the next rule. It may edit the op's attributes.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jax_keel.ir import ops
from jax_keel.ir.graph import PARAMETER, Graph, Op, Source, Value, new_ops

Replacement = Value | Sequence[Value] | None
RuleFunction = Callable[[Op], Replacement]

# Constants up to this size are compared by their bytes, and larger ones by identity.
_COMPARED_BYTES = 1 << 12


@dataclass(frozen=True)
class Rules:
    """For each op name, the functions to try in order. Those for "*" are tried first, on every op."""

    functions: dict[str, tuple[RuleFunction, ...]] = field(default_factory=dict)

    def __add__(self, other: Rules) -> Rules:
        merged = dict(self.functions)
        for name, functions in other.functions.items():
            merged[name] = merged.get(name, ()) + functions
        return Rules(merged)


def rule(*names: str) -> Callable[[RuleFunction], Rules]:
    """Turns a function into a set of one rule, for ops of these names."""
    return lambda function: Rules(dict.fromkeys(names, (function,)))


def rules_in(namespace: Mapping[str, Any]) -> Rules:
    """The sum of a module's rules, in the order of their definition: `RULES = rules_in(globals())`."""
    return sum((value for value in namespace.values() if isinstance(value, Rules)), Rules())


def rewrite(graph: Graph, rules: Rules, *, merge: bool = False, scalar_regions: bool = False) -> Graph:
    """Applies `rules` in place, to the ops that they create too, and drops dead ops.

    It enters the regions of control flow and, with `scalar_regions`, all others. With `merge`, equal ops become one.
    """
    _Sweep(rules, merge, scalar_regions).run(graph, None)
    return graph


def remove_dead(graph: Graph) -> None:
    """Drops the ops of this one graph that neither a result nor an effect needs."""
    needed = {result.producer for result in graph.results}
    kept = []
    for op in reversed(graph.ops):
        if op in needed or op.has_effect:
            kept.append(op)
            for operand in op.operands:
                needed.add(operand.producer)
    kept.reverse()
    graph.ops = kept


def frozen(value: Any) -> Hashable:
    """An attribute, or a dict of them, in a form that can be hashed and compared."""
    if isinstance(value, dict):
        return tuple([(name, frozen(item)) for name, item in sorted(value.items())])
    if isinstance(value, np.ndarray | np.generic):
        return (value.dtype, value.shape, value.tobytes()) if value.nbytes <= _COMPARED_BYTES else id(value)
    if isinstance(value, list | tuple):
        return tuple([frozen(item) for item in value])
    return value if isinstance(value, Hashable) else id(value)


def structure(graph: Graph) -> Hashable:
    """Equal for graphs that do the same ops in the same order, whatever their sources."""
    numbers = {parameter: number for number, parameter in enumerate(graph.parameters)}
    rows = []
    for op in graph.ops:
        operands = tuple([numbers[operand] for operand in op.operands])
        types = tuple([result.type for result in op.results])
        rows.append((op.name, operands, types, frozen(op.attributes), tuple(map(structure, op.regions))))
        for result in op.results:
            numbers[result] = len(numbers)
    return tuple([value.type for value in graph.parameters]), tuple(rows), tuple([numbers[x] for x in graph.results])


def _find_twin(op: Op, seen: dict[Hashable, Op]) -> Op:
    """An earlier op that computes the same, or else `op`, which is then remembered."""
    attributes = op.attributes
    if (
        not op.results
        or attributes.get("has_side_effect")
        or isinstance(op, ops.Control)
        or isinstance(op, ops.Barrier)
    ):
        return op
    first = op.results[0]
    key: tuple = (op.name, first.dtype, first.shape, *op.operands)
    if len(op.results) > 1:
        key += tuple([result.type for result in op.results])
    if op.regions and not attributes.get("combiner"):
        key += tuple(map(structure, op.regions))
    if not isinstance(op, (ops.Constant, ops.CustomCall)):
        try:
            return seen.setdefault((key, frozenset(attributes.items())) if attributes else key, op)
        except TypeError:
            pass
    return seen.setdefault((key, frozen(attributes)), op)


class _Sweep:
    def __init__(self, rules: Rules, merge: bool, scalar_regions: bool) -> None:
        self.general = rules.functions.get("*", ())
        self.functions = rules.functions
        self.merge = merge
        self.scalar_regions = scalar_regions
        # A rule that wants a region swept again hands over a new Graph object.
        self.swept: set[Graph] = set()

    def run(self, graph: Graph, source: Source | None) -> None:
        self.swept.add(graph)
        functions, general, merge = self.functions, self.general, self.merge
        replaced: dict[Value, Value] = {}
        seen: dict[Hashable, Op] = {}
        known = {PARAMETER}
        kept: list[Op] = []
        # An entry is an op to visit, or an op with its replacement, whose ops have by then been visited.
        pending: list[Any] = graph.ops[::-1]
        while pending:
            op = pending.pop()
            if op.__class__ is tuple:
                for old, new in zip(op[0].results, op[1], strict=True):
                    replaced[old] = replaced.get(new, new)
                continue
            known.add(op)
            if op.source is None:
                op.source = source
            op.operands = [replaced.get(operand, operand) for operand in op.operands]
            if op.regions and (self.scalar_regions or isinstance(op, ops.Control)):
                for region in op.regions:
                    if region not in self.swept:
                        self.run(region, op.source)
                        # A rule may have made the first effect in it.
                        if any(inner.has_effect for inner in region.ops):
                            op.has_effect = True
            if merge and (twin := _find_twin(op, seen)) is not op:
                pending.append((op, twin.results))
                continue
            for function in general + functions.get(op.name, ()):
                replacement = function(op)
                if replacement is not None:
                    values = (replacement,) if isinstance(replacement, Value) else replacement
                    pending.append((op, values))
                    if not all(value.producer in known for value in values):
                        for created in reversed(new_ops(values, known)):
                            created.source = created.source or op.source
                            pending.append(created)
                    break
            else:
                kept.append(op)
        graph.ops = kept
        graph.results = [replaced.get(result, result) for result in graph.results]
        remove_dead(graph)
