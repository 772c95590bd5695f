"""Constructors of free-standing ops, with inferred types. A view that would change nothing gives its operand."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from jax_keel.graph import dtypes
from jax_keel.graph.dtypes import BOOL, I32, DType
from jax_keel.graph.ir import Graph, Op, Shape, Value, collect

Axes = Sequence[int]


def make(name: str, operands: Sequence[Value], dtype: DType, shape: Axes, **attributes: Any) -> Value:
    """The result of any op that has one."""
    return Op(name, operands, ((dtype, tuple(shape)),), attributes).results[0]


def build(types: Sequence[tuple[DType, Shape]], function: Callable[..., Value | Sequence[Value]]) -> Graph:
    """The graph of what `function` makes of parameters of these types."""
    parameters = [Value(dtype, shape) for dtype, shape in types]
    results = function(*parameters)
    return collect(parameters, [results] if isinstance(results, Value) else results)


def constant(value: Any, dtype: DType | None = None) -> Value:
    array = np.asarray(value) if dtype is None else np.asarray(value, dtype.numpy)
    return make("constant", (), dtype or dtypes.from_numpy(array.dtype), array.shape, value=array)


def splat(value: Any, dtype: DType, shape: Axes) -> Value:
    return broadcast_in_dim(constant(value, dtype), shape, ())


def splat_like(value: Any, like: Value) -> Value:
    return splat(value, like.dtype, like.shape)


def splat_value(x: Value) -> Any:
    """The NumPy scalar that every element of `x` is known to be, or None."""
    op = x.producer
    if op.name == "broadcast_in_dim":
        op = op.operands[0].producer
    if op.name != "constant" or op.results[0].size != 1:
        return None
    return op.attributes["value"].reshape(())[()]


def iota(dtype: DType, shape: Axes, dimension: int) -> Value:
    return make("iota", (), dtype, shape, iota_dimension=dimension)


def map(name: str, *operands: Value, **attributes: Any) -> Value:
    """Any map whose result type follows from its operands'."""
    dtype = operands[-1].dtype
    if name in ("compare", "is_finite"):
        dtype = BOOL
    elif name in ("abs", "real", "imag"):
        dtype = dtypes.component(dtype)
    elif name == "complex":
        dtype = dtypes.C64 if dtype is dtypes.F32 else dtypes.C128
    return make(name, operands, dtype, operands[0].shape, **attributes)


def compare(direction: str, x: Value, y: Value, *, total_order: bool = False) -> Value:
    if total_order:
        return map("compare", x, y, comparison_direction=direction, compare_type="TOTALORDER")
    return map("compare", x, y, comparison_direction=direction, compare_type=None)


def select(predicate: Value, on_true: Value, on_false: Value) -> Value:
    """The predicate may be of rank 0."""
    if predicate.shape != on_true.shape:
        predicate = broadcast_in_dim(predicate, on_true.shape, ())
    return map("select", predicate, on_true, on_false)


def convert(x: Value, dtype: DType) -> Value:
    return x if x.dtype is dtype else make("convert", (x,), dtype, x.shape)


def bitcast_convert(x: Value, dtype: DType) -> Value:
    return x if x.dtype is dtype else make("bitcast_convert", (x,), dtype, x.shape)


def reshape(x: Value, shape: Axes) -> Value:
    return x if x.shape == tuple(shape) else make("reshape", (x,), x.dtype, shape)


def transpose(x: Value, permutation: Axes) -> Value:
    permutation = tuple(permutation)
    if permutation == tuple(range(x.rank)):
        return x
    return make("transpose", (x,), x.dtype, [x.shape[axis] for axis in permutation], permutation=permutation)


def broadcast_in_dim(x: Value, shape: Axes, dimensions: Axes) -> Value:
    dimensions = tuple(dimensions)
    if x.shape == tuple(shape) and dimensions == tuple(range(x.rank)):
        return x
    return make("broadcast_in_dim", (x,), x.dtype, shape, broadcast_dimensions=dimensions)


def reverse(x: Value, dimensions: Axes) -> Value:
    dimensions = tuple(sorted(axis for axis in dimensions if x.shape[axis] > 1))
    return make("reverse", (x,), x.dtype, x.shape, dimensions=dimensions) if dimensions else x


def slice(x: Value, starts: Axes, limits: Axes, strides: Axes | None = None) -> Value:
    strides = (1,) * x.rank if strides is None else tuple(strides)
    shape = tuple([len(range(*bounds)) for bounds in zip(starts, limits, strides, strict=True)])
    if shape == x.shape:
        return x
    return make(
        "slice", (x,), x.dtype, shape, start_indices=tuple(starts), limit_indices=tuple(limits), strides=strides
    )


def slice_axis(x: Value, axis: int, start: int, limit: int, stride: int = 1) -> Value:
    starts, limits, strides = [0] * x.rank, list(x.shape), [1] * x.rank
    starts[axis], limits[axis], strides[axis] = start, limit, stride
    return slice(x, starts, limits, strides)


def windows(x: Value, dimensions: Axes, sizes: Axes, strides: Axes, dilations: Axes) -> Value:
    if not dimensions:
        return x
    shape = list(x.shape)
    for axis, size, stride, dilation in zip(dimensions, sizes, strides, dilations, strict=True):
        shape[axis] = max((shape[axis] - (size - 1) * dilation - 1) // stride + 1, 0)
    return make(
        "windows",
        (x,),
        x.dtype,
        (*shape, *sizes),
        dimensions=tuple(dimensions),
        window_dimensions=tuple(sizes),
        window_strides=tuple(strides),
        window_dilations=tuple(dilations),
    )


def pad(x: Value, fill: Value, low: Axes, high: Axes, interior: Axes | None = None) -> Value:
    """`fill` is of rank 0. Edge padding may be negative."""
    gaps = (
        (0,) * x.rank if interior is None else tuple(g if n > 1 else 0 for g, n in zip(interior, x.shape, strict=True))
    )
    if not (any(low) or any(high) or any(gaps)):
        return x
    shape = [before + n + (n - 1) * gap + after for n, before, after, gap in zip(x.shape, low, high, gaps, strict=True)]
    return make(
        "pad",
        (x, fill),
        x.dtype,
        shape,
        edge_padding_low=tuple(low),
        edge_padding_high=tuple(high),
        interior_padding=gaps,
    )


def concatenate(parts: Sequence[Value], dimension: int) -> Value:
    parts = [part for part in parts if part.shape[dimension]] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    shape = list(parts[0].shape)
    shape[dimension] = sum(part.shape[dimension] for part in parts)
    return make("concatenate", parts, parts[0].dtype, shape, dimension=dimension)


def dynamic_slice(x: Value, starts: Sequence[Value], sizes: Axes) -> Value:
    sizes = tuple(sizes)
    return x if sizes == x.shape else make("dynamic_slice", (x, *starts), x.dtype, sizes, slice_sizes=sizes)


def dynamic_update_slice(x: Value, update: Value, starts: Sequence[Value]) -> Value:
    return update if update.shape == x.shape else make("dynamic_update_slice", (x, update, *starts), x.dtype, x.shape)


def gather(
    x: Value,
    indices: Value,
    *,
    offset_dims: Axes,
    collapsed_slice_dims: Axes,
    start_index_map: Axes,
    index_vector_dim: int,
    slice_sizes: Axes,
    operand_batching_dims: Axes = (),
    start_indices_batching_dims: Axes = (),
) -> Value:
    dropped = {*collapsed_slice_dims, *operand_batching_dims}
    shape = [extent for axis, extent in enumerate(indices.shape) if axis != index_vector_dim]
    for position, size in zip(
        offset_dims, (n for axis, n in enumerate(slice_sizes) if axis not in dropped), strict=True
    ):
        shape.insert(position, size)
    return make(
        "gather",
        (x, indices),
        x.dtype,
        shape,
        offset_dims=tuple(offset_dims),
        collapsed_slice_dims=tuple(collapsed_slice_dims),
        operand_batching_dims=tuple(operand_batching_dims),
        start_indices_batching_dims=tuple(start_indices_batching_dims),
        start_index_map=tuple(start_index_map),
        index_vector_dim=index_vector_dim,
        slice_sizes=tuple(slice_sizes),
    )


def identity(combiner: str, dtype: DType) -> Any:
    """The NumPy scalar that `combiner` can be applied to without effect."""
    if combiner in ("add", "or", "xor", "multiply"):
        return np.asarray(combiner == "multiply").astype(dtype.numpy)[()]
    if dtype is BOOL:
        return np.bool_(combiner != "maximum")
    if combiner == "and":
        return np.asarray(-1).astype(dtype.numpy)[()]
    if dtype.is_integer:
        limits = ml_dtypes.iinfo(dtype.numpy)
        return dtype.numpy.type(limits.min if combiner == "maximum" else limits.max)
    infinity = np.asarray(-math.inf if combiner == "maximum" else math.inf).astype(dtype.numpy)[()]
    if np.isnan(infinity):
        finite = ml_dtypes.finfo(dtype.numpy)
        return finite.min if combiner == "maximum" else finite.max
    return infinity


def combiner_region(combiner: str, dtype: DType) -> Graph:
    """The region that applies a combiner of one operand, or "assign"."""
    return build([(dtype, ())] * 2, lambda x, y: y if combiner == "assign" else map(combiner, x, y))


def reduce(x: Value, dimensions: Axes, combiner: str, initial: Value | None = None) -> Value:
    """`initial` is of rank 0, and by default the combiner's identity."""
    if initial is None:
        if not dimensions:
            return x
        initial = constant(identity(combiner, x.dtype), x.dtype)
    return reduce_with([x], [initial], dimensions, combiner_region(combiner, x.dtype), combiner)[0]


def reduce_with(
    inputs: Sequence[Value], initials: Sequence[Value], dimensions: Axes, region: Graph, combiner: str | None = None
) -> list[Value]:
    """A reduction by any region, which the new op owns."""
    shape = tuple([extent for axis, extent in enumerate(inputs[0].shape) if axis not in dimensions])
    attributes = {"dimensions": tuple(sorted(dimensions)), "combiner": combiner}
    return Op("reduce", (*inputs, *initials), [(x.dtype, shape) for x in inputs], attributes, (region,)).results


def cumulative(x: Value, dimension: int, combiner: str, *, reverse: bool = False) -> Value:
    attributes = {"dimension": dimension, "reverse": reverse, "combiner": combiner}
    return Op("cumulative", (x,), (x.type,), attributes, (combiner_region(combiner, x.dtype),)).result


def scatter(
    x: Value,
    indices: Value,
    updates: Value,
    combiner: str,
    *,
    update_window_dims: Axes,
    inserted_window_dims: Axes,
    scatter_dims_to_operand_dims: Axes,
    index_vector_dim: int,
    input_batching_dims: Axes = (),
    scatter_indices_batching_dims: Axes = (),
    unique_indices: bool = False,
    indices_are_sorted: bool = False,
) -> Value:
    attributes = {
        "update_window_dims": tuple(update_window_dims),
        "inserted_window_dims": tuple(inserted_window_dims),
        "input_batching_dims": tuple(input_batching_dims),
        "scatter_indices_batching_dims": tuple(scatter_indices_batching_dims),
        "scatter_dims_to_operand_dims": tuple(scatter_dims_to_operand_dims),
        "index_vector_dim": index_vector_dim,
        "unique_indices": unique_indices,
        "indices_are_sorted": indices_are_sorted,
        "combiner": combiner,
    }
    return Op("scatter", (x, indices, updates), (x.type,), attributes, (combiner_region(combiner, x.dtype),)).result


def index_component(indices: Value, axis: int, position: int) -> Value:
    """One coordinate of every index vector."""
    if axis == indices.rank:
        return indices
    shape = indices.shape[:axis] + indices.shape[axis + 1 :]
    return reshape(slice_axis(indices, axis, position, position + 1), shape)


def scatter_window(op: Op) -> list[int]:
    """A scatter's window, with an extent for every axis of the operand."""
    extents = iter([op.operands[-1].shape[axis] for axis in op.update_window_dims])
    dropped = {*op.inserted_window_dims, *op.input_batching_dims}
    return [1 if axis in dropped else next(extents) for axis in range(op.result.rank)]


def dot_general(
    lhs: Value,
    rhs: Value,
    contracting: tuple[Axes, Axes],
    batching: tuple[Axes, Axes] = ((), ()),
    dtype: DType | None = None,
) -> Value:
    """The result's axes are the batch, the rest of `lhs`, then the rest of `rhs`."""
    shape = [lhs.shape[axis] for axis in batching[0]]
    for side, x in enumerate((lhs, rhs)):
        shape += [n for axis, n in enumerate(x.shape) if axis not in contracting[side] and axis not in batching[side]]
    return make(
        "dot_general",
        (lhs, rhs),
        dtype or lhs.dtype,
        shape,
        lhs_batching_dimensions=tuple(batching[0]),
        rhs_batching_dimensions=tuple(batching[1]),
        lhs_contracting_dimensions=tuple(contracting[0]),
        rhs_contracting_dimensions=tuple(contracting[1]),
    )


def iteration_space(op: Op) -> tuple[Shape, tuple[int, ...]]:
    """The points at which an op does one step of work, and which of those axes it sums or folds over."""
    if op.name == "reduce":
        return op.operands[0].shape, tuple(sorted(op.dimensions))
    if op.name == "dot_general":
        kept = op.result.shape[1:] if "blocks" in op.attributes else op.result.shape
        shape = (*kept, *[op.operands[0].shape[axis] for axis in op.lhs_contracting_dimensions])
        return shape, tuple(range(len(kept), len(shape)))
    return (op.operands[1] if op.name == "dynamic_update_slice" else op.result).shape, ()


def control(name: str, operands: Sequence[Value], regions: Sequence[Graph], **attributes: Any) -> list[Value]:
    """A `while` (regions: condition, body) or a `case`. It has an effect if anything in it has."""
    if any(op.has_effect for region in regions for op in region.ops):
        attributes["has_side_effect"] = True
    return Op(name, operands, [result.type for result in regions[-1].results], attributes, regions).results


def index(value: int) -> Value:
    return constant(value, I32)
