"""Folds by a user's own arithmetic, such as `hypot` or `logaddexp`, as trees, so that rounding errors grow slowly.

StableHLO lets a fold group its elements in any way that keeps their order. The trees keep it, need no identity, and
apply the initial value once. A region that only chooses among its arguments rounds nothing, and stays one chain.
"""

from __future__ import annotations

from collections.abc import Sequence

from jax_keel.analysis.numerics import arithmetic_type, rounds
from jax_keel.ir import ops, regions
from jax_keel.ir.dtypes import BOOL, I64
from jax_keel.ir.graph import Graph, Op, Value
from jax_keel.ir.rewrite import Replacement, rule, rules_in

# A fold of up to LONGEST_CHAIN elements runs from first to last, as stock's does. A longer one goes by blocks.
LONGEST_CHAIN = 32
BLOCK = 16


def _is_inexact(op: Op) -> bool:
    region = op.regions[0]
    has_own_types = all(x.dtype is y.dtype for x, y in zip(op.operands, region.parameters, strict=False))
    return has_own_types and not op.has_effect and regions.combiner(region) is None and rounds(region)


def _widened(region: Graph, arguments: Sequence[Value]) -> list[Value]:
    wide = dict(zip(region.parameters, arguments, strict=True))
    for op in region.ops:
        types = [(arithmetic_type(x.dtype), x.shape) for x in op.results]
        if isinstance(op, ops.Constant):
            wide[op.result] = ops.constant(op.value, types[0][0])
        else:
            twin = op.like([wide[x] for x in op.operands], types)
            wide.update(zip(op.results, twin.results, strict=True))
    return [wide[x] for x in region.results]


@rule(ops.Reduce, ops.Cumulative)
def fold_narrow_floats_in_float32(op: ops.Reduce | ops.Cumulative) -> Replacement:
    """fold(x) = narrow(fold(wide(x))), if the region is plain arithmetic that never looks at a number's bits"""
    region = op.regions[0]
    if all(arithmetic_type(x.dtype) is x.dtype for x in op.results) or not _is_inexact(op):
        return None
    if not regions.is_elementwise(region) or any(isinstance(inner, ops.BitcastConvert) for inner in region.ops):
        return None
    wide = ops.build([(arithmetic_type(x.dtype), ()) for x in region.parameters], lambda *xs: _widened(region, xs))
    operands = [ops.convert(x, arithmetic_type(x.dtype)) for x in op.operands]
    types = [(arithmetic_type(x.dtype), x.shape) for x in op.results]
    folded = op.like(operands, types)
    folded.regions = [wide]
    return [ops.convert(x, result.dtype) for x, result in zip(folded.results, op.results, strict=True)]


def _pad_axis(x: Value, axis: int, low: int, high: int) -> Value:
    """With a value that is never looked at, or False."""
    sides = ([count * (other == axis) for other in range(x.rank)] for count in (low, high))
    return ops.pad(x, ops.constant(0, x.dtype), *sides)


def _in_blocks(x: Value, axis: int, length: int, *, reverse: bool = False) -> Value:
    """`axis` counts blocks, and a new one after it counts within them. The block that is folded last is padded."""
    missing = -x.shape[axis] % length
    padded = _pad_axis(x, axis, *((missing, 0) if reverse else (0, missing)))
    return ops.reshape(padded, (*x.shape[:axis], padded.shape[axis] // length, length, *x.shape[axis + 1 :]))


def _skipping_absent(region: Graph) -> Graph:
    """The region with one more value on each side, which says whether that side holds anything."""
    count = len(region.results)

    def combine(*arguments: Value) -> list[Value]:
        (*left, has_left), (*right, has_right) = arguments[: count + 1], arguments[count + 1 :]
        triples = zip(left, right, region.copy_into([], left + right), strict=True)
        chosen = [ops.select(has_right, ops.select(has_left, both, y), x) for x, y, both in triples]
        return [*chosen, ops.Or.of(has_left, has_right)]

    return ops.build([*[x.type for x in region.results], (BOOL, ())] * 2, combine)


@rule(ops.Reduce)
def reduce_by_a_tree(op: ops.Reduce) -> Replacement:
    """reduce(x) = reduce(the folds of runs of neighbours along the last reduced axis)"""
    count, x = len(op.results), op.operands[0]
    if x.size <= LONGEST_CHAIN * op.result.size or not _is_inexact(op):
        return None
    axis = max(axis for axis in op.dimensions if x.shape[axis] > 1)
    length = x.shape[axis] if x.shape[axis] <= LONGEST_CHAIN else BLOCK
    inputs = [_in_blocks(y, axis, length) for y in (*op.operands[:count], ops.splat(True, BOOL, x.shape))]
    nothing = [ops.constant(0, y.dtype) for y in inputs]
    parts = ops.reduce_with(inputs, nothing, [axis + 1], _skipping_absent(op.regions[0])).results[:count]
    return ops.reduce_with(parts, op.operands[count:], op.dimensions, op.regions[0]).results


@rule(ops.Cumulative)
def accumulate_by_a_tree(op: ops.Cumulative) -> Value | None:
    """cumulative(x) = the running fold within each block, joined to the running fold of the blocks that it follows"""
    x, axis, region = op.operands[0], op.dimension, op.regions[0]
    if x.shape[axis] <= LONGEST_CHAIN or not _is_inexact(op):
        return None

    def running(y: Value, along: int) -> Value:
        return ops.Cumulative([y], None, [region.copy()], dimension=along, reverse=op.reverse).result

    # With the steps first, vectors run across the blocks.
    blocks = _in_blocks(x, axis, BLOCK, reverse=op.reverse)
    order = [axis + 1, *[other for other in range(blocks.rank) if other != axis + 1]]
    within = running(ops.transpose(blocks, order), 0)
    count, last = blocks.shape[axis], 0 if op.reverse else BLOCK - 1
    totals = running(ops.reshape(ops.slice_axis(within, 0, last, last + 1), within.shape[1:]), axis)
    others = _pad_axis(totals, axis, *((-1, 1) if op.reverse else (1, -1)))
    others = ops.broadcast_in_dim(others, within.shape, range(1, within.rank))
    (joined,) = regions.lift(region, (within, others) if op.reverse else (others, within))
    number = ops.iota(I64, within.shape, axis + 1)
    is_first = ops.compare("EQ", number, ops.splat_like(count - 1 if op.reverse else 0, number))
    whole = ops.transpose(ops.select(is_first, within, joined), [order.index(other) for other in range(blocks.rank)])
    whole = ops.reshape(whole, (*x.shape[:axis], count * BLOCK, *x.shape[axis + 1 :]))
    start = count * BLOCK - x.shape[axis] if op.reverse else 0
    return ops.slice_axis(whole, axis, start, start + x.shape[axis])


RULES = rules_in(globals())
