"""A scan fills its outputs with zeros and then overwrites every row. This drops the filling."""

from __future__ import annotations

from jax_keel.analysis.independence import SMALL
from jax_keel.analysis.induction import overwritten_axis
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
    users = body.uses()
    return [slot for slot in slots if overwritten_axis(loop, slot, users)]
