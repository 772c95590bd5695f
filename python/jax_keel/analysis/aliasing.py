"""Which values of a fused graph share memory, or had better."""

from __future__ import annotations

from collections.abc import Sequence

from jax_keel.ir import ops
from jax_keel.ir.graph import PARAMETER, Graph, Op, Value

Pairs = Sequence[tuple[int, int]]


def updates(op: Op) -> Pairs:
    """The (result, operand) pairs that must share memory."""
    if isinstance(op, ops.Fusion):
        return op.kernel.updates
    if isinstance(op, ops.While):
        return [(position, position) for position in range(len(op.results))]
    return op.updates if isinstance(op, ops.HandlerCall) else ()


def reuses(op: Op) -> Pairs:
    """The (result, operand) pairs that may share memory."""
    if isinstance(op, ops.Fusion):
        return op.kernel.reuses
    return op.reuses if isinstance(op, ops.HandlerCall) else ()


def base(value: Value) -> Value:
    """The value whose bytes `value` is a view of, or else itself."""
    while isinstance(value.producer, (ops.Alias, ops.Barrier)):
        value = value.producer.operands[value.index]
    return value


def can_fail(op: Op) -> bool:
    """A handler can report an error, unless it is marked `can_fail=False`. An unbounded loop can be cancelled."""
    if isinstance(op, ops.HandlerCall):
        return op.can_fail
    if isinstance(op, ops.Fusion):
        return op.kernel.is_cancellable
    if isinstance(op, ops.While) and op.trip_count is None:
        return True
    return any(can_fail(inner) for region in op.regions for inner in region.ops)


def is_background(op: Op) -> bool:
    return isinstance(op, ops.HandlerCall) and op.background


def last_uses(graph: Graph) -> dict[Value, int]:
    """The position of the last op that reads each value, through views too. Results are read after all ops."""
    last = dict.fromkeys(graph.results, len(graph.ops))
    for position in range(len(graph.ops) - 1, -1, -1):
        op = graph.ops[position]
        if isinstance(op, ops.Alias):
            last[op.operands[0]] = max(last.get(op.operands[0], -1), last.get(op.results[0], -1))
        else:
            for operand in op.operands:
                last.setdefault(operand, position)
    return last


class Lineage:
    """Follows values back through in-place updates. It remembers each op's pairs, so nesting costs no more."""

    def __init__(self) -> None:
        self._continued: dict[Op, dict[int, int]] = {}

    def continued(self, op: Op) -> dict[int, int]:
        """For each result that is an operand changed in place, that operand's position.

        A result of a `case` counts if some branch passes the operand on or updates it.
        """
        found = self._continued.get(op)
        if found is None:
            found = self._continued[op] = self._through_branches(op) if isinstance(op, ops.Case) else dict(updates(op))
        return found

    def origin(self, value: Value) -> Value:
        """The first value that is in `value`'s memory, if every update on the way is made in place."""
        while True:
            value = base(value)
            operand = self.continued(value.producer).get(value.index)
            if operand is None:
                return value
            value = value.producer.operands[operand]

    def _through_branches(self, op: Op) -> dict[int, int]:
        pairs: dict[int, int] = {}
        for branch in op.regions:
            positions = {parameter: position for position, parameter in enumerate(branch.parameters, 1)}
            for result, value in enumerate(branch.results):
                origin = self.origin(value)
                if origin.producer is PARAMETER and origin.nbytes == value.nbytes:
                    pairs.setdefault(result, positions[origin])
        return pairs
