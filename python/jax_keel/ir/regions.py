"""What a scalar region computes, and the same on whole arrays."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import cast

from jax_keel.ir import ops
from jax_keel.ir.dtypes import BOOL, DType
from jax_keel.ir.graph import Graph, Op, Value
from jax_keel.ir.ops import Combiner

# What arithmetic means on booleans.
LOGICAL: dict[Combiner, Combiner] = {"add": "or", "maximum": "or", "multiply": "and", "minimum": "and"}
COMBINING_MAPS = (ops.Add, ops.Multiply, ops.Maximum, ops.Minimum, ops.And, ops.Or, ops.Xor)
_EXTREMES: tuple[Combiner, ...] = ("argmax", "argmin")


def combiner_of(op: Op) -> Combiner:
    """For one of `COMBINING_MAPS`."""
    name = cast(Combiner, op.name)
    return LOGICAL.get(name, name) if op.result.dtype is BOOL else name


def combiner(region: Graph) -> Combiner | None:
    """What this region is known to do, if anything."""
    if len(region.results) == 1:
        op = region.results[0].producer
        if isinstance(op, COMBINING_MAPS) and len(region.ops) == 1 and set(op.operands) == set(region.parameters):
            return combiner_of(op)
    elif len(region.results) == 2 and len(region.ops) == 9:
        formula = _formula(region)
        for name in _EXTREMES:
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
def later_extreme_region(name: str, value_type: DType, index_type: DType) -> Graph:
    """The same where the right operand never has the lower index, so that indices need no comparing."""

    def choose(x: Value, i: Value, y: Value, j: Value) -> list[Value]:
        stays = ops.compare("GE" if name == "argmax" else "LE", x, y)
        stays = ops.Or.of(stays, ops.compare("NE", x, x)) if value_type.is_float else stays
        return [ops.select(stays, x, y), ops.select(stays, i, j)]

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
        terms[op.result] = (op.name, *vars(op).values(), *[terms[operand] for operand in op.operands])
    return tuple([terms[result] for result in region.results])


def is_elementwise(region: Graph) -> bool:
    """Whether it holds only maps and constants, all of rank 0."""
    return all(isinstance(op, (ops.Map, ops.Constant)) and not op.result.shape for op in region.ops)


def lift(region: Graph, arguments: Sequence[Value]) -> list[Value]:
    """An elementwise region applied to arrays of one shape, as free-standing ops."""
    shape = arguments[0].shape
    lifted = dict(zip(region.parameters, arguments, strict=True))
    for op in region.ops:
        if isinstance(op, ops.Constant):
            lifted[op.result] = ops.splat(op.value, op.result.dtype, shape)
        else:
            copy = op.like([lifted[x] for x in op.operands], [(x.dtype, shape) for x in op.results])
            lifted.update(zip(op.results, copy.results, strict=True))
    return [lifted[result] for result in region.results]
