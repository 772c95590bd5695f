"""Rough times on one core. Only decisions depend on them, never results."""

from __future__ import annotations

import math
from collections.abc import Sequence

from jax_keel.ir import ops
from jax_keel.ir.graph import Op
from jax_keel.plan.layout import Step

# The executor's own work for a task.
TASK_SECONDS = 2e-8
_COPY_SECONDS_PER_BYTE = 1e-10
# Nothing is known of a foreign handler but its buffers. Most are dense linear algebra, which is slow for its size.
_HANDLER_SECONDS = 1e-6
_HANDLER_SECONDS_PER_BYTE = 1e-9


def copy_seconds(size: int) -> float:
    return TASK_SECONDS + size * _COPY_SECONDS_PER_BYTE


def op_seconds(op: Op) -> float:
    """Of a fusion or a custom call."""
    if isinstance(op, ops.Fusion):
        return TASK_SECONDS + op.kernel.seconds
    if isinstance(op, ops.HandlerCall) and op.seconds is not None:
        return op.seconds
    return _HANDLER_SECONDS + _HANDLER_SECONDS_PER_BYTE * sum(value.nbytes for value in (*op.operands, *op.results))


def total_seconds(steps: Sequence[Step]) -> float:
    return sum([step.seconds for step in steps])


def control_seconds(op: Op, regions: Sequence[Sequence[Step]]) -> float:
    longest = TASK_SECONDS + max(map(total_seconds, regions))
    if not isinstance(op, ops.While):
        return longest
    trips = op.trip_count
    return math.inf if trips is None else trips * longest if trips else 0.0
