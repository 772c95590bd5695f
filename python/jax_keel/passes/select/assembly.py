"""Forms for the ops that put an array together from parts."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from jax_keel.ir import ops
from jax_keel.ir.editing import list_new_ops, remove_dead, take_over
from jax_keel.ir.graph import Graph, Op, Uses, Value
from jax_keel.ir.rewrite import rule, rules_in

# A kernel has code for each piece of a concatenation. Past the first number, pieces that are in memory anyway are
# copied by a handler, and past the second, any others are put together in steps.
FEW_PIECES = 8
MAX_PIECES = 16
# A kernel writes pieces of many rows, each shorter than this, lane by lane. The handler does better.
SHORT_ROW_BYTES, LEAST_SHORT_ROWS = 64, 64
# A concatenation that grows this many times, and is read on the way, grows in place.
LEAST_GROWTHS = 6


def _corner(op: ops.DynamicUpdateSlice) -> list[int] | None:
    """Where the update lands, if that is known."""
    array, update, *starts = op.operands
    corner = [ops.splat_value(start) for start in starts]
    if None in corner:
        return None
    return [min(max(int(at), 0), n - size) for at, n, size in zip(corner, array.shape, update.shape, strict=True)]


@rule(ops.DynamicUpdateSlice)
def pad_with_fill(op: ops.DynamicUpdateSlice) -> Value | None:
    """update(full(c), u) = pad(u, c), which fuses with its readers. Round a small u, a plain fill is quicker."""
    array, update = op.operands[:2]
    fill = ops.splat_value(array)
    if fill is None or 2 * update.size < array.size or (low := _corner(op)) is None:
        return None
    high = [n - at - size for at, n, size in zip(low, array.shape, update.shape, strict=True)]
    return ops.pad(update, ops.constant(fill, array.dtype), low, high)


@rule(ops.DynamicUpdateSlice)
def rebuild_mostly_updated(op: ops.DynamicUpdateSlice) -> Value | None:
    """An update of nearly all of x, computed from x's neighbours, is the update inside what is left of x.

    In place it would take two passes: one to a temporary, and one back.
    """
    array, update = op.operands[:2]
    if 4 * update.size < 3 * array.size or (low := _corner(op)) is None or not _reads(update, array):
        return None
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


def _rows(op: ops.Concatenate) -> int:
    return math.prod(op.result.shape[: op.dimension])


def _copied_by_handler(op: ops.Concatenate) -> Op:
    config = {"ends": np.cumsum([piece.nbytes // _rows(op) for piece in op.operands], dtype=np.int64)}
    return ops.CustomCall(
        op.operands, [op.result.type], call_target_name="keel_concatenate", backend_config=config, can_fail=False
    )


def _continues(outer: ops.Concatenate, piece: Value) -> bool:
    return isinstance(piece.producer, ops.Concatenate) and piece.producer.dimension == outer.dimension


def join_concatenations(graph: Graph) -> None:
    """JAX writes a long concatenation as a tree, and a user's loop as a chain. Whole, it can be copied in one pass."""
    nested = [op for op in graph.ops if isinstance(op, ops.Concatenate) and any(_continues(op, x) for x in op.operands)]
    if nested:
        _flatten(nested, graph.uses())
        remove_dead(graph)
        _grow_in_place(graph)
    if len(graph.ops) == 1 and isinstance(only := graph.ops[0], ops.Concatenate):
        # As an eager op, it then needs no kernel at all.
        graph.ops[0] = take_over(only, _copied_by_handler(only))


def _flatten(nested: list[ops.Concatenate], uses: Uses) -> None:
    """concatenate(concatenate(a, b), c) = concatenate(a, b, c), for many pieces, if nothing else reads the inner."""
    inner = {x for op in nested for x in op.operands if _continues(op, x) and uses.is_read_once(x)}
    for op in (op for op in nested if op.result not in inner):
        pieces, pending = [], op.operands[::-1]
        while pending:
            if (x := pending.pop()) in inner:
                pending += x.producer.operands[::-1]
            else:
                pieces.append(x)
        if len(pieces) > FEW_PIECES:
            op.operands = pieces


def _grow_in_place(graph: Graph) -> None:
    """x = concatenate(x, y), again and again, writes each y into the last x, of which the earlier ones are slices.

    Each reader takes its slice from the array as it then stands, so that no update has to keep an older state.
    """
    chains: dict[Value, list[ops.Concatenate]] = {}
    for op in graph.ops:
        if isinstance(op, ops.Concatenate):
            chains[op.result] = chains.pop(op.operand, []) if _continues(op, op.operand) else []
            chains[op.result].append(op)
    uses = graph.uses()
    last: dict[Op, ops.Concatenate] = {}
    for chain in chains.values():
        # A view needs no copy only if its readers are kernels.
        if len(chain) >= LEAST_GROWTHS and all(
            not uses.is_returned(op.result) and all(isinstance(x, ops.FUSABLE) for x in uses[op.result])
            for op in chain[:-1]
        ):
            last.update(dict.fromkeys(chain, chain[-1]))
    if not last:
        return
    states: dict[Op, Value] = {}

    def current(x: Value) -> Value:
        whole = last.get(x.producer)
        return ops.slice_axis(states[whole], whole.dimension, 0, x.shape[whole.dimension]) if whole else x

    ordered = []
    for op in graph.ops:
        if (whole := last.get(op)) is None:
            op.operands = list(map(current, op.operands))
            ordered.append(op)
            continue
        axis, is_first = whole.dimension, whole not in states
        state = ops.splat(0, *whole.result.type) if is_first else states[whole]
        start = 0 if is_first else op.operand.shape[axis]
        for piece in list(map(current, op.operands[not is_first :])):
            corner = [ops.index(start * (k == axis)) for k in range(piece.rank)]
            state = ops.dynamic_update_slice(state, piece, corner)
            state.producer.source = op.source
            ordered.append(state.producer)
            start += piece.shape[axis]
        states[whole] = state
    graph.ops, graph.results = ordered, list(map(current, graph.results))
    list_new_ops(graph)


@rule(ops.Concatenate)
def narrow_concatenation(op: ops.Concatenate) -> Value | None:
    """concatenate(many) = concatenate(concatenate(some), concatenate(some), ...)"""
    parts: Sequence[Value] = op.operands
    is_many, is_short = len(parts) > MAX_PIECES, op.result.nbytes < SHORT_ROW_BYTES * len(parts) * _rows(op)
    if len(parts) > FEW_PIECES and 2 * sum(map(_is_in_memory, parts)) > len(parts):
        return _copied_by_handler(op).result
    if not is_many:
        return None
    if not is_short or _rows(op) < LEAST_SHORT_ROWS:
        parts = [ops.concatenate(parts[at : at + MAX_PIECES], op.dimension) for at in range(0, len(parts), MAX_PIECES)]
    return _copied_by_handler(ops.Concatenate(list(parts), dimension=op.dimension)).result


RULES = rules_in(globals())
