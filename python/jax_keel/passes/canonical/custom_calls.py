"""Custom calls that are really ops or annotations, and row-major buffers for the rest."""

from __future__ import annotations

from collections.abc import Sequence

from jax_keel.ir import ops
from jax_keel.ir.graph import Op, Value
from jax_keel.ir.rewrite import Replacement, rule, rules_in

# These say where or how an array is stored, which on one CPU leaves nothing to do.
_ANNOTATIONS = frozenset(
    """Sharding LayoutConstraint annotate_device_placement MoveToHost MoveToDevice Pin Unpin
    xla.sdy.FuncResultSharding""".split()
)
_MAPS = {"mhlo.erf": "erf", "keel.erf_inv": "erf_inv", "cpu_lgamma_ffi": "lgamma", "cpu_digamma_ffi": "digamma"}


@rule(ops.CustomCall)
def replace_known_call(op: ops.CustomCall) -> Replacement:
    target, types = op.call_target_name, [result.type for result in op.results]
    if target in _ANNOTATIONS and types == [x.type for x in op.operands]:
        return op.operands
    if target == "control_dep" and not types:
        # A hint for XLA's scheduler.
        return []
    if target == "keel.threefry2x32":
        return Op("threefry2x32", op.operands, types).results
    if target in _MAPS:
        return ops.map(_MAPS[target], *op.operands)
    if target in ("mhlo.topk", "TopK"):
        return Op("top_k", op.operands, types, {"k": op.result.shape[-1]}).results
    if target in ("AllocateBuffer", "CreateBuffer"):
        return [ops.splat_like(0, result) for result in op.results]
    return None


RULES = rules_in(globals())


@rule(ops.CustomCall)
def transpose_into_layouts(op: ops.CustomCall) -> Replacement:
    """A handler that wants another layout gets the transposed array's bytes, reshaped to the shape that it expects."""
    if "operand_layouts" not in op.attributes:
        return None
    attributes = op.attributes
    inward = [layout[::-1] for layout in attributes.pop("operand_layouts")]
    outward = [layout[::-1] for layout in attributes.pop("result_layouts")]
    if all(list(order) == sorted(order) for order in (*inward, *outward)):
        return None
    operands = [_store(x, order) for x, order in zip(op.operands, inward, strict=True)]
    results = Op("custom_call", operands, [x.type for x in op.results], attributes, op.regions).results
    return [_load(x, order) for x, order in zip(results, outward, strict=True)]


def _store(x: Value, order: Sequence[int]) -> Value:
    return ops.reshape(ops.transpose(x, order), x.shape) if x.size else x


def _load(x: Value, order: Sequence[int]) -> Value:
    if not x.size:
        return x
    stored = ops.reshape(x, [x.shape[axis] for axis in order])
    return ops.transpose(stored, [order.index(axis) for axis in range(x.rank)])


LAYOUT_RULES = transpose_into_layouts
