"""Joins products with the sums that take them into FMAs.

It happens in the graph, so that the bits of a result never depend on how ops are fused or on LLVM's level.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable

from jax_keel.ir import ops
from jax_keel.ir.dtypes import F32, F64
from jax_keel.ir.editing import remove_dead, take_over
from jax_keel.ir.graph import Graph, Op, Value
from jax_keel.machine.target import Target

_CARRIERS = (ops.View, ops.Negate, ops.Abs, ops.Select, ops.Maximum, ops.Minimum)


def join_multiply_adds(graph: Graph, target: Target) -> Graph:
    for body in graph.bodies() if target.has_fma else ():
        _contract_body(body)
    return graph


def _identity(x: Value) -> Hashable:
    """The same for x * y and y * x."""
    return frozenset(x.producer.operands) if isinstance(x.producer, ops.Multiply) else x


def _products(graph: Graph) -> set[Value]:
    """The values whose elements are rounded products, though perhaps moved, negated or chosen."""
    found: set[Value] = set()
    for op in graph.ops:
        if isinstance(op, ops.Multiply) or (isinstance(op, _CARRIERS) and not found.isdisjoint(op.operands)):
            found.update(op.results)
    return found


def _contract_body(graph: Graph) -> None:
    """x * y + z = fma(x, y, z), where nothing else needs the rounded product, and z is no product itself.

    Rounding only one of two products would leave a * b - b * a, or a vector's cross product with itself, not zero.
    """
    if not any(isinstance(op, ops.Multiply) for op in graph.ops):
        return
    uses = Counter(map(_identity, [*graph.results, *(operand for op in graph.ops for operand in op.operands)]))
    products = _products(graph)
    # The longest chain of ops that leads to each value.
    depths = dict.fromkeys(graph.parameters, 0)
    ordered: list[Op] = []
    for op in graph.ops:
        if isinstance(op, (ops.Add, ops.Subtract)) and op.result.dtype in (F32, F64):
            slots = [
                k for k, x in enumerate(op.operands) if isinstance(x.producer, ops.Multiply) and uses[_identity(x)] == 1
            ]
            if slots and not products.issuperset(op.operands):
                (slot,) = slots
                operands = [*op.operands[slot].producer.operands, op.operands[1 - slot]]
                if isinstance(op, ops.Subtract):
                    negated = 2 if slot == 0 else min((0, 1), key=lambda k: depths[operands[k]])
                    negation = ops.Negate.of(operands[negated])
                    negation.producer.source, depths[negation] = op.source, depths[operands[negated]]
                    ordered.append(negation.producer)
                    operands[negated] = negation
                op = take_over(op, ops.Fma(operands, ()))
        depths.update(dict.fromkeys(op.results, 1 + max([depths[x] for x in op.operands], default=0)))
        ordered.append(op)
    graph.ops = ordered
    remove_dead(graph)
