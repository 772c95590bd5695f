"""Running sums, products and extrema, or those of any associative region, in one pass over memory.

A long one comes from `select` in blocks, with the value that each starts from.
"""

from __future__ import annotations

import contextlib
import math

from jax_keel.codegen import accumulators, elements
from jax_keel.codegen import index as indexing
from jax_keel.codegen.builder import KernelBuilder
from jax_keel.codegen.elements import Element
from jax_keel.codegen.index import ZERO
from jax_keel.codegen.llvm.instructions import Reg
from jax_keel.codegen.lowering import Lowering, convert
from jax_keel.codegen.point import Point, assemble, counter, lane_index, registers
from jax_keel.codegen.strips import MOST_LANES, Span, cycles, reuses, strip_count, vector_at
from jax_keel.codegen.types import BOOL
from jax_keel.ir import dtypes, ops
from jax_keel.ir.kernel import Kernel
from jax_keel.machine import costs, splitting
from jax_keel.machine.target import Target

# Up to this many vectors of running values stay in registers.
_REGISTER_VECTORS = 2
# More are cut into strips that the hardware can prefetch, and whose running values stay in the first-level cache.
_STRIP_BYTES = 4096
_LEAST_STRIP_BYTES = 256
# Up to this size, scalar code takes less time than a launch does, and one kernel serves every shape.
_GENERIC_ELEMENTS = 2048


def schedule(fusion: ops.Fusion, target: Target, *, generic: bool = False) -> Kernel:
    if generic and len(fusion.lead.operands) == 1 and fusion.result.size <= _GENERIC_ELEMENTS:
        return _Cumulative(fusion, KernelBuilder(target, generic=True)).scalar_kernel()
    return _Cumulative(fusion, KernelBuilder(target)).kernel()


class _Cumulative:
    def __init__(self, fusion: ops.Fusion, b: KernelBuilder) -> None:
        region = fusion.regions[0]
        assert isinstance(fusion.lead, ops.Cumulative)
        self.op = op = fusion.lead
        self.b = b
        self.dtype, shape = op.result.type
        self.held = op.held
        self.running = self.held.dtype
        self.lanes = min(b.target.lanes(dtypes.component(self.dtype).size), MOST_LANES)

        groups = range(op.dimension), [op.dimension], range(op.dimension + 1, len(shape))
        (self.outer, self.along, self.inner), place = indexing.group_axes(shape, groups)
        if op.reverse:
            place = (*place[: op.dimension], self.along.high - place[op.dimension], *place[op.dimension + 1 :])
        lowering = Lowering(region)
        self.input = convert(lowering.element(op.operands[0], place), self.dtype, self.running)
        (_, self.blocks, _), among = indexing.group_axes(op.operands[-1].shape, groups)
        at_block = (*place[: op.dimension], among[op.dimension], *place[op.dimension + 1 :])
        self.starts = [lowering.element(x, at_block) for x in op.operands[1:]]
        self.address = indexing.flatten(place, shape)
        self.output = self.b.buffer(len(region.parameters))
        self.reuses = reuses(region, self.address, [self.input], self.starts)

    def kernel(self) -> Kernel:
        b, vector_bytes = self.b, self.b.target.vector_bytes
        shared = -(-self.inner.extent * self.outer.extent // (self.lanes * splitting.STRIP_CHUNKS))
        size = self.lanes * max(min(shared, _STRIP_BYTES // vector_bytes), _LEAST_STRIP_BYTES // vector_bytes)
        grid = (self.outer.extent, self.blocks.extent if self.starts else 1, strip_count(self.inner, size, self.lanes))
        is_along = self.inner.extent == 1 and not (self.held.is_ordered or self.held.is_compensated)
        with b.loop(b.begin, b.end) as loop:
            outer, block, strip = indexing.unflatten(counter(loop.index, math.prod(grid)), grid)
            point = Point(b).at({self.outer: outer, self.blocks: block})
            steps = Span.block(point, self.along, self.op.block_steps or self.along.extent, block)
            if is_along:
                self._along(point, steps)
            elif self.inner.extent <= _REGISTER_VECTORS * self.lanes:
                self._across_in_registers(
                    vector_at(point, self.inner, ZERO, self.inner.extent), steps.first, steps.stop
                )
            else:
                self._across(point, Span.strip(point, self.inner, size, self.lanes, strip), steps)
        combines = self.lanes.bit_length() if self.inner.extent == 1 else 1
        each_vector = 2 + cycles([self.input]) + 2 * combines * sum([inner.cycles for inner in self.op.regions[0].ops])
        seconds = costs.seconds(self.op.result.size / self.lanes * each_vector)
        return b.kernel(chunks=math.prod(grid), seconds=seconds, reuses=self.reuses)

    def scalar_kernel(self) -> Kernel:
        b = self.b
        with b.loop(b.begin, b.end) as planes, b.loop(0, b.extent(self.inner.extent)) as columns:
            loops = (self.outer, planes), (self.inner, columns)
            point = Point(b).at({axis: counter(x.index, axis.extent) for axis, x in loops}, lanes=1)
            self._across_in_registers(point, 0, b.extent(self.along.extent))
        seconds = costs.seconds(self.op.result.size * (3 + cycles([self.input])))
        return b.kernel(chunks=self.outer.extent, seconds=seconds, reuses=self.reuses)

    def _advance(self, running: list[Element], term: Element, has_begun: Reg) -> list[Element]:
        """Selecting `term` where there is nothing before it does without an identity, which a region may lack."""
        b = self.b
        first = [term, *[elements.constant(b, self.running, 0)] * self.held.is_compensated]
        if has_begun.constant == 0:
            return first
        pairs = zip(accumulators.advance(b, self.op, self.held, running, term), first, strict=True)
        return [elements.select(b, has_begun, *pair) for pair in pairs]

    def _combine(self, earlier: Element, later: Element, has_earlier: Reg) -> Element:
        return self._advance([earlier], later, has_earlier)[0]

    def _step(self, point: Point, running: list[Element], has_begun: Reg) -> list[Element]:
        running = self._advance(running, point.value(self.input), has_begun)
        self._store(point, accumulators.settle(self.running, running) if self.held.is_compensated else running[0])
        return running

    def _store(self, point: Point, value: Element) -> None:
        point.store(self.dtype, elements.convert(self.b, self.running, self.dtype, value), self.output, self.address)

    def _parts(self, value: Element, lanes: int) -> list[Reg]:
        return [self.b.splat(part, lanes) for part in elements.parts(value)]

    def _pick(self, value: Element, lanes: int, picks: list[int]) -> Element:
        return elements.assemble(self.running, [self.b.shuffle(part, picks) for part in self._parts(value, lanes)])

    def _nothing(self, lanes: int) -> list[Reg]:
        return self._parts(elements.constant(self.b, self.running, self.running.numpy.type(1)), lanes)

    def _prefixes(self, point: Point) -> Element:
        """The running values of one vector on its own, in log2(lanes) steps."""
        value, lanes, distance = point.value(self.input), point.lanes, 1
        while distance < lanes:
            # The upper half of each group of lanes takes the lower half's last. Most such moves cross no 128-bit line.
            sources = [lane // (2 * distance) * 2 * distance + distance - 1 for lane in range(lanes)]
            upper = self.b.vector(BOOL, [bool(lane & distance) for lane in range(lanes)])
            value = self._combine(self._pick(value, lanes, [min(x, lanes - 1) for x in sources]), value, upper)
            distance *= 2
        return value

    def _first(self, point: Point, lanes: int) -> list[Reg]:
        """The running values before a block's first step."""
        if not self.starts:
            return self._nothing(lanes) * len(self.held.dtypes)
        held = [point.value(self.starts[0]), *[elements.constant(self.b, self.running, 0)] * self.held.is_compensated]
        return [part for value in held for part in self._parts(value, lanes)]

    def _has_begun(self, step: Reg) -> Reg:
        return self.b.constant(BOOL, True) if self.starts else step > 0

    def _along(self, row: Point, steps: Span) -> None:
        b, lanes = self.b, self.lanes
        whole, rest = divmod(self.along.extent, lanes)
        carried = self._first(row, lanes)
        if whole:
            first, stop = steps.first // lanes, steps.stop // lanes
            with b.loop(first, stop, carried=carried, may_be_empty=bool(self.starts and rest)) as loop:
                point = vector_at(row, self.along, counter(loop.index, whole) * lanes, lanes)
                before, own = elements.assemble(self.running, loop.carried), self._prefixes(point)
                self._store(point, self._combine(before, own, self._has_begun(loop.index)))
                total = self._pick(own, lanes, [lanes - 1] * lanes)
                loop.next = self._parts(self._combine(before, total, self._has_begun(loop.index)), lanes)
            carried = loop.results
        if rest:
            with b.when(steps.stop.eq(self.along.extent)) if self.starts else contextlib.nullcontext():
                point = vector_at(row, self.along, ZERO + whole * lanes, rest)
                before = elements.assemble(self.running, [b.extract(part, 0) for part in carried])
                self._store(point, self._combine(before, self._prefixes(point), b.constant(BOOL, whole > 0)))

    def _across_in_registers(self, columns: Point, first: Reg | int, stop: Reg | int) -> None:
        with self.b.loop(first, stop, carried=self._first(columns, columns.lanes)) as loop:
            point = columns.at({self.along: counter(loop.index, self.along.extent)})
            running = assemble(self.held.dtypes, loop.carried)
            loop.next = registers(self._step(point, running, self._has_begun(loop.index)))

    def _across(self, plane: Point, strip: Span, steps: Span) -> None:
        size = strip.longest
        rows = [self.b.scratch(size * dtype.size) for dtype in self.held.dtypes]

        def keep(point: Point, position: Reg, running: list[Element]) -> None:
            for row, value in zip(rows, running, strict=True):
                point.store(self.running, value, row, counter(position, size) + lane_index(point.lanes))

        def start(point: Point, position: Reg) -> None:
            keep(point, position, assemble(self.held.dtypes, self._first(point, point.lanes)))

        if self.starts:
            strip.vectors(plane, self.lanes, start)
        with self.b.loop(steps.first, steps.stop) as loop:

            def step(point: Point, position: Reg) -> None:
                slot = counter(position, size) + lane_index(point.lanes)
                before = [point.load(self.running, row, size, slot) for row in rows]
                keep(point, position, self._step(point, before, self._has_begun(loop.index)))

            strip.vectors(plane.at({self.along: counter(loop.index, self.along.extent)}), self.lanes, step)
