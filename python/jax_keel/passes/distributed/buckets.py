"""Gradient buckets: all-reduces that do not depend on each other become a few calls on the communication stream.

A bucket stands where its last member did, so it starts while the rest of the backward pass still runs.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import TypeGuard

from jax_keel.ir import ops
from jax_keel.ir.graph import Graph, Op, Value

# Each bucket makes the devices meet, and all but the last overlap with computing.
_BUCKETS = 3
# Below the first size meeting costs more than summing. Above the second, waiting for a bucket costs much memory.
_LEAST_BYTES, _MOST_BYTES = 1 << 20, 64 << 20


def bucket_all_reduces(graph: Graph) -> Graph:
    for body in graph.bodies():
        if sum(map(_is_all_reduce, body.ops)) > 1:
            _bucket(body)
    return graph


def _is_all_reduce(op: Op) -> TypeGuard[ops.SumBlocks]:
    return isinstance(op, ops.SumBlocks)


def _rounds(graph: Graph) -> dict[Op, int]:
    """How many all-reduces must end, one after the other, before each op. Those of one round are independent."""
    rounds: dict[Op, int] = {}
    last_effect = 0
    for op in graph.ops:
        behind = [rounds.get(x.producer, 0) + _is_all_reduce(x.producer) for x in op.operands]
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


def _bucket(graph: Graph) -> None:
    """All-reduces share a call only if they are of one round and have the same groups. Effects keep their order."""
    rounds = _rounds(graph)
    alike: dict[Hashable, list[ops.SumBlocks]] = {}
    places = {op: (rounds[op], position) for position, op in enumerate(graph.ops)}
    op: Op
    # An all-reduce moves up to just behind its operand, wherever the user wrote it.
    for op in filter(_is_all_reduce, graph.ops):
        places[op] = max(places.get(op.operands[0].producer, (0, -1)), (rounds[op], -1))
    for op in sorted(filter(_is_all_reduce, graph.ops), key=places.__getitem__):
        alike.setdefault((rounds[op], op.groups), []).append(op)
    if all(len(members) == 1 for members in alike.values()):
        return
    buckets = {bucket[-1]: bucket for members in alike.values() for bucket in _fill(members)}
    last_ones = {members[-1] for members in alike.values()}
    replaced: dict[Value, Value] = {}
    ordered, graph.ops = sorted(graph.ops, key=places.__getitem__), []
    for op in ordered:
        op.operands = [replaced.get(x, x) for x in op.operands]
        if _is_all_reduce(op) and op in buckets:
            graph.ops.append(_merge(buckets[op], in_background=op not in last_ones))
            replaced.update(zip([member.result for member in buckets[op]], graph.ops[-1].results, strict=True))
        elif not _is_all_reduce(op):
            graph.ops.append(op)
    graph.results = [replaced.get(x, x) for x in graph.results]


def _merge(members: list[ops.SumBlocks], *, in_background: bool) -> Op:
    operands = [op.operand for op in members]
    return members[-1].like(operands, [x.type for x in operands], background=in_background)
