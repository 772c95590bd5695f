"""A right operand that is too large for the caches, and that few rows multiply: a layer's weights, as a rule.

Waiting for its blocks and packing them would then take a good part of the time. So each block is fetched during the
one before, and the runtime may keep all of them packed, as [batch][panel][depth][column]. The tiles do the same
arithmetic on a kept copy as on scratch.
"""

from __future__ import annotations

from jax_keel.analysis.tiles import widens_in_first_strip
from jax_keel.codegen import elements
from jax_keel.codegen import index as indexing
from jax_keel.codegen.builder import KernelBuilder
from jax_keel.codegen.expression import Load, Lookup
from jax_keel.codegen.families.contraction import fetching
from jax_keel.codegen.families.contraction.fetching import Runs
from jax_keel.codegen.families.contraction.micro import Source, Tile
from jax_keel.codegen.families.contraction.operands import Panels, Right
from jax_keel.codegen.families.contraction.problem import Problem, largest_load
from jax_keel.codegen.families.contraction.tiling import Reading, Tiling
from jax_keel.codegen.index import ZERO, Axis, Index
from jax_keel.codegen.llvm.instructions import Reg, digest
from jax_keel.codegen.point import Point, counter
from jax_keel.codegen.strips import Span, vector_at
from jax_keel.codegen.types import BOOL
from jax_keel.ir.graph import Graph
from jax_keel.ir.kernel import Packed
from jax_keel.machine.costs import LINE_BYTES
from jax_keel.machine.splitting import round_up

# A copy may be this many times its array, for its padding. One of narrow weights, widened, would be far larger.
_MOST_GROWTH = 1.25
# Tiles that pack are more code to compile. With more rows than this, packing is too small a part to repay that.
FIRST_STRIP_ROWS = 192


def _first_step(problem: Problem, address: Index, axis: Axis) -> tuple[int, int]:
    """After how many elements of an axis an address first moves, and how far."""
    zeros: dict[indexing.Atom, Index] = dict.fromkeys((problem.batch, problem.columns, problem.depth), ZERO)
    start, *later = [indexing.substitute(address, zeros | {axis: ZERO + n}).constant for n in (0, 1, 2, 4, 8, 16)]
    return next(((1 << power, at - start) for power, at in enumerate(later) if at != start), (1, 0))


class Weights(Right):
    def __init__(self, b: KernelBuilder, tiling: Tiling, region: Graph, groups: int) -> None:
        """Each of so many groups of rows goes through all blocks."""
        super().__init__(b, tiling)
        self._group_rows = -(-self.problem.rows.extent // groups)
        self.cursor = b.scratch(fetching.CURSOR_BYTES)
        self._kept_stride = (round_up(self.problem.depth.extent, self.lanes) + self.lanes) * self.stride
        self._kept_panels = -(-self.problem.columns.extent // tiling.tile.columns)
        self.kept = self._wanted_copy(region)
        if self.kept:
            ports = len(region.parameters) + len(region.results)
            self._is_filled, self.is_filling = b.has_buffer(ports), b.has_buffer(ports + 1)
            self._copy = b.select(self._is_filled, b.buffer(ports), b.buffer(ports + 1))

    def _wanted_copy(self, region: Graph) -> Packed | None:
        problem, node = self.problem, self.node
        if type(node) is not Load or self.reading is Reading.IN_PLACE:
            return None
        nbytes = problem.batch.extent * self._kept_panels * self._kept_stride * self.type.size
        if nbytes > _MOST_GROWTH * region.parameters[node.buffer].nbytes or Lookup in map(type, node.address.atoms()):
            return None
        order = f"{node.dtype} {node.address} {self.tiling.tile.columns} {self._kept_stride}"
        for name, axis in zip("bcd", (problem.batch, problem.columns, problem.depth), strict=True):
            order = f"{order.replace(repr(axis), name)} {axis.extent}"
        return Packed(node.buffer, int(digest(order)[:15], 16), nbytes)

    def _in_copy(self, point: Point, columns: Span, steps: Span) -> Reg:
        width = self.tiling.tile.columns
        panel = point.index(indexing.of(self.problem.batch)) * self._kept_panels + columns.first // width
        return self.b.offset(self._copy, self.type, panel * self._kept_stride + steps.first * self.stride)

    def panels(self, point: Point, rows: Span, columns: Span, steps: Span) -> Panels:
        """Of the chunks that share a block, the one with the first rows writes it to a copy that is being filled."""
        b, own = self.b, super().panels(point, rows, columns, steps)
        if not self.kept:
            return own
        is_kept = self._is_filled | (self.is_filling & rows.first.eq(0))
        start = b.select(is_kept, self._in_copy(point, columns, steps), own.start)
        return Panels(start, b.select(is_kept, self._kept_stride, own.stride))

    def pack(self, point: Point, columns: Span, steps: Span, panels: Panels) -> None:
        b, width, extent = self.b, self.tiling.tile.columns, columns.axis.extent
        if self.kept:
            with b.when(~self._is_filled):
                super().pack(point, columns, steps, panels)
        elif not self.is_packed_by_tiles:
            super().pack(point, columns, steps, panels)
        elif extent % width:
            with b.when(columns.stop.eq(extent)):
                rest = Span(columns.axis, b.extent(extent - extent % width), b.extent(extent), extent % width)
                start = b.offset(panels.start, self.type, columns.count // width * panels.stride)
                super().pack(point, rest, steps, Panels(start, panels.stride))

    @property
    def is_packed_by_tiles(self) -> bool:
        """Whether the first strip of rows widens each block, where its arithmetic hides the loads and the stores.

        That is for floats that are made at each call, by vectors along the columns. `pack` makes a last, partial panel.
        """
        problem, tiling = self.problem, self.tiling
        if self.kept or tiling.narrow or self.reading is not Reading.ACROSS or problem.rows.extent > FIRST_STRIP_ROWS:
            return False
        has_panel = problem.columns.extent >= tiling.tile.columns
        return has_panel and problem.dtype.is_float and widens_in_first_strip(self.b.target)

    def source(self, point: Point, columns: Span, steps: Span) -> Source:
        """For the tiles that pack a block."""
        width = self.tiling.tile.columns

        def vectors(panel: Reg, step: Reg) -> list[Reg]:
            column = counter(columns.first // width + panel, columns.axis.extent // width) * width
            line = point.at({steps.axis: counter(steps.stop + step, steps.axis.extent)})
            places = [
                vector_at(line, columns.axis, column + start, self.lanes) for start in range(0, width, self.lanes)
            ]
            return [self.b.splat(place.register(self.node), self.lanes) for place in places]

        return vectors

    @property
    def _strips(self) -> int:
        """Those that pass over a block, in all the chunks that share it."""
        tiling, rows = self.tiling, self._group_rows
        return -(-(rows if tiling.depth >= self.problem.depth.extent else min(rows, tiling.rows)) // tiling.tile.rows)

    @property
    def _trail_step(self) -> int:
        return -(-self.stride * self.type.size // self._strips)

    def trail_lines(self, tile: Tile) -> int:
        """How many cache lines a trail moves by in a run of steps."""
        return -(-self._trail_step * tile.run // LINE_BYTES) if self.kept or self._is_stored_in_panels else 1

    def fetch(self, point: Point, columns: Span, steps: Span, is_wanted: Reg) -> None:
        """Has the tiles of the current block fetch this one."""
        b, tiling = self.b, self.tiling
        runs, is_panelled = self._stored_runs(point, columns, steps), b.constant(BOOL, self._is_stored_in_panels)
        if self.kept:
            kept = self._panel_runs(self._in_copy(point, columns, steps), self._kept_stride, columns, steps)
            runs = Runs(*[b.select(self._is_filled, *pair) for pair in zip(kept, runs, strict=True)])
            is_panelled = self._is_filled
        tiles = self._strips * (tiling.columns // tiling.tile.columns)
        groups = max(tiles * -(-min(tiling.depth, self.problem.depth.extent) // fetching.GROUP_STEPS), 1)
        has_trail = is_wanted & is_panelled
        trail = b.select(has_trail, runs.first, self.cursor), b.select(has_trail, b.extent(self._trail_step), 0)
        runs = runs._replace(number=b.select(is_wanted & ~has_trail, runs.number, 0))
        fetching.aim(b, self.cursor, runs, groups, *trail)

    @property
    def _is_stored_in_panels(self) -> bool:
        return self.reading is Reading.IN_PLACE and self.panel_stride > self.tiling.tile.columns

    def _panel_runs(self, first: Reg, stride: int, columns: Span, steps: Span) -> Runs:
        width, size = self.tiling.tile.columns, self.type.size
        return Runs(
            first,
            (columns.count + (width - 1)) // width,
            steps.count * (self.stride * size),
            self.b.extent(stride * size),
        )

    def _stored_runs(self, point: Point, columns: Span, steps: Span) -> Runs:
        b, problem, load = self.b, self.problem, largest_load(self.node)
        assert load
        corner = point.at({x.axis: counter(x.first, x.axis.extent) for x in (columns, steps)})
        first, size = (
            b.offset(
                b.buffer(load.buffer), elements.storage_type(load.dtype), corner.index(load.address // load.per_byte)
            ),
            load.dtype.size,
        )
        if self._is_stored_in_panels:
            return self._panel_runs(first, self.panel_stride, columns, steps)
        (across, period, step), (along, line_period, line_step) = sorted(
            ((x, *_first_step(problem, load.address, x.axis)) for x in (columns, steps)), key=lambda x: abs(x[2])
        )
        # A step of the depth that is a group of elements has each in a line of its own.
        group = problem.micro_kernel.depth_group if along is steps else 1
        lines, length = (
            along.count * group // line_period,
            across.count * (abs(step) * size) // (period * load.per_byte),
        )
        return Runs(first, lines, length, b.extent(line_step * size // (group * load.per_byte)))
