"""Runs Shardy's passes, and keeps from them the ops that they would split wrongly."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import jaxlib.version
from jaxlib.mlir import ir, passmanager
from jaxlib.mlir.dialects import sdy

from jax_keel.ir.stablehlo.modules import bytecode, replace, target_of, walk
from jax_keel.passes.distributed.spmd.builder import Builder
from jax_keel.passes.distributed.spmd.check import can_run_on_shards
from jax_keel.passes.distributed.spmd.rules import batch_dimensions, factors
from jax_keel.passes.distributed.spmd.tiling import Meshes

# Shardy's passes for halo exchanges and for padding abort the process on some programs, so neither is ever needed here.
_COMMUNICATE = """
    func.func(sdy-insert-explicit-reshards{enable-full-version=true}), sdy-insert-func-call-reshards,
    func.func(sdy-reshard-to-collectives)
"""
# In earlier versions those passes give wrong results, or crash.
_SPLITS_SINCE = (0, 12)
# Shardy knows how to split these calls, and `unify` makes ops of them again.
_CALL_TARGETS = {"chlo.erf": "mhlo.erf", "chlo.top_k": "mhlo.topk"}
# Each shard would get the same numbers.
_GENERATORS = ("stablehlo.rng", "stablehlo.rng_bit_generator")
_SOLE_DEVICE = "keel.sole_device"


def open_composites(module: ir.Module) -> None:
    for op in walk(module.operation):
        if op.name == "stablehlo.composite":
            _open_composite(op)


def propagate(module: ir.Module) -> None:
    """Gives every array a sharding."""
    _run("sdy-propagation-pipeline", module)


def split(module: ir.Module, meshes: Meshes) -> ir.Module | None:
    """A copy in which every op works on one device's shards, if Shardy can make one."""
    if jaxlib.version.__version_info__ < _SPLITS_SINCE or meshes.count != 1:
        return None
    # It does not follow GSPMD's annotations.
    if b"SPMDShardToFullShape" in (code := bytecode(module)):
        return None
    local = ir.Module.parse(code)
    try:
        _run("func.func(sdy-populate-op-sharding-rules)", local)
        for op in walk(local.operation):
            if (device := meshes.sole_device(op)) is not None:
                op.attributes[_SOLE_DEVICE] = ir.StringAttr.get(str(device))
            if device is None:
                _drop_uneven_axes(op, meshes)
            if device is not None or op.name in _GENERATORS or _regroups(op):
                _keep_whole(op, meshes, {})
            elif target_of(op):
                _keep_whole(op, meshes, _batch_shardings(op))
            elif "sdy.sharding_rule" in op.attributes:
                _forbid_halos(op)
        _run(_COMMUNICATE, local)
        if not all(can_run_on_shards(op, meshes) for op in walk(local.operation)):
            return None
        _run("sdy-convert-global-to-local", local)
    except ir.MLIRError:
        return None
    operations = walk(local.operation)
    if any(op.name.startswith("sdy.") and op.name not in ("sdy.mesh", "sdy.constant") for op in operations):
        return None
    for op in operations:
        if _SOLE_DEVICE in op.attributes:
            Builder(meshes.devices).confine(op, int(op.attributes[_SOLE_DEVICE].value))
    return local


def _run(pipeline: str, module: ir.Module) -> None:
    passmanager.PassManager.parse(f"builtin.module({pipeline})").run(module.operation)


def _open_composite(op: Any) -> None:
    """Shardings pass through a call, but not through a composite."""
    target, callee = _CALL_TARGETS.get(op.attributes["name"].value), op.attributes["decomposition"]
    attributes = {"call_target_name": ir.StringAttr.get(target)} if target else {"callee": callee}
    if "sdy.sharding" in op.attributes:
        attributes["sdy.sharding"] = op.attributes["sdy.sharding"]
    replace(op, "stablehlo.custom_call" if target else "func.call", attributes)


def _regroups(op: Any) -> bool:
    """Whether it is a reshape that does more than split and merge dimensions."""
    if op.name != "stablehlo.reshape" or "sdy.sharding_rule" not in op.attributes:
        return False
    rule = sdy.OpShardingRuleAttr(op.attributes["sdy.sharding_rule"])
    return any(rule.factor_sizes[factor] > 1 for factor in (*rule.need_replication_factors, *rule.permutation_factors))


def _batch_shardings(op: Any) -> dict[Hashable, Any]:
    if "sdy.sharding" not in op.attributes or not (batch := batch_dimensions(op)):
        return {}
    first = sdy.TensorShardingAttr(sdy.TensorShardingPerValueAttr(op.attributes["sdy.sharding"]).shardings[0])
    return {
        name: cut
        for name, cut in zip(factors(op)[len(op.operands)], first.dimension_shardings, strict=True)
        if name in batch
    }


def _keep_whole(op: Any, meshes: Meshes, cuts: dict[Hashable, Any]) -> None:
    """Gathers the op's operands, except along these dimensions. Its users take their shards from its results."""
    shardings = [meshes.sharding([cuts.get(name) for name in names]) for names in factors(op)]
    if cuts:
        op.attributes["sdy.sharding"] = sdy.TensorShardingPerValueAttr.get(shardings[len(op.operands) :])
    elif "sdy.sharding" in op.attributes:
        del op.attributes["sdy.sharding"]
    with ir.InsertionPoint(op), op.location:
        for position, x in enumerate(op.operands):
            if isinstance(x.type, ir.RankedTensorType) and x.type.rank:
                op.operands[position] = sdy.reshard(x, shardings[position])


def _forbid_halos(op: Any) -> None:
    """A dimension along which the op moves elements is gathered first, which in shared memory is only a copy."""
    rule = sdy.OpShardingRuleAttr(op.attributes["sdy.sharding_rule"])
    if rule.permutation_factors:
        op.attributes["sdy.sharding_rule"] = sdy.OpShardingRuleAttr.get(
            rule.factor_sizes,
            rule.operand_mappings,
            rule.result_mappings,
            reduction_factors=rule.reduction_factors,
            need_replication_factors=sorted([*rule.need_replication_factors, *rule.permutation_factors]),
            blocked_propagation_factors=rule.blocked_propagation_factors,
            is_custom=rule.is_custom,
        )


def _drop_uneven_axes(op: Any, meshes: Meshes) -> None:
    if op.name == "func.func":
        signature = ir.FunctionType(op.attributes["function_type"].value)
        for name, types in (("arg_attrs", signature.inputs), ("res_attrs", signature.results)):
            if name in op.attributes:
                ports = [{item.name: item.attr for item in port} for port in op.attributes[name]]
                for port, type in zip(ports, types, strict=True):
                    if "sdy.sharding" in port:
                        port["sdy.sharding"] = meshes.evened(port["sdy.sharding"], type)
                op.attributes[name] = ir.ArrayAttr.get([ir.DictAttr.get(port) for port in ports])
    elif op.name == "sdy.reshard":
        op.attributes["sharding"] = meshes.evened(op.attributes["sharding"], op.result.type)
    elif "sdy.sharding" in op.attributes and op.results:
        shardings = sdy.TensorShardingPerValueAttr(op.attributes["sdy.sharding"]).shardings
        evened = [meshes.evened(sharding, x.type) for sharding, x in zip(shardings, op.results, strict=True)]
        op.attributes["sdy.sharding"] = sdy.TensorShardingPerValueAttr.get(evened)
