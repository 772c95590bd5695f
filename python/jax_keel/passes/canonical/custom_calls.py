"""Custom calls that are really ops or annotations, and row-major buffers for the rest."""

from __future__ import annotations

from collections.abc import Sequence

from jax_keel.ir import ops
from jax_keel.ir.graph import Value
from jax_keel.ir.rewrite import Replacement, rule, rules_in

# These say where or how an array is stored, which on one CPU leaves nothing to do.
_ANNOTATIONS = frozenset(
    """Sharding LayoutConstraint annotate_device_placement MoveToHost MoveToDevice Pin Unpin
    xla.sdy.FuncResultSharding""".split()
)
_MAPS: dict[str, type[ops.Map]] = {
    "mhlo.erf": ops.Erf,
    "keel.erf_inv": ops.ErfInv,
    "keel.next_after": ops.NextAfter,
    "keel.threefry2x32": ops.Threefry2x32,
    "cpu_lgamma_ffi": ops.Lgamma,
    "cpu_digamma_ffi": ops.Digamma,
}


@rule(ops.CustomCall)
def replace_known_call(op: ops.CustomCall) -> Replacement:
    target, types = op.call_target_name, [result.type for result in op.results]
    if target in _ANNOTATIONS and types == [x.type for x in op.operands]:
        return op.operands
    if target == "control_dep" and not types:
        # A hint for XLA's scheduler.
        return []
    if target in _MAPS:
        return _MAPS[target](op.operands).results
    if target in ("mhlo.topk", "TopK"):
        return ops.TopK(op.operands, types).results
    if target in ("AllocateBuffer", "CreateBuffer"):
        return [ops.splat_like(0, result) for result in op.results]
    return None


RULES = rules_in(globals())


@rule(ops.CustomCall)
def transpose_into_layouts(op: ops.CustomCall) -> Replacement:
    """A handler that wants another layout gets the transposed array's bytes, reshaped to the shape that it expects."""
    inward, outward = ([layout[::-1] for layout in side or ()] for side in (op.operand_layouts, op.result_layouts))
    op.operand_layouts = op.result_layouts = None
    if all(list(order) == sorted(order) for order in (*inward, *outward)):
        return None
    call = op.like([_store(x, order) for x, order in zip(op.operands, inward, strict=True)])
    return [_load(x, order) for x, order in zip(call.results, outward, strict=True)] or call


def _store(x: Value, order: Sequence[int]) -> Value:
    return ops.reshape(ops.transpose(x, order), x.shape) if x.size else x


def _load(x: Value, order: Sequence[int]) -> Value:
    if not x.size:
        return x
    stored = ops.reshape(x, [x.shape[axis] for axis in order])
    return ops.transpose(stored, [order.index(axis) for axis in range(x.rank)])


LAYOUT_RULES = transpose_into_layouts
