"""Lets a large carry alternate between two buffers, where its next value cannot overwrite the last.

A stencil reads its neighbours, so `u = step(u)` writes a temporary and copies it back. With two steps in each trip,
the second writes where the first read, and nothing is copied.
"""

from __future__ import annotations

from jax_keel.ir import ops
from jax_keel.ir.graph import PARAMETER, Graph, Op, Value

# A smaller carry is copied in no time, and beside a longer body a copy does not count.
LEAST_BYTES = 1 << 14
MAX_BODY = 32


def double_buffer(graph: Graph) -> Graph:
    """For a scheduled graph: kernels say which results may take an operand's memory."""
    for body in reversed(graph.bodies()):
        listed, body.ops = body.ops, []
        for op in listed:
            if isinstance(op, ops.While) and _needs_two_buffers(op):
                _take_two_steps(op, body.ops)
            body.ops.append(op)
    return graph


def _needs_two_buffers(loop: ops.While) -> bool:
    """Only a loop with a trip count may take two steps at once: its condition is never run. The rest is cost."""
    body = loop.body
    if loop.trips_or(0) < 4 or len(body.ops) > MAX_BODY or any(isinstance(op, ops.Control) for op in body.ops):
        return False
    pairs = zip(body.parameters, body.results, strict=False)
    return any(result.nbytes >= LEAST_BYTES and _is_copied(carry, result) for carry, result in pairs)


def _is_copied(carry: Value, result: Value) -> bool:
    producer = result.producer
    if producer is PARAMETER:
        return result is not carry
    if not isinstance(producer, ops.Fusion) or carry not in producer.operands:
        return False
    pair = result.index, producer.operands.index(carry)
    return pair not in producer.kernel.reuses and pair not in producer.kernel.updates


def _take_two_steps(loop: ops.While, before: list[Op]) -> None:
    """An odd step goes in front of the loop. The condition keeps its meaning, since the counter counts steps."""
    body, count = loop.body, len(loop.results)
    loop.trip_count, is_odd = divmod(loop.trip_count or 0, 2)
    if is_odd:
        loop.operands[:count] = body.copy_into(before, loop.operands)
    second: list[Op] = []
    body.results = body.copy_into(second, [*body.results, *body.parameters[count:]])
    body.ops += second
