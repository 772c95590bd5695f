"""A scan fills its outputs with zeros and then overwrites every row. This drops the filling."""

from __future__ import annotations

from jax_keel.analysis.independence import SMALL
from jax_keel.analysis.induction import step_of
from jax_keel.analysis.ranges import limits
from jax_keel.ir import ops
from jax_keel.ir.editing import remove_dead
from jax_keel.ir.graph import Graph, Op, Value, collect


def blank_scan_outputs(graph: Graph) -> Graph:
    for body in graph.bodies():
        ordered = []
        for op in body.ops:
            if isinstance(op, ops.While) and (slots := _overwritten_carries(op)):
                types = [op.operands[slot].type for slot in slots]
                region = collect([], [ops.splat(0, *type_) for type_ in types])
                ordered.append(Op("fusion", [], types, {"family": "blank"}, [region], op.source))
                for slot, blank in zip(slots, ordered[-1].results, strict=True):
                    op.operands[slot] = blank
            ordered.append(op)
        if len(ordered) > len(body.ops):
            body.ops = ordered
            remove_dead(body)
    return graph


def _overwritten_carries(loop: Op) -> list[int]:
    trips, body = loop.trip_count, loop.regions[1]
    slots = [k for k, x in enumerate(loop.results) if x.size > SMALL and ops.splat_value(loop.operands[k]) is not None]
    if not trips or not slots or loop.atomic:
        return []
    users, found = body.uses(), []
    for slot in slots:
        carry, update = body.parameters[slot], body.results[slot].producer
        if (
            not isinstance(update, ops.DynamicUpdateSlice)
            or users[carry] != [update]
            or update.operands[0] is not carry
        ):
            continue
        partial = [axis for axis, extent in enumerate(update.operands[1].shape) if extent != carry.shape[axis]]
        if users[update.result] or carry in body.results or body.results.count(update.result) > 1 or len(partial) != 1:
            continue
        height = update.operands[1].shape[partial[0]]
        rows = (0, height), (carry.shape[partial[0]] - height, -height)
        start = update.operands[2 + partial[0]]
        if height * trips == carry.shape[partial[0]] and progression(loop, start) in rows:
            found.append(slot)
    return found


def progression(loop: Op, index: Value) -> tuple[int, int] | None:
    """The first value and the step of an index that is linear in a counter, and wraps on no trip of a counted loop."""
    found = _linear_form(loop, index, 4) if index.dtype.is_integer else None
    if found is None:
        return None
    (first, step), (low, high) = found, limits(index.dtype)
    return found if low <= first <= high and low <= first + step * (loop.trip_count - 1) <= high else None


def _linear_form(loop: Op, index: Value, depth: int) -> tuple[int, int] | None:
    """Holds modulo the range of the index's type."""
    body, op = loop.regions[1], index.producer
    if (known := ops.number(index)) is not None:
        return known, 0
    if isinstance(op, ops.Parameter):
        slot = body.parameters.index(index)
        step = step_of(body, slot) if slot < len(loop.results) else None
        first = ops.number(loop.operands[slot])
        return None if step is None or first is None else (first, step)
    if not isinstance(op, (ops.Add, ops.Subtract, ops.Multiply)) or not depth:
        return None
    left, right = (_linear_form(loop, operand, depth - 1) for operand in op.operands)
    if left is None or right is None or (left[1] and right[1]):
        return None
    (a, da), (b, db) = left, right
    return {"add": (a + b, da + db), "subtract": (a - b, da - db), "multiply": (a * b, a * db + b * da)}[op.name]
