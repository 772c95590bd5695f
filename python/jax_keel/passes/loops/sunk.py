"""Marks the loop that `sink` traces, so that the plan writes its state only once a step can no longer fail."""

from __future__ import annotations

import numpy as np

from jax_keel.ir import ops
from jax_keel.ir.graph import Graph, Op, Value


def mark_sunk_loops(graph: Graph) -> Graph:
    for loop in graph.ops:
        if isinstance(loop, ops.While) and (waiting := _call(loop.regions[0], "keel_await_batch")):
            _mark(loop, waiting, graph.parameters[-1])
    return graph


def _call(graph: Graph, target: str) -> ops.CustomCall | None:
    """On several devices it is in a branch that only the first takes."""
    return next((op for op in graph.walk() if isinstance(op, ops.CustomCall) and op.call_target_name == target), None)


def _mark(loop: ops.While, waiting: ops.CustomCall, key: Value) -> None:
    body = loop.regions[1]
    dequeue, emit = _call(body, "keel_dequeue"), _call(body, "keel_emit")
    assert dequeue and emit
    loop.atomic = True
    dequeue.can_fail = emit.can_fail = False
    # Ctrl-C must be able to end a step that never would. The queue allows that up to the step's commit call,
    # which counts as failing, and so comes before every write of the state.
    if endless := [op for op in body.ops if _may_never_end(op)]:
        waiting.backend_config = {"commits": np.True_}
        # The queue's key is the program's last argument.
        operands = [body.parameters[loop.operands.index(key)], *[result for op in endless for result in op.results]]
        commit = ops.CustomCall(operands, [], [], loop.source, True, call_target_name="keel_commit", seconds=0.0)
        body.ops.append(commit)


def _may_never_end(op: Op) -> bool:
    return any(isinstance(inner, ops.While) and inner.trip_count is None for inner in Graph(ops=[op]).walk())
