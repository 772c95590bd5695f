"""The maps and the folds of a block of scores: one sweep along each row for each statistic that waits on another.

A softmax takes three sweeps, for the maximum, the sum and the quotient. Each leaves what later ones need in a table,
in the place of something that is no longer needed.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, field

from jax_keel.analysis.numerics import arithmetic_type
from jax_keel.codegen import elements
from jax_keel.codegen.expression import Apply, Node
from jax_keel.codegen.families.attention.blocks import Blocks, Live, fold_lanes
from jax_keel.codegen.families.attention.problem import Output, Scores, Statistic, Weighted
from jax_keel.codegen.index import ZERO, Index
from jax_keel.codegen.llvm.instructions import Reg
from jax_keel.codegen.point import Point, counter
from jax_keel.codegen.strips import Span, vector_at
from jax_keel.codegen.types import BOOL, I32, Type
from jax_keel.ir import ops

# A sum along a row is taken in runs of at least this many panels, so that its error grows slowly with the length.
RUN_PANELS = 16


@dataclass
class _Sweep:
    statistics: list[Statistic] = field(default_factory=list)
    stored: list[tuple[Node, Output]] = field(default_factory=list)
    # What it takes from tables, and what it puts there.
    loads: dict[Node, None] = field(default_factory=dict)
    saves: dict[Node, None] = field(default_factory=dict)


class Sweeps:
    def __init__(self, blocks: Blocks) -> None:
        self.blocks, self.b, self.problem = blocks, blocks.b, blocks.problem
        problem = self.problem
        self.sweeps = self._plan()
        self.types: dict[Node, Type] = {}
        self._tables = self._allocate()
        self.tables: dict[Scores | Weighted, Reg] = {x: self._tables[x.given] for x in problem.scores}
        self.tables |= {x: self._tables[x.weights] for x in problem.weighted}
        self._results = {x: self.b.scratch(8 * blocks.rows) for x in problem.statistics}
        # So many rows go through all sweeps together. They stay in the first cache, and hide each other's latencies.
        row_bytes = blocks.stride * blocks.type.size * len(set(self._tables.values()))
        self.group = max(self.b.target.l1_bytes // 2 // row_bytes, 1)

    def _plan(self) -> list[_Sweep]:
        problem, levels = self.problem, dict[Node, int]()

        def level(node: Node) -> int:
            return max([after for given, after in levels.items() if given in problem.sources(node)], default=0)

        for statistic in problem.statistics:
            levels[statistic.given] = level(statistic.term) + 1
        sweeps = [_Sweep() for _ in range(max(map(level, problem.terms)) + 1)]
        homes: dict[Node, _Sweep | None] = {x.given: None for x in problem.scores}
        for number, sweep in enumerate(sweeps):
            sweep.statistics = [x for x in problem.statistics if level(x.term) == number]
            sweep.stored = [x for x in problem.stored if level(x[0]) == number]
            pending = [x for x in problem.terms if level(x) == number]
            while pending:
                node = pending.pop()
                if node not in homes and problem.needs_scores(node):
                    homes[node] = sweep
                    pending += node.children()
                elif node in homes and (home := homes[node]) is not sweep:
                    sweep.loads[node] = None
                    if home:
                        home.saves[node] = None
        for product in problem.weighted:
            if home := homes.get(product.weights, sweeps[level(product.weights)]):
                home.saves[product.weights] = None
        return sweeps

    def _allocate(self) -> dict[Node, Reg]:
        blocks, weights = self.blocks, {x.weights for x in self.problem.weighted}
        tables: dict[Node, Reg] = {}
        free: dict[int, list[Reg]] = {}

        def place(node: Node) -> None:
            is_computed = type(node) is Apply and node not in weights
            type_ = elements.register_type(node.op.result.dtype) if is_computed and type(node) is Apply else blocks.type
            self.types[node] = type_
            size = _in_memory(type_).size
            tables[node] = free[size].pop() if free.get(size) else self.b.scratch(blocks.rows * blocks.stride * size)

        for scores in self.problem.scores:
            place(scores.given)
        for number, sweep in enumerate(self.sweeps):
            for node in sweep.loads:
                if node not in weights and not any(node in later.loads for later in self.sweeps[number + 1 :]):
                    free.setdefault(_in_memory(self.types[node]).size, []).append(tables[node])
            for node in sweep.saves:
                place(node)
        return tables

    def _result(self, statistic: Statistic, row: Reg) -> Reg:
        return self.b.offset(self._results[statistic], elements.register_type(statistic.dtype), row)

    def recall(self, point: Point, row: Reg, statistics: list[Statistic]) -> None:
        """Tells the point these statistics of a row of the block."""
        for x in statistics:
            point.known[x.given] = [self.b.load(elements.register_type(x.dtype), self._result(x, row))]

    def run(self, point: Point, rows: Span, live: Live) -> None:
        def run_group(group: Span, offset: Reg) -> None:
            for number, sweep in enumerate(self.sweeps):

                def run_row(point: Point, position: Reg) -> None:
                    point, row = point.at({}), offset + position
                    self.recall(point, row, [x for earlier in self.sweeps[:number] for x in earlier.statistics])
                    self._sweep(point, sweep, row, live)

                group.each(point, run_row)

        rows.pieces(self.b, self.group, run_group)

    def _combine(self, statistic: Statistic, x: Reg, y: Reg) -> Reg:
        (result,) = elements.parts(elements.combine(self.b, statistic.combiner, arithmetic_type(statistic.dtype), x, y))
        return result

    def _identity(self, statistic: Statistic) -> Reg:
        dtype = arithmetic_type(statistic.dtype)
        return self.b.constant(elements.register_type(dtype), float(ops.identity(statistic.combiner, dtype)))

    def _sweep(self, point: Point, sweep: _Sweep, row: Reg, live: Live) -> None:
        b, blocks, statistics = self.b, self.blocks, sweep.statistics
        whole, rest = divmod(self.problem.keys.extent, blocks.width)
        totals = starts = [b.splat(self._identity(x), blocks.lanes) for x in statistics]

        def joined(first: list[Reg], second: list[Reg]) -> list[Reg]:
            return list(map(self._combine, statistics, first, second))

        def panel(start: Index, extent: int, totals: list[Reg]) -> list[Reg]:
            terms = [self._vector(point, sweep, row, start + at, lanes) for at, lanes in blocks.vectors(extent)]
            return joined(totals, functools.reduce(joined, terms))

        def run(first: Reg, stop: Reg) -> list[Reg]:
            with b.loop(first, stop, carried=starts, may_be_empty=rest > 0) as loop:
                loop.next = panel(counter(loop.index, whole) * blocks.width, blocks.width, loop.carried)
            return loop.results

        stop, length = b.minimum(live.stop, whole) if rest else live.stop, max(RUN_PANELS, math.isqrt(whole))
        if whole > length and any(x.combiner == "add" for x in statistics):
            with b.loop(live.first, stop, length, starts) as runs:
                runs.next = joined(runs.carried, run(runs.index, b.minimum(runs.index + length, stop)))
            totals = runs.results
        elif whole:
            totals = run(live.first, stop)
        if rest:
            totals = b.choose(
                live.stop > whole, lambda: panel(ZERO + whole * blocks.width, rest, totals), lambda: totals
            )
        for statistic, total in zip(statistics, totals, strict=True):
            total = fold_lanes(total, functools.partial(self._combine, statistic))
            (result,) = elements.parts(elements.convert(b, arithmetic_type(statistic.dtype), statistic.dtype, total))
            b.store(result, self._result(statistic, row))
            for buffer, dtype, address in statistic.outputs:
                point.store(dtype, result, b.buffer(buffer), address)

    def _vector(self, point: Point, sweep: _Sweep, row: Reg, start: Index, lanes: int) -> list[Reg]:
        """Does one vector of keys, and gives its term of each statistic."""
        b, point = self.b, vector_at(point, self.problem.keys, start, lanes)

        def place(node: Node) -> Reg:
            type_ = _in_memory(self.types[node])
            line = b.offset(self._tables[node], type_, row * self.blocks.stride)
            return b.offset(b.offset(line, type_, point.index(start - start.constant)), type_, start.constant)

        for node in sweep.loads:
            loaded = b.load(_in_memory(self.types[node]), place(node), lanes)
            point.known[node] = [loaded.ne(0) if self.types[node] is BOOL else loaded]
        for node in sweep.saves:
            b.store(b.splat(point.register(node), lanes).to(_in_memory(self.types[node])), place(node))
        for node, (buffer, dtype, address) in sweep.stored:
            point.store(dtype, point.value(node), b.buffer(buffer), address)
        return [self.blocks.filled(point.register(x.term), lanes, self._identity(x)) for x in sweep.statistics]


def _in_memory(type_: Type) -> Type:
    return I32 if type_ is BOOL else type_
