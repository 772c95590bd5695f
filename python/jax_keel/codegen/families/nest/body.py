"""What a nest computes at each point and for each row, and in which sweep."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from jax_keel.codegen import index as indexing
from jax_keel.codegen.expression import Fold, Given, Load, Lookup, Node, Pick, walk
from jax_keel.codegen.index import Axis, Index
from jax_keel.codegen.lowering import Lowering
from jax_keel.ir import ops
from jax_keel.ir.dtypes import DType
from jax_keel.ir.graph import Op, Value


@dataclass(slots=True)
class Store:
    dtype: DType
    node: Node
    buffer: int
    size: int
    address: Index


@dataclass(slots=True)
class Stage:
    """One sweep of a row, and what can be computed for the whole row before it."""

    row_values: list[Node] = field(default_factory=list)
    row_stores: list[Store] = field(default_factory=list)
    values: list[Node] = field(default_factory=list)
    stores: list[Store] = field(default_factory=list)
    # Each with the node that stands for its result from the next stage on.
    folds: list[tuple[Fold, Given]] = field(default_factory=list)
    # Values of this sweep that later ones read, and values of earlier sweeps that this one reads.
    saved: dict[Node, list[DType]] = field(default_factory=dict)
    reloaded: dict[Node, list[DType]] = field(default_factory=dict)

    @property
    def sweeps(self) -> bool:
        return bool(self.values or self.folds)


class Body:
    """`axes` are the lead's, without those of extent 1. With no fold, every point is a row."""

    def __init__(self, fusion: ops.Fusion) -> None:
        self.region = region = fusion.regions[0]
        roots = [region.ops[position] for position in fusion.roots]
        self.shape, reduced = roots[0].iteration_space()
        axes = [Axis(extent) for extent in self.shape]
        self.axes = [axis for axis in axes if axis.extent != 1]
        self.reduced = {axes[position] for position in reduced if self.shape[position] != 1}
        self.size = math.prod(self.shape)
        self.blocks: Axis | None = Axis(lead.blocks) if isinstance(lead := roots[0], ops.Fold) and lead.blocks else None
        self.stages = [Stage()]
        self.updates: list[tuple[int, int]] = []
        self._place = tuple([indexing.of(axis) for axis in axes])
        self._row_shape = tuple([axis.extent for axis in self.axes if axis not in self.reduced])
        self._row_place = tuple([indexing.of(axis) for axis in self.axes if axis not in self.reduced])
        self._lowering = Lowering(region)
        self._results = {value: position for position, value in enumerate(region.results)}
        # For each value: the first stage in which it can be computed, and the roots at points that it reads.
        self._earliest: dict[Value, int] = {}
        self._needs: dict[Value, dict[Op, None]] = {}
        self._points: dict[Op, tuple[Node, int]] = {}
        members = set(roots)
        for op in region.ops:
            if len(roots) > 1 and self.reduced:
                self._place_in_time(op, op in members)
            elif op in members:
                self._add(op, 0)

    def _place_in_time(self, op: Op, is_root: bool) -> None:
        stage = max([self._earliest.get(operand, 0) for operand in op.operands], default=0)
        needs = {root: None for operand in op.operands for root in self._needs.get(operand, ())}
        if is_root:
            following = self._add(op, stage)
            for root in needs:
                node, source = self._points[root]
                if source < stage:
                    types = [result.dtype for result in root.results]
                    self.stages[source].saved[node] = self.stages[stage].reloaded[node] = types
            stage, needs = following, {op: None} if op in self._points else {}
        for result in op.results:
            self._earliest[result], self._needs[result] = stage, needs

    def _add(self, op: Op, number: int) -> int:
        """Adds a root to a stage, and gives the stage from which on its results can be read."""
        lowering = self._lowering
        shape, _ = op.iteration_space()
        at_points = math.prod(shape) == self.size
        source = (self._place, self.shape) if at_points else (self._row_place, self._row_shape)
        place = indexing.reshape(*source, shape)
        address = indexing.flatten(*source)
        if isinstance(op, ops.Fold):
            fold, folded = lowering.fold(op, place, []), Given()
            self.stages[number].folds.append((fold, folded))
            node, at_points, number = lowering.finish(op, fold, folded), False, number + 1
            address = indexing.flatten(self._row_place, self._row_shape)
            if self.blocks:
                address += indexing.of(self.blocks) * math.prod(self._row_shape)
            if number == len(self.stages):
                self.stages.append(Stage())
        elif isinstance(op, ops.DynamicUpdateSlice):
            array, update, *starts = op.operands
            node = lowering.element(update, place)
            address = indexing.flatten(lowering.window(array, starts, shape, place), array.shape)
            self.updates.append((self._results[op.result], lowering.buffers[array]))
        else:
            node = lowering.element(op.result, place)
        stage = self.stages[number]
        (stage.values if at_points else stage.row_values).append(node)
        if at_points:
            self._points[op] = node, number
        for result in op.results:
            picked = lowering.given[result] = Pick(node, result.index) if result.index else node
            if result in self._results:
                buffer = len(self.region.parameters) + self._results[result]
                store = Store(result.dtype, picked, buffer, result.size, address)
                (stage.stores if at_points else stage.row_stores).append(store)
        return number

    def reuses(self, loads: list[Load]) -> list[tuple[int, int]]:
        """The (result, operand) pairs in which each element is read for the last time just before it is written."""
        sweeps = [stage for stage in self.stages if stage.sweeps]
        stores = sweeps[-1].stores + ([] if self.stages[-1].sweeps else self.stages[-1].row_stores)
        addresses: dict[int, Index | None] = {}
        for load in loads:
            addresses[load.buffer] = load.address if addresses.get(load.buffer, load.address) == load.address else None
        parameters, updated = self.region.parameters, {result for result, _ in self.updates}
        return [
            (store.buffer - len(parameters), buffer)
            for store in stores
            for buffer, address in addresses.items()
            if store.buffer - len(parameters) not in updated
            and (parameters[buffer].size, parameters[buffer].dtype.size) == (store.size, store.dtype.size)
            and address == store.address
        ]

    def work(self) -> tuple[list[tuple[Node, int]], list[tuple[Node, int]]]:
        """The nodes that are evaluated at points and those that are evaluated for rows, with how often."""
        rows = [node for stage in self.stages for node in stage.row_values]
        row_work = list(walk(rows))
        of_rows = {node for node, _ in row_work}
        points = [node for stage in self.stages for node in stage.values]
        points += [node for stage in self.stages for fold, _ in stage.folds for node in fold.children()]
        stores = [store for stage in self.stages for store in (*stage.stores, *stage.row_stores)]
        points += [atom.node for store in stores for atom in store.address.terms if type(atom) is Lookup]
        return [(node, times) for node, times in walk(points) if node not in of_rows], row_work
