"""Writes the StableHLO that moves arrays between devices."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from jax_keel.ir.stablehlo.modules import redirection
from jax_keel.passes.distributed.spmd.tiling import SUM, Cut, Tiling


def _shaped(x: Any, shape: Sequence[int]) -> Any:
    return ir.RankedTensorType.get(list(shape), x.type.element_type)


def _integers(values: Any) -> Any:
    return ir.DenseElementsAttr.get(np.array(values, np.int64, order="C"))


def _zeros(type: Any) -> Any:
    if not isinstance(type, ir.RankedTensorType):
        return stablehlo.create_token()
    zero = stablehlo.convert(ir.RankedTensorType.get([], type.element_type), stablehlo.constant(_integers(0)))
    return stablehlo.broadcast_in_dim(type, zero, [])


def _resized(x: Any, axis: int, extent: int) -> Any:
    return _shaped(x, [extent if position == axis else n for position, n in enumerate(x.type.shape)])


def _groups(fixed: Sequence[Cut], varying: Cut) -> dict[str, Any]:
    """A collective's attributes. A group's devices agree in the first cuts, and hold each part of the last once."""
    together = Cut.joined(fixed)
    order = np.lexsort((varying.index, together.index))
    groups = order.reshape(together.parts, -1, len(order) // len(set(zip(together.index, varying.index))))
    return {
        "replica_groups": _integers(groups.transpose(0, 2, 1).reshape(-1, groups.shape[1])),
        "channel_handle": stablehlo.ChannelHandle.get(1, 1),
        "use_global_device_ids": True,
    }


class Builder:
    """Writes at the current insertion point."""

    def __init__(self, devices: int) -> None:
        self._devices = devices
        self._uncut = Cut.whole(devices)

    def move(self, x: Any, tiling: Tiling, wanted: Tiling) -> Any:
        """This device's tile of the array as it is wanted, given its tile as the array lies. Always a new value."""
        (*cuts, terms), (*wanted_cuts, wanted_terms) = tiling.cuts, wanted.cuts
        x = stablehlo.reshape(x.type, x)
        kept = wanted_terms if tiling.combiner == wanted.combiner and terms.determines(wanted_terms) else self._uncut
        if kept.parts < terms.parts:
            x = self.all_reduce(x, [*cuts, kept], terms, tiling.combiner)
        for axis, (cut, other) in enumerate(zip(cuts, wanted_cuts, strict=True)):
            if other.refines(cut):
                continue
            whole, cuts[axis] = _resized(x, axis, x.type.shape[axis] * cut.parts), self._uncut
            if cut == wanted_terms and kept.parts == 1 and wanted.combiner == SUM:
                # Each tile, among zeros, is a term.
                x, kept = stablehlo.dynamic_update_slice(_zeros(whole), x, self._starts(x, {axis: cut.index})), cut
            else:
                x = stablehlo.AllGatherOp([whole], [x], axis, **_groups([*cuts, kept], cut)).result
        if cuts != wanted_cuts:
            ratios = [other.parts // cut.parts for cut, other in zip(cuts, wanted_cuts)]
            places = {axis: np.array(other.index) % ratios[axis] for axis, other in enumerate(wanted_cuts)}
            shape = [n // ratio for n, ratio in zip(x.type.shape, ratios)]
            x = stablehlo.dynamic_slice(x, self._starts(x, places, shape), shape)
        # The maximum or the minimum of copies is the array already.
        if kept != wanted_terms and wanted.combiner == SUM:
            flag = ir.RankedTensorType.get([], ir.IntegerType.get_signless(1))
            x = stablehlo.select(stablehlo.convert(flag, self._own(np.array(wanted_terms.index))), _zeros(x.type), x)
        return x

    def all_reduce(self, x: Any, fixed: Sequence[Cut], terms: Cut, combiner: str) -> Any:
        total = stablehlo.AllReduceOp([x.type], [x], **_groups(fixed, terms))
        with ir.InsertionPoint(block := total.regions[0].blocks.append(*[_shaped(x, ())] * 2)):
            stablehlo.return_(ir.Operation.create(combiner, [_shaped(x, ())], list(block.arguments)).results)
        return total.result

    def offset(self, iota: Any, axis: int, cut: Cut) -> Any:
        """Makes an iota of a tile's shape this device's tile of the whole one. It counts in integers, to round once."""
        counting = ir.RankedTensorType.get(iota.type.shape, ir.IntegerType.get_signless(64))
        start = stablehlo.broadcast_in_dim(counting, self._starts(iota, {axis: cut.index})[axis], [])
        return stablehlo.convert(iota.type, stablehlo.add(stablehlo.iota(counting, axis), start))

    def localise(self, indices: Any, vector: int, cuts: dict[int, tuple[Cut, int]], clamps: bool) -> tuple[Any, Any]:
        """Indices into this device's tile of an array, and for each index vector whether it falls in the tile.

        `cuts` has, by place in the index vector, the cut of the dimension that it addresses and the tile's extent.
        With `clamps`, an index outside the whole array stands for the nearest inside.
        """
        shape = indices.type.shape
        wide = ir.RankedTensorType.get(shape, ir.IntegerType.get_signless(64))
        local = stablehlo.convert(wide, indices)
        places = stablehlo.iota(wide, vector) if vector < len(shape) else _zeros(wide)

        def spread(x: Any) -> Any:
            return stablehlo.broadcast_in_dim(wide, stablehlo.constant(_integers(x)) if isinstance(x, int) else x, [])

        def compare(x: Any, direction: str, y: int) -> Any:
            return stablehlo.compare(x, spread(y), stablehlo.ComparisonDirectionAttr.get(direction))

        if str(indices.type.element_type) == "ui64":
            local = stablehlo.select(compare(local, "LT", 0), spread(np.iinfo(np.int64).max), local)
        outside = compare(places, "LT", 0)
        for place, (cut, extent) in cuts.items():
            own = stablehlo.clamp(spread(0), local, spread(extent * cut.parts - 1)) if clamps else local
            own = stablehlo.subtract(own, spread(self._own(np.array(cut.index) * extent)))
            is_here = compare(places, "EQ", place)
            misses = stablehlo.or_(compare(own, "LT", 0), compare(own, "GE", extent))
            local = stablehlo.select(is_here, own, local)
            outside = stablehlo.select(is_here, misses, outside)
        if vector == len(shape):
            return local, stablehlo.not_(outside)
        limits = [[place + 1 if axis == vector else n for axis, n in enumerate(shape)] for place in cuts]
        starts = [[place if axis == vector else 0 for axis in range(len(shape))] for place in cuts]
        columns = [stablehlo.slice(outside, *bounds, [1] * len(shape)) for bounds in zip(starts, limits)]
        inside = stablehlo.not_(functools.reduce(stablehlo.or_, columns))
        return local, stablehlo.reshape(_shaped(inside, shape[:vector] + shape[vector + 1 :]), inside)

    def as_term(self, x: Any, is_kept: Any, axes: Sequence[int]) -> Any:
        """Elsewhere it has what changes no sum, which for floats is -0. `is_kept` lies along these axes."""
        nothing = _zeros(x.type)
        if not isinstance(x.type.element_type, ir.IntegerType):
            nothing = stablehlo.negate(nothing)
        return stablehlo.select(stablehlo.broadcast_in_dim(_shaped(is_kept, x.type.shape), is_kept, axes), x, nothing)

    def confine(self, op: Any, device: int) -> None:
        """Makes an op run on one device, which sends its results to the others."""
        redirections = [redirection(x) for x in op.results]
        with ir.InsertionPoint(op), op.location:
            index = self._own(np.arange(self._devices) != device)
            index = stablehlo.convert(ir.RankedTensorType.get([], ir.IntegerType.get_signless(32)), index)
            case = stablehlo.CaseOp([x.type for x in op.results], index, 2)
            attributes = {"replica_groups": _integers([np.roll(np.arange(self._devices), -device)])}
            for x, redirect in zip(case.results, redirections, strict=True):
                if isinstance(x.type, ir.RankedTensorType):
                    x = ir.Operation.create("stablehlo.collective_broadcast", [x.type], [x], attributes).result
                redirect(x)
        with ir.InsertionPoint(case.regions[1].blocks.append()):
            stablehlo.return_([_zeros(x.type) for x in op.results])
        with ir.InsertionPoint(case.regions[0].blocks.append()):
            op.move_before(stablehlo.return_(list(op.results)))

    def _starts(self, x: Any, places: dict[int, Any], tile: Sequence[int] | None = None) -> list[Any]:
        """Where this device's tile starts, given each device's place along some axes. By default `x` is the tile."""
        shape = tile or x.type.shape
        return [self._own(np.array(places.get(axis, 0)) * n) for axis, n in enumerate(shape)]

    def _own(self, table: np.ndarray) -> Any:
        """This device's entry."""
        if not table.any():
            return stablehlo.constant(_integers(0))
        entry = stablehlo.dynamic_slice(stablehlo.constant(_integers(table)), [stablehlo.partition_id()], [1])
        return stablehlo.reshape(_shaped(entry, ()), entry)
