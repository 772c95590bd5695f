"""The products of a few queries, as in decoding. Keys and values are read once, where they lie, along their depth."""

from __future__ import annotations

from jax_keel.codegen import elements
from jax_keel.codegen.expression import outer_loads
from jax_keel.codegen.families.attention.blocks import Live
from jax_keel.codegen.families.attention.problem import Factor
from jax_keel.codegen.families.attention.products import KEY_STEPS, Products
from jax_keel.codegen.index import ZERO
from jax_keel.codegen.llvm.instructions import Reg
from jax_keel.codegen.point import Point, counter
from jax_keel.codegen.strips import Span, vector_at
from jax_keel.machine.costs import LINE_BYTES

# One head's keys lie apart in a cache, which hardware follows badly. So many are fetched ahead.
KEYS_AHEAD = 16


def _sum_each(vectors: list[Reg]) -> Reg:
    """Lane n of the result is the sum of vector n's lanes."""
    b, lanes, size = vectors[0].builder, len(vectors), 1
    while size < lanes:
        low = [lane - size + lanes if lane & size else lane for lane in range(lanes)]
        high = [lane + size for lane in low]
        vectors = [b.shuffle(x, low, y) + b.shuffle(x, high, y) for x, y in zip(vectors[::2], vectors[1::2])]
        size *= 2
    return vectors[0]


class ThinProducts(Products):
    packs_keys = False

    def pack_keys(self, point: Point) -> None:
        pass

    def _at_key(self, point: Point, key: Reg) -> Point:
        return point.at({self.problem.keys: counter(key, self.problem.keys.extent)})

    def _vector(self, point: Point, factor: Factor, start: int, lanes: int) -> Reg:
        x = vector_at(point, factor.depth, ZERO + start, lanes).register(factor.node)
        return self.blocks.filled(x, lanes, x.like(0))

    def _prefetch(self, point: Point, factor: Factor) -> None:
        b = self.b
        for load in outer_loads([factor.node]):
            if stride := load.address.stride(factor.lines) // load.per_byte:
                type_ = elements.storage_type(load.dtype)
                first = point.at({factor.depth: ZERO}).index(load.address // load.per_byte)
                line = b.offset(b.buffer(load.buffer), type_, first)
                for start in range(0, factor.depth.extent // load.per_byte, LINE_BYTES // type_.size):
                    b.prefetch(b.offset(line, type_, KEYS_AHEAD * stride + start), level=2)

    def measure(self, point: Point, factors: list[Factor], live: Live) -> None:
        b, axis, width = self.b, self.problem.keys, self.blocks.width
        for factor in [x for x in factors if x.lines is axis]:
            largest = b.splat(b.constant(self.word, 0), self.blocks.lanes)
            for first, stop in ((b.extent(0), live.first * width), (live.stop * width, b.extent(axis.extent))):
                with b.loop(first, stop, carried=[largest], may_be_empty=True) as loop:
                    key = self._at_key(point, loop.index)
                    self._prefetch(key, factor)
                    vectors = [self._vector(key, factor, *part) for part in self.blocks.vectors(factor.depth.extent)]
                    loop.next = [self._larger(loop.carried[0], vectors)]
                (largest,) = loop.results
            b.store(largest, self.sizes[factor])

    def make_scores(self, point: Point, rows: Span, live: Live) -> None:
        b, blocks, count = self.b, self.blocks, self.problem.rows.extent
        lanes, width, zero = blocks.lanes, blocks.width, b.constant(blocks.type, 0)
        # As [row][key of the panel][lane].
        partial = blocks.array(count * width * lanes)
        for scores in self.problem.scores:
            lines, length = self.lines[scores.queries], self._length(scores.keys)
            with b.loop(live.first * width, live.stop * width, width) as panel:
                with b.loop(0, b.minimum(self.problem.keys.extent - panel.index, width)) as loop:
                    key, totals = self._at_key(point, panel.index + loop.index), [zero] * count
                    self._prefetch(key, scores.keys)
                    for start, used in blocks.vectors(scores.keys.depth.extent):
                        vector = self._vector(key, scores.keys, start, used)
                        for row in range(count):
                            query = b.load(blocks.type, blocks.at(lines, row * length + start), used)
                            totals[row] = b.multiply_add(blocks.filled(query, used, zero), vector, totals[row])
                    for row, total in enumerate(totals):
                        b.store(total, blocks.at(blocks.at(partial, loop.index * lanes), row * width * lanes))
                with b.loop(0, count) as each, b.loop(0, width, lanes) as keys:
                    square = blocks.at(partial, (each.index * width + keys.index) * lanes)
                    sums = _sum_each([b.load(blocks.type, blocks.at(square, n * lanes), lanes) for n in range(lanes)])
                    b.store(sums, blocks.at(self.tables[scores], each.index * blocks.stride + panel.index + keys.index))

    def sum_over_keys(self, point: Point, rows: Span, live: Live) -> None:
        b, blocks, count = self.b, self.blocks, self.problem.rows.extent
        stop = b.minimum(live.stop * blocks.width, self.problem.keys.extent)
        # So many vectors of each row's sums fit in registers.
        most = max((b.target.vector_registers - 4) // count, 1)
        for product in self.over_keys:
            factor, sums = product.factor, self.sums[product]
            vectors, length = blocks.vectors(factor.depth.extent), self._length(factor)
            self._clear(sums, count * length)
            with b.loop(live.first * blocks.width, stop, KEY_STEPS) as run:
                for first in range(0, len(vectors), most):
                    places = [(row, *part) for part in vectors[first : first + most] for row in range(count)]
                    zeros = [b.splat(b.constant(blocks.type, 0), blocks.lanes)] * len(places)
                    with b.loop(run.index, b.minimum(run.index + KEY_STEPS, stop), carried=zeros) as loop:
                        key, column = self._at_key(point, loop.index), blocks.at(self.tables[product], loop.index)
                        if not first:
                            self._prefetch(key, factor)
                        weights = [b.load(blocks.type, blocks.at(column, row * blocks.stride)) for row in range(count)]
                        for (row, start, used), total in zip(places, loop.carried, strict=True):
                            loop.next.append(
                                b.multiply_add(weights[row], self._vector(key, factor, start, used), total)
                            )
                    for (row, start, _), total in zip(places, loop.results, strict=True):
                        place = blocks.at(sums, row * length + start)
                        b.store(b.load(blocks.type, place, blocks.lanes) + total, place)
            self._store(point, product, rows, sums)
