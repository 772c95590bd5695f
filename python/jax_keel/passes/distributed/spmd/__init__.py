"""From a module over whole arrays to the one that each device runs on its shards. It works on MLIR, before `read`.

Shardy decides the shardings, as it does for stock JAX. Where it can also split the ops, it does. Otherwise
`splitter` does.
"""

from __future__ import annotations

from dataclasses import dataclass

from jaxlib.mlir import ir

from jax_keel.ir.stablehlo import mlir
from jax_keel.ir.stablehlo.modules import bytecode, main_of, make_plain_constant, port_attributes, walk
from jax_keel.passes.distributed.spmd import shardy
from jax_keel.passes.distributed.spmd.observers import serve_observers
from jax_keel.passes.distributed.spmd.splitter import split_ops
from jax_keel.passes.distributed.spmd.tiling import Meshes, Tiling


@dataclass(frozen=True)
class Partitioned:
    code: bytes
    arguments: list[Tiling]
    results: list[Tiling]


def partition_module(code: bytes, devices: int) -> Partitioned:
    # Passes change a context for good, so it is not one of the shared ones.
    with mlir.new_context() as context, ir.Location.unknown():
        module = mlir.parse(code, context)
        # GSPMD's annotations come of `jax_use_shardy_partitioner=False`, or of an export made with it.
        is_gspmd = not Meshes(module, devices).are_declared and b"mhlo.sharding" in code
        shardy.open_composites(module)
        if not is_gspmd:
            shardy.propagate(module)
        serve_observers(module, Meshes(module, devices))
        meshes, main = Meshes(module, devices), main_of(module)
        name = "mhlo.sharding" if is_gspmd else "sdy.sharding"
        arguments, results = (
            [meshes.tiling(sharding, type) for sharding, type in zip(port_attributes(main, side, name), types)]
            for side, types in (("arg", main.type.inputs), ("res", main.type.results))
        )
        if (local := shardy.split(module, meshes)) is None:
            # Nothing has propagated GSPMD's, so a result that has none stays as it comes to lie.
            wanted = [
                None if is_gspmd and x is None else y for x, y in zip(port_attributes(main, "res", name), results)
            ]
            local, results = module, split_ops(module, meshes, arguments, wanted)
        _make_plain(local, Meshes(local, devices))
        return Partitioned(bytecode(local), arguments, results)


def _make_plain(module: ir.Module, meshes: Meshes) -> None:
    """Replica groups that are given as axes of a mesh become lists of devices, and constants StableHLO's again."""
    for op in walk(module.operation):
        if op.name == "sdy.constant":
            make_plain_constant(op)
        elif "replica_groups" in op.attributes and not isinstance(
            op.attributes["replica_groups"], ir.DenseElementsAttr
        ):
            op.attributes["replica_groups"] = ir.DenseElementsAttr.get(meshes.groups(op.attributes["replica_groups"]))
