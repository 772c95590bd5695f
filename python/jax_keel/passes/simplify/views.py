"""Shortens chains of views. Afterwards a broadcast repeats something, and its operand has no axis of extent 1."""

from __future__ import annotations

import math
from collections.abc import Sequence

from jax_keel.ir import ops
from jax_keel.ir.axes import Shape
from jax_keel.ir.dtypes import I64
from jax_keel.ir.graph import Value
from jax_keel.ir.rewrite import Replacement, rule, rules_in


def _long_axes(shape: Shape) -> list[int]:
    return [axis for axis, extent in enumerate(shape) if extent != 1]


def _squeezed(shape: Sequence[int]) -> Shape:
    return tuple([extent for extent in shape if extent != 1])


def _same_axes(source: Shape, target: Shape) -> dict[int, int] | None:
    """Where each long axis goes in a reshape that only adds or drops axes of extent 1."""
    if _squeezed(source) != _squeezed(target):
        return None
    return dict(zip(_long_axes(source), _long_axes(target), strict=True))


@rule(ops.Map)
def map_before_broadcast(op: ops.Map) -> Replacement:
    """f(broadcast(x), broadcast(y)) = broadcast(f(x, y)), over the axes along which any operand varies."""
    spreads = []
    for x in op.operands:
        if not isinstance(x.producer, ops.BroadcastInDim):
            return None
        spreads.append(x.producer)
    axes, shape = sorted({axis for x in spreads for axis in x.broadcast_dimensions}), op.result.shape
    small = tuple([shape[axis] for axis in axes])
    if math.prod(small) == op.result.size:
        return None
    operands = [ops.broadcast_in_dim(x.operand, small, [*map(axes.index, x.broadcast_dimensions)]) for x in spreads]
    results = op.like(operands, [(result.dtype, small) for result in op.results]).results
    return [ops.broadcast_in_dim(result, shape, axes) for result in results]


@rule(ops.StridedView, ops.DynamicSlice, ops.Gather)
def view_of_splat(op: ops.Op) -> Value | None:
    inner = op.operands[0].producer
    if isinstance(inner, ops.BroadcastInDim) and not inner.operands[0].shape:
        return ops.broadcast_in_dim(inner.operands[0], op.result.shape, ())
    return None


@rule(ops.BroadcastInDim)
def normalise_broadcast(op: ops.BroadcastInDim) -> Value | None:
    x, shape, axes = op.operands[0], op.result.shape, op.broadcast_dimensions
    inner = x.producer
    if isinstance(inner, ops.BroadcastInDim):
        return ops.broadcast_in_dim(inner.operands[0], shape, [axes[axis] for axis in inner.broadcast_dimensions])
    if x.size == op.result.size:
        return ops.reshape(ops.transpose(x, sorted(range(x.rank), key=axes.__getitem__)), shape)
    if 1 in x.shape:
        return ops.broadcast_in_dim(ops.reshape(x, _squeezed(x.shape)), shape, [axes[a] for a in _long_axes(x.shape)])
    return None


@rule(ops.Reshape)
def merge_into_reshape(op: ops.Reshape) -> Value | None:
    x, shape = op.operands[0], op.result.shape
    inner = x.producer
    if isinstance(inner, ops.Reshape):
        return ops.reshape(inner.operands[0], shape)
    if not isinstance(inner, (ops.BroadcastInDim, ops.Iota)) or (moved := _same_axes(x.shape, shape)) is None:
        return None
    if isinstance(inner, ops.Iota):
        axis = moved.get(inner.iota_dimension)
        return ops.splat_like(0, op.result) if axis is None else ops.iota(x.dtype, shape, axis)
    return ops.broadcast_in_dim(inner.operands[0], shape, [moved[axis] for axis in inner.broadcast_dimensions])


@rule(ops.Transpose)
def merge_into_transpose(op: ops.Transpose) -> Value | None:
    """transpose(transpose(x, p), q) = transpose(x, p[q]), also with a reshape of unit axes between them."""
    x, shape, permutation = op.operands[0], op.result.shape, op.permutation
    inner = x.producer
    order = [axis for axis in permutation if x.shape[axis] != 1]
    if order == sorted(order):
        return ops.reshape(x, shape)
    if isinstance(inner, ops.Transpose):
        return ops.transpose(inner.operands[0], [inner.permutation[axis] for axis in permutation])
    if isinstance(inner, ops.BroadcastInDim):
        return ops.broadcast_in_dim(inner.operands[0], shape, [*map(permutation.index, inner.broadcast_dimensions)])
    if isinstance(inner, ops.Iota):
        return ops.iota(x.dtype, shape, permutation.index(inner.iota_dimension))
    if isinstance(inner, ops.Reshape) and isinstance((first := inner.operands[0]).producer, ops.Transpose):
        moved = _same_axes(x.shape, first.shape)
        if moved is not None:
            units = [axis for axis, extent in enumerate(first.shape) if extent == 1]
            return ops.reshape(ops.transpose(first, units + [moved[axis] for axis in order]), shape)
    return None


@rule(ops.Reverse)
def merge_reverses(op: ops.Reverse) -> Value | None:
    inner = op.operands[0].producer
    return ops.reverse(inner.operand, [*{*op.dimensions} ^ {*inner.dimensions}]) if type(inner) is ops.Reverse else None


def _strided(x: Value, starts: Sequence[int], shape: Sequence[int], strides: Sequence[int]) -> Value:
    limits = [start + (n - 1) * stride + 1 for start, n, stride in zip(starts, shape, strides, strict=True)]
    return ops.slice(x, starts, limits, strides)


@rule(ops.Slice)
def merge_into_slice(op: ops.Slice) -> Value | None:
    x, shape, starts, strides = op.operands[0], op.result.shape, op.start_indices, op.strides
    inner = x.producer
    if shape == x.shape:
        return x
    if isinstance(inner, ops.Slice):
        firsts = [a + b * step for a, b, step in zip(inner.start_indices, starts, inner.strides, strict=True)]
        return _strided(inner.operands[0], firsts, shape, [a * b for a, b in zip(strides, inner.strides, strict=True)])
    if isinstance(inner, ops.BroadcastInDim):
        axes = inner.broadcast_dimensions
        part = _strided(inner.operands[0], *[[values[axis] for axis in axes] for values in (starts, shape, strides)])
        return ops.broadcast_in_dim(part, shape, axes)
    if isinstance(inner, ops.Iota) and x.dtype.is_integer:
        axis = inner.iota_dimension
        if shape[axis] == 1:
            return ops.convert(ops.splat(starts[axis], I64, shape), x.dtype)
        if (starts[axis], strides[axis]) == (0, 1):
            return ops.iota(x.dtype, shape, axis)
    if isinstance(inner, ops.Pad) and not any(inner.interior_padding):
        firsts = [start - low for start, low in zip(starts, inner.edge_padding_low, strict=True)]
        spans = zip(firsts, shape, strides, inner.operands[0].shape, strict=True)
        if all(0 <= first and first + (n - 1) * stride < extent for first, n, stride, extent in spans):
            return _strided(inner.operands[0], firsts, shape, strides)
    return None


@rule(ops.Slice)
def slice_one_part(op: ops.Slice) -> Value | None:
    """A slice of a concatenation that lies within one operand is a slice of that operand."""
    inner = op.operands[0].producer
    if not isinstance(inner, ops.Concatenate):
        return None
    axis, starts, shape = inner.dimension, list(op.start_indices), op.result.shape
    for part in inner.operands:
        if starts[axis] < part.shape[axis]:
            fits = starts[axis] + (shape[axis] - 1) * op.strides[axis] < part.shape[axis]
            return _strided(part, starts, shape, op.strides) if fits else None
        starts[axis] -= part.shape[axis]
    return None


@rule(ops.Concatenate)
def join_adjacent_slices(op: ops.Concatenate) -> Value | None:
    """concatenate(x[a:b], x[b:c]) = x[a:c]"""
    axis, first = op.dimension, op.operands[0].producer
    if len(op.operands) == 1:
        return op.operands[0]
    if not isinstance(first, ops.Slice):
        return None
    starts = list(first.start_indices)
    for part in op.operands:
        inner = part.producer
        if not isinstance(inner, ops.Slice) or inner.operands[0] is not first.operands[0]:
            return None
        if inner.strides != first.strides or list(inner.start_indices) != starts:
            return None
        starts[axis] += part.shape[axis] * first.strides[axis]
    return _strided(first.operands[0], first.start_indices, op.result.shape, first.strides)


@rule(ops.Pad)
def drop_needless_pad(op: ops.Pad) -> Value | None:
    (x, fill), low, high = op.operands, op.edge_padding_low, op.edge_padding_high
    if isinstance(x.producer, ops.BroadcastInDim) and x.producer.operands[0] is fill:
        return ops.broadcast_in_dim(fill, op.result.shape, ())
    if not any(op.interior_padding) and all(amount <= 0 for amount in (*low, *high)):
        return _strided(x, [-amount for amount in low], op.result.shape, (1,) * x.rank)
    return None


@rule(ops.Dot)
def absorb_transpose(op: ops.Dot) -> Value | None:
    """A dot can name the axes before the transpose, as long as its free axes keep their order."""
    for position, side in enumerate(op.sides):
        inner = op.operands[position].producer
        if isinstance(inner, ops.Transpose):
            renamed = ops.Side(*[tuple([inner.permutation[axis] for axis in axes]) for axes in side])
            if [inner.permutation[axis] for axis in side.free(inner.result)] == renamed.free(inner.operand):
                return op.with_operand(position, inner.operand, renamed).result
    return None


RULES = rules_in(globals())
SLICE_RULES = merge_into_slice + slice_one_part
