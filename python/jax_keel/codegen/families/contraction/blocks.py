"""The kernel round the shared tile functions: chunks, blocks of the depth, and bands of rows."""

from __future__ import annotations

import contextlib
import dataclasses
import math

from jax_keel.codegen import index as indexing
from jax_keel.codegen.builder import KernelBuilder
from jax_keel.codegen.families.contraction import micro
from jax_keel.codegen.families.contraction.epilogue import Epilogue
from jax_keel.codegen.families.contraction.micro import ROW_OFFSETS, Product, Tile
from jax_keel.codegen.families.contraction.operands import Left, Right
from jax_keel.codegen.families.contraction.results import Results
from jax_keel.codegen.families.contraction.tiling import Reading, Tiling
from jax_keel.codegen.families.contraction.weights import Weights
from jax_keel.codegen.llvm.instructions import Reg
from jax_keel.codegen.point import Point, counter
from jax_keel.codegen.strips import Span
from jax_keel.codegen.types import BOOL, I64
from jax_keel.ir import ops
from jax_keel.ir.graph import Graph
from jax_keel.ir.kernel import Kernel
from jax_keel.machine.splitting import FEW_THREADS, round_up
from jax_keel.machine.target import Target

# The last strip repeats its last row to fill the tile, unless that wastes more than this part of all the work.
_REPEATED_ROWS = 0.02
# Of a tall product, each thread takes a group of rows with all their columns. It then reads what it wrote in the kernel
# before, and not what other cores hold. Each group packs the right operand, which so many rows repay.
GROUP_ROWS = 384
# Weights are packed already, or as they are used, and so many rows hide that each group fetches all of them. Many
# groups would use up the memory's bandwidth, so there are only as many as FEW_THREADS.
WEIGHT_GROUP_ROWS = 60
# Tiles that take runs of steps are more code to compile, which weights and products of so many cycles repay.
RUN_CYCLES = 2_000_000


def _in_groups(tiling: Tiling, threads: int) -> tuple[Tiling, int]:
    """The number of groups of rows, and a tiling whose blocks share out evenly among them."""
    problem, rows = tiling.problem, tiling.problem.rows.extent
    if problem.batch.extent > 1 or tiling.columns >= problem.columns.extent:
        return tiling, 1
    row_blocks = -(-rows // tiling.rows)
    if not tiling.fetches:
        is_tall = rows > problem.columns.extent
        return tiling, max(min(threads, rows // GROUP_ROWS, row_blocks // 2), 1) if is_tall else 1
    groups = min(threads, FEW_THREADS, rows // WEIGHT_GROUP_ROWS)
    if groups < 2 or tiling.transposes or tiling.left is Reading.ACROSS:
        return tiling, 1
    height = round_up(-(-rows // round_up(row_blocks, groups)), tiling.tile.rows)
    return dataclasses.replace(tiling, rows=height), min(groups, -(-rows // height))


class Blocks:
    def __init__(self, tiling: Tiling, region: Graph, dot: ops.Contraction, target: Target, threads: int = 1) -> None:
        self.b = b = KernelBuilder(target)
        tiling, self.groups = _in_groups(tiling, threads)
        self.tiling, self.problem = tiling, tiling.problem
        # Which block of the right operand scratch holds. It is negative until a worker has begun.
        self.held = b.scratch(8)
        self.weights = Weights(b, tiling, region, self.groups) if tiling.fetches else None
        self.left, self.right = Left(b, tiling), self.weights or Right(b, tiling)
        self.tile = self._whole_tile()
        if self.weights:
            self.tile = dataclasses.replace(self.tile, trail_lines=self.weights.trail_lines(self.tile))
        self.results = Results(b, tiling, Epilogue(b, tiling.problem, region, dot))
        self.row_table = b.scratch(micro.row_table_bytes(tiling.rows, tiling.tile))
        problem = tiling.problem
        column_blocks = -(-problem.columns.extent // tiling.columns)
        self.row_blocks = -(-problem.rows.extent // tiling.rows)
        # A group of rows stands where an element of the batch would. Some groups' last chunks are empty.
        self.grid = problem.batch.extent * self.groups, column_blocks, -(-self.row_blocks // self.groups)
        self.depth_blocks = -(-problem.depth.extent // tiling.depth)

    def _whole_tile(self) -> Tile:
        tiling, row, run = self.tiling, self.problem.micro_kernel, micro.RUN_STEPS
        tile = dataclasses.replace(tiling.tile, widens=self.right.dtype if tiling.narrow else None)
        is_packed = tiling.right is not Reading.IN_PLACE or self.right.stride == tile.columns
        if not is_packed or tiling.depth % run or self.problem.depth.extent % run or not row.accumulator.is_float:
            return tile
        if not tiling.fetches and tiling.cycles < RUN_CYCLES:
            return tile
        return dataclasses.replace(tile, left_step=self.left.step_in_runs(run))

    def kernel(self) -> Kernel:
        b, tiling, problem = self.b, self.tiling, self.problem
        with b.when(b.load(I64, self.held) < 0):
            self.left.start()
            self.results.start()
        kept = self.weights.kept if self.weights else None
        with b.loop(b.begin, b.end) as loop, self._unless_empty(loop.index):
            number = loop.index // self.grid[2]
            point, rows, columns = self._chunk(loop.index)
            self._fill_rows(point, rows, columns)
            if self.depth_blocks == 1:
                steps = Span.whole(point, problem.depth)
                # Chunks that differ only in their rows follow each other, and share what this prepares.
                with b.when(is_new := b.load(I64, self.held).ne(number)):
                    self._prepare(point, rows, columns, steps)
                    self._fetch((number + 1) * self.grid[2], b.extent(0))
                self._multiply(point, rows, columns, steps, is_new)
            else:
                with b.loop(0, self.depth_blocks) as depth:
                    steps = Span.block(point, problem.depth, tiling.depth, counter(depth.index, self.depth_blocks))
                    self._prepare(point, rows, columns, steps)
                    following, count = depth.index + 1, self.depth_blocks
                    self._fetch(loop.index + following // count, following % count)
                    self._multiply(point, rows, columns, steps, b.constant(BOOL, 1))
            self.results.finish_block(point, rows, columns)
            # While a copy is filled, a block may have gone there and not to scratch.
            b.store(b.select(self.weights.is_filling, -1, number) if self.weights and kept else number, self.held)
        return dataclasses.replace(self.results.epilogue.kernel(math.prod(self.grid), tiling.cycles), packed=kept)

    def _group(self, number: Reg) -> tuple[Reg, Reg]:
        """A chunk's block of rows, and the first block of the next group."""
        group = number // (self.grid[1] * self.grid[2])
        first, stop = (x * self.row_blocks // self.groups for x in (group, group + 1))
        return first + number % self.grid[2], stop

    def _unless_empty(self, number: Reg) -> contextlib.AbstractContextManager[None]:
        if self.row_blocks % self.groups == 0:
            return contextlib.nullcontext()
        row_block, stop = self._group(number)
        return self.b.when(row_block < stop)

    def _chunk(self, number: Reg) -> tuple[Point, Span, Span]:
        """Its element of the batch, its rows and its columns."""
        batch, column_block, row_block = indexing.unflatten(counter(number, math.prod(self.grid)), self.grid)
        if self.groups > 1:
            batch, row_block = indexing.ZERO, counter(self._group(number)[0], self.row_blocks)
        point = Point(self.b).at({self.problem.batch: batch})
        rows = Span.block(point, self.problem.rows, self.tiling.rows, row_block)
        return point, rows, Span.block(point, self.problem.columns, self.tiling.columns, column_block)

    def _fetch(self, chunk: Reg, depth_block: Reg) -> None:
        """The block that a worker most likely needs next, if there is one."""
        if self.weights:
            chunks = math.prod(self.grid)
            point, _, columns = self._chunk(self.b.minimum(chunk, chunks - 1))
            steps = Span.block(point, self.problem.depth, self.tiling.depth, counter(depth_block, self.depth_blocks))
            self.weights.fetch(point, columns, steps, chunk < chunks)

    def _fill_rows(self, point: Point, rows: Span, columns: Span) -> None:
        b, axis, height = self.b, rows.axis, self.tiling.tile.rows
        ragged = axis.extent % height != 0
        with b.loop(0, (rows.count + (height - 1)) // height * height if ragged else rows.count) as loop:
            position = b.minimum(loop.index, rows.count - 1) if ragged else loop.index
            row = point.at({axis: counter(rows.first + position, axis.extent)})
            entry = b.offset(self.row_table, I64, loop.index * ROW_OFFSETS)
            b.store(self.left.row_offset(row, position), entry)
            b.store(self.results.row_offset(row, position), b.offset(entry, I64, 1))
            if self.results.streams:
                b.store(self.results.stream_offset(row, columns), b.offset(entry, I64, 2))

    def _prepare(self, point: Point, rows: Span, columns: Span, steps: Span) -> None:
        self.left.fill_depths(point, steps)
        self.right.pack(point, columns, steps, self.right.panels(point, rows, columns, steps))

    def _multiply(self, point: Point, rows: Span, columns: Span, steps: Span, is_new: Reg) -> None:
        """A block of the right operand `is_new` to the first chunk that uses it."""
        b, tile, results = self.b, self.tiling.tile, self.results
        left, right = self.left.base(point, rows, steps), self.right.panels(point, rows, columns, steps)
        # Even heights keep the number of tile functions down.
        short = round_up(rows.axis.extent % tile.rows, 2)
        if tile.rows - short <= _REPEATED_ROWS * rows.axis.extent:
            short = 0

        def multiply_band(band: Span, position: Reg) -> None:
            product = Product(
                left=left,
                rows=b.offset(self.row_table, I64, position * ROW_OFFSETS),
                depths=self.left.depths,
                right=right.start,
                sums=results.base(columns),
                addends=results.addends(columns),
                streams=results.stream_table,
                cursor=self.weights.cursor if self.weights else self.row_table,
                stream_count=results.stream_count(steps),
                strips=(band.count + (0 if short else tile.rows - 1)) // tile.rows,
                panels=columns.count // tile.columns,
                depth=steps.count,
                right_stride=b.extent(self.right.stride),
                panel_stride=right.stride,
                accumulate=steps.first if results.addend is None else b.extent(1),
            )
            product = self._pack_with_first_strip(product, point, columns, steps, is_new & position.eq(0))
            with b.when(product.strips > 0):
                self._call_tiles(product, tile.rows, columns)
            if short:
                # The tile that packs may have taken these rows already.
                with b.when(band.stop.eq(band.axis.extent) & (product.strips >= 0)):
                    last = b.offset(product.rows, I64, product.strips * (tile.rows * ROW_OFFSETS))
                    self._call_tiles(product._replace(rows=last, strips=b.extent(1)), short, columns)
            results.finish_band(point, band, position, columns, steps)

        rows.pieces(b, results.band, multiply_band)

    def _pack_with_first_strip(
        self, product: Product, point: Point, columns: Span, steps: Span, is_due: Reg
    ) -> Product:
        """Gives the strips that are left. The table of rows always has a whole strip, if only by repeating a row."""
        b, weights, height = self.b, self.weights, self.tile.rows
        if not weights or not weights.is_packed_by_tiles:
            return product
        with b.when(is_due):
            self._call_tiles(
                product._replace(strips=b.extent(1)), height, columns, weights.source(point, columns, steps)
            )
        done = b.select(is_due, b.extent(1), 0)
        rest = b.offset(product.rows, I64, done * (height * ROW_OFFSETS))
        return product._replace(rows=rest, strips=product.strips - done)

    def _call_tiles(self, product: Product, height: int, columns: Span, source: micro.Source | None = None) -> None:
        b, type_, width, row = self.b, self.results.type, self.tiling.tile.columns, self.problem.micro_kernel
        whole, rest = divmod(columns.axis.extent, width)
        is_short, widens = height < self.tile.rows, self.tile.widens
        if whole:
            with b.when(product.panels > 0) if rest else contextlib.nullcontext():
                tile = dataclasses.replace(self.tile, rows=height, is_edge=True) if is_short else self.tile
                if source:
                    micro.emit(b, row, dataclasses.replace(tile, is_edge=True, left_step=0), product, source)
                else:
                    b.call(micro.multiply(b.target, row, tile), product)
        if rest:
            if not self.results.is_direct and self.right.reading is not Reading.IN_PLACE:
                # Scratch has room for whole vectors.
                rest = round_up(rest, self.results.lanes)
            with b.when(columns.stop.eq(columns.axis.extent)):
                last = product._replace(
                    right=b.offset(product.right, self.right.type, product.panels * product.panel_stride),
                    sums=b.offset(product.sums, type_, product.panels * width),
                    addends=b.offset(product.addends, type_, product.panels * width),
                    stream_count=b.extent(0),
                    panels=b.extent(1),
                )
                b.call(micro.multiply(b.target, row, Tile(height, rest, whole > 0 or is_short, widens=widens)), last)
