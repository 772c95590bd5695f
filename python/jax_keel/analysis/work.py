"""A rough count of the cycles that a loop takes before it has kernels, whole or for a part of its batch."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Container

from jax_keel.ir import ops
from jax_keel.ir.graph import Graph, Op, Value
from jax_keel.machine import costs
from jax_keel.machine.costs import TYPICAL_VECTOR_BYTES

# The guess for a loop without a trip count. It is low, since what is done once round the loop must pay for itself.
TRIPS = 16
# How many maps share a kernel, and what that costs before its first vector, while it is in cache.
_MAPS_IN_KERNEL, _KERNEL_CYCLES = 8, 2 * costs.TASK_CYCLES
# A product reads or packs an operand that all members share in the time of this many members' arithmetic.
_SHARED_OPERAND_ROWS = 8
# Ops on so few vectors for each member mostly run in registers, many to a kernel and with lanes across the batch.
_NARROW_VECTORS = 4


class Work:
    """Of a graph whose `batched` values hold `members` members."""

    def __init__(self, graph: Graph, batched: Container[Value] = (), members: int = 1) -> None:
        self.members = members
        # What does not shrink with the batch.
        self.fixed = 0.0
        # For each number of vectors that a member fills in some op, the cycles that one such vector takes in all.
        self._scaling: defaultdict[float, float] = defaultdict(float)
        # Likewise for lookups and updates at indices that all members share. One index serves a vector of members.
        self._sharing: defaultdict[float, float] = defaultdict(float)
        self.kernels = 0.0
        # How often each op runs.
        self.runs: dict[Op, float] = {}
        pending = [(graph, 1.0)]
        for body, runs in pending:
            for op in body.ops:
                self.runs[op] = runs
                if isinstance(op, ops.Control):
                    pending += [(region, min(runs * _trips(op), 1e15)) for region in op.regions]
                elif op.results and not isinstance(op, (ops.StridedView, ops.Barrier, ops.PythonCall, *ops.SOURCES)):
                    self._add(op, runs, batched)

    def cycles(self, members: int = 1) -> float:
        terms = (*self._scaling.items(), *self._sharing.items())
        return self.fixed + sum([cycles * max(vectors * members, 1) for vectors, cycles in terms])

    @property
    def is_narrow(self) -> bool:
        """Whether members are mostly so small that vectors must run across them."""
        narrow = sum([vectors * cycles for vectors, cycles in self._scaling.items() if vectors <= _NARROW_VECTORS])
        return 2 * narrow > sum([vectors * cycles for vectors, cycles in self._scaling.items()])

    def _add(self, op: Op, runs: float, batched: Container[Value]) -> None:
        vectors, cycles = _vectors(op)
        is_batched = op.results[0] in batched or any(x in batched for x in op.operands[:1])
        is_narrow = vectors <= _NARROW_VECTORS * (self.members if is_batched else 1)
        kernels = runs / (_MAPS_IN_KERNEL if isinstance(op, (ops.Map, ops.DynamicSlice)) else 1)
        self.kernels += kernels
        self.fixed += runs if is_narrow else kernels * _KERNEL_CYCLES
        if not is_batched:
            self.fixed += runs * cycles * max(vectors, 1)
            return
        if isinstance(op, (ops.Gather, ops.Scatter)) and op.operands[len(op.results)] not in batched:
            self._sharing[max(op.operand.dtype.size, 4) / TYPICAL_VECTOR_BYTES] += (
                runs * cycles * vectors / self.members
            )
            return
        self._scaling[vectors / self.members] += runs * cycles
        if isinstance(op, ops.Product):
            shared = sum([x.nbytes for x in op.operands if x not in batched])
            self.fixed += runs * cycles * _SHARED_OPERAND_ROWS * shared / TYPICAL_VECTOR_BYTES


def _trips(op: ops.Control) -> float:
    if isinstance(op, ops.Parallel):
        return op.count
    return op.trips_or(TRIPS) if isinstance(op, ops.While) else 1 / len(op.regions)


def _vectors(op: Op) -> tuple[float, float]:
    """How many vectors the op works on, and the cycles for each."""
    if isinstance(op, (ops.HandlerCall, ops.LinearAlgebra, ops.Sort)):
        size = max(sum([x.nbytes for x in (*op.operands, *op.results)]), 1)
        seconds = op.seconds if isinstance(op, ops.HandlerCall) else None
        cycles = costs.HANDLER_BYTE_CYCLES if seconds is None else seconds / costs.CYCLE_SECONDS / size
        return size / TYPICAL_VECTOR_BYTES, cycles * TYPICAL_VECTOR_BYTES
    lanes = TYPICAL_VECTOR_BYTES / max(op.operand.dtype.size if op.operands else 4, 4)
    if isinstance(op, ops.Scatter):
        return op.operands[-1].size / lanes, costs.GATHER_CYCLES * lanes
    points = math.prod(op.iteration_space()[0])
    return points / lanes, costs.GATHER_CYCLES * lanes / 2 if isinstance(op, ops.Gather) else op.cycles
