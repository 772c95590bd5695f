"""A scan fills its outputs with zeros and then overwrites every row. This drops the filling."""

from __future__ import annotations

from jax_keel.analysis.independence import SMALL
from jax_keel.analysis.induction import progression
from jax_keel.ir import ops
from jax_keel.ir.editing import remove_dead
from jax_keel.ir.graph import Graph, Op, collect


def blank_scan_outputs(graph: Graph) -> Graph:
    for body in graph.bodies():
        ordered: list[Op] = []
        for op in body.ops:
            if isinstance(op, ops.While) and (slots := _overwritten_carries(op)):
                types = [op.operands[slot].type for slot in slots]
                region = collect([], [ops.splat(0, *type_) for type_ in types])
                ordered.append(ops.Fusion([], types, [region], op.source, family="blank"))
                for slot, blank in zip(slots, ordered[-1].results, strict=True):
                    op.operands[slot] = blank
            ordered.append(op)
        if len(ordered) > len(body.ops):
            body.ops = ordered
            remove_dead(body)
    return graph


def _overwritten_carries(loop: ops.While) -> list[int]:
    trips, body = loop.trip_count, loop.regions[1]
    slots = [k for k, x in enumerate(loop.results) if x.size > SMALL and ops.splat_value(loop.operands[k]) is not None]
    if not trips or not slots:
        return []
    users, found = body.uses(), []
    for slot in slots:
        carry, update = body.parameters[slot], body.results[slot].producer
        if not isinstance(update, ops.DynamicUpdateSlice) or users[carry] != [update] or update.operand is not carry:
            continue
        partial = [axis for axis, extent in enumerate(update.operands[1].shape) if extent != carry.shape[axis]]
        if users[update.result] or carry in body.results or body.results.count(update.result) > 1 or len(partial) != 1:
            continue
        height = update.operands[1].shape[partial[0]]
        rows = (0, height), (carry.shape[partial[0]] - height, -height)
        start = update.operands[2 + partial[0]]
        if height * trips == carry.shape[partial[0]] and progression(loop, start) in rows:
            found.append(slot)
    return found
