"""Computes only the part of a fold that is read: slice(f(x, y)) = f(slice(x), slice(y)).

The gradient of a concatenated operand and the last position's logits are the usual cases.
"""

from __future__ import annotations

from jax_keel.ir import ops
from jax_keel.ir.graph import Graph, Op, Value
from jax_keel.ir.rewrite import rewrite, rule
from jax_keel.passes.simplify import views


def narrow(graph: Graph) -> Graph:
    """A slice moves through the maps behind it only on its way to a fold, since a kernel skips their work anyway."""
    wanted: set[Value] = set()
    for body in graph.bodies():
        sliced = [op.operand for op in body.ops if isinstance(op, ops.Slice)]
        if sliced and any(isinstance(op, ops.Fold) for op in body.ops):
            uses, leading = body.uses(), set[Value]()
            for op in body.ops:
                if isinstance(op, ops.Fold) or (isinstance(op, ops.Map) and not leading.isdisjoint(op.operands)):
                    leading.update(op.results if len(op.results) == 1 and uses.is_read_once(op.result) else ())
            wanted |= leading if not leading.isdisjoint(sliced) else set()

    @rule(ops.Slice)
    def slice_operands(part: ops.Slice) -> Value | None:
        """The slice must be the only reader, and every axis that it cuts independent."""
        return _sliced(part.operand.producer, part) if part.operand in wanted else None

    return rewrite(graph, slice_operands, views.SLICE_RULES) if wanted else graph


def _sliced(op: Op, part: ops.Slice) -> Value | None:
    bounds = [[(0, extent, 1) for extent in x.shape] for x in op.operands]
    axis_map = op.axis_map()
    for axis, span in enumerate(zip(part.start_indices, part.limit_indices, part.strides, strict=True)):
        if (sources := axis_map.sources(axis)) is None:
            return None
        for own, source in zip(bounds, sources, strict=True):
            if source is not None:
                own[source] = span
    operands = [ops.slice(x, *zip(*own, strict=True)) if own else x for x, own in zip(op.operands, bounds, strict=True)]
    return op.like(operands, [part.result.type]).result
