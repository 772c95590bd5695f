"""What steps take on one core, by the cost model. Only decisions depend on them, never results."""

from __future__ import annotations

import math
from collections.abc import Sequence

from jax_keel.ir import ops
from jax_keel.ir.graph import Op
from jax_keel.machine import costs
from jax_keel.plan.layout import Step


def copy_seconds(size: int) -> float:
    return costs.seconds(costs.TASK_CYCLES, copied=size)


def op_seconds(op: Op) -> float:
    """Of a fusion or a custom call."""
    if isinstance(op, ops.Fusion):
        return costs.seconds(costs.TASK_CYCLES) + op.kernel.seconds
    if isinstance(op, ops.HandlerCall) and op.seconds is not None:
        return op.seconds
    size = sum(value.nbytes for value in (*op.operands, *op.results))
    return costs.seconds(costs.HANDLER_CYCLES + size * costs.HANDLER_BYTE_CYCLES)


def total_seconds(steps: Sequence[Step]) -> float:
    return sum([step.seconds for step in steps])


def control_seconds(op: Op, regions: Sequence[Sequence[Step]]) -> float:
    longest = costs.seconds(costs.TASK_CYCLES) + max(map(total_seconds, regions))
    if not isinstance(op, ops.While):
        return longest
    trips = op.trip_count
    return math.inf if trips is None else trips * longest if trips else 0.0
