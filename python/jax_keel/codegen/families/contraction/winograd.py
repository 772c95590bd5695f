"""3x3 convolutions and their filter gradients by 2x2 patches, each as 16 small matrix products in worker scratch.

The transforms subtract inputs from each other, which would turn an infinity into NaN. So a result that is not finite
is summed again by its definition.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator

from jax_keel.codegen import index as indexing
from jax_keel.codegen.builder import KernelBuilder
from jax_keel.codegen.families.contraction import micro, transforms
from jax_keel.codegen.families.contraction.epilogue import Epilogue
from jax_keel.codegen.families.contraction.filters import TAPS, Filtering, bind, count
from jax_keel.codegen.families.contraction.micro import ROW_OFFSETS, Product, Tile
from jax_keel.codegen.families.contraction.operands import Right
from jax_keel.codegen.families.contraction.tiling import TILE_CYCLES, Reading, Tiling, choose_tile, right_readings
from jax_keel.codegen.index import ZERO, Axis
from jax_keel.codegen.llvm.instructions import Reg
from jax_keel.codegen.point import Point, counter
from jax_keel.codegen.strips import Span
from jax_keel.codegen.types import BOOL, I64
from jax_keel.ir import ops
from jax_keel.ir.graph import Graph
from jax_keel.ir.kernel import Kernel
from jax_keel.machine.costs import LINE_BYTES
from jax_keel.machine.splitting import round_up, score
from jax_keel.machine.target import Target

PLANES = 16
# How many patches are transformed at a time, as a convolution's rows and as a filter gradient's depth.
ROW_PATCHES, DEPTH_PATCHES = 24, 32
# Transforming one vector of channels of a patch, with its trip through the second cache.
PATCH_CYCLES = 60
# The most scratch for a convolution's transformed filter.
FILTER_BYTES = 1 << 20


def _patches(filtering: Filtering) -> list[int]:
    return [count(filtering.images), *((axis.extent + 1) // 2 for axis in filtering.positions)]


def _block_size(extent: int, multiple: int, most: int) -> int:
    return max((size for size in range(multiple, most + 1, multiple) if extent % size == 0), default=0)


def choose(filtering: Filtering, target: Target) -> Tiling | None:
    """The rows are patches and the depth is channels, or for a filter gradient the other way round."""
    problem, size = filtering.problem, filtering.problem.dtype.size
    lanes, channels, outputs = target.lanes(size), problem.depth.extent, problem.columns.extent
    widest = 256 // size if filtering.is_gradient else min(256 // size, FILTER_BYTES // (PLANES * channels * size))
    columns = _block_size(outputs, lanes, widest)
    if channels % lanes or not columns:
        return None
    patches, batch = math.prod(_patches(filtering)), count(filtering.batch)
    if filtering.is_gradient:
        rows, depth, blocks = _block_size(channels, lanes, 48), DEPTH_PATCHES, -(-patches // DEPTH_PATCHES)
        chunks, transformed, once = channels // rows, blocks * depth * (rows + columns) + rows * columns, 0.0
        right = Reading.IN_PLACE
    else:
        rows, depth, blocks = ROW_PATCHES, channels, 1
        chunks, transformed = -(-patches // rows), rows * (channels + columns)
        packed = (reading for reading in right_readings(problem, lanes) if reading[0] is not Reading.IN_PLACE)
        right, packing = next(packed)
        once = channels * columns * (TAPS**2 * packing + PATCH_CYCLES / lanes)
    tile, step = choose_tile(problem.micro_kernel, rows, columns, target, whole=True)
    tiles, groups = -(-rows // tile.rows) * (columns // tile.columns), batch * (outputs // columns)
    chunk = PLANES * blocks * (step * depth + 2 * tiles * TILE_CYCLES) + transformed * PATCH_CYCLES / lanes
    cycles = groups * (chunks * chunk + once)
    rating = score(groups * chunks, cycles, once)
    return Tiling(problem, tile, rows, columns, depth, Reading.IN_PLACE, right, False, cycles, rating)


class Patches:
    """Scratch holds each operand and the sums as [line][plane][channel], where a line is a patch or a channel."""

    def __init__(
        self, filtering: Filtering, tiling: Tiling, region: Graph, dot: ops.Contraction, target: Target
    ) -> None:
        self.b = b = KernelBuilder(target)
        self.filtering, self.tiling, self.problem = filtering, tiling, tiling.problem
        # Which filter block scratch holds. It is negative until a worker has begun.
        self.held = b.scratch(8)
        self.epilogue = Epilogue(b, self.problem, region, dot)
        self.type = self.epilogue.type
        self.patch = Axis(math.prod(_patches(filtering)))
        patches, self.channels = (tiling.depth, tiling.rows) if filtering.is_gradient else (tiling.rows, tiling.depth)
        self.image_line, self.sum_line = (
            PLANES * length + LINE_BYTES // self.type.size for length in (self.channels, tiling.columns)
        )
        self.inputs = b.scratch(patches * self.image_line * self.type.size)
        self.sums = b.scratch(tiling.rows * self.sum_line * self.type.size)
        self.square = b.scratch((TAPS**2 + 1) * tiling.columns * self.type.size)
        self.table_rows = round_up(tiling.rows, tiling.tile.rows)
        self.row_table = b.scratch(micro.row_table_bytes(self.table_rows, tiling.tile))
        self.depths = b.scratch(8 * tiling.depth)

    def kernel(self) -> Kernel:
        b, tiling, filtering = self.b, self.tiling, self.filtering
        axis = self.problem.depth if filtering.is_gradient else self.patch
        grid = count(filtering.batch), self.problem.columns.extent // tiling.columns, -(-axis.extent // tiling.rows)
        with b.when(b.load(I64, self.held) < 0):
            self._fill_tables()
        with b.loop(b.begin, b.end) as loop:
            batch, column_block, row_block = indexing.unflatten(counter(loop.index, math.prod(grid)), grid)
            point, number = Point(b).at(bind(filtering.batch, batch)), loop.index // grid[2]
            rows = Span.block(point, axis, tiling.rows, row_block)
            columns = Span.block(point, self.problem.columns, tiling.columns, column_block)
            if filtering.is_gradient:
                self._sum_gradient(point, rows, columns)
            else:
                self._convolve(point, rows, columns, b.load(I64, self.held).ne(number))
            b.store(number, self.held)
        return self.epilogue.kernel(math.prod(grid), tiling.cycles)

    def _fill_tables(self) -> None:
        b, steps = self.b, (1, self.image_line)
        row_step, depth_step = steps if self.filtering.is_gradient else reversed(steps)
        with b.loop(0, self.table_rows) as loop:
            row = b.minimum(loop.index, self.tiling.rows - 1)
            for which, step in enumerate((row_step, self.sum_line)):
                b.store(row * step, b.offset(self.row_table, I64, loop.index * ROW_OFFSETS + which))
        with b.loop(0, self.tiling.depth) as loop:
            b.store(loop.index * depth_step, b.offset(self.depths, I64, loop.index))

    def _convolve(self, point: Point, patches: Span, columns: Span, is_new: Reg) -> None:
        b, filter_ = self.b, Right(self.b, self.tiling, PLANES)
        channels, plane = Span.whole(point, self.problem.depth), filter_.block_size
        with b.when(is_new):
            with b.loop(0, TAPS**2) as tap:
                inner = point.at(bind(self.filtering.taps, counter(tap.index, TAPS**2)))
                filter_.pack(inner, columns, channels, filter_.block(tap.index))
            self._transform(transforms.FROM_FILTER, filter_.packed, (TAPS * plane, plane), filter_.packed, plane)

        def finish(point: Point, line: Reg) -> None:
            finish_line = self._from_sums(transforms.TO_OUTPUTS, line, columns)
            with self._each_position(point) as (inner, number, is_own), b.when(is_own):
                finish_line(inner, number)

        patches.each(point, lambda point, line: self._transform_image(point, line, channels))
        self._multiply(filter_.packed, (plane, filter_.stride, filter_.panel_stride), channels)
        patches.each(point, finish)

    def _sum_gradient(self, point: Point, channels: Span, columns: Span) -> None:
        b, type_, width = self.b, self.type, self.tiling.columns
        outputs = b.scratch(self.tiling.depth * self.sum_line * type_.size)

        def transform(point: Point, line: Reg) -> None:
            def copy(point: Point, position: Reg) -> None:
                value = b.select(is_own, b.splat(point.register(self.problem.right), point.lanes), 0)
                b.store(value, b.offset(self.square, type_, number * width + position))

            self._transform_image(point, line, channels)
            with self._each_position(point) as (inner, number, is_own):
                columns.vectors(inner, self.epilogue.lanes, copy)
            planes = b.offset(outputs, type_, line * self.sum_line)
            self._transform(transforms.FROM_OUTPUTS, self.square, (2 * width, width), planes, width)

        def add(patches: Span, _: Reg) -> None:
            patches.each(point, transform)
            self._multiply(outputs, (width, self.sum_line, self.tiling.tile.columns), patches)

        def finish(point: Point, line: Reg) -> None:
            finish_line = self._from_sums(transforms.TO_FILTER, line, columns)
            with b.loop(0, TAPS**2) as tap:
                finish_line(point.at(bind(self.filtering.taps, counter(tap.index, TAPS**2))), tap.index)

        Span.whole(point, self.patch).pieces(b, self.tiling.depth, add)
        channels.each(point, finish)

    def _corner(self, point: Point) -> tuple[Point, list[tuple[Reg, Reg]]]:
        """A patch's image, and along each axis where the patch starts and where its own part does.

        They differ for the last patch of an odd extent, which overlaps the one before it.
        """
        image, *numbers = indexing.unflatten(indexing.of(self.patch), _patches(self.filtering))
        starts = [point.index(number * 2) for number in numbers]
        pairs = zip(starts, [axis.extent for axis in self.filtering.positions], strict=True)
        bounds = [(self.b.minimum(start, extent - 2) if extent % 2 else start, start) for start, extent in pairs]
        return point.at(bind(self.filtering.images, point.resolve(image))), bounds

    @contextlib.contextmanager
    def _each_position(self, point: Point) -> Iterator[tuple[Point, Reg, Reg]]:
        """Loops over a patch's four positions, each with its number and whether no other patch has it first."""
        point, bounds = self._corner(point)
        with self.b.loop(0, 4) as loop:
            is_own = self.b.constant(BOOL, 1)
            steps = loop.index >> 1, loop.index & 1
            for axis, (start, own), step in zip(self.filtering.positions, bounds, steps, strict=True):
                point = point.at({axis: counter(start + step, axis.extent)})
                is_own &= start + step >= own if axis.extent % 2 else 1
            yield point, loop.index, is_own

    def _transform(
        self, matrix: transforms.Matrix, source: Reg, strides: tuple[int, ...], destination: Reg, length: int
    ) -> None:
        b = self.b
        arguments = [source, *map(b.extent, strides), destination, b.extent(length)]
        b.call(transforms.transform(b.target, self.type, matrix), arguments)

    def _transform_image(self, point: Point, line: Reg, channels: Span) -> None:
        b, filtering, image = self.b, self.filtering, self.filtering.image
        point, bounds = self._corner(point)
        corner = {x: counter(start, x.extent) for x, (start, _) in zip(filtering.positions, bounds, strict=True)}
        corner[channels.axis] = counter(channels.first, channels.axis.extent)
        point = point.at(bind(filtering.taps, ZERO) | corner)
        source = b.offset(b.buffer(image.buffer), self.type, point.index(image.address))
        strides = tuple(map(image.address.stride, filtering.taps))
        planes = b.offset(self.inputs, self.type, line * self.image_line)
        self._transform(transforms.FROM_IMAGE, source, strides, planes, self.channels)

    def _multiply(self, right: Reg, strides: tuple[int, int, int], steps: Span) -> None:
        """`strides` are the right operand's, from one plane, step and panel to the next."""
        b, type_, tiling, tile = self.b, self.type, self.tiling, self.tiling.tile
        strips, rest = divmod(tiling.rows, tile.rows)
        with b.loop(0, PLANES) as plane:
            sums = b.offset(self.sums, type_, plane.index * tiling.columns)
            product = Product(
                left=b.offset(self.inputs, type_, plane.index * self.channels),
                rows=self.row_table,
                depths=self.depths,
                right=b.offset(right, type_, plane.index * strides[0]),
                sums=sums,
                addends=sums,
                streams=self.row_table,
                cursor=self.row_table,
                stream_count=b.extent(0),
                strips=b.extent(strips),
                panels=b.extent(tiling.columns // tile.columns),
                depth=steps.count,
                right_stride=b.extent(strides[1]),
                panel_stride=b.extent(strides[2]),
                accumulate=steps.first,
            )
            b.call(micro.multiply(b.target, self.problem.micro_kernel, tile), product)
            if rest:
                last = b.offset(self.row_table, I64, strips * tile.rows * ROW_OFFSETS)
                short = micro.multiply(b.target, self.problem.micro_kernel, Tile(rest, tile.columns, is_edge=True))
                b.call(short, product._replace(rows=last, strips=b.extent(1)))

    def _from_sums(self, matrix: transforms.Matrix, line: Reg, columns: Span) -> Callable[[Point, Reg], None]:
        """Transforms a line of the sums to a square of results, and gives what finishes one of those."""
        b, type_, width = self.b, self.type, self.tiling.columns
        sums = b.offset(self.sums, type_, line * self.sum_line)
        self._transform(matrix, sums, (4 * width, width), self.square, width)
        check = b.load(type_, b.offset(self.square, type_, len(matrix) ** 2 * width), self.epilogue.lanes)
        has_non_finite = b.any(check.ne(0))

        def finish_line(point: Point, number: Reg) -> None:
            sums = b.offset(self.square, type_, number * width)
            with b.when(has_non_finite):
                columns.each(point, lambda point, position: self._repair(point, b.offset(sums, type_, position)))
            self.epilogue.finish(point, columns, sums)

        return finish_line

    def _repair(self, point: Point, pointer: Reg) -> None:
        """A sum that has become NaN stays so, which keeps this quick when everything is NaN."""
        b, problem, summed = self.b, self.problem, self.filtering.summed

        def add(carried: list[Reg]) -> list[Reg]:
            step, total = carried
            inner = point.at(bind(summed, counter(step, count(summed))))
            return [step + 1, b.multiply_add(inner.register(problem.left), inner.register(problem.right), total)]

        with b.when((b.load(self.type, pointer) * 0).ne(0)):
            start = [b.extent(0), b.constant(self.type, 0)]
            _, total = b.repeat(start, lambda carried: (carried[0] < count(summed)) & ~b.is_nan(carried[1]), add)
            b.store(total, pointer)
