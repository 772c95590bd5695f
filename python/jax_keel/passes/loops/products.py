"""When a loop only adds small matrix products to a carried sum, as an RNN's weight gradient does, this stacks the
operands and multiplies them once after the loop:

    for t: total += x[t].T @ y[t]        ->        total += x.reshape(-1, m).T @ y.reshape(-1, n)

Each trip would otherwise read and write all of `total` for a few steps of a sum. The price is a stack of the operands.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from jax_keel.analysis.induction import progression
from jax_keel.analysis.tiles import decline_tiles
from jax_keel.ir import dtypes, ops
from jax_keel.ir.decisions import Declined
from jax_keel.ir.editing import LoopEditor
from jax_keel.ir.graph import Graph, Op, Value, clone
from jax_keel.ir.rewrite import Replacement, rewrite, rule
from jax_keel.machine.target import Target

# A deeper sum hides its accumulator's trip through memory, and a smaller one belongs in a loop's one kernel.
MOST_DEPTH = 64
LEAST_PRODUCTS = 1 << 13
LEAST_TRIPS = 4
# The new stacks may add this part to the memory that the loop holds anyway.
MEMORY_SHARE = 0.5


@dataclass(frozen=True)
class _Term:
    """Carry number `slot` gains the dot, seen through the views."""

    slot: int
    dot: ops.Dot
    views: Sequence[Op]


def defer_loop_dots(graph: Graph, target: Target) -> Graph:
    @rule(ops.While)
    def defer(loop: ops.While) -> Replacement:
        if loop.trips_or(0) < LEAST_TRIPS or loop.has_effect:
            return None
        terms = _find_terms(loop, target)
        return _defer(loop, terms) if terms else None

    has_dots = any(isinstance(op, ops.Product) for body in graph.bodies()[1:] for op in body.ops)
    return rewrite(graph, defer) if has_dots else graph


def _find_terms(loop: ops.While, target: Target) -> list[_Term]:
    (condition, body), terms = loop.regions, []
    users, tested = body.uses(), condition.uses()

    def is_private(value: Value) -> bool:
        return len(users[value]) + body.results.count(value) == 1

    for slot, (carry, total) in enumerate(zip(body.parameters, body.results, strict=False)):
        add = total.producer
        if not isinstance(add, ops.Add) or carry not in add.operands or tested[condition.parameters[slot]]:
            continue
        value, views = add.operands[add.operands[0] is carry], []
        while isinstance(value.producer, (ops.Transpose, ops.Reshape)) and is_private(value):
            views.append(value.producer)
            value = value.producer.operands[0]
        dot = value.producer
        # Narrow floats are rounded after every trip, which one long sum would not do.
        if isinstance(dot, ops.Dot) and total.dtype in (dtypes.F32, dtypes.F64):
            size = dot.sizes
            is_worthwhile = size.depth <= MOST_DEPTH and size.products >= LEAST_PRODUCTS
            if is_worthwhile and all(map(is_private, (carry, total, value))):
                if not decline_tiles(_over_trips(dot, [_blank(loop, x) for x in dot.operands]), target):
                    terms.append(_Term(slot, dot, views[::-1]))
    return terms


def _blank(loop: ops.While, row: Value) -> Value:
    return ops.splat(0, row.dtype, (loop.trip_count or 0, *row.shape))


def _over_trips(dot: ops.Dot, stacks: list[Value]) -> ops.Dot:
    """The sum of the dots of the stacks' rows."""
    lhs, rhs = (ops.Side(tuple([a + 1 for a in x.batch]), (0, *[a + 1 for a in x.contracting])) for x in dot.sides)
    return dot.like(stacks, lhs=lhs, rhs=rhs)


def _row_of_stack(loop: ops.While, value: Value) -> tuple[Value, Value] | None:
    """The invariant that a value is a row of, and the row's number, if the loop visits each row once."""
    op = value.producer.operands[0].producer if isinstance(value.producer, ops.Reshape) else value.producer
    invariants = loop.invariants
    if not isinstance(op, ops.DynamicSlice) or op.operands[0] not in invariants:
        return None
    (stack, row, *_), trips = op.operands, loop.trip_count or 0
    if stack.shape != (trips, *op.result.shape[1:]) or op.result.shape[0] != 1:
        return None
    return (invariants[stack], row) if progression(loop, row) in ((0, 1), (trips - 1, -1)) else None


def _defer(loop: ops.While, terms: list[_Term]) -> Replacement:
    body, count, trips = loop.body, len(loop.results), loop.trip_count or 0
    operands = dict.fromkeys(operand for term in terms for operand in term.dot.operands)
    rows = {operand: found for operand in operands if (found := _row_of_stack(loop, operand))}
    counters = [x for x in body.parameters[:count] if progression(loop, x) == (0, 1)]
    row = next(iter([number for _, number in rows.values()] + counters), None)
    if row is None:
        return Declined("one dot after the loop", "no counter numbers its trips from 0")
    stacks = {
        operand: ops.reshape(stack, (trips, *operand.shape))
        for operand, (stack, number) in rows.items()
        if progression(loop, number) == progression(loop, row)
    }
    room, saved, chosen = MEMORY_SHARE * sum(operand.nbytes for operand in loop.operands), [], []
    for term in terms:
        missing = [x for x in dict.fromkeys(term.dot.operands) if x not in stacks and x not in saved]
        if (cost := trips * sum(x.nbytes for x in missing)) <= room:
            room -= cost
            saved += missing
            chosen.append(term)
    if not chosen:
        return Declined("one dot after the loop", "stacking its operands would take too much memory")

    editor = LoopEditor(loop)
    carries, deferred = editor.carries, {term.slot for term in chosen}
    editor.carries = [carry for slot, carry in enumerate(carries) if slot not in deferred]
    added = [editor.add_carry(_blank(loop, value)) for value in saved]
    for stack, x in zip(added, saved, strict=True):
        corner = [row, *[ops.constant(0, row.dtype)] * x.rank]
        stack.following = ops.dynamic_update_slice(stack.current, ops.reshape(x, (1, *x.shape)), corner)
    editor.rebuild({})
    stacks |= {x: stack.final for x, stack in zip(saved, added, strict=True)}
    results = [carry.final for carry in carries]
    for term in chosen:
        total = _over_trips(term.dot, [stacks[operand] for operand in term.dot.operands]).result
        for view in term.views:
            total = clone(view, [total]).result
        first = carries[term.slot].first
        results[term.slot] = total if _is_positive_zero(first) else ops.Add.of(first, total)
    return results


def _is_positive_zero(value: Value) -> bool:
    """A dot's sum starts there too."""
    known = ops.splat_value(value)
    return known is not None and not any(known.tobytes())
