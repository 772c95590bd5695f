"""What a scalar region computes, and the same on whole arrays."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence

from jax_keel.ir import ops
from jax_keel.ir.dtypes import BOOL, DType
from jax_keel.ir.graph import Graph, Op, Value

# What arithmetic means on booleans.
LOGICAL = {"add": "or", "maximum": "or", "multiply": "and", "minimum": "and"}
_COMBINERS = frozenset(("add", "multiply", "maximum", "minimum", "and", "or", "xor"))


def combiner(region: Graph) -> str | None:
    """The name that `graph/vocabulary.py` has for what this region does, if any."""
    if len(region.results) == 1:
        op = region.results[0].producer
        if op.name in _COMBINERS and len(region.ops) == 1 and set(op.operands) == set(region.parameters):
            return LOGICAL.get(op.name, op.name) if op.result.dtype is BOOL else op.name
    elif len(region.results) == 2 and len(region.ops) == 9:
        formula = _formula(region)
        for name in ("argmax", "argmin"):
            if formula == _extreme_formula(name, region.results[0].dtype, region.results[1].dtype):
                return name
    return None


def extreme_region(name: str, value_type: DType, index_type: DType, *, in_any_order: bool = False) -> Graph:
    """For "argmax" or "argmin": a NaN wins, and of equal values the one with the lower index.

    Of two NaNs JAX's region takes the left one. `in_any_order` takes the one with the lower index.
    """

    def beats(x: Value, y: Value) -> Value:
        return ops.Or.of(ops.compare("GT" if name == "argmax" else "LT", x, y), ops.compare("NE", x, x))

    def choose(x: Value, i: Value, y: Value, j: Value) -> list[Value]:
        wins = beats(x, y)
        if in_any_order:
            # Equal values do not beat each other, and two NaNs both do.
            is_left = ops.select(ops.Xor.of(wins, beats(y, x)), wins, ops.compare("LT", i, j))
            return [ops.select(wins, x, y), ops.select(is_left, i, j)]
        is_first = ops.And.of(ops.compare("EQ", x, y), ops.compare("LT", i, j))
        return [ops.select(wins, x, y), ops.select(ops.Or.of(wins, is_first), i, j)]

    return ops.build([(value_type, ()), (index_type, ())] * 2, choose)


@functools.cache
def _extreme_formula(name: str, value_type: DType, index_type: DType) -> Hashable:
    return _formula(extreme_region(name, value_type, index_type))


def _formula(region: Graph) -> Hashable:
    """Equal for regions that differ only in the order of their ops."""
    terms: dict[Value, Hashable] = {parameter: number for number, parameter in enumerate(region.parameters)}
    for op in region.ops:
        if not isinstance(op, (ops.Compare, ops.Select, ops.And, ops.Or)):
            return None
        terms[op.result] = (op.name, *op.attributes.values(), *[terms[operand] for operand in op.operands])
    return tuple([terms[result] for result in region.results])


def is_elementwise(region: Graph) -> bool:
    """Whether it holds only maps and constants, all of rank 0."""
    return all((isinstance(op, ops.Map) or isinstance(op, ops.Constant)) and not op.result.shape for op in region.ops)


def lift(region: Graph, arguments: Sequence[Value]) -> list[Value]:
    """An elementwise region applied to arrays of one shape, as free-standing ops."""
    shape = arguments[0].shape
    lifted = dict(zip(region.parameters, arguments, strict=True))
    for op in region.ops:
        if isinstance(op, ops.Constant):
            lifted[op.result] = ops.splat(op.value, op.result.dtype, shape)
        else:
            types = [(result.dtype, shape) for result in op.results]
            copy = Op(op.name, [lifted[operand] for operand in op.operands], types, dict(op.attributes), (), op.source)
            lifted.update(zip(op.results, copy.results, strict=True))
    return [lifted[result] for result in region.results]
