"""A small program's scatter as plain loops that read their extents, so that a new shape needs no LLVM.

It takes the updates in the order of the scatter family, and so gives the same bits.
"""

from __future__ import annotations

import contextlib

from jax_keel.codegen import elements
from jax_keel.codegen import index as indexing
from jax_keel.codegen.builder import KernelBuilder
from jax_keel.codegen.index import Axis
from jax_keel.codegen.lowering import Lowering
from jax_keel.codegen.point import Point, counter, lane_index
from jax_keel.codegen.types import BOOL, I64, U64
from jax_keel.ir import ops
from jax_keel.ir.kernel import Kernel
from jax_keel.machine import costs
from jax_keel.machine.target import Target

# So many elements or vectors take about as long as the call of an eager op does.
MOST_STEPS = 2048
_STEP_CYCLES = 4


def schedule(fusion: ops.Fusion, target: Target) -> Kernel | None:
    """None for several arrays, a batch, windows that come before the indices' axes, or too many updates."""
    op, region = fusion.lead, fusion.regions[0]
    assert isinstance(op, ops.Scatter)
    array, indices, updates, *more = op.operands
    entries, dtype = updates.rank - len(op.update_window_dims), array.dtype
    if more or op.input_batching_dims or op.update_window_dims != tuple(range(entries, updates.rank)):
        return None
    lanes = target.lanes(max(dtype.size, 4))
    if op.offsets.get(updates.rank - 1) != array.rank - 1 or updates.shape[-1] % lanes:
        lanes = 1
    if updates.size > MOST_STEPS * lanes or not indices.size:
        return None

    b, lowering, strides = KernelBuilder(target, generic=True), Lowering(region), indexing.strides(array.shape)
    axes = [Axis(extent) for extent in updates.shape]
    place, buffer = tuple(map(indexing.of, axes)), b.buffer(len(region.parameters))
    within = indexing.combine([(place[axis], strides[dimension]) for axis, dimension in op.offsets.items()])
    with contextlib.ExitStack() as nest:

        def enter(point: Point, axis: Axis, width: int = 1) -> Point:
            if axis.extent == 1:
                return point
            loop = nest.enter_context(b.loop(0, b.extent(axis.extent), width))
            return point.at({axis: counter(loop.index, axis.extent - width + 1) + lane_index(width)}, lanes=width)

        point, is_inside, offset = Point(b), b.constant(BOOL, 1), b.constant(I64, 0)
        for axis in axes[:entries]:
            point = enter(point, axis)
        vector = lowering.index_vector(indices, place[:entries], op.index_vector_dim)
        for dimension, at in zip(op.scatter_dims_to_operand_dims, vector, strict=True):
            # A negative start is a huge unsigned one.
            start = point.register(lowering.element(indices, at)).to(U64)
            is_inside &= start < b.extent(array.shape[dimension] - op.window[dimension] + 1).bitcast(U64)
            offset += start.bitcast(I64) * b.extent(strides[dimension])
        nest.enter_context(b.when(is_inside))
        point = point.at({})
        for axis in axes[entries:]:
            point = enter(point, axis, lanes if axis is axes[-1] else 1)
        address = within + counter(offset, max(array.size - within.high, 1))
        value = point.value(lowering.element(updates, place))
        if op.combiner != "assign":
            (value,) = elements.apply_region(b, op.regions[0], [point.load(dtype, buffer, array.size, address), value])
        point.store(dtype, value, buffer, address)
    seconds = costs.seconds(updates.size // lanes * _STEP_CYCLES)
    return b.kernel(seconds=seconds, updates=[(0, region.parameters.index(array))])
