"""Forms for the ops that put an array together from parts."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from jax_keel.ir import ops
from jax_keel.ir.editing import remove_dead, take_over
from jax_keel.ir.graph import Graph, Op, Value
from jax_keel.ir.rewrite import rule, rules_in

# A kernel has code for each piece of a concatenation. Past the first number, pieces that are in memory anyway are
# copied by a handler, and past the second, any others are put together in steps.
FEW_PIECES = 8
MAX_PIECES = 16
# The handler copies each row of each piece by itself, which takes as long as moving this many bytes.
COPY_BYTES = 64
FEW_COPIES = 256


@rule(ops.DynamicUpdateSlice)
def rebuild_mostly_updated(op: ops.DynamicUpdateSlice) -> Value | None:
    """An update of nearly all of x, computed from x's neighbours, is the update inside what is left of x.

    In place it would take two passes: one to a temporary, and one back.
    """
    array, update, *starts = op.operands
    corner = [ops.splat_value(start) for start in starts]
    if None in corner or 4 * update.size < 3 * array.size or not _reads(update, array):
        return None
    low = [min(max(int(at), 0), n - size) for at, n, size in zip(corner, array.shape, update.shape, strict=True)]
    high = [at + size for at, size in zip(low, update.shape, strict=True)]
    for axis in reversed(range(array.rank)):
        frame = ops.slice(array, [*low[:axis], *[0] * (array.rank - axis)], [*high[:axis], *array.shape[axis:]])
        sides = [ops.slice_axis(frame, axis, *span) for span in ((0, low[axis]), (high[axis], array.shape[axis]))]
        update = ops.concatenate([sides[0], update, sides[1]], axis)
    return update


def _reads(value: Value, array: Value) -> bool:
    """Whether one of the nearest maps and views behind `value` reads `array`. Either answer is safe."""
    found, seen = [value], {value}
    for value in found:
        if len(found) < 64 and isinstance(value.producer, (ops.Map, ops.View)):
            found += [operand for operand in value.producer.operands if operand not in seen]
            seen.update(value.producer.operands)
    return array in seen


def _is_in_memory(value: Value) -> bool:
    op = value.producer
    while isinstance(op, (ops.Reshape, ops.BroadcastInDim)) and op.operands[0].size == value.size:
        op = op.operands[0].producer
    return not isinstance(op, (ops.Map, ops.View, ops.Iota))


def _copied_by_handler(op: ops.Concatenate) -> Op | None:
    """A call that does the same, unless the rows are too short."""
    rows = math.prod(op.result.shape[: op.dimension])
    copies = rows * len(op.operands)
    if not all(piece.size for piece in op.operands) or (copies > FEW_COPIES and copies * COPY_BYTES > op.result.nbytes):
        return None
    config = {"ends": np.cumsum([piece.nbytes // rows for piece in op.operands], dtype=np.int64)}
    return ops.CustomCall(
        op.operands, [op.result.type], call_target_name="keel_concatenate", backend_config=config, can_fail=False
    )


def _continues(outer: ops.Concatenate, piece: Value) -> bool:
    return isinstance(piece.producer, ops.Concatenate) and piece.producer.dimension == outer.dimension


def join_concatenations(graph: Graph) -> None:
    """JAX writes a long concatenation as a tree. Whole, it can be copied in one pass."""
    nested = [op for op in graph.ops if isinstance(op, ops.Concatenate) and any(_continues(op, x) for x in op.operands)]
    if nested:
        uses = graph.uses()
        for op in nested:
            pieces, op.operands = op.operands, []
            for x in pieces:
                is_inner = _continues(op, x) and uses.is_read_once(x)
                op.operands += x.producer.operands if is_inner and len(x.producer.operands) > FEW_PIECES else [x]
        remove_dead(graph)
    if len(graph.ops) == 1 and isinstance(graph.ops[0], ops.Concatenate):
        # As an eager op, it then needs no kernel at all.
        if call := _copied_by_handler(graph.ops[0]):
            graph.ops[0] = take_over(graph.ops[0], call)


@rule(ops.Concatenate)
def narrow_concatenation(op: ops.Concatenate) -> Value | None:
    """concatenate(many) = concatenate(concatenate(some), concatenate(some), ...)"""
    parts: Sequence[Value] = op.operands
    if len(parts) > FEW_PIECES and 2 * sum(map(_is_in_memory, parts)) > len(parts) and (call := _copied_by_handler(op)):
        return call.result
    if len(parts) <= MAX_PIECES:
        return None
    groups = [ops.concatenate(parts[at : at + MAX_PIECES], op.dimension) for at in range(0, len(parts), MAX_PIECES)]
    whole = ops.Concatenate(groups, dimension=op.dimension)
    return (_copied_by_handler(whole) or whole).result


RULES = rules_in(globals())
