"""Ops that combine or order elements by a region.

A reduction's region is taken to be associative, but not commutative. Updates of one element are applied in order.
"""

import math

import numpy as np

from jax_keel.ir import ops
from support.evaluator.bounded import Bounded, are_exact, is_float, limits, moved, within
from support.evaluator.maps import convert, select, total_order
from support.evaluator.sums import bounded_sum, with_open_zeros
from support.evaluator.table import apply, meaning
from support.evaluator.views import batch_first, pad, window_places, windows, with_part


def _single_op(region):
    """The name of the one op that the region applies to its two parameters, if that is all it does."""
    if len(region.ops) == 1 and region.results == region.ops[0].results:
        if len(region.parameters) == 2 and set(region.ops[0].operands) == set(region.parameters):
            return region.ops[0].name
    return None


def _in_any_order(region, results, steps):
    """The errors are those of a tree. Another order may round as many times as there are steps."""
    exact = ("maximum", "minimum", "select", "compare", "and", "or", "constant", "optimization_barrier")
    if all(op.name in exact for op in region.ops):
        return results
    loosened = lambda x: (x.errors + limits(x.dtype)[0] * np.nan_to_num(abs(x.wide), posinf=0)) * steps
    return [within(x.value, loosened(x)) if is_float(x.dtype) else x for x in results]


def _joined(*parts):
    return moved(lambda *arrays: np.concatenate(arrays, -1), *parts)


def _in_region_types(region, operands):
    return [convert(x, parameter.dtype.numpy) for x, parameter in zip(operands, region.parameters)]


def _is_negative_zero(x):
    return (x.value == 0) & np.signbit(x.wide.real)


def _reduce(region, inputs, initials, axes):
    kept = [axis for axis in range(len(inputs[0].shape)) if axis not in axes]
    shape, steps = tuple(inputs[0].shape[axis] for axis in kept), math.prod(inputs[0].shape[axis] for axis in axes)
    rows = [
        _joined(initial.broadcast_to((*shape, 1)), x.transpose([*kept, *sorted(axes)]).reshape(*shape, steps))
        for x, initial in zip(_in_region_types(region, inputs), _in_region_types(region, initials))
    ]
    if _single_op(region) == "add":
        total = bounded_sum(lambda x: x.sum(-1), rows, steps + 1, rows[0].dtype)
        return [with_open_zeros(total, _is_negative_zero(rows[0])[..., 1:].all(-1))]
    while (length := rows[0].shape[-1]) > 1:
        pairs = apply(region, [x[..., side : length // 2 * 2 : 2] for side in (0, 1) for x in rows])
        rows = [_joined(pair, x[..., -1:]) for pair, x in zip(pairs, rows)] if length % 2 else pairs
    return _in_any_order(region, [x[..., 0] for x in rows], steps)


@meaning("reduce")
def _reduction(op, *operands):
    inputs, initials = operands[: len(op.results)], operands[len(op.results) :]
    totals = _reduce(op.regions[0], inputs, initials, op.dimensions)
    if blocks := getattr(op, "blocks", None):
        # Which steps a block takes is the kernel's choice. Here the first takes all.
        stack = lambda total, initial: np.stack([total, *[np.broadcast_to(initial, total.shape)] * (blocks - 1)])
        totals = [moved(stack, *pair) for pair in zip(totals, initials)]
    return [convert(total, result.dtype.numpy) for total, result in zip(totals, op.results)]


def _running(region, x, axis, reverse):
    """In reverse, an element is still the left operand of those after it."""
    flip = slice(None, None, -1 if reverse else 1)
    x = moved(lambda array: np.moveaxis(array, axis, -1)[..., flip], x)
    length, reach = x.shape[-1], 1
    if _single_op(region) == "add":
        total = bounded_sum(lambda array: array.cumsum(-1), [x], length, x.dtype)
        x = with_open_zeros(total, np.logical_and.accumulate(_is_negative_zero(x), -1))
    else:
        while reach < length:
            x = _joined(x[..., :reach], *apply(region, [x[..., :-reach], x[..., reach:]][flip]))
            reach *= 2
        (x,) = _in_any_order(region, [x], length)
    return moved(lambda array: np.moveaxis(array[..., flip], -1, axis), x)


def _running_in_blocks(op, x, starts):
    flip, steps = slice(None, None, -1 if op.reverse else 1), op.block_steps
    region = ops.combiner_region(op.combiner, op.operands[1].dtype)
    terms, starts = (moved(lambda a: np.moveaxis(a, op.dimension, -1), y) for y in (convert(x, starts.dtype), starts))
    blocks = [
        _joined(starts[..., n : n + 1], terms[..., flip][..., n * steps : (n + 1) * steps])
        for n in range(starts.shape[-1])
    ]
    whole = _joined(*[_running(region, block, -1, False)[..., 1:] for block in blocks])
    return convert(moved(lambda array: np.moveaxis(array[..., flip], -1, op.dimension), whole), x.dtype)


@meaning("cumulative")
def _cumulative(op, x, starts=None):
    region = op.regions[0]
    if starts is not None:
        return _running_in_blocks(op, x, starts)
    return convert(_running(region, *_in_region_types(region, [x]), op.dimension, op.reverse), x.dtype)


def _padded_windows(op, x, fill, gaps, dilations):
    padded = pad(x, fill, *([pair[side] for pair in op.padding] for side in (0, 1)), gaps)
    return windows(padded, range(len(x.shape)), op.window_dimensions, op.window_strides, dilations)


@meaning("reduce_window")
def _reduce_window(op, *operands):
    inputs, initials = operands[: len(op.results)], operands[len(op.results) :]
    rank, gaps = len(inputs[0].shape), [dilation - 1 for dilation in op.base_dilations]
    region, x = op.regions[0], inputs[0]
    # JAX writes a running fold as windows as long as the axis, which would take quadratic time.
    for axis, extent in enumerate(x.shape):
        is_running = math.prod(op.window_dimensions) == op.window_dimensions[axis] == extent > 1
        is_running &= op.padding[axis] in ((extent - 1, 0), (0, extent - 1)) and op.results[0].shape == x.shape
        if is_running and len(inputs) == 1 and {*op.window_strides, *op.base_dilations, *op.window_dilations} == {1}:
            is_identity = _single_op(region) == "add" and initials[0].value == 0
            scanned = _running(region, *_in_region_types(region, inputs), axis, op.padding[axis][0] == 0)
            return scanned if is_identity else apply(region, [*_in_region_types(region, initials), scanned])
    views = [_padded_windows(op, *pair, gaps, op.window_dilations) for pair in zip(inputs, initials)]
    totals = _reduce(region, views, initials, range(rank, 2 * rank))
    if len(inputs) > 1 and is_float(x.dtype):
        # A pool's tangent picks pairs by `>=`, which a NaN keeps from being associative. The order is then free.
        has_nan = np.isnan(views[0].wide).any(tuple(range(rank, 2 * rank)))
        return [total.unsettled_where(has_nan) for total in totals]
    return [with_open_zeros(totals[0])] if _single_op(region) == "add" else totals


def _scatter(region, targets, places, updates):
    """All are flat."""
    if not places.size:
        return targets
    size, name, counts = targets[0].shape[0], _single_op(region), np.bincount(places)
    if name == "subtract" and region.ops[0].operands == region.parameters and counts.max() > 1:
        # Taking several terms away is a sum too.
        name, updates = "add", [Bounded(-x.value, x.error) for x in updates]
    if name == "add" and counts.max() > 1:
        everywhere = np.concatenate([np.arange(size), places])

        def add_up(terms):
            totals = -np.zeros(size, terms.dtype)
            np.add.at(totals, everywhere, terms)
            return totals

        total = bounded_sum(add_up, [_joined(*targets, *updates)], counts.max() + 1, targets[0].dtype)
        return [with_part(targets[0], places, total[places])]
    order = np.argsort(places, kind="stable")
    places, updates = places[order], [x[order] for x in updates]
    is_associative = name in ("maximum", "minimum", "multiply", "and", "or", "xor")
    is_associative |= region.results == region.parameters[len(targets) :]
    while (ranks := np.arange(places.size) - np.searchsorted(places, places)).any() and is_associative:
        odd, is_even = np.flatnonzero(ranks % 2), ranks % 2 == 0
        pairs = apply(region, [x[at] for at in (odd - 1, odd) for x in updates])
        places, updates = places[is_even], [with_part(x, odd - 1, pair)[is_even] for x, pair in zip(updates, pairs)]
    for rank in range(ranks.max() + 1):
        at = places[ranks == rank]
        news = apply(region, [*[x[at] for x in targets], *[x[ranks == rank] for x in updates]])
        targets = [with_part(x, at, new) for x, new in zip(targets, news)]
    return _in_any_order(region, targets, counts.max()) if is_associative else targets


@meaning("scatter")
def _scatter_windows(op, *operands):
    count, region = len(op.results), op.regions[0]
    inputs, indices = _in_region_types(region, operands[:count]), operands[count]
    updates, shape = _in_region_types(region, operands[count + 1 :]), operands[0].shape
    if not inputs[0].value.size or not updates[0].value.size:
        return inputs
    extents = iter([updates[0].shape[axis] for axis in op.update_window_dims])
    dropped = (*op.inserted_window_dims, *op.input_batching_dims)
    sizes = [1 if axis in dropped else next(extents) for axis in range(len(shape))]
    pairs = zip(op.input_batching_dims, op.scatter_indices_batching_dims, strict=True)
    places, fits, is_open = window_places(
        shape, indices, op.index_vector_dim, op.scatter_dims_to_operand_dims, pairs, sizes
    )
    order, kept = batch_first(len(updates[0].shape), op.update_window_dims), np.repeat(fits, math.prod(sizes))
    updates = [x.transpose(order).reshape(-1)[kept] for x in updates]
    results = _scatter(region, [x.reshape(-1) for x in inputs], places.reshape(-1)[kept], updates)
    return [x.reshape(shape).unsettled_where(is_open.any()) for x in results]


@meaning("select_and_scatter")
def _select_and_scatter(op, x, source, initial):
    numbers, rank = Bounded(np.arange(x.value.size).reshape(x.shape)), len(x.shape)
    values, places = (
        _padded_windows(op, array, fill, [0] * rank, [1] * rank).reshape(source.value.size, -1)
        for array, fill in ((x, initial), (numbers, Bounded(-1)))
    )
    best, at = values[:, 0], places[:, 0]
    for step in range(1, values.shape[1]):
        keeps = select(Bounded(at.value < 0), Bounded(False), *apply(op.regions[0], [best, values[:, step]]))
        keeps = select(Bounded(places.value[:, step] < 0), Bounded(True), keeps)
        best, at = select(keeps, best, values[:, step]), select(keeps, at, places[:, step])
    is_picked, target = at.value >= 0, initial.broadcast_to((x.value.size,))
    (total,) = _scatter(op.regions[1], [target], at.value[is_picked], [source.reshape(-1)[is_picked]])
    doubtful = places.value[at.errors > 0]
    return total.reshape(x.shape).unsettled_where(np.isin(numbers.value, doubtful))


def _take(x, order):
    return moved(lambda array: np.take_along_axis(array, order, -1), x)


def _sorted_order(region, rows):
    """A stable merge sort, in which each element finds its place among the other run by bisection."""
    shape, width = rows[0].shape, 1
    order, at = np.broadcast_to(np.arange(shape[-1]), shape), np.arange(shape[-1])
    while width < shape[-1]:
        own, is_left = [_take(x, order) for x in rows], at // width % 2 == 0
        first = np.minimum((at // width ^ 1) * width, shape[-1])
        low, high = (np.broadcast_to(end, shape) for end in (first, np.minimum(first + width, shape[-1])))
        while (is_open := low < high).any():
            middle = np.minimum((low + high) // 2, shape[-1] - 1)
            sides = [np.where(is_left, middle, at), np.where(is_left, at, middle)]
            (is_less,) = apply(region, [_take(x, side) for x in own for side in sides])
            is_after = is_less.value == is_left
            low, high = np.where(is_open & is_after, middle + 1, low), np.where(is_open & ~is_after, middle, high)
        places = at // (2 * width) * (2 * width) + at % width + low - first
        order, width = np.take_along_axis(order, np.argsort(places, -1), -1), 2 * width
    return order


@meaning("sort")
def _sort(op, *operands):
    region, rows = op.regions[0], [moved(lambda array: np.moveaxis(array, op.dimension, -1), x) for x in operands]
    order = _sorted_order(region, [Bounded(x.value) for x in rows])
    rows = [_take(x, order) for x in rows]
    if not are_exact(rows) and order.shape[-1] > 1:
        # Ranges may overlap beyond their neighbours, so each element gets the largest error of its row.
        loose = [Bounded(x.value, x.errors.max(-1, keepdims=True)) for x in rows]
        (is_less,) = apply(region, [x[..., side] for x in loose for side in (slice(1, None), slice(-1))])
        rows = [x.unsettled_where(is_less.errors.any(-1, keepdims=True)) for x in rows]
    return [moved(lambda array: np.moveaxis(array, -1, op.dimension), x) for x in rows]


@meaning("top_k")
def top_k(op, x, *, axis=-1, descending=True, signed_zeros=True):
    """Where a NaN goes depends on its sign, which is open."""
    x = moved(lambda array: np.moveaxis(array, axis, -1), x)
    keys = total_order(x.value if signed_zeros else x.value + x.dtype.type(0)) if is_float(x.dtype) else x.value
    order = np.argsort(~keys if descending else keys, -1, kind="stable")[..., : op.results[0].shape[axis]]
    is_open = ((x.errors > 0) | np.isnan(x.wide)).any(-1, keepdims=True)
    results = _take(x, order), Bounded(order.astype(op.results[1].dtype.numpy))
    return [moved(lambda array: np.moveaxis(array, -1, axis), y.unsettled_where(is_open)) for y in results]
