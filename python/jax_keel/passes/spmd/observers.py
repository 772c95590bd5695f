"""The calls that look at how an array is sharded. They are served once Shardy has given every array a sharding."""

from __future__ import annotations

from jaxlib import xla_client
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import sdy

from jax_keel.bridge import inspection
from jax_keel.passes.spmd.modules import ops_in_shard_maps, sharding_of, walk
from jax_keel.passes.spmd.tiling import Meshes

_INSPECTION = "InspectSharding"
_PER_SHARD_CALLBACK = "xla_ffi_partitioned_python_cpu_callback"


def serve_observers(module: ir.Module, meshes: Meshes) -> None:
    calls = [op for op in walk(module.operation) if op.name == "stablehlo.custom_call"]
    calls = [op for op in calls if op.attributes["call_target_name"].value in (_INSPECTION, _PER_SHARD_CALLBACK)]
    manual = ops_in_shard_maps(module) if calls else set()
    for op in calls:
        if op.attributes["call_target_name"].value == _INSPECTION:
            _inspect(op, meshes, op in manual)
        elif meshes.count and op not in manual:
            _call_on_each_shard(op, meshes)


def _inspect(op: ir.Operation, meshes: Meshes, is_manual: bool) -> None:
    """`jax.debug.inspect_array_sharding` calls back during compilation, and leaves nothing to run."""
    (x,) = op.operands
    if is_manual:
        sharding = xla_client.HloSharding.manual()
    else:
        sharding = xla_client.HloSharding.from_proto(meshes.tiling(sharding_of(x), x.type).proto())
    inspection.report(op.attributes["backend_config"].value_bytes, sharding)
    op.erase()


def _call_on_each_shard(op: ir.Operation, meshes: Meshes) -> None:
    """`partitioned=True`: the callback moves into a shard_map that takes its operands as they lie."""
    operands = list(op.operands)
    shardings = [meshes.on_main_mesh(sharding_of(x), x.type) for x in operands]
    types = [meshes.tiling(sharding, x.type).tile_type(x.type) for sharding, x in zip(shardings, operands)]
    with ir.InsertionPoint(op), op.location:
        axes = sdy.ManualAxesAttr.get([ir.StringAttr.get(name) for name in meshes.axis_names()])
        shard_map = sdy.ManualComputationOp(
            [], operands, *map(sdy.TensorShardingPerValueAttr.get, (shardings, [])), axes
        )
        with ir.InsertionPoint(body := shard_map.regions[0].blocks.append(*types)):
            end = sdy.return_([])
    op.move_before(end)
    for position, parameter in enumerate(body.arguments):
        op.operands[position] = parameter
    if "sdy.sharding" in op.attributes:
        del op.attributes["sdy.sharding"]
