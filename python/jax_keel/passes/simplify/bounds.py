"""Rules that need the bounds of integer values. They remove most of JAX's guards on indices."""

from __future__ import annotations

import math
from functools import partial

from jax_keel.analysis.ranges import Ranges, limits
from jax_keel.ir import ops
from jax_keel.ir.graph import Op, Value
from jax_keel.ir.rewrite import Rules, rule

# How many terms a sum of iotas may have.
_MOST_TERMS = 24


def rules(ranges: Ranges) -> Rules:
    return (
        rule(ops.Compare)(partial(decide_comparison, ranges))
        + rule(ops.Maximum, ops.Minimum, ops.Clamp)(partial(drop_slack_bound, ranges))
        + rule(ops.ShiftRightLogical, ops.Divide, ops.Remainder)(partial(divide_natural, ranges))
        + rule(ops.DynamicSlice)(partial(slice_iota, ranges))
        + rule(ops.Add)(count_in_one_iota)
        + rule(ops.Convert)(narrow_index_arithmetic)
    )


def decide_comparison(ranges: Ranges, op: ops.Compare) -> Value | None:
    if not op.operands[0].dtype.is_integer:
        return None
    (a, b), (c, d) = map(ranges.of, op.operands)
    # What may hold between the operands.
    possible = {"L"} if a < d else set()
    possible |= {"G"} if b > c else set()
    possible |= {"E"} if a <= d and c <= b else set()
    accepted = {"LT": "L", "LE": "LE", "GT": "G", "GE": "GE", "EQ": "E", "NE": "LG"}[op.comparison_direction]
    if possible.isdisjoint(accepted) or possible.issubset(accepted):
        return ops.splat_like(possible.issubset(accepted), op.result)
    return None


def drop_slack_bound(ranges: Ranges, op: Op) -> Value | None:
    if not op.result.dtype.is_integer:
        return None
    bounds = [ranges.of(x) for x in op.operands]
    if isinstance(op, ops.Clamp):
        return op.operands[1] if bounds[0][1] <= bounds[1][0] and bounds[1][1] <= bounds[2][0] else None
    for lesser in (0, 1):
        if bounds[lesser][1] <= bounds[1 - lesser][0]:
            return op.operands[lesser if isinstance(op, ops.Minimum) else 1 - lesser]
    return None


def divide_natural(ranges: Ranges, op: Op) -> Value | None:
    """A small number has no quotient, and is its own remainder."""
    x, y = op.operands
    if not x.dtype.is_integer or x.dtype.bits < 8:
        return None
    (low, high), (least, _) = ranges.of(x), ranges.of(y)
    if low < 0 or least < 1 or high >= (1 << min(least, 64) if isinstance(op, ops.ShiftRightLogical) else least):
        return None
    return x if isinstance(op, ops.Remainder) else ops.splat_like(0, x)


def slice_iota(ranges: Ranges, op: ops.DynamicSlice) -> Value | None:
    """arange(n)[i] = i"""
    x = op.operands[0]
    if not isinstance(x.producer, ops.Iota) or not x.dtype.is_integer:
        return None
    axis = x.producer.iota_dimension
    start = op.operands[1 + axis]
    low, high = ranges.of(start)
    if op.slice_sizes[axis] > 1 or low < 0 or high >= x.shape[axis]:
        return None
    return ops.broadcast_in_dim(ops.convert(start, x.dtype), op.result.shape, ())


def narrow_index_arithmetic(op: Op) -> Value | None:
    """Sums and products of iotas can be truncated first. JAX counts its random numbers in 64 bits, and uses 32."""
    x, dtype = op.operands[0], op.result.dtype
    if not (x.dtype.is_integer and dtype.is_integer and 32 <= dtype.bits <= x.dtype.bits):
        return None
    if isinstance(x.producer, ops.Iota):
        fits = x.shape[x.producer.iota_dimension] <= limits(dtype)[1]
        return ops.iota(dtype, x.shape, x.producer.iota_dimension) if fits else None
    if not isinstance(x.producer, (ops.Add, ops.Multiply)):
        return None
    pending, budget = [x], _MOST_TERMS
    while pending and (budget := budget - 1):
        term = pending.pop()
        if isinstance(term.producer, (ops.Add, ops.Multiply)):
            pending += term.producer.operands
        elif not isinstance(term.producer, ops.Iota) and ops.splat_value(term) is None:
            return None
    return x.producer.of(*[ops.convert(term, dtype) for term in x.producer.operands]) if budget else None


def count_in_one_iota(op: Op) -> Value | None:
    """n * iota(0) + iota(1) = reshape(iota), so that a kernel of random numbers is one loop whatever their shape."""
    x = op.result
    if x.rank < 2 or not x.dtype.is_integer or x.dtype.bits != 32 or x.size > limits(x.dtype)[1]:
        return None
    steps, pending = [0] * x.rank, list(op.operands)
    for _ in range(2 * x.rank):
        if not pending:
            break
        term, factor = pending.pop().producer, 1
        if isinstance(term, ops.Add):
            pending += term.operands
            continue
        if isinstance(term, ops.Multiply):
            scale, counter = sorted(term.operands, key=lambda operand: isinstance(operand.producer, ops.Iota))
            term, factor = counter.producer, ops.splat_value(scale)
        if not isinstance(term, ops.Iota) or factor is None:
            return None
        steps[term.iota_dimension] += int(factor)
    if pending or any(n > 1 and steps[k] != math.prod(x.shape[k + 1 :]) for k, n in enumerate(x.shape)):
        return None
    return ops.reshape(ops.iota(x.dtype, (x.size,), 0), x.shape)
