"""Gradient buckets: all-reduces that do not depend on each other become a few calls on the communication stream.

A bucket stands where its last member did, so it starts while the rest of the backward pass still runs.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator

from jax_keel.ir import ops
from jax_keel.ir.editing import set_results
from jax_keel.ir.graph import Graph, Op

# Each bucket makes the devices meet, and all but the last overlap with computing.
_BUCKETS = 3
# Below the first size meeting costs more than summing. Above the second, waiting for a bucket costs much memory.
_LEAST_BYTES, _MOST_BYTES = 1 << 20, 64 << 20


def bucket_all_reduces(graph: Graph) -> Graph:
    for body in graph.bodies():
        if len(sums := [op for op in body.ops if isinstance(op, ops.SumBlocks)]) > 1:
            _bucket(body, sums)
    return graph


def _rounds(graph: Graph) -> dict[Op, int]:
    """How many all-reduces must end, one after the other, before each op. Those of one round are independent."""
    rounds: dict[Op, int] = {}
    last_effect = 0
    for op in graph.ops:
        behind = [rounds.get(x.producer, 0) + isinstance(x.producer, ops.SumBlocks) for x in op.operands]
        rounds[op] = max([last_effect if op.has_effect else 0, *behind])
        if op.has_effect:
            last_effect = rounds[op]
    return rounds


def _fill(members: list[ops.SumBlocks]) -> Iterator[list[ops.SumBlocks]]:
    capacity = min(max(sum(op.result.nbytes for op in members) // _BUCKETS + 1, _LEAST_BYTES), _MOST_BYTES)
    start = size = 0
    for stop, op in enumerate(members, 1):
        size += op.result.nbytes
        if size >= capacity or stop == len(members):
            yield members[start:stop]
            start, size = stop, 0


def _bucket(graph: Graph, sums: list[ops.SumBlocks]) -> None:
    """All-reduces share a call only if they are of one round and have the same groups. Effects keep their order."""
    rounds = _rounds(graph)
    alike: dict[Hashable, list[ops.SumBlocks]] = {}
    places = {op: (rounds[op], position) for position, op in enumerate(graph.ops)}
    # An all-reduce moves up to just behind its operand, wherever the user wrote it.
    for op in sums:
        places[op] = max(places.get(op.operands[0].producer, (0, -1)), (rounds[op], -1))
    for op in sorted(sums, key=places.__getitem__):
        alike.setdefault((rounds[op], op.groups), []).append(op)
    if all(len(members) == 1 for members in alike.values()):
        return
    calls: dict[Op, Op] = {}
    for members in alike.values():
        for bucket in _fill(members):
            last = bucket[-1]
            calls[last] = last.like([op.operand for op in bucket], (), background=last is not members[-1])
            set_results(calls[last], [op.result for op in bucket])
    ordered = sorted(graph.ops, key=places.__getitem__)
    graph.ops = [calls.get(op, op) for op in ordered if op in calls or not isinstance(op, ops.SumBlocks)]
