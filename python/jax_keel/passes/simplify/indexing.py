"""Gives each indexed read or write its simplest form: gather to dynamic slice to slice, scatter to update or select."""

from __future__ import annotations

import functools
import math

from jax_keel.ir import ops, regions
from jax_keel.ir.dtypes import BOOL, I32, I64
from jax_keel.ir.graph import Op, Value
from jax_keel.ir.rewrite import Replacement, rule, rules_in

# Up to this extent, rewriting a whole row with a select costs less than finding one element of it.
_SHORT_ROW = 16


def _signed(index: Value) -> Value:
    """In a type that can also hold any extent. An unsigned 64-bit index saturates."""
    if index.dtype is I32 or index.dtype is I64:
        return index
    if index.dtype.bits == 64:
        index = ops.Minimum.of(index, ops.splat_like(2**63 - 1, index))
    return ops.convert(index, I64)


def _starts(rank: int, indices: Value, axes: tuple[int, ...]) -> list[Value]:
    """The start along each axis, from the only index vector."""
    vector = _signed(ops.reshape(indices, (len(axes),)))
    starts = [ops.constant(0, vector.dtype)] * rank
    for position, axis in enumerate(axes):
        starts[axis] = ops.index_component(vector, 0, position)
    return starts


@rule(ops.Gather)
def gather_one_slice(op: ops.Gather) -> Value | None:
    x, indices = op.operands
    if op.result.size != math.prod(op.slice_sizes):
        return None
    starts = _starts(x.rank, indices, op.start_index_map)
    return ops.reshape(ops.dynamic_slice(x, starts, op.slice_sizes), op.result.shape)


@rule(ops.Scatter)
def scatter_one_slice(op: ops.Scatter) -> Replacement:
    """A window that does not fit is dropped, where a dynamic update would be moved: it writes back what was there."""
    count, axes = len(op.results), op.scatter_dims_to_operand_dims
    inputs, indices, updates = op.operands[:count], op.operands[count], op.operands[count + 1 :]
    if updates[0].size != math.prod(op.window) or not regions.is_elementwise(op.regions[0]):
        return None
    window, starts = op.window, _starts(op.result.rank, indices, axes)
    fits = ops.constant(True, BOOL)
    for axis in axes:
        start = starts[axis]
        last = ops.constant(min(op.result.shape[axis] - window[axis], 2 ** (start.dtype.bits - 1) - 1), start.dtype)
        inside = ops.And.of(ops.compare("GE", start, ops.constant(0, start.dtype)), ops.compare("LE", start, last))
        fits = ops.And.of(fits, inside)
    olds = [ops.dynamic_slice(x, starts, window) for x in inputs]
    news = regions.lift(op.regions[0], [*olds, *[ops.reshape(update, window) for update in updates]])
    return [
        ops.dynamic_update_slice(x, ops.select(fits, new, old), starts)
        for x, old, new in zip(inputs, olds, news, strict=True)
    ]


@rule(ops.Scatter)
def scatter_by_select(op: ops.Scatter) -> Value | None:
    """With one index for each row of a batch, row.at[i].f(u) = where(iota == i, f(row, u), row), which fuses."""
    if len(op.results) > 1 or not op.input_batching_dims or not regions.is_elementwise(op.regions[0]):
        return None
    (x, indices, updates), axes, window = op.operands, op.scatter_dims_to_operand_dims, op.window
    batch = op.input_batching_dims
    if not axes or indices.size != len(axes) * math.prod(x.shape[axis] for axis in batch):
        return None
    if any(window[axis] != (1 if axis in axes else x.shape[axis]) for axis in range(x.rank) if axis not in batch):
        return None
    if math.prod(x.shape[axis] for axis in axes) > (2**31 - 1 if ops.splat_value(x) is not None else _SHORT_ROW):
        return None
    # For each axis of an index component, and of the updates, the operand's axis; None where the extent is 1.
    index_axes, update_axes = ([at.terms[0][0] if at.terms else None for at in own] for own in op.axis_map().reads[1:])
    del index_axes[op.index_vector_dim : op.index_vector_dim + 1]
    hits = []
    for position, axis in enumerate(axes):
        index = _spread(_signed(ops.index_component(indices, op.index_vector_dim, position)), index_axes, x)
        hits.append(ops.compare("EQ", ops.iota(index.dtype, x.shape, axis), index))
    new = regions.lift(op.regions[0], (x, _spread(updates, update_axes, x)))[0]
    return ops.select(functools.reduce(ops.And.of, hits), new, x)


def _spread(x: Value, axes: list[int | None], like: Value) -> Value:
    kept = ops.reshape(x, [extent for extent, axis in zip(x.shape, axes, strict=True) if axis is not None])
    return ops.broadcast_in_dim(kept, like.shape, [axis for axis in axes if axis is not None])


def _updates_window(op: Op, starts: list[Value], sizes: tuple[int, ...]) -> bool:
    return isinstance(op, ops.DynamicUpdateSlice) and op.operands[2:] == starts and op.operands[1].shape == sizes


@rule(ops.DynamicSlice)
def simplify_dynamic_slice(op: ops.DynamicSlice) -> Value | None:
    (x, *starts), sizes = op.operands, op.slice_sizes
    inner = x.producer
    firsts = [
        0 if size == extent else ops.number(start) for start, size, extent in zip(starts, sizes, x.shape, strict=True)
    ]
    if None not in firsts:
        firsts = [min(max(first, 0), n - size) for first, size, n in zip(firsts, sizes, x.shape, strict=True)]
        return ops.slice(x, firsts, [first + size for first, size in zip(firsts, sizes, strict=True)])
    if _updates_window(inner, starts, sizes):
        return inner.operands[1]
    if isinstance(inner, ops.BroadcastInDim):
        axes = inner.broadcast_dimensions
        part = ops.dynamic_slice(inner.operands[0], [starts[axis] for axis in axes], [sizes[axis] for axis in axes])
        return ops.broadcast_in_dim(part, sizes, axes)
    return None


@rule(ops.DynamicUpdateSlice)
def drop_needless_update(op: ops.DynamicUpdateSlice) -> Value | None:
    x, update, *starts = op.operands
    if update.shape == x.shape:
        return update
    if isinstance(update.producer, ops.DynamicSlice) and update.producer.operands == [x, *starts]:
        return x
    if _updates_window(x.producer, starts, update.shape):
        return ops.dynamic_update_slice(x.producer.operand, update, starts)
    return None


@rule(ops.Select)
def select_inside_update(op: ops.Select) -> Value | None:
    """where(c, update(x, u, i), x) = update(x, where(c, u, x[i]), i), which can work in place."""
    predicate, *choices = op.operands
    for position, choice in enumerate(choices):
        inner = choice.producer
        if isinstance(inner, ops.DynamicUpdateSlice) and inner.operands[0] is choices[1 - position]:
            x, update, *starts = inner.operands
            parts = [ops.dynamic_slice(x, starts, update.shape)] * 2
            parts[position] = update
            chosen = ops.select(ops.dynamic_slice(predicate, starts, update.shape), *parts)
            return ops.dynamic_update_slice(x, chosen, starts)
    return None


RULES = rules_in(globals())
