"""Scatter, in place. Each element takes its updates in row-major order of their indices, whatever the threads.

    for each chunk:                          a batch, a strip of columns, or a range of target rows
      for each block of 64 index vectors:    as vectors: where each window starts, and whether it is wanted
        for each that is wanted:             a loop over the bits of a mask, so no branch depends on an index
          combine the window                 as vectors

A window that is partly out of range is dropped whole, as XLA does.
"""

from __future__ import annotations

import math

from jax_keel.codegen import elements
from jax_keel.codegen import index as indexing
from jax_keel.codegen.builder import KernelBuilder
from jax_keel.codegen.index import ZERO, Index
from jax_keel.codegen.llvm.instructions import Reg
from jax_keel.codegen.lowering import Lowering
from jax_keel.codegen.point import Point, counter, lane_index
from jax_keel.codegen.strips import MOST_LANES, Span, cycles, strip_count, vector_at
from jax_keel.codegen.types import BOOL, I32, I64, U32, U64, integer
from jax_keel.ir import ops
from jax_keel.ir.kernel import Kernel
from jax_keel.machine import costs, splitting
from jax_keel.machine.target import Target

# The bits of a mask.
_BLOCK = 64
_UNROLLED = 4
# A strip of columns is long enough for the hardware to prefetch.
_STRIP_BYTES = 2048
# Every range of target rows reads all indices. It must have this many cycles of work for each index that it reads.
_CYCLES_PER_SCAN = 6


def schedule(fusion: ops.Fusion, target: Target) -> Kernel:
    return _Scatter(fusion, target).kernel()


class _Scatter:
    def __init__(self, fusion: ops.Fusion, target: Target) -> None:
        region = fusion.regions[0]
        assert isinstance(fusion.lead, ops.Scatter)
        self.op = op = fusion.lead
        count = len(op.results)
        indices, updates = op.operands[count], op.operands[count + 1 :]
        self.b = KernelBuilder(target)
        self.shape = op.result.shape
        self.dtypes = [result.dtype for result in op.results]
        self.pairs = [
            (region.results.index(result), region.parameters.index(operand))
            for result, operand in zip(op.results, op.operands, strict=False)
        ]
        self.buffers = [self.b.buffer(len(region.parameters) + result) for result, _ in self.pairs]
        self.lanes = min(target.lanes(max(dtype.size for dtype in self.dtypes)), MOST_LANES)

        place, within = self._lay_out(updates[0].shape)
        self.address = indexing.flatten(within, self.shape)
        lowering = Lowering(region)
        self.updates = [lowering.element(update, place) for update in updates]
        batch = tuple([at for axis, at in enumerate(place) if axis not in op.update_window_dims])
        vector = lowering.index_vector(indices, batch, op.index_vector_dim)
        self.starts = dict(
            zip(op.scatter_dims_to_operand_dims, [lowering.element(indices, at) for at in vector], strict=True)
        )
        self.offset_type = I32 if op.result.size < 1 << 31 else I64
        self.offsets = self.b.stack(_BLOCK * self.offset_type.size)
        # Single elements are computed as vectors too, with their indices, and wait here.
        is_scalar = self.columns.extent * self.rows.extent == 1
        self.staged = [self.b.stack(_BLOCK * dtype.size) for dtype in self.dtypes if is_scalar]

    def _lay_out(self, extents: tuple[int, ...]) -> tuple[tuple[Index, ...], list[Index]]:
        """Sorts the updates' axes into four loops. Gives the place in the updates, and in the result less the start."""
        op, indexed = self.op, self.op.scatter_dims_to_operand_dims
        dimension_of, self.window = op.offsets, op.window
        scattered = [axis for axis in range(len(extents)) if axis not in dimension_of]
        for dimension, axis in zip(op.input_batching_dims, op.scatter_indices_batching_dims, strict=True):
            dimension_of[scattered[axis - (axis > op.index_vector_dim)]] = dimension

        self.moving = [dimension for dimension in indexed if self.window[dimension] < self.shape[dimension]]
        outer, entries, inner = [], [], []
        for axis in (axis for axis, extent in enumerate(extents) if extent > 1):
            if axis not in dimension_of:
                entries.append(axis)
            elif axis in scattered or (
                dimension_of[axis] not in self.moving and dimension_of[axis] < max(self.moving, default=0)
            ):
                outer.append(axis)
            else:
                inner.append(axis)
        # Trailing axes that the window covers whole are one run of memory. A short last axis takes them along.
        first = max(len(inner) - 1, 0)
        while (
            first
            and extents[inner[first]] == self.shape[dimension_of[inner[first]]]
            and math.prod(extents[axis] for axis in inner[first:]) < 4 * self.lanes
        ):
            first -= 1
        self.columns_are_fixed = all(dimension_of[axis] not in self.moving for axis in inner[first:])

        loops, place = indexing.group_axes(extents, (outer, entries, inner[:first], inner[first:]))
        self.outer, self.entries, self.rows, self.columns = loops
        within = [ZERO] * len(self.shape)
        for axis, dimension in dimension_of.items():
            within[dimension] = place[axis]
        return place, within

    def kernel(self) -> Kernel:
        b = self.b
        vectors = -(-self.columns.extent // self.lanes)
        per_strip = _STRIP_BYTES // b.target.vector_bytes if self.columns_are_fixed else vectors
        strips = strip_count(self.columns, per_strip * self.lanes, self.lanes)
        window_cycles = 2 + self.rows.extent * vectors * (2 + cycles(self.updates))

        # Windows that start in different ranges of an axis where they have one element cannot meet.
        self.owned = max((d for d in self.moving if self.window[d] == 1), key=self.shape.__getitem__, default=None)
        ranges = 1
        if self.owned is not None:
            room = splitting.COSTLY_CHUNKS // (self.outer.extent * strips)
            worth = int(window_cycles / strips / _CYCLES_PER_SCAN)
            ranges = 1 << max(min(room, worth, self.shape[self.owned]), 1).bit_length() - 1
        self.ranges = ranges

        grid = (self.outer.extent, strips, ranges)
        with b.loop(b.begin, b.end) as loop:
            outer, strip, self.range = indexing.unflatten(counter(loop.index, math.prod(grid)), grid)
            self.strip = Span.strip(Point(b), self.columns, per_strip * self.lanes, self.lanes, strip)
            self._blocks(Point(b).at({self.outer: outer}))
        seconds = costs.seconds(self.outer.extent * self.entries.extent * window_cycles)
        return b.kernel(chunks=math.prod(grid), seconds=seconds, updates=self.pairs)

    def _blocks(self, point: Point) -> None:
        b, total = self.b, self.entries.extent
        lanes = min(b.target.lanes(4), total)
        whole, rest = divmod(total, lanes)
        per_block = _BLOCK // lanes
        blocks = -(-total // (per_block * lanes))
        with b.loop(0, blocks) as outer:
            first = counter(outer.index, blocks) * per_block if blocks > 1 else ZERO
            start = point.index(first)
            stop = b.minimum(start + per_block, whole)
            with b.loop(start, stop, carried=[b.constant(U64, 0)], may_be_empty=rest > 0) as loop:
                loop.next = [
                    loop.carried[0] | self._scan(point, counter(loop.index, whole) * lanes, first * lanes, lanes)
                ]
            wanted = loop.results[0]
            if rest:
                (wanted,) = b.choose(
                    outer.index.eq(blocks - 1),
                    lambda: [loop.results[0] | self._scan(point, ZERO + whole * lanes, first * lanes, rest)],
                    lambda: loop.results,
                )

            self._apply(point, start * lanes, wanted)

    def _apply(self, point: Point, first: Reg, wanted: Reg) -> None:
        """Applies the entries of a block whose bits are set."""
        b = self.b

        def update(slot: Reg) -> None:
            self._update(point.at({self.entries: counter(first + slot, self.entries.extent)}), slot)

        def take_lowest(carried: list[Reg]) -> list[Reg]:
            update(b.intrinsic("cttz", carried[0], flags=[b.constant(BOOL, 1)]).bitcast(I64))
            return [carried[0] & (carried[0] - 1)]

        def take_all() -> list[Reg]:
            with b.loop(0, _BLOCK, _UNROLLED) as loop:
                for step in range(_UNROLLED):
                    update(loop.index + step)
            return [wanted.like(0)]

        is_short = self.staged or (
            self.rows.extent == 1 and self.columns.extent <= self.lanes and cycles(self.updates) < 8
        )
        if is_short and self.entries.extent >= _BLOCK:
            # Finding a bit takes as long as updating one vector.
            (wanted,) = b.choose((~wanted).eq(0), take_all, lambda: [wanted])
        b.repeat([wanted], lambda carried: carried[0].ne(0), take_lowest)

    def _scan(self, outer: Point, entry: Index, block: Index, lanes: int) -> Reg:
        """Notes where the windows of `lanes` entries start. Gives the bits of those that this chunk applies."""
        b, point = self.b, vector_at(outer, self.entries, entry, lanes)
        wanted, offset = b.constant(BOOL, 1), b.constant(self.offset_type, 0)
        for dimension, node in self.starts.items():
            start = point.register(node)
            # A negative start is a huge unsigned one.
            unsigned = U64 if start.type.bits == 64 or self.offset_type is I64 else U32
            start = start.to(unsigned)
            span = self.shape[dimension] - self.window[dimension] + 1
            if dimension == self.owned and self.ranges > 1:
                low, high = (point.index((self.range + side) * span // self.ranges).to(unsigned) for side in (0, 1))
                wanted &= start - low < high - low
            else:
                wanted &= start < span
            offset += start.to(self.offset_type) * indexing.strides(self.shape)[dimension]
        slot = point.index(entry - block)
        b.store(b.splat(offset, lanes), b.offset(self.offsets, self.offset_type, slot))
        for dtype, node, stage in zip(self.dtypes, self.updates, self.staged, strict=False):
            point.store(dtype, point.value(node), stage, entry - block + lane_index(lanes))
        return b.splat(wanted, lanes).bitcast(integer(lanes, signed=False)).to(U64) << slot.bitcast(U64)

    def _update(self, point: Point, slot: Reg) -> None:
        b, size = self.b, self.op.result.size
        offset = b.load(self.offset_type, b.offset(self.offsets, self.offset_type, slot)).to(I64)
        address = self.address + counter(offset, size - self.address.high if self.address.high < size else 1)

        def combine(at: Point, _: Reg) -> None:
            if self.staged:
                staged = zip(self.dtypes, self.staged, strict=True)
                values = [at.load(dtype, stage, _BLOCK, counter(slot, _BLOCK)) for dtype, stage in staged]
            else:
                values = [at.value(node) for node in self.updates]
            targets = list(zip(self.dtypes, self.buffers, strict=True))
            if self.op.combiner != "assign":
                old = [at.load(dtype, buffer, size, address) for dtype, buffer in targets]
                values = elements.apply_region(b, self.op.regions[0], [*old, *values])
            for (dtype, buffer), value in zip(targets, values, strict=True):
                at.store(dtype, value, buffer, address)

        Span.whole(point, self.rows).each(point, lambda row, _: self.strip.vectors(row, self.lanes, combine))
