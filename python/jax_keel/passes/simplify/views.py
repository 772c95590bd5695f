"""Shortens chains of views. Afterwards a broadcast repeats something, and its operand has no axis of extent 1."""

from __future__ import annotations

import math
from collections.abc import Sequence

from jax_keel.graph import ops
from jax_keel.graph.dtypes import I64
from jax_keel.graph.ir import Op, Shape, Value
from jax_keel.graph.rewrite import Replacement, rule, rules_in
from jax_keel.graph.vocabulary import MAPS


def _long_axes(shape: Shape) -> list[int]:
    return [axis for axis, extent in enumerate(shape) if extent != 1]


def _squeezed(shape: Sequence[int]) -> Shape:
    return tuple([extent for extent in shape if extent != 1])


def _same_axes(source: Shape, target: Shape) -> dict[int, int] | None:
    """Where each long axis goes in a reshape that only adds or drops axes of extent 1."""
    if _squeezed(source) != _squeezed(target):
        return None
    return dict(zip(_long_axes(source), _long_axes(target), strict=True))


@rule(*MAPS)
def map_before_broadcast(op: Op) -> Replacement:
    """f(broadcast(x), broadcast(y)) = broadcast(f(x, y)), over the axes along which any operand varies."""
    varying: set[int] = set()
    for x in op.operands:
        if x.producer.name != "broadcast_in_dim":
            return None
        varying.update(x.producer.attributes["broadcast_dimensions"])
    axes, shape = sorted(varying), op.result.shape
    small = tuple([shape[axis] for axis in axes])
    if math.prod(small) == op.result.size:
        return None
    operands = [
        ops.broadcast_in_dim(x.producer.operands[0], small, [*map(axes.index, x.producer.broadcast_dimensions)])
        for x in op.operands
    ]
    results = Op(op.name, operands, [(result.dtype, small) for result in op.results], op.attributes).results
    return [ops.broadcast_in_dim(result, shape, axes) for result in results]


@rule("reshape", "transpose", "slice", "reverse", "windows", "dynamic_slice", "gather")
def view_of_splat(op: Op) -> Value | None:
    inner = op.operands[0].producer
    if inner.name == "broadcast_in_dim" and not inner.operands[0].shape:
        return ops.broadcast_in_dim(inner.operands[0], op.result.shape, ())
    return None


@rule("broadcast_in_dim")
def normalise_broadcast(op: Op) -> Value | None:
    x, shape, axes = op.operands[0], op.result.shape, op.broadcast_dimensions
    inner = x.producer
    if inner.name == "broadcast_in_dim":
        return ops.broadcast_in_dim(inner.operands[0], shape, [axes[axis] for axis in inner.broadcast_dimensions])
    if x.size == op.result.size:
        return ops.reshape(ops.transpose(x, sorted(range(x.rank), key=axes.__getitem__)), shape)
    if 1 in x.shape:
        return ops.broadcast_in_dim(ops.reshape(x, _squeezed(x.shape)), shape, [axes[a] for a in _long_axes(x.shape)])
    return None


@rule("reshape")
def merge_into_reshape(op: Op) -> Value | None:
    x, shape = op.operands[0], op.result.shape
    inner = x.producer
    if inner.name == "reshape":
        return ops.reshape(inner.operands[0], shape)
    if inner.name not in ("broadcast_in_dim", "iota") or (moved := _same_axes(x.shape, shape)) is None:
        return None
    if inner.name == "iota":
        axis = moved.get(inner.iota_dimension)
        return ops.splat_like(0, op.result) if axis is None else ops.iota(x.dtype, shape, axis)
    return ops.broadcast_in_dim(inner.operands[0], shape, [moved[axis] for axis in inner.broadcast_dimensions])


@rule("transpose")
def merge_into_transpose(op: Op) -> Value | None:
    """transpose(transpose(x, p), q) = transpose(x, p[q]), also with a reshape of unit axes between them."""
    x, shape, permutation = op.operands[0], op.result.shape, op.permutation
    inner = x.producer
    order = [axis for axis in permutation if x.shape[axis] != 1]
    if order == sorted(order):
        return ops.reshape(x, shape)
    if inner.name == "transpose":
        return ops.transpose(inner.operands[0], [inner.permutation[axis] for axis in permutation])
    if inner.name == "broadcast_in_dim":
        return ops.broadcast_in_dim(inner.operands[0], shape, [*map(permutation.index, inner.broadcast_dimensions)])
    if inner.name == "iota":
        return ops.iota(x.dtype, shape, permutation.index(inner.iota_dimension))
    if inner.name == "reshape" and (first := inner.operands[0]).producer.name == "transpose":
        moved = _same_axes(x.shape, first.shape)
        if moved is not None:
            units = [axis for axis, extent in enumerate(first.shape) if extent == 1]
            return ops.reshape(ops.transpose(first, units + [moved[axis] for axis in order]), shape)
    return None


@rule("reverse")
def merge_reverses(op: Op) -> Value | None:
    inner = op.operands[0].producer
    return (
        ops.reverse(inner.operands[0], [*{*op.dimensions} ^ {*inner.dimensions}]) if inner.name == "reverse" else None
    )


def _strided(x: Value, starts: Sequence[int], shape: Sequence[int], strides: Sequence[int]) -> Value:
    limits = [start + (n - 1) * stride + 1 for start, n, stride in zip(starts, shape, strides, strict=True)]
    return ops.slice(x, starts, limits, strides)


@rule("slice")
def merge_into_slice(op: Op) -> Value | None:
    x, shape, starts, strides = op.operands[0], op.result.shape, op.start_indices, op.strides
    inner = x.producer
    if shape == x.shape:
        return x
    if inner.name == "slice":
        firsts = [a + b * step for a, b, step in zip(inner.start_indices, starts, inner.strides, strict=True)]
        return _strided(inner.operands[0], firsts, shape, [a * b for a, b in zip(strides, inner.strides, strict=True)])
    if inner.name == "broadcast_in_dim":
        axes = inner.broadcast_dimensions
        part = _strided(inner.operands[0], *[[values[axis] for axis in axes] for values in (starts, shape, strides)])
        return ops.broadcast_in_dim(part, shape, axes)
    if inner.name == "iota" and x.dtype.is_integer:
        axis = inner.iota_dimension
        if shape[axis] == 1:
            return ops.convert(ops.splat(starts[axis], I64, shape), x.dtype)
        if (starts[axis], strides[axis]) == (0, 1):
            return ops.iota(x.dtype, shape, axis)
    if inner.name == "pad" and not any(inner.interior_padding):
        firsts = [start - low for start, low in zip(starts, inner.edge_padding_low, strict=True)]
        spans = zip(firsts, shape, strides, inner.operands[0].shape, strict=True)
        if all(0 <= first and first + (n - 1) * stride < extent for first, n, stride, extent in spans):
            return _strided(inner.operands[0], firsts, shape, strides)
    return None


@rule("slice")
def slice_one_part(op: Op) -> Value | None:
    """A slice of a concatenation that lies within one operand is a slice of that operand."""
    inner = op.operands[0].producer
    if inner.name != "concatenate":
        return None
    axis, starts, shape = inner.dimension, list(op.start_indices), op.result.shape
    for part in inner.operands:
        if starts[axis] < part.shape[axis]:
            fits = starts[axis] + (shape[axis] - 1) * op.strides[axis] < part.shape[axis]
            return _strided(part, starts, shape, op.strides) if fits else None
        starts[axis] -= part.shape[axis]
    return None


@rule("concatenate")
def join_adjacent_slices(op: Op) -> Value | None:
    """concatenate(x[a:b], x[b:c]) = x[a:c]"""
    axis, first = op.dimension, op.operands[0].producer
    if len(op.operands) == 1:
        return op.operands[0]
    if first.name != "slice":
        return None
    starts = list(first.start_indices)
    for part in op.operands:
        inner = part.producer
        if inner.name != "slice" or inner.operands[0] is not first.operands[0]:
            return None
        if inner.strides != first.strides or list(inner.start_indices) != starts:
            return None
        starts[axis] += part.shape[axis] * first.strides[axis]
    return _strided(first.operands[0], first.start_indices, op.result.shape, first.strides)


@rule("pad")
def drop_needless_pad(op: Op) -> Value | None:
    (x, fill), low, high = op.operands, op.edge_padding_low, op.edge_padding_high
    if x.producer.name == "broadcast_in_dim" and x.producer.operands[0] is fill:
        return ops.broadcast_in_dim(fill, op.result.shape, ())
    if not any(op.interior_padding) and all(amount <= 0 for amount in (*low, *high)):
        return _strided(x, [-amount for amount in low], op.result.shape, (1,) * x.rank)
    return None


@rule("dot_general")
def absorb_transpose(op: Op) -> Value | None:
    """A dot can name the axes before the transpose, as long as its free axes keep their order."""
    for position, side in enumerate(("lhs", "rhs")):
        inner = op.operands[position].producer
        if inner.name != "transpose":
            continue
        keys = (f"{side}_batching_dimensions", f"{side}_contracting_dimensions")
        renamed = {key: tuple([inner.permutation[axis] for axis in op.attributes[key]]) for key in keys}
        free = [axis for axis in inner.permutation if all(axis not in axes for axes in renamed.values())]
        if free == sorted(free):
            operands = list(op.operands)
            operands[position] = inner.operands[0]
            return Op(op.name, operands, [op.result.type], op.attributes | renamed).result
    return None


RULES = rules_in(globals())
