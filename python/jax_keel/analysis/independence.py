"""Finds an axis along which ops do the same independent work, as `vmap` leaves it, so that lanes can run along it."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterator, Sequence

from jax_keel.ir import ops
from jax_keel.ir.axes import Shape
from jax_keel.ir.graph import PARAMETER, Graph, Op, Value

# An array of up to this many elements is kept in registers. Past the real ones it spills, which is still cheap.
SMALL = 64
# The fewest lanes that are worth running side by side.
MIN_BATCH = 4

Axes = dict[Value, int]
# Carries the axis of one of an op's values over to the others, and lists those that have one. None if members mix.
Crossing = Callable[[Op, Value, Axes], list[Value] | None]


class Batch:
    """For each dimension of a batch, the axis of every value that has it. An ordinary kernel has no dimension.

    Lanes run along the first dimension, whose axes are also `axes`. The others are loops round the whole.
    """

    def __init__(self, dimensions: Sequence[Axes] = (), limit: int = SMALL) -> None:
        self.dimensions = dimensions
        self.axes = dimensions[0] if dimensions else {}
        self.limit = limit

    def shape(self, value: Value) -> Shape:
        """What one lane holds."""
        if not self.dimensions:
            return value.shape
        shrunk = [axes.get(value) for axes in self.dimensions]
        return tuple([1 if axis in shrunk else extent for axis, extent in enumerate(value.shape)])

    def size(self, value: Value) -> int:
        return math.prod(self.shape(value)) if self.dimensions else value.size

    def is_large(self, value: Value) -> bool:
        """Whether it stays in memory."""
        return value.size > self.limit and self.size(value) > self.limit


def follow(op: Op, axes: Axes) -> Axes | None:
    """The axes of `op`'s values, in its regions too, given those that are known. None if members would mix."""
    found = {x: axes[x] for x in (*op.operands, *op.results) if x in axes}
    if isinstance(op, ops.Control):
        return found if flood(op, found, cross_op, _lane_exits(op)) else None
    return found if not found or cross_op(op, next(iter(found)), found) else None


def cross_op(op: Op, value: Value, found: Axes) -> list[Value] | None:
    """The `Crossing` that the op's axis map gives."""
    values = [*op.operands, *op.results]
    if isinstance(op, ops.Map):
        own = found[value]
        return values if all([found.setdefault(x, own) == own for x in values]) else None
    if not op.results or (factor := op.axis_map().follow(values.index(value), found[value])) is None:
        return None
    factor += factor[-1:] * (len(op.results) - 1)
    for x, axis in zip(values, factor, strict=True):
        if (found.get(x) if axis is None else found.setdefault(x, axis)) != axis:
            return None
    shared = {x for x, axis in zip(values, factor, strict=True) if axis is None}
    return None if shared & found.keys() else [x for x in values if x not in shared]


def _passed(op: Op) -> Iterator[Sequence[Value]]:
    """The sets of values that are one array on its way into, round and out of control flow, or through a barrier."""
    regions = op.regions
    if isinstance(op, ops.Barrier):
        yield from zip(op.operands, op.results, strict=True)
    elif isinstance(op, ops.Case):
        yield from zip(op.operands[1:], *[region.parameters for region in regions], strict=True)
        yield from zip(op.results, *[region.results for region in regions], strict=True)
    else:
        yield from zip(op.operands, regions[0].parameters, regions[1].parameters, strict=True)
        yield from zip(op.operands, regions[1].results, op.results, strict=False)


def _lane_exits(control: Op) -> set[Op]:
    """Each block of lanes may ask for itself whether any of them goes on."""
    loops = (op for body in Graph([], [control]).bodies() for op in body.ops if isinstance(op, ops.While))
    tests = (op.condition.results[0].producer for op in loops if op.is_lane_wise)
    return {op for op in tests if isinstance(op, ops.Reduce)}


def flood(control: Op, found: Axes, cross: Crossing, exempt: Container[Op] = ()) -> bool:
    """Spreads the axes in `found` to all values of some control flow that they reach. False if members would mix."""
    same: dict[Value, list[Value]] = {}
    touching: dict[Value, list[Op]] = {}
    for body in Graph([], [control]).bodies():
        for op in body.ops:
            if isinstance(op, ops.Parallel):
                return False
            passes_on = isinstance(op, (ops.Control, ops.Barrier))
            for values in _passed(op) if passes_on else ():
                for value in values if values[0].shape else ():
                    same.setdefault(value, []).extend(values)
            for value in () if passes_on or op in exempt else op.operands + op.results:
                if value.shape:
                    touching.setdefault(value, []).append(op)
    pending, seen = list(found), set(found)
    crossings: dict[Op, list[Value]] = {}
    for value in pending:
        reached = list(same.get(value, ()))
        if reached and any(found.setdefault(x, found[value]) != found[value] for x in reached):
            return False
        for op in touching.get(value, ()):
            if value not in crossings.get(op, ()):
                if (crossed := cross(op, value, found)) is None:
                    return False
                crossings[op] = crossed
                reached += crossed
        pending += [x for x in dict.fromkeys(reached) if x not in seen]
        seen.update(reached)
    return True


def grow(seed: Op, batch: Batch, users: dict[Value, list[Op]], admits: Callable[[Op, Batch], bool]) -> list[Op]:
    """The seed and the ops round it that share its batch, as far as `admits` lets them in. Without the seed, none."""
    members = {PARAMETER: None}
    # For each dimension, the values that a member has taken to lack it.
    shared: list[set[Value]] = [set() for _ in batch.dimensions]
    pending = [seed]
    for op in pending:
        if op in members:
            continue
        added: list[tuple[Axes, Value]] = []
        for axes, lacking in zip(batch.dimensions, shared, strict=True):
            found = follow(op, axes)
            if found is None or not lacking.isdisjoint(found):
                break
            added += [(axes, x) for x in found if x not in axes]
            axes.update(found)
        else:
            if _are_distinct(batch, [x for _, x in added]) and admits(op, batch):
                members[op], values = None, (*op.operands, *op.results)
                for axes, lacking in zip(batch.dimensions, shared, strict=True):
                    lacking.update([x for x in values if x not in axes])
                reached = values if op is seed else [x for _, x in added if x in users]
                pending += [other for x in reached if x in batch.axes for other in (x.producer, *users[x])]
                continue
        for axes, x in added:
            del axes[x]
    return list(members)[1:]


def _are_distinct(batch: Batch, values: list[Value]) -> bool:
    places = [(x, axes[x]) for axes in batch.dimensions for x in set(values) if x in axes]
    return len(set(places)) == len(places)


def top_values(region: Graph) -> list[Value]:
    """The values that a fusion's `batch_axes` speaks of, in its order."""
    return [*region.parameters, *(result for op in region.ops for result in op.results)]
