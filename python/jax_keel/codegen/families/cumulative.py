"""Running sums, products and extrema, or those of any associative region, in one pass over memory."""

from __future__ import annotations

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
    if generic and fusion.result.size <= _GENERIC_ELEMENTS:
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
        self.input = convert(Lowering(region).element(op.operands[0], place), self.dtype, self.running)
        self.address = indexing.flatten(place, shape)
        self.output = self.b.buffer(len(region.parameters))
        self.reuses = reuses(region, self.address, [self.input])

    def kernel(self) -> Kernel:
        b, vector_bytes = self.b, self.b.target.vector_bytes
        shared = -(-self.inner.extent * self.outer.extent // (self.lanes * splitting.STRIP_CHUNKS))
        size = self.lanes * max(min(shared, _STRIP_BYTES // vector_bytes), _LEAST_STRIP_BYTES // vector_bytes)
        grid = (self.outer.extent, strip_count(self.inner, size, self.lanes))
        is_along = self.inner.extent == 1 and not (self.held.is_ordered or self.held.is_compensated)
        with b.loop(b.begin, b.end) as loop:
            outer, strip = indexing.unflatten(counter(loop.index, math.prod(grid)), grid)
            point = Point(b).at({self.outer: outer})
            if is_along:
                self._along(point)
            elif self.inner.extent <= _REGISTER_VECTORS * self.lanes:
                self._across_in_registers(vector_at(point, self.inner, ZERO, self.inner.extent))
            else:
                self._across(point, Span.strip(point, self.inner, size, self.lanes, strip))
        combines = self.lanes.bit_length() if self.inner.extent == 1 else 1
        each_vector = 2 + cycles([self.input]) + 2 * combines * sum([inner.cycles for inner in self.op.regions[0].ops])
        seconds = costs.seconds(self.op.result.size / self.lanes * each_vector)
        return b.kernel(chunks=math.prod(grid), seconds=seconds, reuses=self.reuses)

    def scalar_kernel(self) -> Kernel:
        b = self.b
        with b.loop(b.begin, b.end) as planes, b.loop(0, b.extent(self.inner.extent)) as columns:
            loops = (self.outer, planes), (self.inner, columns)
            self._across_in_registers(Point(b).at({axis: counter(x.index, axis.extent) for axis, x in loops}, lanes=1))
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

    def _along(self, row: Point) -> None:
        b, lanes = self.b, self.lanes
        whole, rest = divmod(self.along.extent, lanes)
        carried = self._nothing(lanes)
        if whole:
            with b.loop(0, whole, carried=carried) as loop:
                point = vector_at(row, self.along, counter(loop.index, whole) * lanes, lanes)
                before, own = elements.assemble(self.running, loop.carried), self._prefixes(point)
                self._store(point, self._combine(before, own, loop.index > 0))
                total = self._pick(own, lanes, [lanes - 1] * lanes)
                loop.next = self._parts(self._combine(before, total, loop.index > 0), lanes)
            carried = loop.results
        if rest:
            point = vector_at(row, self.along, ZERO + whole * lanes, rest)
            before = elements.assemble(self.running, [b.extract(part, 0) for part in carried])
            self._store(point, self._combine(before, self._prefixes(point), b.constant(BOOL, whole > 0)))

    def _across_in_registers(self, columns: Point) -> None:
        b, types = self.b, self.held.dtypes
        with b.loop(0, b.extent(self.along.extent), carried=self._nothing(columns.lanes) * len(types)) as loop:
            point = columns.at({self.along: counter(loop.index, self.along.extent)})
            loop.next = registers(self._step(point, assemble(types, loop.carried), loop.index > 0))

    def _across(self, plane: Point, strip: Span) -> None:
        size = strip.longest
        rows = [self.b.scratch(size * dtype.size) for dtype in self.held.dtypes]
        with self.b.loop(0, self.along.extent) as loop:

            def step(point: Point, position: Reg) -> None:
                slot = counter(position, size) + lane_index(point.lanes)
                before = [point.load(self.running, row, size, slot) for row in rows]
                for row, value in zip(rows, self._step(point, before, loop.index > 0), strict=True):
                    point.store(self.running, value, row, slot)

            strip.vectors(plane.at({self.along: counter(loop.index, self.along.extent)}), self.lanes, step)
