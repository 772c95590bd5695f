"""When each temporary of an ordered region is read, and what it costs to keep or to compute."""

from __future__ import annotations

import bisect
import itertools
import math

from jax_keel.analysis import aliasing
from jax_keel.ir import ops
from jax_keel.ir.graph import Graph, Op, Value
from jax_keel.plan.layout import op_seconds
from jax_keel.plan.planner import aligned


class Usage:
    """A position counts the ops that become tasks. Views do not count as values: they stand for their base."""

    def __init__(self, graph: Graph, lineage: aliasing.Lineage) -> None:
        self.graph = graph
        self.ops = [op for op in graph.ops if not isinstance(op, (ops.Alias, ops.Constant))]
        self.operands = {op: list(dict.fromkeys(map(aliasing.base, op.operands))) for op in self.ops}
        self.regions: dict[Op, list[Usage]] = {
            op: [Usage(region, lineage) for region in op.regions] for op in self.ops if isinstance(op, ops.Control)
        }
        # How often each one's regions run, taking one for what is not known.
        self.trips = {op: op.trip_count or 1 if isinstance(op, ops.While) else 1 for op in self.regions}
        self.trips |= {op: op.count for op in self.regions if isinstance(op, ops.Parallel)}
        # Only temporaries have a size. Parameters, constants and results are not scratch.
        self.sizes = {result: aligned(result.nbytes) for op in self.ops for result in op.results if result.size}
        for result in graph.results:
            value = aliasing.base(result)
            while self.sizes.pop(value, 0) and value.index in (continued := lineage.continued(value.producer)):
                value = aliasing.base(value.producer.operands[continued[value.index]])
        self.reads: dict[Value, list[int]] = {value: [] for value in self.sizes}
        for position, op in enumerate(self.ops):
            for operand in self.operands[op]:
                if operand in self.reads:
                    self.reads[operand].append(position)
        # For each op, (result, operand) pairs that can share memory if the operand is not needed afterwards.
        self.sharing = {op: self._sharing(op, lineage) for op in self.ops}
        self.seconds = {op: self._seconds(op) for op in self.ops}
        self.elapsed = list(itertools.accumulate(self.seconds.values(), initial=0.0))
        self.peak = self._peak()

    def next_read(self, value: Value, position: int) -> float:
        """The first position from `position` on at which `value` is read, or infinity."""
        reads = self.reads[value]
        found = bisect.bisect_left(reads, position)
        return reads[found] if found < len(reads) else math.inf

    def inner_peak(self, op: Op) -> int:
        return max((region.peak for region in self.regions.get(op, ())), default=0)

    def _sharing(self, op: Op, lineage: aliasing.Lineage) -> list[tuple[Value, Value]]:
        bases = [aliasing.base(operand) for operand in op.operands]
        pairs = ((op.results[r], bases[o]) for r, o in (*lineage.continued(op).items(), *aliasing.reuses(op)))
        return [(new, old) for new, old in pairs if new in self.sizes and self.sizes[new] == self.sizes.get(old)]

    def _seconds(self, op: Op) -> float:
        if op in self.regions:
            return self.trips[op] * max(region.elapsed[-1] for region in self.regions[op])
        return min(op_seconds(op), 1e9)

    def _peak(self) -> int:
        live = peak = 0
        for position, op in enumerate(self.ops):
            live += sum(self.sizes.get(result, 0) for result in op.results)
            peak = max(peak, live + self.inner_peak(op))
            for value in (*self.operands[op], *op.results):
                if value in self.sizes and self.next_read(value, position + 1) == math.inf:
                    live -= self.sizes[value]
        return peak
