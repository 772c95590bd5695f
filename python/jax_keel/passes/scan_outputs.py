"""A scan fills its outputs with zeros and then overwrites every row. This drops the filling."""

from __future__ import annotations

from jax_keel.codegen.registers.batch import SMALL
from jax_keel.graph import ops
from jax_keel.graph.ir import Graph, Op, Value, collect
from jax_keel.graph.rewrite import remove_dead
from jax_keel.passes.simplify.algebra import number
from jax_keel.passes.simplify.loops import step_of
from jax_keel.passes.simplify.ranges import limits


def blank_scan_outputs(graph: Graph) -> Graph:
    for body in graph.bodies():
        ordered = []
        for op in body.ops:
            if op.name == "while" and (slots := _overwritten_carries(op)):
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
    trips, body = loop.attributes.get("trip_count"), loop.regions[1]
    slots = [k for k, x in enumerate(loop.results) if x.size > SMALL and ops.splat_value(loop.operands[k]) is not None]
    if not trips or not slots or loop.attributes.get("atomic"):
        return []
    users, found = body.users(), []
    for slot in slots:
        carry, update = body.parameters[slot], body.results[slot].producer
        if update.name != "dynamic_update_slice" or users[carry] != [update] or update.operands[0] is not carry:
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
    if (known := number(index)) is not None:
        return known, 0
    if op.name == "parameter":
        slot = body.parameters.index(index)
        step = step_of(body, slot) if slot < len(loop.results) else None
        first = number(loop.operands[slot])
        return None if step is None or first is None else (first, step)
    if op.name not in ("add", "subtract", "multiply") or not depth:
        return None
    left, right = (_linear_form(loop, operand, depth - 1) for operand in op.operands)
    if left is None or right is None or (left[1] and right[1]):
        return None
    (a, da), (b, db) = left, right
    return {"add": (a + b, da + db), "subtract": (a - b, da - db), "multiply": (a * b, a * db + b * da)}[op.name]
