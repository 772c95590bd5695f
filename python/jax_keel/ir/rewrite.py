"""Rewrite rules, and the one linear sweep that applies them.

    @rule(ops.Negate)
    def cancel_negations(op: ops.Negate) -> Value | None:
        inner = op.operand.producer
        return inner.operand if isinstance(inner, ops.Negate) else None

    rewrite(graph, cancel_negations + other_rules)

A rule sees an op whose operands and regions are already rewritten. It gives what replaces the results (values of the
graph, or of free-standing ops that it made), or else None or `Declined`, to leave the op to the next rule. It may edit
the op's attributes. To rebuild an op that may have an effect, it gives the new op itself, which may have no results.
An op that a sweep has dropped has lost its results, so a rule must keep none for a later sweep.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jax_keel.ir.decisions import Declined
from jax_keel.ir.editing import release, remove_dead
from jax_keel.ir.graph import PARAMETER, Control, Graph, Op, Source, Value, new_ops

Replacement = Value | Sequence[Value] | Op | Declined | None
RuleFunction = Callable[[Any], Replacement]
# Gives an earlier op that computes the same, or else the op itself. The dictionary is its memory of one graph.
TwinFinder = Callable[[Op, dict[Any, Op]], Op]


@dataclass(frozen=True)
class Rules:
    """Functions in the order in which they are tried, each with the classes of the ops that it is for."""

    entries: tuple[tuple[tuple[type[Op], ...], RuleFunction], ...] = ()
    _by_class: dict[type[Op], list[RuleFunction]] = field(default_factory=dict, compare=False)

    def __add__(self, other: Rules) -> Rules:
        return Rules(self.entries + other.entries)

    def applying_to(self, kind: type[Op]) -> list[RuleFunction]:
        if kind not in self._by_class:
            self._by_class[kind] = [function for kinds, function in self.entries if issubclass(kind, kinds)]
        return self._by_class[kind]


def rule(*kinds: type[Op]) -> Callable[[RuleFunction], Rules]:
    """Turns a function into a set of one rule, for ops of these classes."""
    return lambda function: Rules(((kinds, function),))


def rules_in(namespace: Mapping[str, Any]) -> Rules:
    """The sum of a module's rules, in the order of their definition: `RULES = rules_in(globals())`."""
    return sum((value for value in namespace.values() if isinstance(value, Rules)), Rules())


def rewrite(
    graph: Graph,
    *rules: Rules,
    merge: TwinFinder | None = None,
    scalar_regions: bool = False,
    on_entry: Rules | None = None,
) -> Graph:
    """Applies the rules in place, to the ops that they create too, and drops dead ops.

    It enters the regions of control flow and, with `scalar_regions`, all others. With `merge`, equal ops become one.
    Rules `on_entry` see an op before its regions are rewritten. What they hand in then costs no second sweep of those.
    """
    _Sweep(rules, merge, scalar_regions, on_entry or Rules()).run(graph, None)
    return graph


class _Sweep:
    def __init__(self, rules: Sequence[Rules], merge: TwinFinder | None, scalar_regions: bool, on_entry: Rules) -> None:
        self.rules, self.merge, self.scalar_regions, self.on_entry = rules, merge, scalar_regions, on_entry
        self.functions: dict[type[Op], list[RuleFunction]] = {}
        # A rule that wants a region swept again hands over a new Graph object.
        self.swept: set[Graph] = set()

    def run(self, graph: Graph, source: Source | None) -> None:
        self.swept.add(graph)
        functions, merge = self.functions, self.merge
        replaced: dict[Value, Value] = {}
        seen: dict[Any, Op] = {}
        known: set[Op] = {PARAMETER}
        kept: list[Op] = []
        # An entry is an op to visit, or an op with its replacement, whose ops have by then been visited.
        pending: list[Any] = graph.ops[::-1]
        while pending:
            op = pending.pop()
            kind = op.__class__
            if kind is tuple:
                for old, new in zip(op[0].results, op[1], strict=True):
                    replaced[old] = replaced.get(new, new)
                continue
            known.add(op)
            if op.source is None:
                op.source = source
            if replaced:
                op.operands = [replaced.get(operand, operand) for operand in op.operands]
            replacement: Any = self._enter(op) if op.regions else None
            if replacement is None:
                if merge and (twin := merge(op, seen)) is not op:
                    for old, new in zip(op.results, twin.results, strict=False):
                        replaced[old] = replaced.get(new, new)
                    continue
                if kind not in functions:
                    functions[kind] = [function for rules in self.rules for function in rules.applying_to(kind)]
                for function in functions[kind]:
                    if (replacement := function(op)) is not None:
                        if not isinstance(replacement, Declined):
                            break
                        replacement.note(op)
                else:
                    kept.append(op)
                    continue
            if isinstance(replacement, Value):
                values: Sequence[Value] = (replacement,)
                made = [] if replacement.producer in known else new_ops(values, known)
            elif isinstance(replacement, Op):
                values, made = replacement.results, [*new_ops(replacement.operands, known), replacement]
            else:
                values, made = replacement, new_ops(replacement, known)
            pending.append((op, values))
            for created in reversed(made):
                created.source = created.source or op.source
                pending.append(created)
        graph.ops = kept
        graph.results = [replaced.get(result, result) for result in graph.results]
        remove_dead(graph)
        release(known.difference(graph.ops))

    def _enter(self, op: Op) -> Value | Sequence[Value] | Op | None:
        """Rewrites the op's regions, unless a rule replaces the op first."""
        if not (self.scalar_regions or isinstance(op, Control)) or self.swept.issuperset(op.regions):
            return None
        for function in self.on_entry.applying_to(type(op)):
            if (replacement := function(op)) is not None and not isinstance(replacement, Declined):
                return replacement
        for region in op.regions:
            if region not in self.swept:
                self.run(region, op.source)
                # A rule may have made the first effect in it.
                op.has_effect = op.has_effect or region.has_effect
        return None
