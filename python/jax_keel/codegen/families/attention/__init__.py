"""The attention family: products, maps and folds of a table of scores, one block of queries at a time.

`problem` reads the fusion, `products` or `thin` makes a block's scores and sums them away, `sweeps` does all between,
and `skipping` decides on which keys. A block holds whole rows of scores, so each op is computed as it was written.
A chunk is one block of one head or, where the kernel also sums over the rows, a fixed share of a head's blocks.
"""

from __future__ import annotations

import contextlib
import functools
import math

from jax_keel.codegen import index as indexing
from jax_keel.codegen import strips
from jax_keel.codegen.builder import KernelBuilder
from jax_keel.codegen.families.attention import skipping, thin
from jax_keel.codegen.families.attention.blocks import Blocks, Live
from jax_keel.codegen.families.attention.problem import Problem
from jax_keel.codegen.families.attention.products import Products
from jax_keel.codegen.families.attention.sweeps import Sweeps
from jax_keel.codegen.index import Index
from jax_keel.codegen.llvm.instructions import Reg
from jax_keel.codegen.point import Point, counter
from jax_keel.codegen.strips import Span
from jax_keel.codegen.types import BOOL, I64
from jax_keel.ir import ops
from jax_keel.ir.kernel import Kernel
from jax_keel.machine import costs
from jax_keel.machine.target import Target

# A kernel that may take longer than this looks for Ctrl-C before each block.
CANCELLABLE_SECONDS = 1.0


def schedule(fusion: ops.Fusion, target: Target) -> Kernel:
    return _Attention(Problem(fusion.regions[0], fusion.lead), target).kernel(fusion.flops)


class _Attention:
    def __init__(self, problem: Problem, target: Target) -> None:
        self.b, self.problem = KernelBuilder(target), problem
        # The element of the batch whose keys are packed. It is negative until a worker has begun.
        self.held = self.b.scratch(8)
        self.blocks = Blocks(self.b, problem)
        self.gates = skipping.find_gates(self.blocks)
        self.sweeps = Sweeps(self.blocks)
        kind = thin.ThinProducts if self.blocks.is_thin else Products
        self.products = kind(self.blocks, self.sweeps.tables, [x for gate in self.gates for x in gate.factors])
        factors = [*(x.keys for x in problem.scores), *(x.factor for x in problem.weighted)]
        cycles = sum(x.depth.extent for x in factors) / 2 + strips.cycles(problem.terms)
        size = problem.batch.extent * problem.rows.extent * problem.keys.extent
        lines = problem.batch.extent * problem.keys.extent * sum(x.depth.extent for x in factors)
        self.seconds = costs.seconds(cycles * size / self.blocks.lanes, copied=lines * self.blocks.type.size / 2)
        self.is_cancellable = self.seconds > CANCELLABLE_SECONDS

    def kernel(self, flops: int) -> Kernel:
        b, problem, products, count = self.b, self.problem, self.products, self.blocks.count
        grid = problem.batch.extent, problem.parts.extent if products.over_rows else count
        with b.loop(b.begin, b.end) as loop:
            batch, piece = indexing.unflatten(counter(loop.index, math.prod(grid)), grid)
            point = Point(b).at({problem.batch: batch, problem.parts: piece})
            with b.when(b.load(I64, self.held).ne(point.index(batch))):
                products.pack_keys(point.at({}))
                b.store(point.index(batch), self.held)
            if products.over_rows:
                products.clear_sums_over_rows()
                # A part takes every so-manyth block, which shares out a causal mask's work evenly.
                with b.loop(point.index(piece), count, grid[1], may_be_empty=True) as block:
                    self._block(point, counter(block.index, count))
                products.store_sums_over_rows(point)
            else:
                self._block(point, piece)
        return b.kernel(chunks=math.prod(grid), seconds=self.seconds, flops=flops, is_cancellable=self.is_cancellable)

    def _block(self, point: Point, number: Index) -> None:
        b, products = self.b, self.products
        with b.when(~b.cancelled()) if self.is_cancellable else contextlib.nullcontext():
            point = point.at({})
            rows = Span.block(point, self.problem.rows, self.blocks.rows, number)
            products.pack_rows(point, rows)
            live = self._weigh(point, rows)
            products.sum_over_keys(point, rows, live)
            products.add_sums_over_rows(rows, live)

    def _weigh(self, point: Point, rows: Span) -> Live:
        """Fills the tables of weights, and says for which keys."""
        b, everything = self.b, Live(self.b.extent(0), self.b.extent(self.blocks.panels))
        steps = [everything]
        for gate in self.gates:
            steps.append(skipping.narrow(self.blocks, point, gate, rows, steps[-1]))

        def attempt(state: list[Reg]) -> list[Reg]:
            live, is_proved = Live(*state[:2]), b.constant(BOOL, 1)
            self.products.make_scores(point, rows, live)
            self.sweeps.run(point.at({}), rows, live)
            for gate, before, after in zip(self.gates, steps, steps[1:]):
                is_used = _is_less(after, before) & _is_less(live, everything)
                proof = functools.partial(self._prove, point, rows, gate, live)
                is_proved &= b.choose(is_used, proof, lambda: [b.constant(BOOL, 1)])[0]
            return [*(b.select(is_proved, x, y) for x, y in zip(live, everything, strict=True)), ~is_proved]

        if not self.gates:
            attempt(list(everything))
            return everything
        return Live(*b.repeat([*steps[-1], b.constant(BOOL, 1)], lambda state: state[2], attempt)[:2])

    def _prove(self, point: Point, rows: Span, gate: skipping.Gate, live: Live) -> list[Reg]:
        b, problem = self.b, self.problem
        self.products.measure(point, gate.factors, live)
        largest = {factor: self.products.largest(factor) for factor in gate.factors}
        with b.loop(0, rows.count, carried=[b.constant(BOOL, 1)]) as loop:
            row = point.at({problem.rows: counter(rows.first + loop.index, problem.rows.extent)})
            self.sweeps.recall(row, loop.index, problem.statistics)
            proof = skipping.prove(problem, row, gate.bounds, largest.__getitem__, set())
            assert proof is not None
            loop.next = [loop.carried[0] & proof]
        return loop.results


def _is_less(part: Live, whole: Live) -> Reg:
    return part.stop - part.first < whole.stop - whole.first
