"""`select_and_scatter`, the gradient of max pooling, as views and maps that fuse with their neighbours."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from jax_keel.ir import ops, regions
from jax_keel.ir.axes import Shape
from jax_keel.ir.dtypes import I32, I64
from jax_keel.ir.graph import Value
from jax_keel.ir.rewrite import rule, rules_in

# A window of up to this many elements is written out as maps, and so are up to this many windows that overlap.
_UNROLLED = 16


@rule(ops.SelectAndScatter)
def expand_select_and_scatter(op: ops.SelectAndScatter) -> Value | None:
    """Each window picks a position. Each element then takes the sources of the windows that picked it, in order."""
    (x, source, initial), (_, combine) = op.operands, op.regions
    if not all(map(regions.is_elementwise, op.regions)):
        return None
    windowed, dtype = op.windowed_axes, op.result.dtype
    source, result = ops.convert(source, dtype), ops.broadcast_in_dim(ops.convert(initial, dtype), x.shape, ())
    overlaps = [-(-size // stride) for size, stride in zip(op.window_dimensions, op.window_strides, strict=True)]
    if math.prod(overlaps) > _UNROLLED:
        picked = _picked_positions(op, windowed, _positions(x.shape, range(x.rank)))
        scatter = ops.Scatter(
            [ops.reshape(result, (x.size,)), picked, source],
            regions=[combine],
            update_window_dims=(),
            inserted_window_dims=(0,),
            scatter_dims_to_operand_dims=(0,),
            index_vector_dim=x.rank,
        )
        return ops.reshape(scatter.result, x.shape)
    positions = _positions(x.shape, windowed)
    picked = _picked_positions(op, windowed, positions)
    for lags in itertools.product(*[reversed(range(overlap)) for overlap in overlaps]):
        is_picked = ops.compare("EQ", _spread(op, picked, ops.constant(-1, picked.dtype), lags), positions)
        combined = regions.lift(combine, (result, _spread(op, source, ops.constant(0, dtype), lags)))[0]
        result = ops.select(is_picked, combined, result)
    return result


def _positions(shape: Shape, axes: Sequence[int]) -> Value:
    """Numbers the elements in row-major order of these axes, and alike along the others."""
    extents = [shape[axis] for axis in axes]
    count = math.prod(extents)
    numbers = ops.reshape(ops.iota(I32 if count < 1 << 31 else I64, (count,), 0), extents)
    return ops.broadcast_in_dim(numbers, shape, axes)


def _picked_positions(op: ops.SelectAndScatter, axes: list[int], positions: Value) -> Value:
    """Padding is never picked, and a window that holds nothing else gives -1."""
    x, select, shape = op.operands[0], op.regions[0], op.operands[1].shape
    low, high = ([pair[side] for pair in op.padding] for side in (0, 1))
    fills = [ops.constant(0, x.dtype), ops.constant(-1, positions.dtype)]
    padded = [ops.pad(array, fill, low, high) for array, fill in zip((x, positions), fills, strict=True)]

    def pick(held: Value, held_at: Value, offered: Value, offered_at: Value, checked: bool = True) -> list[Value]:
        keeps = regions.lift(select, (held, offered))[0]
        if checked:
            zero = ops.splat_like(0, held_at)
            keeps = ops.And.of(keeps, ops.compare("GE", held_at, zero))
            keeps = ops.Or.of(keeps, ops.compare("LT", offered_at, zero))
        return [ops.select(keeps, held, offered), ops.select(keeps, held_at, offered_at)]

    if math.prod(op.window_dimensions) > _UNROLLED:
        sizes, strides = ([values[axis] for axis in axes] for values in (op.window_dimensions, op.window_strides))
        views = [ops.windows(array, axes, sizes, strides, [1] * len(axes)) for array in padded]
        region = ops.build([fill.type for fill in fills] * 2, pick)
        return ops.reduce_with(views, fills, range(x.rank, x.rank + len(axes)), region).results[1]
    best: list[Value] = []
    for starts in itertools.product(*map(range, op.window_dimensions)):
        limits = [at + (n - 1) * stride + 1 for at, n, stride in zip(starts, shape, op.window_strides, strict=True)]
        value, position = (ops.slice(array, starts, limits, op.window_strides) for array in padded)
        best = pick(best[0], best[1], value, position, padded[0] is not x) if best else [value, position]
    return best[1]


def _spread(op: ops.SelectAndScatter, per_window: Value, fill: Value, lags: Sequence[int]) -> Value:
    """For each element, the value of the window that starts `lags` strides before the last one that can hold it."""
    shape, strides = op.result.shape, op.window_strides
    befores = [pair[0] for pair in op.padding]
    firsts = [before // stride for before, stride in zip(befores, strides, strict=True)]
    ends = [-(-(before + extent) // stride) for before, extent, stride in zip(befores, shape, strides, strict=True)]
    low = [lag - first for lag, first in zip(lags, firsts, strict=True)]
    high = [end - lag - windows for end, lag, windows in zip(ends, lags, per_window.shape, strict=True)]
    shifted = ops.pad(per_window, fill, low, high)
    pairs = list(zip(shifted.shape, strides, strict=True))
    repeated = ops.broadcast_in_dim(shifted, [n for pair in pairs for n in pair], range(0, 2 * len(shape), 2))
    starts = [before % stride for before, stride in zip(befores, strides, strict=True)]
    limits = [start + extent for start, extent in zip(starts, shape, strict=True)]
    return ops.slice(ops.reshape(repeated, [math.prod(pair) for pair in pairs]), starts, limits)


RULES = rules_in(globals())
