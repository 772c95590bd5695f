"""Where the tiles put their sums, and when the epilogue takes them from there."""

from __future__ import annotations

from jax_keel.codegen import index as indexing
from jax_keel.codegen.builder import KernelBuilder
from jax_keel.codegen.families.contraction.epilogue import Epilogue
from jax_keel.codegen.families.contraction.problem import stride
from jax_keel.codegen.families.contraction.tiling import Tiling
from jax_keel.codegen.llvm.instructions import Reg
from jax_keel.codegen.point import Point
from jax_keel.codegen.strips import Span
from jax_keel.codegen.transposes import transpose
from jax_keel.codegen.types import POINTER
from jax_keel.machine.splitting import round_up


class Results:
    """Sums go straight into the result if that is all there is to do, and otherwise through worker scratch."""

    def __init__(self, b: KernelBuilder, tiling: Tiling, epilogue: Epilogue) -> None:
        self.b, self.tiling, self.epilogue = b, tiling, epilogue
        self.problem = problem = tiling.problem
        self.type, self.lanes = epilogue.type, epilogue.lanes
        is_dense, is_blocked = stride(problem.address, problem.columns) == 1, tiling.depth < problem.depth.extent
        # The tiles can add an array themselves, but only after the whole sum keeps the order of the additions.
        self.addend = epilogue.addend() if is_dense and not is_blocked else None
        self.is_direct = is_dense and (epilogue.is_empty or self.addend is not None)
        # Otherwise each band of rows is finished as soon as it is summed, and all bands use the same scratch.
        self._holds_block = tiling.transposes or is_blocked
        strips = max(b.target.l1_bytes // 4 // (tiling.tile.rows * tiling.columns * self.type.size), 1)
        self.band = tiling.rows if self.is_direct or tiling.transposes else strips * tiling.tile.rows
        if self.is_direct:
            self._start = b.buffer(len(epilogue.region.parameters))
        else:
            rows = round_up(tiling.rows, self.lanes) if self._holds_block else self.band
            self._start = b.scratch(rows * tiling.columns * self.type.size)
        self.streams = self._find_streams()
        self.stream_table = b.scratch(8 * len(self.streams))

    def _find_streams(self) -> list[int]:
        """The buffers that are read or written in step with the sums, if they are too much to be in cache."""
        problem, region = self.problem, self.epilogue.region
        loads = (load for load in self.epilogue.loads if load.address == problem.address)
        arrays = [*region.parameters, *region.results]
        buffers = sorted({*(load.buffer for load in loads), *range(len(region.parameters), len(arrays))})
        buffers = [buffer for buffer in buffers if arrays[buffer].dtype.size == self.type.size]
        is_cached = sum(arrays[buffer].nbytes for buffer in buffers) <= self.b.target.l2_bytes
        return [] if is_cached or stride(problem.address, problem.columns) != 1 else buffers

    def start(self) -> None:
        for position, buffer in enumerate(self.streams):
            self.b.store(self.b.buffer(buffer), self.b.offset(self.stream_table, POINTER, position))

    def stream_offset(self, row: Point, columns: Span) -> Reg:
        return row.index(self.problem.address - indexing.of(columns.axis)) + columns.first

    def stream_count(self, steps: Span) -> Reg:
        count = self.b.extent(len(self.streams))
        return count if self.is_direct else self.b.select(steps.stop.eq(steps.axis.extent), count, 0)

    def row_offset(self, point: Point, position: Reg) -> Reg:
        """`position` counts from the block's first row."""
        if self.is_direct:
            return point.index(self.problem.address - indexing.of(self.problem.columns))
        return (position if self._holds_block else position % self.band) * self.tiling.columns

    def base(self, columns: Span) -> Reg:
        return self.b.offset(self._start, self.type, columns.first) if self.is_direct else self._start

    def addends(self, columns: Span) -> Reg:
        if self.addend is None:
            return self.base(columns)
        return self.b.offset(self.b.buffer(self.addend), self.type, columns.first)

    def finish_band(self, point: Point, band: Span, position: Reg, columns: Span, steps: Span) -> None:
        if self.is_direct or self.tiling.transposes:
            return
        b, width = self.b, self.tiling.columns
        if self._holds_block:
            with b.when(steps.stop.eq(self.problem.depth.extent)):
                self._finish(point, band, columns, b.offset(self._start, self.type, position * width), width)
        else:
            self._finish(point, band, columns, self._start, width)

    def finish_block(self, point: Point, rows: Span, columns: Span) -> None:
        b, height = self.b, round_up(self.tiling.rows, self.lanes)

        def finish_columns(group: Span, position: Reg) -> None:
            lines = b.scratch(self.lanes * height * self.type.size)
            sums, width = b.offset(self._start, self.type, position), b.extent(self.tiling.columns)
            b.call(transpose(b.target, self.type), [sums, width, lines, b.extent(height), rows.count, group.count])
            self._finish(point, group, rows, lines, height)

        if self.tiling.transposes:
            columns.pieces(b, self.lanes, finish_columns)

    def _finish(self, point: Point, outer: Span, inner: Span, sums: Reg, line_length: int) -> None:
        def finish_line(point: Point, line: Reg) -> None:
            self.epilogue.finish(point, inner, self.b.offset(sums, self.type, line * line_length))

        outer.each(point, finish_line)
