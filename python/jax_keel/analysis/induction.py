"""Counters of loops, and indices that are linear in them."""

from __future__ import annotations

from jax_keel.analysis.ranges import limits
from jax_keel.ir import ops
from jax_keel.ir.graph import Graph, Uses, Value


def step_of(body: Graph, position: int) -> int | None:
    """What each trip adds to an integer carry, if that is a constant."""
    carry, op = body.parameters[position], body.results[position].producer
    if carry.shape or not carry.dtype.is_integer or not isinstance(op, (ops.Add, ops.Subtract)):
        return None
    x, y = op.operands[::-1] if isinstance(op, ops.Add) and op.operands[1] is carry else op.operands
    if x is not carry or (step := ops.number(y)) is None:
        return None
    # An unsigned counter goes down by adding a large number.
    half = 1 << carry.dtype.bits - 1
    return ((step if isinstance(op, ops.Add) else -step) + half) % (2 * half) - half


def progression(loop: ops.While, index: Value) -> tuple[int, int] | None:
    """The first value and the step of an index that is linear in a counter, and wraps on no trip of a counted loop."""
    found = _linear_form(loop, index, 4) if index.dtype.is_integer else None
    if found is None:
        return None
    (first, step), (low, high) = found, limits(index.dtype)
    return found if low <= first <= high and low <= first + step * ((loop.trip_count or 1) - 1) <= high else None


def overwritten_axis(loop: ops.While, slot: int, users: Uses) -> tuple[int, bool] | None:
    """For a carry that nothing reads, and that the trips overwrite window after window: the axis, and whether they
    start at its end. `users` are the body's.
    """
    body = loop.body
    carry, update = body.parameters[slot], body.results[slot].producer
    if not isinstance(update, ops.DynamicUpdateSlice) or users[carry] != [update] or update.operand is not carry:
        return None
    partial = [axis for axis, extent in enumerate(update.operands[1].shape) if extent != carry.shape[axis]]
    if users[update.result] or carry in body.results or body.results.count(update.result) > 1 or len(partial) != 1:
        return None
    (axis,) = partial
    height, extent = update.operands[1].shape[axis], carry.shape[axis]
    rows = progression(loop, update.operands[2 + axis])
    is_covered = height * (loop.trip_count or 0) == extent and rows in ((0, height), (extent - height, -height))
    return (axis, rows != (0, height)) if is_covered else None


def _linear_form(loop: ops.While, index: Value, depth: int) -> tuple[int, int] | None:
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
    if isinstance(op, ops.Multiply):
        return a * b, a * db + b * da
    return (a + b, da + db) if isinstance(op, ops.Add) else (a - b, da - db)
