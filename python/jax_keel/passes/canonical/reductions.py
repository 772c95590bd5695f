"""Names the combiner of each op that has one, and turns windowed reductions into cumulative or plain ones."""

from __future__ import annotations

import math

from jax_keel.analysis.numerics import is_exactly
from jax_keel.ir import ops, regions
from jax_keel.ir.graph import Value
from jax_keel.ir.rewrite import Replacement, rule, rules_in

# A window of up to this many elements is folded in order, as on stock. Vectors run across windows, not within them.
_ORDERED_WINDOW = 32


@rule(ops.Reduce, ops.ReduceWindow, ops.Scatter)
def convert_to_region_types(op: ops.Reduce | ops.ReduceWindow | ops.Scatter) -> Replacement:
    """StableHLO lets a region compute in a wider type than its operands'."""
    count = len(op.results)
    wanted = [parameter.dtype for parameter in op.regions[0].parameters[:count]]
    if all(x.dtype is dtype for x, dtype in zip(op.operands, wanted, strict=False)):
        return None
    operands = list(op.operands)
    for position, dtype in enumerate(wanted):
        for slot in (position, position - count):
            operands[slot] = ops.convert(operands[slot], dtype)
    return op.like(operands).results


@rule(ops.Reduce)
def name_reduce_combiner(op: ops.Reduce) -> None:
    op.combiner = op.combiner or regions.combiner(op.regions[0])


@rule(ops.Reduce)
def free_the_order_of_extremes(op: ops.Reduce) -> None:
    """A combiner lets lanes and blocks meet in any order, and the first NaN must win all the same."""
    if op.combiner in ("argmax", "argmin") and op.result.dtype.is_float:
        op.regions = [regions.extreme_region(op.combiner, *[x.dtype for x in op.results], in_any_order=True)]


@rule(ops.Scatter)
def name_scatter_combiner(op: ops.Scatter) -> Replacement:
    if op.combiner:
        return None
    region, count = op.regions[0], len(op.results)
    if region.results == region.parameters[:count] and not op.has_effect:
        return op.operands[:count]
    if count > 1:
        return None
    last = region.results[0].producer
    if isinstance(last, ops.Subtract) and last.operands == region.parameters:
        x, indices, updates = op.operands
        return ops.scatter(x, indices, ops.Negate.of(updates), "add", **vars(op))
    op.combiner = "assign" if region.results == region.parameters[1:] else regions.combiner(region)
    return None


@rule(ops.ReduceWindow)
def recognise_cumulative(op: ops.ReduceWindow) -> Value | None:
    """JAX writes a cumulative op as a window as long as the axis, over an array padded on one side.

    The initial value is applied once, on the left, however much of the window is padding.
    """
    x, initial, region = op.operands[0], op.operands[-1], op.regions[0]
    axes = op.windowed_axes
    if len(op.results) > 1 or len(axes) != 1 or {*op.window_strides, *op.window_dilations, *op.base_dilations} != {1}:
        return None
    axis = axes[0]
    reach = op.window_dimensions[axis] - 1
    if reach < x.shape[axis] - 1 or op.padding[axis] not in ((reach, 0), (0, reach)):
        return None
    if not regions.is_elementwise(region):
        return None
    combiner = regions.combiner(region)
    start = ops.splat_value(initial)
    is_identity = combiner and start is not None and start == ops.identity(combiner, x.dtype)
    if is_identity and combiner == "add" and not is_exactly(start, ops.neutral(combiner, x.dtype)):
        # All that a +0 does is to turn a sum of -0 into +0. Done to the terms, that takes no pass of its own.
        x = ops.Add.of(x, ops.broadcast_in_dim(initial, x.shape, ()))
    reverse = op.padding[axis][0] == 0
    scanned = ops.Cumulative([x], None, [region], dimension=axis, reverse=reverse, combiner=combiner).result
    if is_identity:
        return scanned
    return regions.lift(region, (ops.broadcast_in_dim(initial, x.shape, ()), scanned))[0]


@rule(ops.ReduceWindow)
def trim_windows(op: ops.ReduceWindow) -> Value | None:
    """Drops the first and last places of a window where they hold padding at every position, as on a short axis.

    Padding must change nothing: it is the combiner's identity, or the combiner is a maximum or a minimum.
    """
    x, initial, combiner = op.operands[0], op.operands[-1], regions.combiner(op.regions[0])
    if len(op.results) > 1 or not combiner or x.dtype.is_complex or not op.result.size or set(op.base_dilations) != {1}:
        return None
    if combiner not in ("maximum", "minimum") and ops.splat_value(initial) != ops.identity(combiner, x.dtype):
        return None
    sizes, padding = list(op.window_dimensions), list(op.padding)
    for axis, (low, high) in enumerate(op.padding):
        size, step = sizes[axis], op.window_dilations[axis]
        travel = (op.result.shape[axis] - 1) * op.window_strides[axis]
        first, stop = max(-((travel - low) // step), 0), min(-(-(low + x.shape[axis]) // step), size)
        if first < stop:
            sizes[axis], padding[axis] = stop - first, (low - first * step, high - (size - stop) * step)
    if sizes == list(op.window_dimensions):
        return None
    trimmed = op.like(op.operands, window_dimensions=tuple(sizes), padding=tuple(padding)).result
    if math.prod(sizes) == 1 and combiner == "add":
        # A sum of one term would keep its -0.
        return ops.Add.of(ops.broadcast_in_dim(initial, trimmed.shape, ()), trimmed)
    return trimmed


@rule(ops.ReduceWindow)
def reduce_over_windows(op: ops.ReduceWindow) -> Replacement:
    """reduce_window(x) = reduce(windows(pad(x)))"""
    count, rank, axes = len(op.results), op.result.rank, op.windowed_axes
    inputs, initials = op.operands[:count], op.operands[count:]
    low, high = ([pair[side] for pair in op.padding] for side in (0, 1))
    gaps = [dilation - 1 for dilation in op.base_dilations]
    sizes, strides, dilations = (
        [values[axis] for axis in axes] for values in (op.window_dimensions, op.window_strides, op.window_dilations)
    )
    views = [
        ops.windows(ops.pad(x, initial, low, high, gaps), axes, sizes, strides, dilations)
        for x, initial in zip(inputs, initials, strict=True)
    ]
    region = op.regions[0]
    folded = ops.reduce_with(views, initials, range(rank, rank + len(axes)), region, regions.combiner(region))
    folded.in_order = math.prod(sizes) <= _ORDERED_WINDOW
    return folded.results


@rule(ops.Reduce)
def reduce_over_no_axis(op: ops.Reduce) -> Replacement:
    """With one element for each result, the region is applied once. As on stock, a sum of a lone -0 stays -0."""
    count, region = len(op.results), op.regions[0]
    if op.operands[0].size != op.result.size or not regions.is_elementwise(region):
        return None
    shape = op.result.shape
    inputs = [ops.reshape(x, shape) for x in op.operands[:count]]
    if count == 1 and op.combiner and ops.splat_value(op.operands[1]) == ops.identity(op.combiner, op.result.dtype):
        return inputs
    return regions.lift(region, [*[ops.broadcast_in_dim(x, shape, ()) for x in op.operands[count:]], *inputs])


RULES = rules_in(globals())
