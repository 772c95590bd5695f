"""The functions that do a contraction's arithmetic. They know no shape, so all kernels share them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from jax_keel.codegen import elements, sub_bytes
from jax_keel.codegen.builder import Builder
from jax_keel.codegen.families.contraction import fetching
from jax_keel.codegen.isa.table import SIGN_BITS, MicroKernel
from jax_keel.codegen.llvm.instructions import Reg
from jax_keel.codegen.types import I8, I64, POINTER
from jax_keel.ir.dtypes import DType
from jax_keel.ir.kernel import Code
from jax_keel.machine.costs import LINE_BYTES
from jax_keel.machine.target import Target

# Where a row starts in the left operand, in the sums, and in the streams.
ROW_OFFSETS = 3
# A run has a sixth fewer instructions than its steps one by one. A core that serves two threads is as much faster.
RUN_STEPS = 4

# Makes one step's vectors of the right operand. It takes the panel, and the step counted from the end of the depth.
Source = Callable[[Reg, Reg], list[Reg]]


@dataclass(frozen=True)
class Tile:
    """The sums that registers hold. The last vector is cut short unless the lanes divide `columns`."""

    rows: int
    columns: int
    # It does too little of the work for prefetches to repay their compile time.
    is_edge: bool = False
    # Unless it is zero, the tile moves a cursor of `fetching`, and fetches so many lines of its trail in each run.
    trail_lines: int = 0
    # The right operand has this narrow type, and room for whole vectors. Elements of four bits lie two to a byte.
    widens: DType | None = None
    # Unless it is zero, the depth is whole runs of steps. Within a run the left operand moves by so many elements at a
    # step, and the right operand by the tile's columns.
    left_step: int = 0

    @property
    def run(self) -> int:
        return RUN_STEPS if self.left_step else 1


def row_table_bytes(rows: int, tile: Tile) -> int:
    """The last strip looks at the entries of one more, which may hold anything."""
    return 8 * ROW_OFFSETS * (rows + tile.rows)


class Product(NamedTuple):
    """For `strips` by `panels` tiles, with i counting the rows of all strips and j the columns of one panel:

        sums[rows[i].sum + panel * tile.columns + j] =
            sum over k < depth of left[rows[i].left + depths[k]] * right[panel * panel_stride + k * right_stride + j]

    Since both of the left operand's axes go through tables, it may be any transpose, slice, gather or set of
    windows, read in place. A strip may repeat a row.
    """

    left: Reg
    rows: Reg
    depths: Reg
    right: Reg
    sums: Reg
    # Laid out like the sums, and added to them if `accumulate` is not zero.
    addends: Reg
    # Pointers to arrays whose part for each tile is fetched while the tile is summed.
    streams: Reg
    cursor: Reg
    stream_count: Reg
    strips: Reg
    panels: Reg
    depth: Reg
    right_stride: Reg
    panel_stride: Reg
    accumulate: Reg


@functools.cache
def multiply(target: Target, micro_kernel: MicroKernel, tile: Tile) -> Code:
    """Takes the fields of a `Product`."""
    b = Builder(target, [POINTER] * 8 + [I64] * 7)
    emit(b, micro_kernel, tile, Product(*b.parameters))
    return b.function()


def emit(b: Builder, micro_kernel: MicroKernel, tile: Tile, product: Product, source: Source | None = None) -> None:
    """With a source, the tiles take the right operand from there, and leave it in `product.right` for later ones."""
    type_ = elements.register_type(micro_kernel.accumulator)
    lanes = b.target.lanes(type_.size)
    stored = elements.storage_type(tile.widens or micro_kernel.accumulator)
    starts, run = range(0, tile.columns, lanes), tile.run
    pitch = tile.columns // 2 if tile.widens and tile.widens.bits == 4 else tile.columns

    def load(pointer: Reg, start: int) -> Reg:
        return b.load(type_, b.offset(pointer, type_, start), lanes, b.first_lanes(tile.columns - start, lanes))

    def load_right(pointer: Reg, start: int) -> Reg:
        if not tile.widens:
            return load(pointer, start)
        if tile.widens.bits == 4:
            return sub_bytes.load_extended(b, tile.widens, b.offset(pointer, stored, start // 2), lanes).to(type_)
        narrow = elements.decode(b, tile.widens, b.load(stored, b.offset(pointer, stored, start), lanes))
        return elements.parts(elements.convert(b, tile.widens, micro_kernel.accumulator, narrow))[0]

    def row_pointers(base: Reg, which: int) -> list[Reg]:
        entries = (b.offset(rows, I64, ROW_OFFSETS * row + which) for row in range(tile.rows))
        return [b.offset(base, type_, b.load(I64, entry)) for entry in entries]

    def places(base: Reg) -> list[tuple[Reg, int]]:
        return [(row, start) for row in row_pointers(b.offset(base, type_, column), 1) for start in starts]

    def prefetch() -> None:
        """The streams' part of this tile, and one more line of each row of the next strip."""
        line = LINE_BYTES // type_.size
        with b.loop(0, product.stream_count, may_be_empty=True) as stream:
            array = b.load(POINTER, b.offset(product.streams, POINTER, stream.index))
            for row in row_pointers(b.offset(array, type_, column), 2):
                for start in range(0, tile.columns, line):
                    b.prefetch(b.offset(row, type_, start))
        for row in row_pointers(b.offset(product.left, type_, panel.index * line), ROW_OFFSETS * tile.rows):
            b.prefetch(row)

    def add(first: Reg, stop: Reg, carried: list[Reg]) -> list[Reg]:
        """Steps count from the end of the depth. A tile that fetches carries its trail last."""
        with b.loop(first, stop, run, carried=carried) as step:
            (right, *totals), offset = step.carried[: 1 + len(zeros)], b.load(I64, b.offset(end, I64, step.index))
            for k in range(run):
                line = b.offset(right, stored, k * pitch)
                if source:
                    vectors = source(panel.index, step.index + k)
                    for start, vector in zip(starts, vectors, strict=True):
                        b.store(vector, b.offset(line, stored, start))
                else:
                    vectors = [load_right(line, start) for start in starts]
                before, totals = iter(totals), []
                for row in lefts:
                    factor = b.load(type_, b.offset(b.offset(row, type_, offset), type_, k * tile.left_step))
                    totals += [micro_kernel.emit(b, factor, vector, next(before)) for vector in vectors]
                if micro_kernel.flips_left:
                    totals += [micro_kernel.emit(b, b.constant(type_, SIGN_BITS), x, next(before)) for x in vectors]
                for ahead in range(k, tile.trail_lines, run):
                    b.prefetch(b.offset(step.carried[-1], I8, ahead * LINE_BYTES), fetching.LEVEL)
            step.next = [b.offset(right, stored, run * pitch if run > 1 else product.right_stride), *totals]
            if tile.trail_lines:
                step.next.append(b.offset(step.carried[-1], I8, trail_step * run))
        return step.results

    def sum_tile() -> list[Reg]:
        first = b.offset(product.right, stored, panel.index * product.panel_stride)
        if not tile.trail_lines:
            return add(0 - product.depth, b.constant(I64, 0), [first, *zeros])[1:]
        steps = fetching.group_steps(b, product.cursor, product.depth)
        carried = [first, *zeros, b.offset(trail, stored, panel.index * product.panel_stride)]
        with b.loop(0 - product.depth, 0, steps, carried=carried) as group:
            fetching.advance(b, product.cursor)
            group.next = add(group.index, b.minimum(group.index + steps, 0), group.carried)
        return group.results[1:-1]

    def store(fresh: list[Reg]) -> None:
        if micro_kernel.flips_left:
            excess = fresh[-len(starts) :] * tile.rows
            fresh = [total - added for total, added in zip(fresh, excess, strict=False)]
        totals = b.choose(
            product.accumulate.ne(0),
            lambda: [load(*place) + total for place, total in zip(places(product.addends), fresh, strict=True)],
            lambda: fresh,
        )
        for (row, start), total in zip(places(product.sums), totals, strict=True):
            b.store(b.shuffle(total, range(min(lanes, tile.columns - start))), b.offset(row, type_, start))

    end = b.offset(product.depths, I64, product.depth)
    zeros = [b.splat(b.constant(type_, 0), lanes)] * ((tile.rows + micro_kernel.flips_left) * len(starts))
    with b.loop(0, product.strips) as strip:
        rows = b.offset(product.rows, I64, strip.index * (ROW_OFFSETS * tile.rows))
        if tile.trail_lines:
            trail, trail_step = fetching.take_trail(b, product.cursor, product.depth)
        with b.loop(0, product.panels) as panel:
            column = panel.index * tile.columns
            if not tile.is_edge:
                prefetch()
            lefts = row_pointers(product.left, 0)
            store(sum_tile())
