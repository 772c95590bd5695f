"""Which part of an array each device holds, from Shardy's meshes and shardings, or from GSPMD's."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxlib import xla_client
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import sdy

from jax_keel.ir.stablehlo.modules import target_of

SUM = "stablehlo.add"
# By the value of Shardy's ReductionOp, which jax 0.10.2 does not have.
_COMBINERS = (SUM, "stablehlo.maximum", "stablehlo.minimum")


class Axis(NamedTuple):
    """An axis of a mesh, or the part of it of size `size` that follows a part of size `before`."""

    name: str
    before: int = 1
    size: int | None = None


@dataclass(frozen=True)
class Cut:
    """A dimension, or a sum, in so many parts, of which device d holds part `index[d]`."""

    parts: int
    index: tuple[int, ...]

    @staticmethod
    def whole(devices: int) -> Cut:
        return Cut(1, (0,) * devices)

    @staticmethod
    def joined(cuts: Sequence[Cut]) -> Cut:
        """The combinations of their parts, numbered in row-major order."""
        first, *others = cuts
        for cut in others:
            if cut.parts > 1:
                first = Cut(first.parts * cut.parts, tuple(m * cut.parts + n for m, n in zip(first.index, cut.index)))
        return first

    @property
    def is_even(self) -> bool:
        """Whether every part is on as many devices."""
        return len(set(np.bincount(self.index, minlength=self.parts))) == 1

    def refines(self, other: Cut) -> bool:
        """Whether each device's part lies inside its part of the other."""
        ratio, rest = divmod(self.parts, other.parts)
        return not rest and all(mine // ratio == theirs for mine, theirs in zip(self.index, other.index))

    def determines(self, other: Cut) -> bool:
        """Whether devices that agree in this cut agree in the other too."""
        return len(set(zip(self.index, other.index))) == self.parts


@dataclass(frozen=True)
class Tiling:
    """The array is cut into `counts` tiles along its dimensions, and is the sum of `terms` arrays.

    Device d holds term `held[d] % terms` of the tile with the row-major number `held[d] // terms`.
    """

    counts: tuple[int, ...]
    terms: int
    held: tuple[int, ...]
    # The op that joins the terms, which may also be a maximum or a minimum.
    combiner: str = SUM

    @staticmethod
    def of(cuts: Sequence[Cut], combiner: str = SUM) -> Tiling:
        *counts, terms = (cut.parts for cut in cuts)
        return Tiling(tuple(counts), terms, Cut.joined(cuts).index, combiner if terms > 1 else SUM)

    @property
    def cuts(self) -> tuple[Cut, ...]:
        """Of each dimension, and then of the sum."""
        return _cuts(self)

    @property
    def is_replicated(self) -> bool:
        return math.prod(self.counts) * self.terms == 1

    def holders(self) -> np.ndarray:
        """The devices, by tile, term and copy."""
        return np.argsort(self.held, kind="stable").reshape(math.prod(self.counts), self.terms, -1)

    def tile_type(self, whole: Any) -> Any:
        if self.is_replicated:
            return whole
        return ir.RankedTensorType.get([n // count for n, count in zip(whole.shape, self.counts)], whole.element_type)

    def proto(self) -> Any:
        """As XLA's OpSharding."""
        sharding, kinds, holders = xla_client.OpSharding(), xla_client.OpSharding.Type, self.holders()
        if not self.is_replicated:
            sharding.type = kinds.OTHER
            sharding.tile_assignment_devices = holders.ravel().tolist()
            trailing = {kinds.UNREDUCED: self.terms, kinds.REPLICATED: holders.shape[2]}
            trailing = {kind: size for kind, size in trailing.items() if size > 1}
            sharding.tile_assignment_dimensions = [*self.counts, *trailing.values()]
            if self.terms > 1:
                sharding.last_tile_dims = list(trailing)
            else:
                sharding.replicate_on_last_tile_dim = bool(trailing)
        return sharding


@functools.lru_cache(maxsize=256)
def _cuts(tiling: Tiling) -> tuple[Cut, ...]:
    sizes = (*tiling.counts, tiling.terms)
    return tuple(Cut(n, tuple(index.tolist())) for n, index in zip(sizes, np.unravel_index(tiling.held, sizes)))


class Meshes:
    def __init__(self, module: ir.Module, devices: int) -> None:
        self.devices = devices
        declarations = [op.attributes for op in module.body if op.operation.name == "sdy.mesh"]
        self._declared = {found["sym_name"].value: sdy.MeshAttr(found["mesh"]) for found in declarations}
        self._counts: dict[Any, tuple[int, ...]] = {}
        self.are_declared = bool(declarations)
        # Those without axes only name a device.
        self.count = sum(bool(mesh.axes) for mesh in self._declared.values())

    def tiling(self, sharding: Any, type: Any, only: Collection[str] | None = None) -> Tiling:
        """No sharding means replicated. With `only`, other axes cut nothing."""
        rank = type.rank if isinstance(type, ir.RankedTensorType) else 0
        if isinstance(sharding, ir.StringAttr):
            return self._from_gspmd(xla_client.HloSharding.from_string(sharding.value), rank)
        sharding = None if sharding is None else sdy.TensorShardingAttr(sharding)
        if sharding is None or not (sharding.dimension_shardings or sharding.unreduced_axes):
            return Tiling((1,) * rank, 1, (0,) * self.devices)
        mesh = self._mesh(sharding.mesh_or_ref)
        cuts = [sdy.DimensionShardingAttr(dimension).axes for dimension in sharding.dimension_shardings]
        held, counts = np.zeros(self.devices, np.int64), []
        for references in (*cuts, sharding.unreduced_axes):
            axes = [axis for axis in map(_axis, references) if only is None or axis.name in only]
            index, count = self._index(mesh, axes)
            held = held * count + index
            counts.append(count)
        kind = getattr(sharding, "reduction_op", 0) if counts[-1] > 1 else 0
        return Tiling(tuple(counts[:-1]), counts[-1], tuple(held.tolist()), _COMBINERS[getattr(kind, "value", kind)])

    def sharding(self, dimensions: Sequence[Any], unreduced: Sequence[Any] = ()) -> Any:
        """None stands for a dimension that is whole. There must be one mesh with axes."""
        name = self._main()
        whole = sdy.DimensionShardingAttr.get([], is_closed=True)
        return sdy.TensorShardingAttr.get(name, [whole if cut is None else cut for cut in dimensions], [], unreduced)

    def axis_names(self) -> list[str]:
        return [sdy.MeshAxisAttr(axis).name for axis in self._declared[self._main()].axes]

    def on_main_mesh(self, sharding: Any, type: Any) -> Any:
        """The sharding with even cuts and no unreduced axes. One that is missing, or on another mesh, becomes whole."""
        known = None if sharding is None else sdy.TensorShardingAttr(sharding)
        if known is None or getattr(known.mesh_or_ref, "value", None) != self._main():
            return self.sharding([None] * len(getattr(type, "shape", ())))
        return self.evened(self.sharding(known.dimension_shardings), type)

    def counts(self, sharding: Any) -> tuple[int, ...]:
        """The tiles along each dimension."""
        if sharding not in self._counts:
            self._counts[sharding] = self.tiling(sharding, None).counts
        return self._counts[sharding]

    def evened(self, sharding: Any, type: Any) -> Any:
        """The sharding, but whole along the dimensions that it does not divide."""
        uneven = [n % count for n, count in zip(getattr(type, "shape", ()), self.counts(sharding))]
        if not any(uneven):
            return sharding
        known = sdy.TensorShardingAttr(sharding)
        cuts = [None if rest else cut for rest, cut in zip(uneven, known.dimension_shardings, strict=True)]
        return self.sharding(cuts, known.unreduced_axes)

    def sole_device(self, op: Any) -> int | None:
        """The device that alone must run this op, such as a callback."""
        if "mhlo.sharding" in op.attributes:
            device = re.search(r"maximal device=(\d+)", op.attributes["mhlo.sharding"].value)
            return int(device[1]) if device and target_of(op) else None
        if "sdy.sharding" not in op.attributes or op.name.startswith(("sdy.", "func.")):
            return None
        for sharding in sdy.TensorShardingPerValueAttr(op.attributes["sdy.sharding"]).shardings:
            mesh = self._mesh(sdy.TensorShardingAttr(sharding).mesh_or_ref)
            if not mesh.axes and mesh.device_ids:
                return int(mesh.device_ids[0])
        return None

    def groups(self, attribute: Any) -> np.ndarray:
        """The devices of each group of a `replica_group_mesh_axes`, which the bindings show only as text."""
        mesh_text, axes_text = re.findall(r"mesh = (.*), axes = \[(.*)\]", str(attribute))[0]
        pattern = r'name = ("(?:[^"\\]|\\.)*")(?:, sub_axis_info = \D*(\d+)\D+(\d+))?'
        axes = [
            Axis(ir.StringAttr(ir.Attribute.parse(name)).value, int(before or 1), int(size) if size else None)
            for name, before, size in re.findall(pattern, axes_text)
        ]
        mesh = self._mesh(ir.Attribute.parse(mesh_text))
        rank, size = self._index(mesh, axes)
        # Two devices are in one group if they agree once their places along these axes are taken away.
        places = self._places(mesh)
        group = places - sum(places // stride % count * stride for stride, count in _digits(mesh, axes))
        return np.lexsort((rank, group)).reshape(-1, size)

    def _from_gspmd(self, sharding: Any, rank: int) -> Tiling:
        """Inside a shard_map, where it has manual axes, nothing is cut further."""
        if not sharding.is_tiled() or xla_client.OpSharding.Type.MANUAL in sharding.subgroup_types():
            return Tiling((1,) * rank, 1, (0,) * self.devices)
        counts = tuple(sharding.tile_assignment_dimensions()[:rank])
        held = np.argsort(sharding.tile_assignment_devices()) // (self.devices // math.prod(counts))
        return Tiling(counts, 1, tuple(held.tolist()))

    def _main(self) -> str:
        return max(self._declared, key=lambda name: len(self._declared[name].axes))

    def _mesh(self, mesh: Any) -> Any:
        return self._declared[mesh.value] if isinstance(mesh, ir.FlatSymbolRefAttr) else sdy.MeshAttr(mesh)

    def _places(self, mesh: Any) -> np.ndarray:
        """Each device's row-major position in the mesh."""
        return np.argsort(mesh.device_ids) if len(mesh.device_ids) == self.devices else np.arange(self.devices)

    def _index(self, mesh: Any, axes: Sequence[Axis]) -> tuple[np.ndarray, int]:
        """Each device's row-major position along these axes, and how many positions there are."""
        places, index, total = self._places(mesh), np.zeros(self.devices, np.int64), 1
        for stride, count in _digits(mesh, axes):
            index, total = index * count + places // stride % count, total * count
        return index, total


def _axis(reference: Any) -> Axis:
    reference = sdy.AxisRefAttr(reference)
    if reference.sub_axis_info is None:
        return Axis(reference.name)
    part = sdy.SubAxisInfoAttr(reference.sub_axis_info)
    return Axis(reference.name, part.pre_size, part.size)


def _digits(mesh: Any, axes: Sequence[Axis]) -> list[tuple[int, int]]:
    """Each axis as a digit of a position in the mesh: its weight and its base."""
    sizes = {axis.name: axis.size for axis in map(sdy.MeshAxisAttr, mesh.axes)}
    digits = []
    for name, before, size in axes:
        count = size or sizes[name]
        digits.append((math.prod(list(sizes.values())[list(sizes).index(name) :]) // before // count, count))
    return digits
