"""Scatter, in place. Each element takes its updates in row-major order of their indices, whatever the threads.

    for each chunk:                          a batch, a strip of columns, or a range of target rows
      for each block of 64 index vectors:    as vectors: where each window starts, and whether it is wanted
        for each that is wanted:             a loop over the bits of a mask, so no branch depends on an index
          combine the window                 as vectors

Ranges of target rows all read every index, so those that a thread claims together are taken as one. Among many threads,
the windows that each wants lie far apart. If they come from memory, they wait in a queue while they are fetched.

A window that is partly out of range is dropped whole, as XLA does.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from jax_keel.codegen import elements
from jax_keel.codegen import index as indexing
from jax_keel.codegen.builder import KernelBuilder
from jax_keel.codegen.expression import Apply, Load, Node
from jax_keel.codegen.index import ZERO, Index
from jax_keel.codegen.llvm.instructions import Reg
from jax_keel.codegen.lowering import Lowering
from jax_keel.codegen.point import Point, counter, lane_index
from jax_keel.codegen.strips import MOST_LANES, Span, cycles, strip_count, vector_at
from jax_keel.codegen.types import BOOL, I8, I32, I64, U32, U64, integer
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
# A range for a thread that would be idle need only have as much work as its reading takes.
_SCAN_CYCLES = 0.75
# To update a single element of an array that a core's own caches hold, and of a larger one.
_ELEMENT_CYCLES, _FAR_ELEMENT_CYCLES = 4, 12
# In shorter ranges of single elements, and of longer windows, many updates would go to lines that two threads write.
_RANGE_BYTES, _ROW_RANGE_BYTES = 8192, 1024
# The queue pays for arrays that no cache holds. With fewer ranges, each wants so many windows that the hardware finds
# them in time.
_CACHED_BYTES, _QUEUED_RANGES = 16 << 20, 4
# So much of a window is fetched ahead. The hardware goes on from there.
_FETCHED_BYTES = 256


def schedule(fusion: ops.Fusion, target: Target, *, threads: int = 1) -> Kernel:
    return _Scatter(fusion, target).kernel(threads)


def _plain_loads(nodes: Sequence[Node]) -> Iterator[Load]:
    """Those that only maps lead to, and whose address can so be computed at any point."""
    pending, seen = list(nodes), set(nodes)
    for node in pending:
        if type(node) is Load:
            yield node
        elif type(node) is Apply:
            pending += [x for x in dict.fromkeys(node.arguments) if x not in seen]
            seen.update(node.arguments)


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
        self.is_far = sum(x.nbytes for x in region.parameters) > _CACHED_BYTES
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

    def kernel(self, threads: int) -> Kernel:
        b = self.b
        vectors = -(-self.columns.extent // self.lanes)
        per_strip = _STRIP_BYTES // b.target.vector_bytes if self.columns_are_fixed else vectors
        strips = strip_count(self.columns, per_strip * self.lanes, self.lanes)
        window_cycles = 2 + self.rows.extent * vectors * (2 + cycles(self.updates))

        # Windows that start in different ranges of an axis where they have one element cannot meet.
        self.owned = max((d for d in self.moving if self.window[d] == 1), key=self.shape.__getitem__, default=None)
        grid = (self.outer.extent, strips)
        self.ranges = ranges = self._count_ranges(math.prod(grid), window_cycles / strips, threads)
        self.is_queued = self.is_far and min(ranges, threads) >= _QUEUED_RANGES and not self.staged
        first, stop = (b.begin // ranges, (b.end + (ranges - 1)) // ranges) if ranges > 1 else (b.begin, b.end)
        with b.loop(first, stop) as loop:
            outer, strip = indexing.unflatten(counter(loop.index, math.prod(grid)), grid)
            if self.owned is not None and ranges > 1:
                base = loop.index * ranges
                claimed = b.maximum(b.begin - base, 0), b.minimum(b.end - base, ranges)
                self.bounds = [number * self.shape[self.owned] // ranges for number in claimed]
            self.strip = Span.strip(Point(b), self.columns, per_strip * self.lanes, self.lanes, strip)
            self._blocks(Point(b).at({self.outer: outer}))
        seconds = costs.seconds(self.outer.extent * self.entries.extent * window_cycles)
        return b.kernel(chunks=math.prod(grid) * ranges, seconds=seconds, updates=self.pairs)

    def _count_ranges(self, others: int, window_cycles: float, threads: int) -> int:
        """`others` is the number of chunks without them."""
        if self.owned is None:
            return 1
        if self.staged:
            return self._count_element_ranges(others, threads)
        rows = self.shape[self.owned]
        cheap = min(splitting.COSTLY_CHUNKS // others, int(window_cycles / _CYCLES_PER_SCAN), rows)
        ranges = 1 << max(cheap, 1).bit_length() - 1
        if threads == 1:
            return ranges
        if self.is_far:
            elements_each = self.rows.extent * self.columns.extent * self.outer.extent / others
            window_cycles += elements_each * sum(x.size for x in self.dtypes) / costs.MEMORY_BANDWIDTH
        scan = _SCAN_CYCLES + cycles(list(self.starts.values())) / self.b.target.lanes(4)
        busy = splitting.busy_threads(threads, others * self.entries.extent * window_cycles)
        return max(ranges, min(-(-busy // others), int(window_cycles / scan), self._most_ranges(_ROW_RANGE_BYTES)))

    def _most_ranges(self, least_bytes: int) -> int:
        """As many as each have a row, and so many bytes on end."""
        assert self.owned is not None
        rows, stride = self.shape[self.owned], indexing.strides(self.shape)[self.owned]
        return min(rows, rows * stride * min(dtype.size for dtype in self.dtypes) // least_bytes)

    def _count_element_ranges(self, others: int, threads: int) -> int:
        """Of single elements. Every range computes all values too, so there are only as many as keep threads busy."""
        is_cached = sum(x.nbytes for x in self.op.results) <= others * self.b.target.l2_bytes
        each = _ELEMENT_CYCLES if is_cached else _FAR_ELEMENT_CYCLES
        busy = min(threads, int(others * self.entries.extent * each / splitting.THREAD_CYCLES / 2))
        scan = _SCAN_CYCLES / 2 + cycles([*self.starts.values(), *self.updates]) / self.lanes
        return max(min(-(-busy // others), int(each / scan), self._most_ranges(_RANGE_BYTES)), 1)

    def _blocks(self, point: Point) -> None:
        b, total = self.b, self.entries.extent
        lanes = min(b.target.lanes(4), total)
        whole, rest = divmod(total, lanes)
        per_block = _BLOCK // lanes
        blocks = -(-total // (per_block * lanes))
        is_queued = self.is_queued
        with b.loop(0, blocks, carried=[b.constant(I64, 0)] * is_queued) as outer:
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
            if is_queued:
                outer.next = [self._queue(point, start * lanes, wanted, outer.carried[0], outer.index.eq(blocks - 1))]
            else:
                self._apply(point, start * lanes, wanted)

    def _entry(self, point: Point, number: Reg) -> Point:
        return point.at({self.entries: counter(number, self.entries.extent)})

    def _offset(self, slot: Reg) -> Reg:
        return self.b.load(self.offset_type, self.b.offset(self.offsets, self.offset_type, slot)).to(I64)

    def _lowest(self, bits: Reg) -> Reg:
        return self.b.intrinsic("cttz", bits, flags=[self.b.constant(BOOL, 1)]).bitcast(I64)

    def _queue(self, point: Point, first: Reg, wanted: Reg, waiting: Reg, is_last: Reg) -> Reg:
        """Queues a block's wanted entries, and applies the queue if it is long enough. Gives its new length."""
        b = self.b
        numbers, offsets = (b.stack(2 * _BLOCK * I64.size) for _ in range(2))

        def add_lowest(carried: list[Reg]) -> list[Reg]:
            bits, count = carried
            slot = self._lowest(bits)
            offset = self._offset(slot)
            b.store(first + slot, b.offset(numbers, I64, count))
            b.store(offset, b.offset(offsets, I64, count))
            self._fetch(self._entry(point, first + slot), offset)
            return [bits & (bits - 1), count + 1]

        def apply_all() -> list[Reg]:
            with b.loop(0, count, may_be_empty=True) as loop:
                number, offset = (b.load(I64, b.offset(x, I64, loop.index)) for x in (numbers, offsets))
                self._update(self._entry(point, number), offset)
            return [count.like(0)]

        _, count = b.repeat([wanted, waiting], lambda carried: carried[0].ne(0), add_lowest)
        return b.choose((count >= _BLOCK) | is_last, apply_all, lambda: [count])[0]

    def _fetch(self, point: Point, offset: Reg) -> None:
        """The start of a window, in the results and in the arrays that its values come from."""
        b = self.b
        corner = point.at({self.rows: ZERO, self.columns: counter(self.strip.first, self.columns.extent)})
        places = [
            (buffer, dtype, self._address(offset)) for buffer, dtype in zip(self.buffers, self.dtypes, strict=True)
        ]
        places += [
            (b.buffer(load.buffer), load.dtype, load.address // load.per_byte)
            for load in _plain_loads(self.updates)
            if load.address.stride(self.columns) == 1 and load.size * load.dtype.size > b.target.l1_bytes
        ]
        for buffer, dtype, address in places:
            start = corner.index(address) * dtype.size
            for line in range(0, min(self.columns.extent * dtype.size, _FETCHED_BYTES), costs.LINE_BYTES):
                b.prefetch(b.offset(b.offset(buffer, I8, start), I8, line))

    def _apply(self, point: Point, first: Reg, wanted: Reg) -> None:
        """Applies the entries of a block whose bits are set."""
        b = self.b

        def update(slot: Reg) -> None:
            self._update(self._entry(point, first + slot), self._offset(slot), slot)

        def take_lowest(carried: list[Reg]) -> list[Reg]:
            update(self._lowest(carried[0]))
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
                low, high = (bound.to(unsigned) for bound in self.bounds)
                wanted &= start - low < high - low
            else:
                wanted &= start < span
            offset += start.to(self.offset_type) * indexing.strides(self.shape)[dimension]
        slot = point.index(entry - block)
        b.store(b.splat(offset, lanes), b.offset(self.offsets, self.offset_type, slot))
        for dtype, node, stage in zip(self.dtypes, self.updates, self.staged, strict=False):
            point.store(dtype, point.value(node), stage, entry - block + lane_index(lanes))
        return b.splat(wanted, lanes).bitcast(integer(lanes, signed=False)).to(U64) << slot.bitcast(U64)

    def _address(self, offset: Reg) -> Index:
        return self.address + counter(offset, max(self.op.result.size - self.address.high, 1))

    def _update(self, point: Point, offset: Reg, slot: Reg | None = None) -> None:
        """`slot` is where its values are staged, if they are."""
        b, size, address = self.b, self.op.result.size, self._address(offset)

        def combine(at: Point, _: Reg) -> None:
            if self.staged:
                assert slot is not None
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
