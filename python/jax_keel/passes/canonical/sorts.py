"""Sorts by a plain order, and top-k: maps compute unsigned keys, a radix sort orders them, and gathers follow it.

A comparator is a plain order if it compares f(left) with f(right), for any maps f, and breaks ties by another such
order. That covers JAX's own, which first make all zeros and all NaNs equal, and a user's sort by a derived key.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jax_keel.analysis.hashing import number_values
from jax_keel.ir import dtypes, ops, regions
from jax_keel.ir.dtypes import BF16, F16, F32, I32, U32
from jax_keel.ir.graph import Graph, Value, collect
from jax_keel.ir.rewrite import Replacement, rule, rules_in
from jax_keel.machine import costs

# For each element that is sorted, and for each that top-k only looks at.
_SORT_CYCLES, _SCAN_CYCLES = 16.7, 0.67


class _Key(NamedTuple):
    """`left` is computed from the comparator's left elements."""

    left: Value
    descending: bool
    total_order: bool


@rule(ops.Sort)
def sort_by_keys(op: ops.Sort) -> Replacement:
    region, length = op.regions[0], op.result.shape[op.dimension]
    if length == 1:
        return op.operands
    keys = _plain_order(region) if regions.is_elementwise(region) and length < 1 << 31 else None
    if keys is None:
        return None
    derived = regions.lift(
        collect(region.parameters, [key.left for key in keys]), [x for x in op.operands for _ in range(2)]
    )
    words = [word for x, key in zip(derived, keys, strict=True) for word in _words(x, key.descending, key.total_order)]
    return _take_least(op.operands, words, op.dimension, length)


@rule(ops.TopK)
def top_k_by_keys(op: ops.TopK) -> Replacement:
    x = op.operands[0]
    axis = x.rank - 1
    operands = (x, ops.iota(op.results[1].dtype, x.shape, axis))
    return _take_least(operands, _words(x, descending=True, total_order=True), axis, op.result.shape[axis])


@rule(ops.CustomCall)
def approximate_top_k_exactly(op: ops.CustomCall) -> Replacement:
    """The operands are values, indices and an initial value for each. JAX names the comparator for what it does."""
    comparator = "".join(op.called_computations)
    if op.call_target_name != "ApproxTopK" or not comparator.startswith(("top_k_gt_", "top_k_lt_")):
        return None
    axis = int(op.backend_config["reduction_dim"])
    words = _words(op.operands[0], descending=comparator.startswith("top_k_gt_"), total_order=False)
    return _take_least(op.operands[:2], words, axis, op.result.shape[axis])


def _plain_order(region: Graph) -> list[_Key] | None:
    """Matches `a < b | (a == b & rest)`, where the rest is of the same form or only a comparison."""
    # Equal computations get one number, whichever side they are on. Sides are bits: 1 for left and 2 for right.
    form = number_values(region, {}, [position // 2 for position in range(len(region.parameters))])
    sides = {parameter: 1 << position % 2 for position, parameter in enumerate(region.parameters)}
    for op in region.ops:
        for result in op.results:
            sides[result] = sum(bit for bit in (1, 2) if any(sides[x] & bit for x in op.operands))

    def comparison(value: Value, *directions: str) -> _Key | None:
        op = value.producer
        if not isinstance(op, ops.Compare) or op.comparison_direction not in directions:
            return None
        x, y = op.operands
        if form[x] != form[y] or {sides[x], sides[y]} != {1, 2} or x.dtype.is_complex:
            return None
        descending = (op.comparison_direction == "GT") == (sides[x] == 1)
        return _Key(x if sides[x] == 1 else y, descending, op.compare_type == "TOTALORDER")

    keys, rest = [], region.results[0]
    while isinstance(rest.producer, ops.Or):
        less, tie = sorted(rest.producer.operands, key=lambda value: isinstance(value.producer, ops.And))
        key = comparison(less, "LT", "GT")
        if key is None or not isinstance(tie.producer, ops.And):
            return None
        for equal, following in (tie.producer.operands, tie.producer.operands[::-1]):
            same = comparison(equal, "EQ")
            if same and form[same.left] == form[key.left] and same.total_order == key.total_order:
                rest = following
                break
        else:
            return None
        keys.append(key)
    last = comparison(rest, "LT", "GT")
    return [*keys, last] if last else None


def _words(x: Value, descending: bool, total_order: bool) -> list[Value]:
    """uint32 arrays, most significant first, whose order is that of `x`."""
    if x.dtype.is_float:
        x = x if x.dtype.bits >= 32 or x.dtype in (F16, BF16) else ops.convert(x, F32)
        if not total_order:
            zero = ops.splat_like(0, x)
            x = ops.select(ops.compare("EQ", x, zero), zero, x)
        # Sign and magnitude become two's complement.
        bits = x.dtype.bits
        x = ops.bitcast_convert(x, dtypes.integer(bits, signed=True))
        sign = ops.ShiftRightArithmetic.of(x, ops.splat_like(bits - 1, x))
        x = ops.Xor.of(x, ops.And.of(sign, ops.splat_like((1 << bits - 1) - 1, x)))
    flip = 1 << 31 if x.dtype.kind is dtypes.Kind.SIGNED else 0
    parts = [ops.ShiftRightLogical.of(x, ops.splat_like(32, x)), x] if x.dtype.bits == 64 else [x]
    words = []
    for part in parts:
        word, mask = ops.convert(part, U32), flip ^ (0xFFFFFFFF if descending else 0)
        words.append(ops.Xor.of(word, ops.splat_like(mask, word)) if mask else word)
        flip = 0
    return words


def _take_least(operands: Sequence[Value], words: Sequence[Value], axis: int, count: int) -> list[Value]:
    """The elements of each operand that have the `count` least keys along an axis, in order."""
    shape = operands[0].shape
    if shape[axis] == count == 1:
        return list(operands)
    others = [other for other in range(len(shape)) if other != axis]
    rows = math.prod(shape[other] for other in others)
    flat = [ops.reshape(ops.transpose(word, [*others, axis]), (rows, shape[axis])) for word in words]
    seconds = rows * costs.seconds(count * _SORT_CYCLES + shape[axis] * _SCAN_CYCLES)
    order = ops.CustomCall(flat, [(I32, (rows, count))], call_target_name="keel_argsort", seconds=seconds).result
    order = ops.reshape(order, [*[shape[other] for other in others], count])
    order = ops.transpose(order, np.argsort([*others, axis]).tolist())

    def take(x: Value) -> Value:
        if isinstance(x.producer, ops.Iota) and x.producer.iota_dimension == axis:
            return ops.convert(order, x.dtype)
        return ops.gather(
            x,
            order,
            offset_dims=(),
            collapsed_slice_dims=(axis,),
            start_index_map=(axis,),
            index_vector_dim=x.rank,
            slice_sizes=(1,) * x.rank,
            operand_batching_dims=others,
            start_indices_batching_dims=others,
        )

    return [take(x) for x in operands]


RULES = rules_in(globals())
