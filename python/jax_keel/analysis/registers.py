"""Decides whether ops can run in registers, and estimates their code and their time.

A large array stays in memory, where small windows of it are read and written. It is written in place, so each of
its versions must be done with before the next is made.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from jax_keel.analysis.independence import MIN_BATCH, Batch
from jax_keel.analysis.numerics import accumulator
from jax_keel.ir import ops
from jax_keel.ir.graph import Graph, Op, Value
from jax_keel.machine.costs import TYPICAL_LANES

# Up to this many scalars stay scalars under a cheap map: packing them would add more latency than it saves work.
FEW = 4

# Their indices are known while compiling, so they only rename registers.
STATIC_VIEWS = (ops.StridedView, ops.Pad, ops.Concatenate)
_READS = (ops.Slice, ops.DynamicSlice, ops.Gather)
_WRITES = (ops.DynamicUpdateSlice, ops.Scatter)


def vector_axis(shape: Sequence[int], width: int) -> int:
    """The last axis, unless the array takes at most half as many registers along another."""
    counts = [-(-extent // width) / extent for extent in shape]
    best = min(reversed(range(len(shape))), key=counts.__getitem__)
    return (
        best if 2 * counts[best] <= counts[-1] and (shape[-1] < 3 or math.prod(shape) > 4 * width) else len(shape) - 1
    )


def is_written_out(op: Op) -> bool:
    """Whether it is linear algebra of a type that registers can take."""
    return isinstance(op, ops.Elimination) and op.operand.dtype.is_float


@dataclass
class Weight:
    instructions: float = 0.0
    # Counting every trip of loops. Infinite if one has no bound.
    executed: float = 0.0


class Survey:
    def __init__(self, batch: Batch) -> None:
        self.batch, self.is_large = batch, batch.is_large
        # For each large value, the operand of the surveyed op whose memory it is in.
        self.homes: dict[Value, int] = {}
        # The last block of a batch may overlap the one before, unless the kernel reads what it has written.
        self.reads_back = False
        self._writable: set[Value] = set()
        self._overwritten: set[Value] = set()
        self._read: set[int] = set()
        self._written: set[int] = set()

    def weigh(self, op: Op) -> Weight | None:
        """None if the op cannot run in registers. Only control flow may write to its large operands."""
        homes = [slot if self.is_large(x) else None for slot, x in enumerate(op.operands)]
        self._read, self._written = set(), set()
        weight = self._control(op, homes) if isinstance(op, ops.Control) else self._plain(op, homes)
        if not isinstance(op, ops.Control) and self._written:
            return None
        if self.batch.axes and self._written:
            if not all(op.operands[slot] in axes for slot in self._written for axes in self.batch.dimensions):
                return None
            if self._written & self._read:
                self.reads_back = True
                array = op.operands[min(self._written)]
                return None if array.shape[self.batch.axes[array]] % MIN_BATCH else weight
        return weight

    def _graph(self, graph: Graph, homes: Sequence[int | None], writable: Sequence[bool]) -> Weight | None:
        for parameter, home, may_write in zip(graph.parameters, homes, writable, strict=True):
            if home is not None:
                self.homes[parameter] = home
                if may_write:
                    self._writable.add(parameter)
        total = Weight()
        for op in graph.ops:
            if not self._overwritten.isdisjoint(op.operands):
                return None
            places = [self.homes.get(x) for x in op.operands]
            weight = self._control(op, places) if isinstance(op, ops.Control) else self._plain(op, places)
            if weight is None:
                return None
            for result in filter(self.is_large, op.results):
                olds = [x for x, home in zip(op.operands, places, strict=True) if home == self.homes[result]]
                if len(olds) > 1 or olds[0] not in self._writable:
                    return None
                self._overwritten.add(olds[0])
                self._writable.add(result)
            total.instructions += weight.instructions
            total.executed += weight.executed
        return total if self._overwritten.isdisjoint(graph.results) else None

    def _control(self, op: Op, homes: list[int | None]) -> Weight | None:
        count = len(op.results)
        if op.has_effect or isinstance(op, ops.Parallel):
            return None
        if isinstance(op, ops.While):
            carried = [slot < count for slot in range(len(homes))]
            weights = [self._graph(op.regions[0], homes, [False] * len(homes))]
            weights.append(self._graph(op.regions[1], homes, carried))
            leaving = [homes[:count], [self.homes.get(x) for x in op.regions[1].results]]
        else:
            weights = [self._graph(region, homes[1:], [True] * len(homes[1:])) for region in op.regions]
            leaving = [[self.homes.get(x) for x in region.results] for region in op.regions]
        found = [weight for weight in weights if weight is not None]
        large = [home for home in leaving[0] if home is not None]
        if len(found) < len(weights) or any(x != leaving[0] for x in leaving) or len(set(large)) < len(large):
            return None
        if isinstance(op, ops.Case) and any(home in self._written and home not in large for home in homes):
            return None
        self.homes.update({x: home for x, home in zip(op.results, leaving[0], strict=True) if home is not None})
        self._written.update(large)
        code = sum([weight.instructions for weight in found]) + sum(map(self._registers, op.results)) + 4
        if not isinstance(op, ops.While):
            return Weight(code, max([weight.executed for weight in found]))
        trips = op.trip_count
        return Weight(code, math.inf if trips is None else trips and trips * (found[1].executed + 4))

    def _registers(self, value: Value) -> int:
        size = 0 if self.is_large(value) else self.batch.size(value)
        if self.batch.axes or size <= FEW:
            return size
        width = TYPICAL_LANES * 4 // min(max(value.dtype.size, 4), 16)
        extent = max(value.shape[vector_axis(value.shape, width)], 3)
        return -(-size // extent) * -(-extent // width)

    def _plain(self, op: Op, homes: list[int | None]) -> Weight | None:
        home = homes[0] if homes else None
        if any(other is not None for other in homes[1:]) or not op.results:
            return None
        if home is not None and isinstance(op, _WRITES):
            self.homes[op.result] = home
            self._written.add(home)
        elif any(map(self.is_large, op.results)) or (home is not None and not isinstance(op, _READS)):
            return None
        elif home is not None and isinstance(op, ops.Slice) and max(op.strides) > 1:
            return None
        if home is not None and (isinstance(op, _READS) or (isinstance(op, ops.Scatter) and op.combiner != "assign")):
            self._read.add(home)
        count = self._instructions(op, home is not None)
        return None if count is None else Weight(count, count)

    def _instructions(self, op: Op, in_memory: bool) -> float | None:
        size, registers, is_batched = self.batch.size, self._registers(op.result), bool(self.batch.axes)
        if isinstance(op, ops.Map):
            return 2 * op.cycles * (registers if is_batched or op.cycles < 8 else -(-op.result.size // TYPICAL_LANES))
        if isinstance(op, (*STATIC_VIEWS, *ops.SOURCES, ops.Barrier)):
            return registers if in_memory or (isinstance(op, ops.Transpose) and not is_batched) else 0
        if isinstance(op, ops.Product):
            whole = op.steps * registers
            return whole if is_batched else 2 * min(whole, op.steps * size(op.result) // 3 + 4)
        if isinstance(op, (ops.Reduce, ops.Cumulative)):
            steps = size(op.operand) if is_batched or not op.combiner else 2 * self._registers(op.operand)
            return (steps + 4) * (8 if accumulator(op).is_compensated else 2) * sum(x.cycles for x in op.regions[0].ops)
        if is_written_out(op):
            order = op.operand.shape[-1]
            return size(op.result) * (order if is_batched else 3 + order // 4)
        if not isinstance(op, (*_READS, *_WRITES)) or len(op.results) > 1 or not all(x.size for x in op.operands):
            return None
        windows = size(op.operands[1]) if isinstance(op, (ops.Gather, ops.Scatter)) else 1
        is_read = isinstance(op, _READS)
        if in_memory or (is_read and not is_batched):
            moved = op.result if is_read else op.operands[2 if isinstance(op, ops.Scatter) else 1]
            return 4 * windows + 2 * self._registers(moved)
        return windows * (4 + 2 * self._registers(op.operand))
