"""Finds an axis along which ops do the same independent work, as `vmap` leaves it, so that lanes can run along it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from jax_keel.codegen.registers import linear_algebra
from jax_keel.graph.ir import PARAMETER, Graph, Op, Shape, Value
from jax_keel.graph.vocabulary import CONTROL, MAPS

# For each operand and then each result, its axis that runs along the batch, or None if all of it is shared.
Factor = Sequence[int | None]

# An array of up to this many elements is kept in registers. Past the real ones it spills, which is still cheap.
SMALL = 64


class Batch:
    """`axes` has the batch axis of each value that has one. With none, this is the batch of an ordinary kernel."""

    def __init__(self, limit: int = SMALL) -> None:
        self.axes: dict[Value, int] = {}
        self.limit = limit

    def is_large(self, value: Value) -> bool:
        """Whether it stays in memory."""
        return value.size > self.limit and self.size(value) > self.limit

    def shape(self, value: Value) -> Shape:
        """What one lane holds."""
        axis = self.axes.get(value)
        return value.shape if axis is None else (*value.shape[:axis], 1, *value.shape[axis + 1 :])

    def size(self, value: Value) -> int:
        return math.prod(self.shape(value)) if value in self.axes else value.size

    def extend(self, op: Op, value: Value, axis: int) -> dict[Value, int] | None:
        """The axes of `op`'s values, in its regions too, if one of them has this axis. None if its lanes would mix."""
        found = {value: axis}
        if op.name in CONTROL:
            if not _flood(op, found):
                return None
        elif not _cross(op, value, found):
            return None
        agrees = all(found.get(x) == self.axes[x] for x in (*op.operands, *op.results) if x in self.axes)
        return found if agrees else None


def _cross(op: Op, value: Value, found: dict[Value, int]) -> list[Value] | None:
    """Carries the axis of one of an op's values over to the others, and lists those that have one."""
    values = [*op.operands, *op.results]
    slot = values.index(value)
    factor = next((factor for factor in _factors(op) if factor[slot] == found[value]), None)
    if factor is None:
        return None
    for x, axis in zip(values, factor, strict=True):
        if (found.get(x) if axis is None else found.setdefault(x, axis)) != axis:
            return None
    shared = {x for x, axis in zip(values, factor, strict=True) if axis is None}
    return None if shared & found.keys() else [x for x in values if x not in shared]


def _passed(op: Op) -> Iterator[Sequence[Value]]:
    """The sets of values that are one array on its way into, round and out of control flow."""
    regions = op.regions
    if op.name == "case":
        yield from zip(op.operands[1:], *[region.parameters for region in regions], strict=True)
        yield from zip(op.results, *[region.results for region in regions], strict=True)
    else:
        yield from zip(op.operands, regions[0].parameters, regions[1].parameters, strict=True)
        yield from zip(op.operands, regions[1].results, op.results, strict=False)


def _flood(control: Op, found: dict[Value, int]) -> bool:
    same: dict[Value, list[Value]] = {}
    touching: dict[Value, list[Op]] = {}
    # Each block of lanes may ask for itself whether any of them goes on.
    exits = set()
    for body in Graph([], [control]).bodies():
        for op in body.ops:
            if op.attributes.get("is_lane_wise") and op.regions[0].results[0].producer.name == "reduce":
                exits.add(op.regions[0].results[0].producer)
            for values in _passed(op) if op.name in CONTROL else ():
                for value in values:
                    same.setdefault(value, []).extend(values)
            for value in () if op.name in CONTROL or op in exits else (*op.operands, *op.results):
                touching.setdefault(value, []).append(op)
    pending, seen = list(found), set(found)
    for value in pending:
        reached = list(same.get(value, ()))
        if any(found.setdefault(x, found[value]) != found[value] for x in reached):
            return False
        for op in touching.get(value, ()):
            crossed = _cross(op, value, found)
            if crossed is None:
                return False
            reached += crossed
        pending += [x for x in dict.fromkeys(reached) if x not in seen]
        seen.update(reached)
    return True


def grow(
    seed: Op, value: Value, axis: int, users: dict[Value, list[Op]], admits: Callable[[Op, Batch], bool]
) -> tuple[Batch, list[Op]]:
    """The seed and the ops round it that share its batch, as far as `admits` lets them in. Without the seed, none."""
    batch, members = Batch(), {PARAMETER: None}
    shared: set[Value] = set()
    pending = [(seed, value, axis)]
    for op, value, axis in pending:
        found = None if op in members else batch.extend(op, value, axis)
        if found is None or not shared.isdisjoint(found):
            continue
        added = [x for x in found if x not in batch.axes]
        batch.axes.update(found)
        if not admits(op, batch):
            for x in added:
                del batch.axes[x]
            continue
        members[op] = None
        shared.update([x for x in (*op.operands, *op.results) if x not in found])
        pending += [(other, x, found[x]) for x in added if x in users for other in (x.producer, *users[x])]
    return batch, list(members)[1:]


def _others(rank: int, excluded: Iterable[int]) -> list[int]:
    return sorted(set(range(rank)).difference(excluded))


def _factors(op: Op) -> Iterator[Factor]:
    if not op.results:
        return
    name, count, shape = op.name, len(op.operands), op.result.shape
    axes = range(len(shape))
    whole = op.operands[0].shape if count else ()
    if name in MAPS:
        yield from ([axis] * (count + len(op.results)) for axis in axes)
    elif name in ("concatenate", "cumulative", "reverse", "iota"):
        mixed = op.dimensions if name == "reverse" else [op.iota_dimension if name == "iota" else op.dimension]
        yield from ([axis] * (count + 1) for axis in _others(len(shape), mixed))
    elif name == "transpose":
        yield from zip(op.permutation, axes, strict=True)
    elif name == "broadcast_in_dim":
        sources = {axis: k for k, axis in enumerate(op.broadcast_dimensions) if whole[k] == shape[axis]}
        yield from ((sources.get(axis), axis) for axis in axes)
    elif name == "reshape":
        places = {(math.prod(whole[:k]), extent): k for k, extent in enumerate(whole)}
        yield from ((places[key], axis) for axis in axes if (key := (math.prod(shape[:axis]), shape[axis])) in places)
    elif name in ("slice", "dynamic_slice"):
        yield from ([axis, *[None] * (count - 1), axis] for axis in axes if whole[axis] == shape[axis])
    elif name == "dynamic_update_slice":
        update = op.operands[1].shape
        yield from ([axis, axis, *[None] * (count - 2), axis] for axis in axes if update[axis] == shape[axis])
    elif name == "pad":
        paddings = zip(op.edge_padding_low, op.edge_padding_high, op.interior_padding, strict=True)
        yield from ((axis, None, axis) for axis, padding in enumerate(paddings) if not any(padding))
    elif name == "reduce":
        for axis, source in enumerate(_others(len(whole), op.dimensions)):
            yield [source] * (count // 2) + [None] * (count // 2) + [axis] * (count // 2)
    elif name == "dot_general":
        yield from _dot_factors(op)
    elif name == "gather":
        yield from _gather_factors(op)
    elif name == "scatter" and count == 3:
        yield from _scatter_factors(op)
    elif name == "custom_call" and linear_algebra.is_inlined(op):
        yield from ([axis] * (count + len(op.results)) for axis in range(len(whole) - 2))


def _dot_factors(op: Op) -> Iterator[Factor]:
    lhs, rhs = op.operands
    pairs: list[Factor] = list(zip(op.lhs_batching_dimensions, op.rhs_batching_dimensions, strict=True))
    pairs += [(k, None) for k in _others(lhs.rank, (*op.lhs_batching_dimensions, *op.lhs_contracting_dimensions))]
    pairs += [(None, k) for k in _others(rhs.rank, (*op.rhs_batching_dimensions, *op.rhs_contracting_dimensions))]
    for axis, natural in enumerate(op.attributes.get("permutation") or range(len(pairs))):
        yield (*pairs[natural], axis)


def _gather_factors(op: Op) -> Iterator[Factor]:
    operand, indices = op.operands
    kept = _others(operand.rank, (*op.collapsed_slice_dims, *op.operand_batching_dims))
    for source, axis in zip(kept, op.offset_dims, strict=True):
        if op.slice_sizes[source] == operand.shape[source]:
            yield source, None, axis
    batching = dict(zip(op.start_indices_batching_dims, op.operand_batching_dims, strict=True))
    index_axes = _others(indices.rank, [op.index_vector_dim])
    for source, axis in zip(index_axes, _others(op.result.rank, op.offset_dims), strict=True):
        yield batching.get(source), source, axis


def _scatter_factors(op: Op) -> Iterator[Factor]:
    operand, indices, updates = op.operands
    kept = _others(operand.rank, (*op.inserted_window_dims, *op.input_batching_dims))
    for axis, source in zip(kept, op.update_window_dims, strict=True):
        if updates.shape[source] == operand.shape[axis]:
            yield axis, None, source, axis
    batching = dict(zip(op.scatter_indices_batching_dims, op.input_batching_dims, strict=True))
    index_axes = _others(indices.rank, [op.index_vector_dim])
    for source, axis in zip(index_axes, _others(updates.rank, op.update_window_dims), strict=True):
        if source in batching:
            yield batching[source], source, axis, batching[source]
