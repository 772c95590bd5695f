"""Ops that StableHLO can spell in several ways get one spelling."""

from __future__ import annotations

import numpy as np

from jax_keel.graph import ops, regions
from jax_keel.graph.dtypes import BOOL, I32
from jax_keel.graph.ir import Op, Value
from jax_keel.graph.rewrite import Replacement, rewrite, rule, rules_in
from jax_keel.graph.vocabulary import BARRIER


@rule("select", "clamp")
def broadcast_scalar_operands(op: Op) -> Value | None:
    shape = op.result.shape
    if all(x.shape == shape for x in op.operands):
        return None
    return ops.map(op.name, *[x if x.shape == shape else ops.broadcast_in_dim(x, shape, ()) for x in op.operands])


@rule(*regions.LOGICAL)
def use_logic_on_booleans(op: Op) -> Value | None:
    return ops.map(regions.LOGICAL[op.name], *op.operands) if op.results[0].dtype is BOOL else None


@rule("real", "imag")
def take_part_of_real(op: Op) -> Value | None:
    x = op.operands[0]
    if x.dtype.is_complex:
        return None
    return x if op.name == "real" else ops.splat_like(0, x)


@rule("convert", "bitcast_convert", "reshape")
def drop_identity(op: Op) -> Value | None:
    return op.operands[0] if op.operands[0].type == op.result.type else None


@rule("broadcast_in_dim")
def drop_scalar_broadcast(op: Op) -> Value | None:
    return None if op.results[0].shape else op.operands[0]


@rule("reverse")
def keep_reversed_axes_that_matter(op: Op) -> Value | None:
    x = op.operands[0]
    wanted = tuple(sorted(axis for axis in op.dimensions if x.shape[axis] > 1))
    return None if wanted and wanted == op.dimensions else ops.reverse(x, wanted)


@rule("reduce", "reduce_window", "scatter", "select_and_scatter", "sort", "map")
def drop_barriers_among_scalars(op: Op) -> None:
    """Nothing in a combiner is merged, contracted or put in another order, so a barrier there has nothing to stop."""
    for region in op.regions:
        if any(inner.name == BARRIER for inner in region.ops) and not op.has_effect:
            rewrite(region, rule(BARRIER)(lambda barrier: barrier.operands))


@rule("if")
def if_to_case(op: Op) -> Replacement:
    index = ops.convert(op.operands[0], I32)
    return ops.control("case", (index, *op.operands[1:]), op.regions[::-1])


@rule("map")
def lift_map(op: Op) -> Replacement:
    return regions.lift(op.regions[0], op.operands) if regions.is_elementwise(op.regions[0]) else None


@rule("broadcast")
def name_broadcast_axes(op: Op) -> Value:
    x, rank = op.operands[0], op.result.rank
    return ops.broadcast_in_dim(x, op.result.shape, range(rank - x.rank, rank))


@rule("dot")
def name_dot_axes(op: Op) -> Value:
    lhs, rhs = op.operands
    return ops.dot_general(lhs, rhs, ((lhs.rank - 1,), (0,)), dtype=op.result.dtype)


@rule("dot_general")
def give_dot_one_operand_type(op: Op) -> Value | None:
    """JAX has already rounded the operands as an algorithm asks; computing at full precision satisfies any."""
    op.attributes.pop("algorithm", None)
    (lhs, rhs), result = op.operands, op.result
    if lhs.dtype is rhs.dtype and lhs.dtype.kind is result.dtype.kind:
        return None
    dtype = result.dtype
    if lhs.dtype.kind is rhs.dtype.kind is dtype.kind:
        dtype = max((dtype, lhs.dtype, rhs.dtype), key=lambda candidate: candidate.bits)
    return ops.make(op.name, [ops.convert(x, dtype) for x in op.operands], *result.type, **op.attributes)


@rule("get_dimension_size")
def fold_dimension_size(op: Op) -> Value:
    return ops.constant(op.operands[0].shape[op.dimension], op.result.dtype)


@rule("dynamic_reshape", "dynamic_iota", "dynamic_broadcast_in_dim")
def trust_static_shape(op: Op) -> Value:
    """The reader admits static types only, so the operand that holds the shape says nothing new."""
    dtype, shape = op.result.type
    if op.name == "dynamic_iota":
        return ops.iota(dtype, shape, op.iota_dimension)
    if op.name == "dynamic_reshape":
        return ops.reshape(op.operands[0], shape)
    return ops.broadcast_in_dim(op.operands[0], shape, op.broadcast_dimensions)


@rule("real_dynamic_slice", "dynamic_pad")
def use_constant_bounds(op: Op) -> Value | None:
    bounds = [_constant_vector(x) for x in op.operands[-3:]]
    if any(bound is None for bound in bounds):
        return None
    arguments: list = [*op.operands[:-3], *bounds]
    return ops.pad(*arguments) if op.name == "dynamic_pad" else ops.slice(*arguments)


def _constant_vector(x: Value) -> list[int] | None:
    value = x.producer.value if x.producer.name == "constant" else ops.splat_value(x)
    return None if value is None else np.broadcast_to(value, x.shape).tolist()


RULES = rules_in(globals())
