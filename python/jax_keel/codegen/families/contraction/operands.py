"""Brings a block of each operand into the form that `micro.multiply` reads: where it lies, or packed in scratch."""

from __future__ import annotations

from typing import NamedTuple

from jax_keel.codegen import elements
from jax_keel.codegen import index as indexing
from jax_keel.codegen.builder import KernelBuilder
from jax_keel.codegen.expression import Load, Node
from jax_keel.codegen.families.contraction.problem import is_contiguous, panels, part, stride, vector_cycles
from jax_keel.codegen.families.contraction.tiling import Reading, Tiling
from jax_keel.codegen.index import Index
from jax_keel.codegen.llvm.instructions import Reg
from jax_keel.codegen.point import Point, counter
from jax_keel.codegen.strips import Span
from jax_keel.codegen.transposes import transpose
from jax_keel.codegen.types import I64
from jax_keel.ir.dtypes import DType
from jax_keel.machine.costs import LINE_BYTES
from jax_keel.machine.splitting import round_up

# An operand whose vector costs less than this is loaded and maybe converted, but not computed.
_CHEAP_CYCLES = 5


class Panels(NamedTuple):
    """Where a block is, as [panel][depth][width]."""

    start: Reg
    stride: Reg


class Operand:
    def __init__(self, b: KernelBuilder, tiling: Tiling, node: Node, dtype: DType) -> None:
        self.b = b
        self.tiling = tiling
        self.problem = tiling.problem
        self.node = node
        self.dtype, self.type = dtype, elements.storage_type(dtype)
        self.lanes = b.target.lanes(self.problem.dtype.size)

    def _store(self, point: Point, base: Reg, offset: Reg) -> None:
        stored = elements.encode(self.b, self.dtype, point.register(self.node))
        self.b.store(self.b.splat(stored, point.lanes), self.b.offset(base, self.type, offset))

    def _in_panels(self, point: Point, position: Index, width: int, stride: Reg | int) -> Reg:
        """Where a row or column starts in a block."""
        return point.index(position // width) * stride + point.index(position % width)

    def _pack_across(self, point: Point, span: Span, steps: Span, block: Panels, width: int) -> None:
        """Panel by panel, so that the stores are one stream, and by whole rows of a panel where that is cheap."""
        is_whole = vector_cycles(self.node, span.axis, width) < _CHEAP_CYCLES
        lanes = width if is_whole else self.lanes

        def pack_column(point: Point, position: Reg) -> None:
            start = self._in_panels(point, counter(position, span.axis.extent + 1), width, block.stride)
            column = self.b.offset(block.start, self.type, start)
            steps.each(point, lambda point, step: self._store(point, column, step * width))

        span.vectors(point, lanes, pack_column)

    def _pack_along(self, point: Point, span: Span, steps: Span, block: Reg, line_length: int) -> None:
        def pack_line(point: Point, position: Reg) -> None:
            line = self.b.offset(block, self.type, position * line_length)
            steps.vectors(point, self.lanes, lambda point, step: self._store(point, line, step))

        span.each(point, pack_line)

    @property
    def _line_length(self) -> int:
        """A vector longer than the depth of a block, so that lines do not share cache sets."""
        return self.tiling.depth + self.lanes


class Left(Operand):
    """Element (row, step) of a block is at `base + row_offset(row) + depths[step]`."""

    def __init__(self, b: KernelBuilder, tiling: Tiling) -> None:
        super().__init__(b, tiling, tiling.problem.left, tiling.problem.dtype)
        problem, self.reading = self.problem, tiling.left
        self.depths = b.scratch(8 * tiling.depth)
        self._width = LINE_BYTES // self.type.size
        self._step: int | None
        if self.reading is Reading.IN_PLACE:
            assert type(self.node) is Load
            self._start = b.buffer(self.node.buffer)
            self._depth_part = part(self.node.address, problem.depth)
            self._row_part = self.node.address - self._depth_part
            self._step = stride(self._depth_part, problem.depth)
        else:
            self._start = b.scratch(round_up(tiling.rows, self._width) * self._line_length * self.type.size)
            self._step = self._width if self.reading is Reading.ACROSS else 1

    def step_in_runs(self, run: int) -> int:
        """How far an element is from the one before it in each aligned run of steps, or 0 if no tile knows that."""
        if self.reading is not Reading.IN_PLACE:
            return self._step or 0
        depth = self.problem.depth
        return int(self._depth_part.stride(depth) == 1 and is_contiguous(self._depth_part, depth, run))

    def start(self) -> None:
        """Fills the table of depths, if it is the same for all blocks."""
        if self._step is not None:
            with self.b.loop(0, self.tiling.depth) as loop:
                self.b.store(loop.index * self._step, self.b.offset(self.depths, I64, loop.index))

    def row_offset(self, point: Point, position: Reg) -> Reg:
        """`position` counts from the block's first row."""
        if self.reading is Reading.IN_PLACE:
            return point.index(self._row_part)
        if self.reading is Reading.ALONG:
            return position * self._line_length
        return self._in_panels(point, counter(position, self.tiling.rows), self._width, self._line_length * self._width)

    def fill_depths(self, point: Point, steps: Span) -> None:
        def fill(point: Point, step: Reg) -> None:
            offsets = self.b.splat(point.index(self._depth_part).to(I64), point.lanes)
            self.b.store(offsets, self.b.offset(self.depths, I64, step))

        if self._step is None:
            steps.vectors(point, self.lanes, fill)

    def base(self, point: Point, rows: Span, steps: Span) -> Reg:
        if self.reading is Reading.ACROSS:
            self._pack_across(
                point, rows, steps, Panels(self._start, self.b.extent(self._line_length * self._width)), self._width
            )
        elif self.reading is Reading.ALONG:
            self._pack_along(point, rows, steps, self._start, self._line_length)
        elif self._step:
            return self.b.offset(self._start, self.type, steps.first * self._step)
        return self._start


class Right(Operand):
    """Element (step, column) of a block's panel is at `base + panel * panel_stride + step * stride + column`.

    Packed elements of four bits lie two to a byte, the first lowest.
    """

    def __init__(self, b: KernelBuilder, tiling: Tiling, blocks: int = 1) -> None:
        """Scratch has room for so many packed blocks."""
        narrow = tiling.narrow
        super().__init__(b, tiling, narrow or tiling.problem.right, narrow.dtype if narrow else tiling.problem.dtype)
        self.reading, width = tiling.right, tiling.tile.columns
        self._is_paired = self.dtype.bits == 4
        if self.reading is Reading.IN_PLACE:
            assert type(self.node) is Load
            self.stride = self.node.address.stride(self.problem.depth)
            self.panel_stride = (panels(self.node.address, self.problem.columns) or (width, width))[1]
        else:
            self.stride = width // 2 if self._is_paired else width
            self.panel_stride = self._line_length * self.stride
            self.block_size = tiling.columns // width * self.panel_stride + LINE_BYTES // self.type.size
            self.packed = b.scratch(blocks * self.block_size * self.type.size)

    def block(self, number: Reg | int = 0) -> Panels:
        """One of those in scratch."""
        return Panels(self.b.offset(self.packed, self.type, number * self.block_size), self.b.extent(self.panel_stride))

    def panels(self, point: Point, rows: Span, columns: Span, steps: Span) -> Panels:
        """Where the tiles read a block."""
        if self.reading is not Reading.IN_PLACE:
            return self.block()
        assert type(self.node) is Load
        corner: dict[indexing.Atom, Index] = {x.axis: counter(x.first, x.axis.extent) for x in (columns, steps)}
        start = self.b.offset(self.b.buffer(self.node.buffer), self.type, point.at(corner).index(self.node.address))
        return Panels(start, self.b.extent(self.panel_stride))

    def pack(self, point: Point, columns: Span, steps: Span, panels: Panels) -> None:
        b, width = self.b, self.tiling.tile.columns

        def pack_panel(panel: Span, position: Reg) -> None:
            lines = b.scratch(width * self._line_length * self.type.size)
            self._pack_along(point, panel, steps, lines, self._line_length)
            packed = b.offset(panels.start, self.type, position // width * panels.stride)
            arguments = [lines, b.extent(self._line_length), packed, b.extent(width), panel.count, steps.count]
            b.call(transpose(b.target, self.type), arguments)

        def pack_pairs(point: Point, position: Reg) -> None:
            def pack_step(point: Point, step: Reg) -> None:
                line, last = b.splat(point.register(self.node), point.lanes), point.lanes - 1
                low, high = (b.shuffle(line, [min(n, last) for n in range(first, width, 2)]) for first in (0, 1))
                b.store(low & 15 | high << 4, b.offset(panel, self.type, step * self.stride))

            panel = b.offset(panels.start, self.type, position // width * panels.stride)
            steps.each(point, pack_step)

        if self.reading is Reading.ACROSS and self._is_paired:
            columns.vectors(point, width, pack_pairs)
        elif self.reading is Reading.ACROSS:
            self._pack_across(point, columns, steps, panels, width)
        elif self.reading is Reading.ALONG:
            columns.pieces(b, width, pack_panel)
