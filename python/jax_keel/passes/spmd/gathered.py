"""Partitions without splitting any op: outside shard_map, every array is whole on every device.

An array that goes from an argument or a shard_map straight to another, tiled alike, is never gathered. A program with
no shard_map at all runs on one device, which then has the whole thread pool.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import sdy, stablehlo

from jax_keel.passes.spmd.modules import main_of, redirection, walk
from jax_keel.passes.spmd.tiling import Meshes, Tiling

# Only how an array is stored, which is settled here.
_ANNOTATIONS = frozenset(
    f"sdy.{name}"
    for name in """sharding_constraint reshard propagation_barrier data_flow_edge all_reduce all_gather all_slice
    all_to_all collective_permute reduce_scatter sharded_to_unreduced replicated_to_unreduced""".split()
)


def run_gathered(
    module: ir.Module, meshes: Meshes, arguments: Sequence[Tiling], results: Sequence[Tiling]
) -> ir.Module:
    """Edits the module in place."""
    for op in [op for op in walk(module.operation) if op.name in _ANNOTATIONS]:
        op.result.replace_all_uses_with(op.operands[0])
        op.erase()
    builder, main, operations = Builder(meshes.devices), main_of(module), walk(module.operation)
    block = main.regions[0].blocks[0]
    *body, terminator = [op.operation for op in block.operations]
    manual = [op for op in operations if op.name == "sdy.manual_computation"]
    if manual:
        for op in operations:
            if (device := meshes.sole_device(op)) is not None:
                builder.confine([op], list(op.results), device)
    elif body:
        builder.confine(body, [x for x in dict.fromkeys(terminator.operands) if isinstance(x, ir.OpResult)], 0)

    with ir.InsertionPoint.at_block_begin(block):
        for argument, tiling in zip(block.arguments, arguments, strict=True):
            redirect = redirection(argument)
            argument.set_type(tiling.tile_type(argument.type))
            redirect(builder.gather(argument, tiling))
    for op in manual:
        _inline(op, meshes, builder)
    with ir.InsertionPoint(terminator):
        for position, tiling in enumerate(results):
            terminator.operands[position] = builder.take(terminator.operands[position], tiling)
    types = [[x.type for x in values] for values in (block.arguments, terminator.operands)]
    main.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(*types))
    return module


def _inline(op: Any, meshes: Meshes, builder: Builder) -> None:
    axes = set(sdy.ManualAxesAttr(op.attributes["manual_axes"]))

    def tilings(name: str, values: Sequence[Any]) -> list[Tiling]:
        shardings = sdy.TensorShardingPerValueAttr(op.attributes[name]).shardings
        return [meshes.tiling(sharding, x.type, axes) for sharding, x in zip(shardings, values, strict=True)]

    block = op.regions[0].blocks[0]
    *body, terminator = block.operations
    with ir.InsertionPoint(op), op.location:
        for parameter, x, tiling in zip(block.arguments, op.operands, tilings("in_shardings", op.operands)):
            parameter.replace_all_uses_with(builder.take(x, tiling))
        for inner in body:
            inner.move_before(op)
        for result, x, tiling in zip(op.results, terminator.operands, tilings("out_shardings", op.results)):
            result.replace_all_uses_with(builder.gather(x, tiling))
    op.erase()


def _shaped(x: Any, shape: Sequence[int]) -> Any:
    return ir.RankedTensorType.get(list(shape), x.type.element_type)


def _integers(values: Any) -> Any:
    return ir.DenseElementsAttr.get(np.array(values, np.int64, order="C"))


def _zeros(type: Any) -> Any:
    if not isinstance(type, ir.RankedTensorType):
        return stablehlo.create_token()
    zero = stablehlo.convert(ir.RankedTensorType.get([], type.element_type), stablehlo.constant(_integers(0)))
    return stablehlo.broadcast_in_dim(type, zero, [])


class Builder:
    """Writes StableHLO at the current insertion point."""

    def __init__(self, devices: int) -> None:
        self._devices = devices
        self._tiles: dict[tuple[Any, Tiling], Any] = {}

    def gather(self, tile: Any, tiling: Tiling) -> Any:
        if tiling.is_replicated:
            return tile
        holders, counts, shape = tiling.holders(), tiling.counts, tile.type.shape
        rank, x = len(shape), tile
        channel = {"channel_handle": stablehlo.ChannelHandle.get(1, 1), "use_global_device_ids": True}
        if tiling.terms > 1:
            groups = _integers(holders.transpose(0, 2, 1).reshape(-1, tiling.terms))
            total = stablehlo.AllReduceOp([x.type], [x], groups, **channel)
            with ir.InsertionPoint(block := total.regions[0].blocks.append(*[_shaped(x, ())] * 2)):
                stablehlo.return_([stablehlo.add(*block.arguments)])
            x = total.result
        x = stablehlo.reshape(_shaped(x, (1, *shape)), x)
        groups = _integers(holders.reshape(len(holders), -1).T)
        x = stablehlo.AllGatherOp([_shaped(x, (len(holders), *shape))], [x], 0, groups, **channel).result
        x = stablehlo.reshape(_shaped(x, (*counts, *shape)), x)
        x = stablehlo.transpose(x, [side + axis for axis in range(rank) for side in (0, rank)])
        whole = stablehlo.reshape(_shaped(x, [n * count for n, count in zip(shape, counts)]), x)
        self._tiles[whole, tiling] = tile
        return whole

    def take(self, whole: Any, tiling: Tiling) -> Any:
        if tiling.is_replicated or (whole, tiling) in self._tiles:
            return self._tiles.get((whole, tiling), whole)
        shape = tiling.tile_type(whole.type).shape
        *tiles, terms = np.unravel_index(tiling.held, (*tiling.counts, tiling.terms))
        x = stablehlo.dynamic_slice(whole, [self._own(tile * n) for tile, n in zip(tiles, shape)], shape)
        if tiling.terms == 1:
            return x
        is_first = stablehlo.convert(ir.RankedTensorType.get([], ir.IntegerType.get_signless(1)), self._own(terms == 0))
        return stablehlo.select(is_first, x, _zeros(x.type))

    def confine(self, body: Sequence[Any], results: Sequence[Any], device: int) -> None:
        """Makes consecutive ops run on one device, which sends these of their results to the others."""
        inside = {inner for op in body for inner in walk(op)}
        outside = [[(u.owner, u.operand_number) for u in x.uses if u.owner.operation not in inside] for x in results]
        with ir.InsertionPoint(body[0]), body[0].location:
            index = self._own(np.arange(self._devices) != device)
            index = stablehlo.convert(ir.RankedTensorType.get([], ir.IntegerType.get_signless(32)), index)
            case = stablehlo.CaseOp([x.type for x in results], index, 2)
            group = _integers([np.roll(np.arange(self._devices), -device)])
            for x, uses in zip(case.results, outside, strict=True):
                if isinstance(x.type, ir.RankedTensorType):
                    attributes = {"replica_groups": group}
                    x = ir.Operation.create("stablehlo.collective_broadcast", [x.type], [x], attributes).result
                for user, position in uses:
                    user.operands[position] = x
        with ir.InsertionPoint(case.regions[1].blocks.append()):
            stablehlo.return_([_zeros(x.type) for x in results])
        with ir.InsertionPoint(case.regions[0].blocks.append()):
            end = stablehlo.return_(results)
        for op in body:
            op.move_before(end)

    def _own(self, table: np.ndarray) -> Any:
        """This device's entry."""
        if not table.any():
            return stablehlo.constant(_integers(0))
        entry = stablehlo.dynamic_slice(stablehlo.constant(_integers(table)), [stablehlo.partition_id()], [1])
        return stablehlo.reshape(_shaped(entry, ()), entry)
