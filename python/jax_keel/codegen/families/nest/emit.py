"""Writes a nest's code."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from jax_keel.analysis.numerics import RUN_TERMS
from jax_keel.codegen import access
from jax_keel.codegen import index as indexing
from jax_keel.codegen.builder import KernelBuilder
from jax_keel.codegen.elements import Element
from jax_keel.codegen.expression import Fold, Node
from jax_keel.codegen.families.nest.body import Body, Stage, Store
from jax_keel.codegen.families.nest.fetching import fetch, loads_to_fetch
from jax_keel.codegen.families.nest.loops import Loops
from jax_keel.codegen.families.nest.sweep import Place, Runs, Sweeper, Visit, resolve
from jax_keel.codegen.index import ZERO, Atom, Axis, Index
from jax_keel.codegen.llvm.instructions import Reg
from jax_keel.codegen.point import Point, assemble, lane_index, registers, settled
from jax_keel.ir.dtypes import DType
from jax_keel.ir.kernel import Kernel
from jax_keel.machine import splitting
from jax_keel.machine.target import Target


def emit(body: Body, loops: Loops, target: Target, generic: bool) -> Kernel:
    b = KernelBuilder(target, generic=generic)
    nest = _Nest(b, body, loops)
    axes = [axis for axis in (body.blocks, *loops.kept) if axis and axis not in loops.unrolled]
    chunks = 1
    if generic or splitting.is_parallel(loops.seconds):
        wanted = splitting.FREE_CHUNKS
        if body.blocks:
            # Cutting a block's vectors apart would make strips of it.
            whole = itertools.takewhile(lambda axis: axis is not loops.vector, axes)
            lines = 1 if generic else math.prod([axis.extent for axis in whole])
            wanted = max(min(body.blocks.extent, splitting.COSTLY_CHUNKS), min(lines, splitting.FOLD_BLOCKS))
        parts = nest.sweeper.cut(axes, wanted)
        nest.sweeper.share(axes, parts, b.begin, b.end, Place({}), [], nest.rows)
        chunks = parts.count
    else:
        nest.sweeper.sweep(axes, Place({}), [], nest.rows)
    return b.kernel(chunks=chunks, seconds=loops.seconds, flops=loops.flops, updates=body.updates, reuses=loops.reuses)


def _places(axes: Sequence[Axis]) -> list[dict[Atom, Index]]:
    choices = itertools.product(*[range(axis.extent) for axis in axes])
    return [{axis: ZERO + at for axis, at in zip(axes, choice, strict=True)} for choice in choices]


class _Nest:
    def __init__(self, b: KernelBuilder, body: Body, loops: Loops) -> None:
        self.b, self.body, self.loops = b, body, loops
        self.sweeper = Sweeper(b, loops)
        self.row_places = _places([axis for axis in loops.unrolled if axis in loops.kept])
        self.step_places = _places([axis for axis in loops.unrolled if axis in loops.reduced])
        self.along_row = loops.vector in loops.reduced
        # Where values wait from one sweep of a row to the next.
        self.row_buffers: dict[tuple[Node, int, int], Reg] = {}
        self.row_size = math.prod([axis.extent for axis in loops.reduced]) * (1 if self.along_row else loops.lanes)

    def rows(self, place: Place, _: list[Reg]) -> list[Reg]:
        """Everything for one row, or for the rows that go side by side."""
        rows = []
        for unrolled in self.row_places:
            axes = {**place.axes, **unrolled}
            bindings = resolve(self.loops, axes, reduced=False)
            if self.body.blocks:
                bindings[self.body.blocks] = axes[self.body.blocks]
            rows.append(Point(self.b).at(bindings, lanes=place.lanes, mask=place.mask))
        for stage in self.body.stages:
            self._compute(rows, stage.row_values, stage.row_stores)
            if stage.sweeps:
                self._sweep(stage, place, rows)
        return []

    def _compute(self, points: list[Point], values: list[Node], stores: list[Store]) -> None:
        """All loads come before the first store, which lets a result take an operand's memory."""
        # Points take turns, so that their chains of results overlap.
        for node in values:
            for point in points:
                point.values(node)
        self._store(points, stores)

    def _store(self, points: list[Point], stores: list[Store]) -> None:
        addresses = [[point.resolve(store.address) for point in points] for store in stores]
        for store, at in zip(stores, addresses, strict=True):
            values = [point.value(store.node) for point in points]
            base = self.b.buffer(store.buffer)
            if len(points) == 1:
                access.store(self.b, store.dtype, values[0], base, at[0], points[0].mask)
            else:
                access.store_interleaved(self.b, store.dtype, values, base, at, points[0].mask)

    def _sweep(self, stage: Stage, outer: Place, rows: list[Point]) -> None:
        b, loops = self.b, self.loops
        folds = [fold for fold, _ in stage.folds]
        types = [dtype for _ in rows for fold in folds for dtype in fold.dtypes]
        lanes = loops.lanes if self.along_row else rows[0].lanes
        starts = [row.value(start) for row in rows for fold in folds for start in fold.starts]
        carried = [b.splat(part, lanes) for part in registers(starts)]

        def visit(place: Place, carried: list[Reg]) -> list[Reg]:
            used = place.lanes or lanes
            supply = iter(assemble(types, [b.shuffle(part, range(used)) for part in carried]))
            sums = [[[next(supply) for _ in fold.dtypes] for fold in folds] for _ in rows]
            self._steps(stage, place, rows, sums)
            after = registers([value for row in sums for values in row for value in values])
            return [self._merge_lanes(new, old, place) for new, old in zip(after, carried, strict=True)]

        def end_run(carried: list[Reg]) -> list[Reg]:
            supply = iter(assemble(types, carried))
            held = [row.end_run(fold, [next(supply) for _ in fold.dtypes]) for row in rows for fold in folds]
            return [b.splat(part, lanes) for values in held for part in registers(values)]

        sweeper = self.sweeper
        if any(fold.held.run_type for fold in folds):
            sweeper = Sweeper(b, loops, Runs(max(RUN_TERMS // len(self.step_places), 1), end_run))
        axes = [axis for axis in loops.reduced if axis not in loops.unrolled]
        if self.body.blocks:
            carried = self._block(sweeper, axes, outer, carried, visit)
        else:
            carried = sweeper.sweep(axes, Place({}), carried, visit)
        supply = iter(assemble(types, carried))
        for row in rows:
            for fold, folded in stage.folds:
                values = [next(supply) for _ in fold.dtypes][: -1 if fold.held.run_type else None]
                row.known[folded] = settled(fold, self._across_lanes(row, fold, values) if self.along_row else values)

    def _block(self, sweeper: Sweeper, axes: list[Axis], outer: Place, carried: list[Reg], visit: Visit) -> list[Reg]:
        """The steps of the block that `outer` stands at."""
        b, blocks = self.b, self.body.blocks
        assert blocks
        parts = sweeper.cut(axes, 8 * blocks.extent)
        number = access.evaluate(b, outer.axes[blocks])
        begin, end = ((number + step) * b.extent(parts.count) // b.extent(blocks.extent) for step in (0, 1))

        def steps() -> list[Reg]:
            return sweeper.share(axes, parts, begin, end, Place({}), carried, visit)

        if parts.count >= blocks.extent and not b.generic:
            return steps()
        return b.choose(begin < end, steps, lambda: carried)

    def _steps(self, stage: Stage, place: Place, rows: list[Point], sums: list[list[list[Element]]]) -> None:
        points = []
        # Later sweeps find the rows in cache.
        is_first = stage is next(x for x in self.body.stages if x.sweeps)
        fetched = loads_to_fetch(stage, self.loops) if is_first else {}
        for unrolled in self.step_places:
            axes = {**place.axes, **unrolled}
            bindings = resolve(self.loops, axes, reduced=True)
            for number, row in enumerate(rows):
                point = row.at(bindings, lanes=place.lanes, mask=place.mask)
                fetch(point, fetched)
                for node, types in stage.reloaded.items():
                    buffers = self._row_buffers(node, types, number, point, axes)
                    point.known[node] = [point.load(dtype, base, self.row_size, at) for dtype, base, at in buffers]
                for node in stage.values:
                    point.values(node)
                for position, (fold, _) in enumerate(stage.folds):
                    sums[number][position] = point.step(fold, sums[number][position])
                for node, types in stage.saved.items():
                    buffers = self._row_buffers(node, types, number, point, axes)
                    for value, (dtype, base, at) in zip(point.values(node), buffers, strict=True):
                        point.store(dtype, value, base, at)
                points.append(point)
        self._store(points, stage.stores)

    def _row_buffers(
        self, node: Node, types: list[DType], row: int, point: Point, axes: dict[Atom, Index]
    ) -> list[tuple[DType, Reg, Index]]:
        reduced = self.loops.reduced
        address = indexing.flatten([axes[axis] for axis in reduced], [axis.extent for axis in reduced])
        if not self.along_row:
            address = address * self.loops.lanes + lane_index(point.lanes)
        for position, dtype in enumerate(types):
            if (node, position, row) not in self.row_buffers:
                self.row_buffers[node, position, row] = self._reserve(self.row_size * dtype.size)
        return [(dtype, self.row_buffers[node, position, row], address) for position, dtype in enumerate(types)]

    def _reserve(self, size: int) -> Reg:
        """Scratch whose address is known in every block."""
        b = self.b
        floor, b.floor = b.floor, b.entry
        pointer = b.scratch(size)
        b.floor = floor
        return pointer

    def _merge_lanes(self, new: Reg, old: Reg, place: Place) -> Reg:
        """Lanes past the row's end keep their accumulators."""
        b = self.b
        if place.mask is not None:
            return b.select(place.mask, new, old)
        used = place.lanes or old.lanes
        new = b.splat(new, used)
        if used == old.lanes:
            return new
        wide = b.shuffle(new, [lane if lane < used else -1 for lane in range(old.lanes)])
        return b.shuffle(wide, [lane if lane < used else old.lanes + lane for lane in range(old.lanes)], old)

    def _across_lanes(self, row: Point, fold: Fold, values: list[Element]) -> list[Element]:
        lanes = self.loops.lanes
        while lanes > 1:
            parts = [self.b.splat(part, lanes) for part in registers(values)]
            lanes //= 2
            halves = ([self.b.shuffle(part, range(first, first + lanes)) for part in parts] for first in (0, lanes))
            low, high = (assemble(fold.dtypes[: len(values)], half) for half in halves)
            values = row.combine(fold, low, high)
        return values
