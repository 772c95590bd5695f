"""Computes only the part of a dot that is read: slice(dot(x, y)) = dot(slice(x), slice(y)).

The gradient of a concatenated operand and the last position's logits are the usual cases.
"""

from __future__ import annotations

from jax_keel.ir import ops
from jax_keel.ir.graph import Graph, Op, Value
from jax_keel.ir.rewrite import rewrite, rule


def narrow_dots(graph: Graph) -> Graph:
    sole_readers = set()
    for body in graph.bodies():
        slices = [
            op for op in body.ops if isinstance(op, ops.Slice) and isinstance(op.operands[0].producer, ops.Product)
        ]
        users = body.uses() if slices else {}
        sole_readers |= {op for op in slices if len(users[op.operands[0]]) == 1 and op.operands[0] not in body.results}

    @rule(ops.Slice)
    def slice_operands(op: ops.Slice) -> Value | None:
        return _sliced_dot(op) if op in sole_readers else None

    return rewrite(graph, slice_operands) if sole_readers else graph


def _sliced_dot(part: Op) -> Value:
    dot = part.operands[0].producer
    bounds = list(zip(part.start_indices, part.limit_indices, part.strides, strict=True))
    free = iter(bounds[len(dot.lhs.batch) :])
    operands = []
    for x, side in zip(dot.operands, ("lhs", "rhs"), strict=True):
        known = dict(zip(dot.attributes[f"{side}_batching_dimensions"], bounds, strict=False))
        known |= {axis: (0, x.shape[axis], 1) for axis in dot.attributes[f"{side}_contracting_dimensions"]}
        own = [known.get(axis) or next(free) for axis in range(x.rank)]
        operands.append(ops.slice(x, *zip(*own, strict=True)) if own else x)
    narrowed = ops.make(dot.name, operands, *part.result.type, **dot.attributes)
    narrowed.producer.source = dot.source
    return narrowed
