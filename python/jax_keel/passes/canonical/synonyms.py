"""Ops that StableHLO can spell in several ways get one spelling."""

from __future__ import annotations

import numpy as np

from jax_keel.ir import ops, regions
from jax_keel.ir.dtypes import BOOL, I32
from jax_keel.ir.graph import Value
from jax_keel.ir.rewrite import Replacement, rewrite, rule, rules_in


@rule(ops.Select, ops.Clamp)
def broadcast_scalar_operands(op: ops.Select | ops.Clamp) -> Value | None:
    shape = op.result.shape
    if all(x.shape == shape for x in op.operands):
        return None
    return op.of(*[x if x.shape == shape else ops.broadcast_in_dim(x, shape, ()) for x in op.operands])


@rule(ops.Add, ops.Multiply, ops.Maximum, ops.Minimum)
def use_logic_on_booleans(op: ops.Map) -> Value | None:
    return ops.combine(regions.combiner_of(op), *op.operands) if op.results[0].dtype is BOOL else None


@rule(ops.Real, ops.Imag)
def take_part_of_real(op: ops.Real | ops.Imag) -> Value | None:
    x = op.operands[0]
    if x.dtype.is_complex:
        return None
    return x if isinstance(op, ops.Real) else ops.splat_like(0, x)


@rule(ops.Convert, ops.BitcastConvert, ops.Reshape)
def drop_identity(op: ops.Convert | ops.BitcastConvert | ops.Reshape) -> Value | None:
    return op.operands[0] if op.operands[0].type == op.result.type else None


@rule(ops.BroadcastInDim)
def drop_scalar_broadcast(op: ops.BroadcastInDim) -> Value | None:
    return None if op.results[0].shape else op.operands[0]


@rule(ops.Reverse)
def keep_reversed_axes_that_matter(op: ops.Reverse) -> Value | None:
    x = op.operands[0]
    wanted = tuple(sorted(axis for axis in op.dimensions if x.shape[axis] > 1))
    return None if wanted and wanted == op.dimensions else ops.reverse(x, wanted)


@rule(ops.Reduce, ops.ReduceWindow, ops.Scatter, ops.SelectAndScatter, ops.Sort, ops.MapRegion)
def drop_barriers_among_scalars(op: ops.Op) -> None:
    """Nothing in a combiner is merged, contracted or put in another order, so a barrier there has nothing to stop."""
    for region in op.regions:
        if any(isinstance(inner, ops.Barrier) for inner in region.ops) and not op.has_effect:
            rewrite(region, rule(ops.Barrier)(lambda barrier: barrier.operands))


@rule(ops.If)
def if_to_case(op: ops.If) -> Replacement:
    index = ops.convert(op.operands[0], I32)
    return ops.Case([index, *op.operands[1:]], None, op.regions[::-1])


@rule(ops.MapRegion)
def lift_map(op: ops.MapRegion) -> Replacement:
    return regions.lift(op.regions[0], op.operands) if regions.is_elementwise(op.regions[0]) else None


@rule(ops.Broadcast)
def name_broadcast_axes(op: ops.Broadcast) -> Value:
    x, rank = op.operands[0], op.result.rank
    return ops.broadcast_in_dim(x, op.result.shape, range(rank - x.rank, rank))


@rule(ops.PlainDot)
def name_dot_axes(op: ops.PlainDot) -> Value:
    lhs, rhs = op.operands
    return ops.dot_general(lhs, rhs, ((lhs.rank - 1,), (0,)), dtype=op.result.dtype)


@rule(ops.Dot)
def give_dot_one_operand_type(op: ops.Dot) -> Value | None:
    (lhs, rhs), result = op.operands, op.result
    if lhs.dtype is rhs.dtype and lhs.dtype.kind is result.dtype.kind:
        return None
    dtype = result.dtype
    if lhs.dtype.kind is rhs.dtype.kind is dtype.kind:
        dtype = max((dtype, lhs.dtype, rhs.dtype), key=lambda candidate: candidate.bits)
    return op.like([ops.convert(x, dtype) for x in op.operands]).result


@rule(ops.GetDimensionSize)
def fold_dimension_size(op: ops.GetDimensionSize) -> Value:
    return ops.constant(op.operands[0].shape[op.dimension], op.result.dtype)


@rule(ops.DynamicReshape, ops.DynamicIota, ops.DynamicBroadcastInDim)
def trust_static_shape(op: ops.DynamicReshape | ops.DynamicIota | ops.DynamicBroadcastInDim) -> Value:
    """The reader admits static types only, so the operand that holds the shape says nothing new."""
    dtype, shape = op.result.type
    if isinstance(op, ops.DynamicIota):
        return ops.iota(dtype, shape, op.iota_dimension)
    if isinstance(op, ops.DynamicReshape):
        return ops.reshape(op.operands[0], shape)
    return ops.broadcast_in_dim(op.operands[0], shape, op.broadcast_dimensions)


@rule(ops.RealDynamicSlice, ops.DynamicPad)
def use_constant_bounds(op: ops.RealDynamicSlice | ops.DynamicPad) -> Value | None:
    bounds = [_constant_vector(x) for x in op.operands[-3:]]
    if any(bound is None for bound in bounds):
        return None
    arguments: list = [*op.operands[:-3], *bounds]
    return ops.pad(*arguments) if isinstance(op, ops.DynamicPad) else ops.slice(*arguments)


def _constant_vector(x: Value) -> list[int] | None:
    value = x.producer.value if isinstance(x.producer, ops.Constant) else ops.splat_value(x)
    return None if value is None else np.broadcast_to(value, x.shape).tolist()


RULES = rules_in(globals())
