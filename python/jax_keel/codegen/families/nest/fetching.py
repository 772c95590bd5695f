"""Fetches the coming rows of a sweep down columns, where the CPU would start on them too late.

Its own prefetcher does not follow long strides, and a large body keeps it from running ahead to the next row's loads.
"""

from __future__ import annotations

from jax_keel.codegen import access
from jax_keel.codegen import index as indexing
from jax_keel.codegen.expression import Load, walk
from jax_keel.codegen.families.nest.body import Stage
from jax_keel.codegen.families.nest.loops import Loops
from jax_keel.codegen.point import Point
from jax_keel.codegen.strips import cycles
from jax_keel.codegen.types import I8
from jax_keel.machine.costs import LINE_BYTES

ROWS_AHEAD = 4
# For a vector. With less arithmetic, the loads of several rows are under way at once.
LEAST_CYCLES = 12
# Between rows, and of the whole array. A core's own caches hold a smaller one.
LEAST_STRIDE_BYTES, LEAST_BYTES = 1024, 1 << 20


def loads_to_fetch(stage: Stage, loops: Loops) -> dict[Load, int]:
    """The loads of whole vectors from arrays beyond the core's caches, each with the bytes from one row to the next."""
    if loops.is_generic or not loops.vector or loops.vector in loops.reduced or not loops.reduced:
        return {}
    step, nodes = loops.reduced[-1], [*stage.values, *[node for fold, _ in stage.folds for node in fold.inputs]]
    if step in loops.unrolled or step.extent < 4 * ROWS_AHEAD or cycles(nodes) < LEAST_CYCLES:
        return {}
    found = {}
    for load, _ in walk(nodes):
        if type(load) is Load and load.per_byte == 1 and all(atom in loops.bindings for atom in load.address.terms):
            address = indexing.substitute(load.address, loops.bindings)
            stride, is_large = address.stride(step) * load.dtype.size, load.size * load.dtype.size > LEAST_BYTES
            if address.stride(loops.vector) == 1 and abs(stride) >= LEAST_STRIDE_BYTES and is_large:
                found[load] = stride
    return found


def fetch(point: Point, loads: dict[Load, int]) -> None:
    b = point.b
    for load, stride in loads.items():
        first = access.spread(point.resolve(load.address)).uniform * load.dtype.size
        start = access.advance(b, b.buffer(load.buffer), I8, first + ROWS_AHEAD * stride)
        for line in range(0, point.lanes * load.dtype.size, LINE_BYTES):
            b.prefetch(b.offset(start, I8, line))
