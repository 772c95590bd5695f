"""The one general lowering of each fusable op: from an element of its result to an expression."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from jax_keel.analysis.numerics import accumulator, arithmetic_type, is_exactly
from jax_keel.codegen import index as indexing
from jax_keel.codegen.expression import Apply, Constant, Fold, Guard, Load, Lookup, Node, Pick, Position
from jax_keel.codegen.index import ZERO, Axis, Index
from jax_keel.ir import dtypes, ops, regions
from jax_keel.ir.dtypes import DType
from jax_keel.ir.graph import PARAMETER, Graph, Op, Value

Place = tuple[Index, ...]


class Lowering:
    """Turns the values of a fusion's region into expressions. Parameter i is the kernel's buffer i."""

    def __init__(self, region: Graph) -> None:
        self.buffers = {parameter: position for position, parameter in enumerate(region.parameters)}
        # Values that are only ever asked for at the schedule's own place, as `fuse` has proved.
        self.given: dict[Value, Node] = {}
        self._known: dict[tuple[Op | Value, Place], Node] = {}
        self._lookups: dict[tuple[Node, int], Index] = {}

    def element(self, value: Value, place: Place) -> Node:
        if value in self.given:
            return self.given[value]
        op = value.producer
        key = (value if op is PARAMETER else op), place
        node = self._known.get(key)
        if node is None:
            if op is PARAMETER:
                node = Load(value.dtype, self.buffers[value], value.size, indexing.flatten(place, value.shape))
            elif isinstance(op, ops.Map):
                node = Apply(op, [self.element(operand, place) for operand in op.operands])
            else:
                node = _LOWERINGS[op.name](self, op, place)
            self._known[key] = node
        return Pick(node, value.index) if value.index and op is not PARAMETER else node

    def lookup(self, value: Value, place: Place, high: int) -> Index:
        """An element of an integer array as an index, clamped to [0, high]."""
        if high == 0:
            return ZERO
        node = self.element(value, place)
        if type(node) is Constant:
            return ZERO + min(max(int(node.value), 0), high)
        if (node, high) not in self._lookups:
            self._lookups[node, high] = indexing.of(Lookup(node, 0, high))
        return self._lookups[node, high]

    def window(self, operand: Value, starts: Sequence[Value], sizes: Sequence[int], place: Place) -> Place:
        """Where `place` of a dynamic slice lies in the whole."""
        limits = (extent - size for extent, size in zip(operand.shape, sizes, strict=True))
        return tuple(self.lookup(start, (), high) + at for start, high, at in zip(starts, limits, place, strict=True))

    def fold(self, op: Op, place: Place, axes: list[Axis]) -> Fold:
        """A reduce or a dot over `axes`, without what `finish` adds. `place` is in its `iteration_space`."""
        count, source, held = len(op.results), op.result.dtype, accumulator(op)
        if isinstance(op, ops.Product):
            source = arithmetic_type(source)
            pairs = zip(op.operands, dot_operand_places(op, place), strict=True)
            factors = [convert(self.element(value, at), value.dtype, source) for value, at in pairs]
            times, combiner = ("and", "or") if source is dtypes.BOOL else ("multiply", "add")
            term, start = _map(times, source, *factors), 0
        elif count == 1 and op.combiner:
            term, combiner = self.element(op.operands[0], place), op.combiner
            start = self._start(op, held.dtype)
            if source is dtypes.BOOL:
                # Masks are slow to carry and to shuffle. Integers as wide as what they were made from are not.
                held, start = held._replace(dtype=dtypes.U8 if type(term) is Load else dtypes.U32), int(start)
                combiner = regions.LOGICAL.get(combiner, combiner)
        else:
            inputs = [self.element(operand, place) for operand in op.operands[:count]]
            initials = [self.element(operand, ()) for operand in op.operands[count:]]
            types = [result.dtype for result in op.results]
            return Fold(types, axes, inputs, initials, op.combiner, op.regions[0], held)
        starts: list[Node] = [Constant(held.dtype, start)] * len(held.dtypes)
        if held.is_ordered:
            starts = [convert(self.element(op.operands[1], ()), source, held.dtype)]
        if held.run_type:
            starts.append(Constant(held.run_type, ops.neutral("add", held.run_type)))
        types = held.dtypes + [held.run_type] if held.run_type else held.dtypes
        return Fold(types, axes, [convert(term, source, types[-1])], starts, combiner, None, held)

    def _start(self, reduce: Op, dtype: DType) -> Any:
        """What every lane begins with: the identity, or an initial +0, which does no more if it is added again."""
        return 0 if reduce.combiner == "add" and self._starts_from(reduce, 0) else ops.neutral(reduce.combiner, dtype)

    def _starts_from(self, reduce: Op, number: Any) -> bool:
        initial = self.element(reduce.operands[1], ())
        return type(initial) is Constant and is_exactly(initial.value, number)

    def finish(self, op: Op, fold: Fold, folded: Node) -> Node:
        """Applies the initial value, unless the fold has started from it, and rounds to the result's type."""
        if fold.region is not None:
            return folded
        dtype, start = fold.dtypes[0], fold.starts[0]
        if isinstance(op, ops.Reduce) and not fold.held.is_ordered:
            if not (type(start) is Constant and self._starts_from(op, start.value)):
                initial = convert(self.element(op.operands[1], ()), op.result.dtype, dtype)
                folded = _map(fold.combiner or op.combiner, dtype, initial, folded)
        return convert(folded, dtype, op.result.dtype)


def convert(node: Node, source: DType, to: DType) -> Node:
    return node if source is to else Apply(Op("convert", [Value(source, ())], [(to, ())]), [node])


def _map(name: str, dtype: DType, *arguments: Node) -> Node:
    return Apply(Op(name, [Value(dtype, ())] * len(arguments), [(dtype, ())]), list(arguments))


def dot_operand_places(op: Op, place: Place) -> tuple[Place, Place]:
    """From a place in the result's axes followed by the contracted ones."""
    rank = len(place) - len(op.lhs.contracting)
    natural = list(place[:rank])
    for at, axis in zip(place, op.attributes.get("permutation", ()), strict=False):
        natural[axis] = at
    free = iter(natural[len(op.lhs.batch) :])
    sides = []
    for operand, batching, contracting in (
        (op.operands[0], op.lhs.batch, op.lhs.contracting),
        (op.operands[1], op.rhs.batch, op.rhs.contracting),
    ):
        bound = dict(zip(batching, natural, strict=False)) | dict(zip(contracting, place[rank:], strict=True))
        sides.append(tuple([bound[axis] if axis in bound else next(free) for axis in range(operand.rank)]))
    return sides[0], sides[1]


def _reduction(lowering: Lowering, op: Op, place: Place) -> Node:
    shape, reduced = op.iteration_space()
    axes = {dimension: Axis(shape[dimension]) for dimension in sorted(reduced)}
    kept = iter(place)
    whole = tuple([indexing.of(axes[axis]) if axis in axes else next(kept) for axis in range(len(shape))])
    fold = lowering.fold(op, whole, list(axes.values()))
    return lowering.finish(op, fold, fold)


def _constant(lowering: Lowering, op: Op, place: Place) -> Node:
    return Constant(op.result.dtype, op.value.reshape(())[()])


def _iota(lowering: Lowering, op: Op, place: Place) -> Node:
    return Position(op.result.dtype, place[op.iota_dimension])


def _reshape(lowering: Lowering, op: Op, place: Place) -> Node:
    return lowering.element(op.operands[0], indexing.reshape(place, op.result.shape, op.operands[0].shape))


def _transpose(lowering: Lowering, op: Op, place: Place) -> Node:
    inner = list(place)
    for at, axis in zip(place, op.permutation, strict=True):
        inner[axis] = at
    return lowering.element(op.operands[0], tuple(inner))


def _broadcast(lowering: Lowering, op: Op, place: Place) -> Node:
    pairs = zip(op.operands[0].shape, op.broadcast_dimensions, strict=True)
    return lowering.element(op.operands[0], tuple([ZERO if extent == 1 else place[axis] for extent, axis in pairs]))


def _slice(lowering: Lowering, op: Op, place: Place) -> Node:
    steps = zip(place, op.start_indices, op.strides, strict=True)
    return lowering.element(op.operands[0], tuple([at * stride + start for at, start, stride in steps]))


def _reverse(lowering: Lowering, op: Op, place: Place) -> Node:
    inner = list(place)
    for axis in op.dimensions:
        inner[axis] = op.result.shape[axis] - 1 - place[axis]
    return lowering.element(op.operands[0], tuple(inner))


def _windows(lowering: Lowering, op: Op, place: Place) -> Node:
    rank = op.operands[0].rank
    inner = list(place[:rank])
    for axis, within, stride, dilation in zip(
        op.dimensions, place[rank:], op.window_strides, op.window_dilations, strict=True
    ):
        inner[axis] = indexing.combine(((place[axis], stride), (within, dilation)))
    return lowering.element(op.operands[0], tuple(inner))


def _guard(dtype: DType, conditions: list[Index], then: Callable[[], Node], otherwise: Callable[[], Node]) -> Node:
    if any(condition.high < 0 for condition in conditions):
        return otherwise()
    undecided = [condition for condition in conditions if condition.low < 0]
    return Guard(dtype, undecided, then(), otherwise()) if undecided else then()


def _pad(lowering: Lowering, op: Op, place: Place) -> Node:
    operand, padding = op.operands
    if not operand.size:
        return lowering.element(padding, ())
    inner, conditions = [], []
    for at, extent, whole, low, interior in zip(
        place, operand.shape, op.result.shape, op.edge_padding_low, op.interior_padding, strict=True
    ):
        shifted, last = at - low, (extent - 1) * (interior + 1)
        if low > 0:
            conditions.append(shifted)
        if low + last < whole - 1:
            conditions.append(last - shifted)
        if interior:
            conditions.append(0 - shifted % (interior + 1))
        inner.append(ZERO if extent == 1 else shifted // (interior + 1))
    return _guard(
        operand.dtype,
        conditions,
        lambda: lowering.element(operand, tuple(inner)),
        lambda: lowering.element(padding, ()),
    )


def _concatenate(lowering: Lowering, op: Op, place: Place) -> Node:
    axis = op.dimension

    def among(pieces: list[Value], at: Index) -> Node:
        if len(pieces) == 1:
            within = ZERO if pieces[0].shape[axis] == 1 else at
            return lowering.element(pieces[0], (*place[:axis], within, *place[axis + 1 :]))
        left, right = pieces[: len(pieces) // 2], pieces[len(pieces) // 2 :]
        beyond = at - sum(piece.shape[axis] for piece in left)
        return _guard(op.result.dtype, [beyond], lambda: among(right, beyond), lambda: among(left, at))

    return among([operand for operand in op.operands if operand.size], place[axis])


def _dynamic_slice(lowering: Lowering, op: Op, place: Place) -> Node:
    operand, *starts = op.operands
    return lowering.element(operand, lowering.window(operand, starts, op.result.shape, place))


def _gather(lowering: Lowering, op: Op, place: Place) -> Node:
    operand, indices = op.operands
    batch = [at for axis, at in enumerate(place) if axis not in op.offset_dims]
    offsets = (place[axis] for axis in op.offset_dims)
    dropped = (*op.collapsed_slice_dims, *op.operand_batching_dims)
    inner = [ZERO if axis in dropped else next(offsets) for axis in range(operand.rank)]
    vector_axis = op.index_vector_dim
    for axis, indices_axis in zip(op.operand_batching_dims, op.start_indices_batching_dims, strict=True):
        inner[axis] = batch[indices_axis - (indices_axis > vector_axis)]
    for component, axis in enumerate(op.start_index_map):
        at = batch if vector_axis == indices.rank else [*batch[:vector_axis], ZERO + component, *batch[vector_axis:]]
        inner[axis] += lowering.lookup(indices, tuple(at), operand.shape[axis] - max(op.slice_sizes[axis], 1))
    return lowering.element(operand, tuple(inner))


_LOWERINGS: dict[str, Callable[[Lowering, Op, Place], Node]] = {
    "constant": _constant,
    "iota": _iota,
    "reshape": _reshape,
    "transpose": _transpose,
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "reverse": _reverse,
    "windows": _windows,
    "pad": _pad,
    "concatenate": _concatenate,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "reduce": _reduction,
    "dot_general": _reduction,
}
