"""An attention kernel's products: their operands packed in scratch, and register tiles over them.

Scratch has room for whole tiles. What lies beyond the last row, key or element of a line may hold anything, since it
reaches only sums that are never read.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Literal, NamedTuple

from jax_keel.codegen import elements
from jax_keel.codegen.builder import Builder
from jax_keel.codegen.elements import floats
from jax_keel.codegen.families.attention.blocks import TILE_VECTORS, Blocks, Live, fold_lanes
from jax_keel.codegen.families.attention.problem import Factor, Scores, Weighted
from jax_keel.codegen.index import ZERO, Axis
from jax_keel.codegen.llvm.instructions import Reg
from jax_keel.codegen.point import Point, counter
from jax_keel.codegen.strips import Span, vector_at
from jax_keel.codegen.transposes import transpose
from jax_keel.codegen.types import I64, POINTER, Type, integer
from jax_keel.ir.kernel import Code
from jax_keel.machine.costs import LINE_BYTES
from jax_keel.machine.splitting import round_up
from jax_keel.machine.target import Target

# So many keys, an even number, are summed at once. Their values stay in the first cache, and a long sum rounds less.
KEY_STEPS = 256
# Where rows are long, tiles fetch what those so many panels of keys later will need.
PANELS_AHEAD = 2


class _Fetch(NamedTuple):
    """Tile (panel, strip) fetches, of one of the three matrices, from `panel * per_panel + strip * per_strip` on."""

    matrix: Literal["left", "right", "sums"]
    per_panel: int
    per_strip: int
    # Either these elements before it begins, or a trail from the one element on, which moves so far at each step.
    places: tuple[int, ...]
    per_step: int = 0


class _Matrices(NamedTuple):
    """The strides of `sums[row, panel, column] = sum over steps of left[row, step] * right[panel, step, column]`."""

    left_row: int
    left_step: int
    right_panel: int
    right_step: int
    sums_row: int
    sums_panel: int
    accumulates: bool
    # It divides the number of steps.
    unroll: int = 1
    fetches: tuple[_Fetch, ...] = ()


@functools.cache
def _multiply(target: Target, type_: Type, height: int, vectors: int, form: _Matrices) -> Code:
    """`f(left, right, sums, strips, panels, steps)`, where a strip is `height` rows."""
    b = Builder(target, [POINTER] * 3 + [I64] * 3)
    left, right, sums, strips, panels, steps = b.parameters
    lanes, matrices = target.lanes(type_.size), {"left": left, "right": right, "sums": sums}
    places = [(row, vector * lanes) for row in range(height) for vector in range(vectors)]

    def at(pointer: Reg, position: Reg | int) -> Reg:
        return b.offset(pointer, type_, position)

    with b.loop(0, panels) as panel, b.loop(0, strips) as strip:
        starts = at(left, strip.index * (height * form.left_row)), at(right, panel.index * form.right_panel)
        zeros = [b.splat(b.constant(type_, 0), lanes)] * len(places)
        trails = []
        for fetch in form.fetches:
            first = at(matrices[fetch.matrix], panel.index * fetch.per_panel + strip.index * fetch.per_strip)
            if fetch.per_step:
                trails.append((at(first, fetch.places[0]), fetch.per_step))
            else:
                for offset in fetch.places:
                    b.prefetch(at(first, offset))
        with b.loop(0, steps, form.unroll, [*starts, *zeros]) as loop:
            rows, columns, *totals = loop.carried
            for trail, per_step in trails:
                b.prefetch(at(trail, loop.index * per_step))
            for step in range(form.unroll):
                line = [b.load(type_, at(columns, step * form.right_step + n * lanes), lanes) for n in range(vectors)]
                for row in range(height):
                    factor = b.load(type_, at(rows, row * form.left_row + step * form.left_step))
                    for n, vector in enumerate(line, row * vectors):
                        totals[n] = b.multiply_add(factor, vector, totals[n])
            loop.next = [at(rows, form.unroll * form.left_step), at(columns, form.unroll * form.right_step), *totals]
        tile = at(at(sums, panel.index * form.sums_panel), strip.index * (height * form.sums_row))
        for (row, column), total in zip(places, loop.results[2:], strict=True):
            place = at(tile, row * form.sums_row + column)
            b.store(b.load(type_, place, lanes) + total if form.accumulates else total, place)
    return b.function()


class Products:
    packs_keys = True

    def __init__(self, blocks: Blocks, tables: dict[Scores | Weighted, Reg], measured: list[Factor]) -> None:
        """`tables` say where the block's scores and weights are. Of the `measured`, `largest` can be asked."""
        self.blocks, self.b, self.problem, self.tables = blocks, blocks.b, blocks.problem, tables
        problem, keys = self.problem, blocks.panels * blocks.width
        self.over_keys = [x for x in problem.weighted if x.factor.lines is problem.keys]
        self.over_rows = [x for x in problem.weighted if x.factor.lines is problem.rows]
        row_factors = [*(x.queries for x in problem.scores), *(x.factor for x in self.over_rows)]
        # As [row][depth], as [panel of keys][depth][key], and as [panel of the depth][key][depth].
        self.lines = {x: blocks.array(blocks.rows * self._length(x)) for x in dict.fromkeys(row_factors)}
        key_factors = dict.fromkeys(x.keys for x in problem.scores if self.packs_keys)
        value_factors = dict.fromkeys(x.factor for x in self.over_keys if self.packs_keys)
        self.keys = {x: blocks.array(keys * self._length(x)) for x in key_factors}
        self.values = {x: blocks.array(keys * round_up(x.depth.extent, blocks.width)) for x in value_factors}
        # Laid out as the lines are, or as the keys are.
        self.sums = {
            x: blocks.array((blocks.rows if x in self.over_keys else keys) * self._length(x.factor))
            for x in problem.weighted
        }
        self.staging = blocks.array(blocks.width * max(map(self._length, self.lines)))
        self.sizes = {x: blocks.array(blocks.lanes) for x in dict.fromkeys(measured)}
        self.word = integer(blocks.type.bits, signed=True)

    def _length(self, factor: Factor) -> int:
        return round_up(factor.depth.extent, self.blocks.lanes)

    def _clear(self, array: Reg, size: int) -> None:
        b, blocks = self.b, self.blocks
        with b.loop(0, size, blocks.lanes) as loop:
            b.store(b.splat(b.constant(blocks.type, 0), blocks.lanes), blocks.at(array, loop.index))

    def _larger(self, largest: Reg, vectors: list[Reg]) -> Reg:
        """Magnitudes are compared as integers, where NaN is above infinity."""
        sizes = [floats.bits(floats.absolute(x)) for x in vectors]
        return self.b.maximum(largest, functools.reduce(self.b.maximum, sizes))

    def measure(self, point: Point, factors: list[Factor], live: Live) -> None:
        """Prepares `largest`. Packing has done so."""

    def largest(self, factor: Factor) -> Reg:
        """At least the magnitudes in the block's rows or in the keys left out, or NaN if there is one."""
        sizes = self.b.load(self.word, self.sizes[factor], self.blocks.lanes)
        return fold_lanes(sizes, self.b.maximum).bitcast(self.blocks.type)

    def _pack(self, point: Point, factor: Factor, span: Span, place: Callable[[Reg, int], Reg]) -> None:
        """`place` takes a line, counted from the span's first, and a position within it."""
        b, blocks, sizes = self.b, self.blocks, self.sizes.get(factor)
        carried = [] if sizes is None else [b.load(self.word, sizes, blocks.lanes)]
        with b.loop(0, span.count, carried=carried) as loop:
            line, vectors = point.at({span.axis: counter(span.first + loop.index, span.axis.extent)}), []
            for start, lanes in blocks.vectors(factor.depth.extent):
                x = b.splat(vector_at(line, factor.depth, ZERO + start, lanes).register(factor.node), lanes)
                b.store(x, place(loop.index, start))
                vectors.append(blocks.filled(x, lanes, x.like(0)))
            loop.next = [self._larger(largest, vectors) for largest in loop.carried]
        if sizes is not None:
            b.store(loop.results[0], sizes)

    def _forget_sizes(self, factors: list[Factor]) -> None:
        for factor in filter(self.sizes.__contains__, factors):
            self.b.store(self.b.splat(self.b.constant(self.word, 0), self.blocks.lanes), self.sizes[factor])

    def _in_lines(self, array: Reg, factor: Factor) -> Callable[[Reg, int], Reg]:
        return lambda line, start: self.blocks.at(self.blocks.at(array, line * self._length(factor)), start)

    def _turn(self, source: Reg, destination: Reg, rows: int, columns: int) -> None:
        b, numbers = self.b, (columns, rows, rows, columns)
        source_stride, destination_stride, *counts = map(b.extent, numbers)
        b.call(transpose(b.target, self.blocks.type), [source, source_stride, destination, destination_stride, *counts])

    def pack_keys(self, point: Point) -> None:
        """For one element of the batch."""
        b, blocks, axis, width = self.b, self.blocks, self.problem.keys, self.blocks.width
        self._forget_sizes([*self.keys, *self.values])
        with b.loop(0, blocks.panels) as panel:
            inside, first = point.at({}), panel.index * width
            span = Span(axis, first, b.minimum(first + width, axis.extent), width)
            for factor, array in self.keys.items():
                self._pack(inside, factor, span, self._in_lines(self.staging, factor))
                self._turn(self.staging, blocks.at(array, first * self._length(factor)), width, self._length(factor))
            for factor, array in self.values.items():

                def place(line: Reg, start: int) -> Reg:
                    across = start // width * blocks.panels * width * width + start % width
                    return blocks.at(blocks.at(array, (first + line) * width), across)

                self._pack(inside, factor, span, place)

    def pack_rows(self, point: Point, rows: Span) -> None:
        self._forget_sizes(list(self.lines))
        for factor, array in self.lines.items():
            self._pack(point, factor, rows, self._in_lines(array, factor))

    def _lines(self, rows: int, stride: int, first: int, length: int) -> tuple[int, ...]:
        """An element in each cache line of a part of so many rows."""
        line = LINE_BYTES // self.blocks.type.size
        return tuple([row * stride + at for row in range(rows) for at in range(first, first + length, line)])

    def _trail(self, per_panel: int, distance: int, steps: int) -> _Fetch:
        """The strips share the fetching of the right operand's steps that lie so far ahead."""
        per_step = -(-self.blocks.width // (self.blocks.rows // self.blocks.height))
        return _Fetch("right", per_panel, per_step * steps, (distance,), per_step)

    def _call(self, height: int, vectors: int, form: _Matrices, *arguments: Reg | int) -> None:
        b = self.b
        code = _multiply(b.target, self.blocks.type, height, vectors, form)
        b.call(code, [x if isinstance(x, Reg) else b.extent(x) for x in arguments])

    def _strips(self, rows: Span) -> Reg:
        return (rows.count + (self.blocks.height - 1)) // self.blocks.height

    def make_scores(self, point: Point, rows: Span, live: Live) -> None:
        blocks, width = self.blocks, self.blocks.width
        for scores in self.problem.scores:
            length, depth, first = self._length(scores.keys), scores.keys.depth.extent, live.first * width
            form = _Matrices(length, 1, length * width, width, blocks.stride, width, False, 2 - depth % 2)
            if blocks.is_long:
                sums = self._lines(blocks.height, blocks.stride, PANELS_AHEAD * width, width)
                trail = self._trail(form.right_panel, PANELS_AHEAD * form.right_panel, depth)
                form = form._replace(fetches=(trail, _Fetch("sums", width, blocks.height * blocks.stride, sums)))
            keys, table = blocks.at(self.keys[scores.keys], first * length), blocks.at(self.tables[scores], first)
            counts = self._strips(rows), live.stop - live.first, depth
            self._call(blocks.height, TILE_VECTORS, form, self.lines[scores.queries], keys, table, *counts)

    def sum_over_keys(self, point: Point, rows: Span, live: Live) -> None:
        """Also stores the sums."""
        b, blocks, width, extent = self.b, self.blocks, self.blocks.width, self.problem.keys.extent
        stop = b.minimum(live.stop * width, extent)
        for product in self.over_keys:
            sums, length = self.sums[product], self._length(product.factor)
            form = _Matrices(
                blocks.stride, 1, blocks.panels * width * width, width, length, width, True, 2 - extent % 2
            )
            whole, rest = divmod(length, width)
            if blocks.is_long:
                share = KEY_STEPS // max(whole, 2)
                weights_ahead = self._lines(blocks.height, blocks.stride, KEY_STEPS, share)
                trail = self._trail(form.right_panel, KEY_STEPS * width, KEY_STEPS)
                form = form._replace(
                    fetches=(trail, _Fetch("left", share, blocks.height * blocks.stride, weights_ahead))
                )
            self._clear(sums, blocks.rows * length)
            with b.loop(live.first * width, stop, KEY_STEPS) as loop:
                weights = blocks.at(self.tables[product], loop.index)
                values = blocks.at(self.values[product.factor], loop.index * width)
                strips, steps = self._strips(rows), b.minimum(stop - loop.index, KEY_STEPS)
                if whole:
                    self._call(blocks.height, TILE_VECTORS, form, weights, values, sums, strips, whole, steps)
                if rest:
                    last = blocks.at(values, whole * form.right_panel), blocks.at(sums, whole * width)
                    self._call(blocks.height, rest // blocks.lanes, form, weights, *last, strips, 1, steps)
            self._store(point, product, rows, sums)

    def clear_sums_over_rows(self) -> None:
        for product in self.over_rows:
            self._clear(self.sums[product], self.blocks.panels * self.blocks.width * self._length(product.factor))

    def add_sums_over_rows(self, rows: Span, live: Live) -> None:
        """They are held transposed, so that a tile is a whole panel of keys."""
        blocks, width = self.blocks, self.blocks.width
        for product in self.over_rows:
            lines, length, first = self.lines[product.factor], self._length(product.factor), live.first * width
            unroll = 2 - (self.problem.rows.extent % 2 or blocks.rows % 2)
            form = _Matrices(1, length, width, blocks.stride, width, length * width, True, unroll)
            whole, rest = divmod(product.factor.depth.extent, blocks.height)
            if blocks.is_long:
                share = -(-blocks.rows // max(whole, 4))
                weights_ahead = self._lines(share, blocks.stride, PANELS_AHEAD * width, width)
                sums_ahead = self._lines(1, 0, PANELS_AHEAD * form.sums_panel, blocks.height * width)
                fetches = (
                    _Fetch("right", width, share * blocks.stride, weights_ahead),
                    _Fetch("sums", form.sums_panel, blocks.height * width, sums_ahead),
                )
                form = form._replace(fetches=fetches)
            weights, sums = blocks.at(self.tables[product], first), blocks.at(self.sums[product], first * length)
            counts, done = (live.stop - live.first, rows.count), whole * blocks.height
            if whole:
                self._call(blocks.height, TILE_VECTORS, form, lines, weights, sums, whole, *counts)
            if rest:
                self._call(
                    rest, TILE_VECTORS, form, blocks.at(lines, done), weights, blocks.at(sums, done * width), 1, *counts
                )

    def store_sums_over_rows(self, point: Point) -> None:
        b, axis, width = self.b, self.problem.keys, self.blocks.width
        for product in self.over_rows:
            length = self._length(product.factor)
            with b.loop(0, axis.extent, width) as loop:
                self._turn(self.blocks.at(self.sums[product], loop.index * length), self.staging, length, width)
                span = Span(axis, loop.index, b.minimum(loop.index + width, axis.extent), width)
                self._store(point.at({}), product, span, self.staging)

    def _store(self, point: Point, product: Weighted, span: Span, sums: Reg) -> None:
        b, blocks, place = self.b, self.blocks, self._in_lines(sums, product.factor)
        depth: Axis = product.factor.depth

        def store_line(point: Point, line: Reg) -> None:
            for start, lanes in blocks.vectors(depth.extent):
                total, here = (
                    b.load(blocks.type, place(line, start), lanes),
                    vector_at(point, depth, ZERO + start, lanes),
                )
                for buffer, dtype, address in product.outputs:
                    here.store(dtype, elements.convert(b, self.problem.dtype, dtype, total), b.buffer(buffer), address)

        span.each(point, store_line)
