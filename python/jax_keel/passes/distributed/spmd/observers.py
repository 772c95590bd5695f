"""The calls that depend on how their operands are sharded. They are served once Shardy has decided that."""

from __future__ import annotations

from typing import Any

from jaxlib import xla_client
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import sdy

from jax_keel.bridge import inspection, partitioners
from jax_keel.errors import KeelError
from jax_keel.ir.stablehlo import mlir
from jax_keel.ir.stablehlo.modules import ops_in_shard_maps, sharding_of, target_of, walk
from jax_keel.passes.distributed.spmd.tiling import Meshes

_INSPECTION, _PARTITIONER = "InspectSharding", "CustomSPMDPartitioning"
_PER_SHARD_CALLBACK = "xla_ffi_partitioned_python_cpu_callback"
_TARGETS = (_INSPECTION, _PARTITIONER, _PER_SHARD_CALLBACK)


def serve_observers(module: ir.Module, meshes: Meshes) -> None:
    calls = [op for op in walk(module.operation) if target_of(op) in _TARGETS]
    manual = ops_in_shard_maps(module) if calls else set()
    for op in calls:
        if (target := op.attributes["call_target_name"].value) == _INSPECTION:
            _inspect(op, meshes, op in manual)
        elif target == _PARTITIONER:
            _partition(op, meshes, module)
        elif meshes.count and op not in manual:
            _call_on_each_shard(op, meshes)


def _hlo_sharding(x: Any, meshes: Meshes) -> Any:
    return xla_client.HloSharding.from_proto(meshes.tiling(sharding_of(x), x.type).proto())


def _inspect(op: ir.Operation, meshes: Meshes, is_manual: bool) -> None:
    """`jax.debug.inspect_array_sharding` calls back during compilation, and leaves nothing to run."""
    (x,) = op.operands
    sharding = xla_client.HloSharding.manual() if is_manual else _hlo_sharding(x, meshes)
    inspection.report(op.attributes["backend_config"].value_bytes, sharding)
    op.erase()


def _partition(op: ir.Operation, meshes: Meshes, module: ir.Module) -> None:
    """`custom_partitioning`: the code that the partitioner gives replaces the call, as a shard_map in GSPMD's form."""

    def port(x: Any) -> partitioners.Port:
        dtype, shape = mlir.array_type(x.type)
        return partitioners.Port(dtype.numpy, shape, _hlo_sharding(x, meshes))

    def tile_type(x: Any, sharding: Any) -> Any:
        tiling = meshes.tiling(ir.StringAttr.get(str(sharding)), x.type)
        if any(n % count for n, count in zip(x.type.shape, tiling.counts, strict=True)):
            raise KeelError(f"A custom partitioner cuts a {x.type} into {tiling.counts} tiles, which must be even.")
        return tiling.tile_type(x.type)

    def annotate(target: str, x: Any, type: Any, sharding: Any) -> Any:
        attributes = {"call_target_name": ir.StringAttr.get(target), "mhlo.sharding": ir.StringAttr.get(str(sharding))}
        return ir.Operation.create("stablehlo.custom_call", [type], [x], attributes).result

    key = op.attributes["backend_config"].value_bytes
    name, taken, given = partitioners.ask(module, key, [*map(port, op.operands)], [*map(port, op.results)])
    with ir.InsertionPoint(op), op.location:
        tiles = [
            annotate("SPMDFullToShardShape", annotate("Sharding", x, x.type, cut), tile_type(x, cut), "{manual}")
            for x, cut in zip(op.operands, taken, strict=True)
        ]
        types = [tile_type(x, cut) for x, cut in zip(op.results, given, strict=True)]
        call = ir.Operation.create("func.call", types, tiles, {"callee": ir.FlatSymbolRefAttr.get(name)})
        for result, tile, cut in zip(op.results, call.results, given, strict=True):
            result.replace_all_uses_with(annotate("SPMDShardToFullShape", tile, result.type, cut))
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
