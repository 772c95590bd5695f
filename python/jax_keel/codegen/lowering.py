"""The one general lowering of each fusable op: from an element of its result to an expression."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from jax_keel.analysis.numerics import arithmetic_type, is_exactly
from jax_keel.codegen import index as indexing
from jax_keel.codegen.expression import Apply, Constant, Fold, Guard, Load, Lookup, Node, Pick, Position
from jax_keel.codegen.index import ZERO, Axis, Index
from jax_keel.errors import KeelError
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
                node = self._lower(op, place)
            self._known[key] = node
        return Pick(node, value.index) if value.index and op is not PARAMETER else node

    def _lower(self, op: Op, place: Place) -> Node:
        match op:
            case ops.Reshape():
                return self.element(op.operand, indexing.reshape(place, op.result.shape, op.operand.shape))
            case ops.StridedView():
                return self.element(op.operand, op.axis_map().locate(0, place, ZERO))
            case ops.Unpack():
                x, buffer = op.result, self.buffers[op.operand]
                return Load(x.dtype, buffer, x.size, indexing.flatten(place, x.shape), x.dtype.per_byte)
            case ops.Constant():
                return Constant(op.result.dtype, op.value.reshape(())[()])
            case ops.Iota():
                return Position(op.result.dtype, place[op.iota_dimension])
            case ops.DynamicSlice():
                return self.element(op.operand, self.window(op.operand, op.operands[1:], op.result.shape, place))
            case ops.Fold():
                return _reduction(self, op, place)
            case ops.Pad():
                return _pad(self, op, place)
            case ops.Concatenate():
                return _concatenate(self, op, place)
            case ops.Gather():
                return _gather(self, op, place)
        raise KeelError(f"{op!r} cannot be inlined in a kernel. This is a bug in Keel.")

    @staticmethod
    def index_vector(indices: Value, batch: Place, axis: int) -> list[Place]:
        """Where each component of one index vector is."""
        if axis == indices.rank:
            return [batch]
        return [(*batch[:axis], ZERO + component, *batch[axis:]) for component in range(indices.shape[axis])]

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

    def fold(self, op: ops.Fold, place: Place, axes: list[Axis]) -> Fold:
        """A reduce or a dot over `axes`, without what `finish` adds. `place` is in its `iteration_space`."""
        count, source, held = len(op.results), op.result.dtype, op.held
        if isinstance(op, ops.Product):
            source = arithmetic_type(source)
            pairs = zip(op.operands, operand_places(op, place), strict=True)
            factors = [convert(self.element(value, at), value.dtype, source) for value, at in pairs]
            combiner: ops.Combiner
            times, combiner = (ops.And, "or") if source is dtypes.BOOL else (ops.Multiply, "add")
            term, start = apply(times, source, *factors), 0
        elif count == 1 and op.combiner:
            term, combiner = self.element(op.operands[0], place), op.combiner
            start = self._start(op, combiner, held.dtype)
            if source is dtypes.BOOL:
                # Masks are slow to carry and to shuffle. Integers as wide as what they were made from are not.
                held, start = held._replace(dtype=dtypes.U8 if type(term) is Load else dtypes.U32), int(start)
                combiner = regions.LOGICAL.get(combiner, combiner)
        else:
            inputs = [self.element(operand, place) for operand in op.operands[:count]]
            initials = [self.element(operand, ()) for operand in op.operands[count:]]
            types = [result.dtype for result in op.results]
            return Fold(types, axes, inputs, initials, op.combiner, op.regions[0], held, _step_region(op, initials))
        starts: list[Node] = [Constant(held.dtype, start)] * len(held.dtypes)
        if held.is_ordered:
            starts = [convert(self.element(op.operands[1], ()), source, held.dtype)]
        if held.run_type:
            starts.append(Constant(held.run_type, ops.neutral("add", held.run_type)))
        types = held.dtypes + [held.run_type] if held.run_type else held.dtypes
        return Fold(types, axes, [convert(term, source, types[-1])], starts, combiner, None, held)

    def _start(self, reduce: ops.Fold, combiner: ops.Combiner, dtype: DType) -> Any:
        """What every lane begins with: the identity, or an initial +0, which does no more if it is added again."""
        return 0 if combiner == "add" and self._starts_from(reduce, 0) else ops.neutral(combiner, dtype)

    def _starts_from(self, reduce: ops.Fold, number: Any) -> bool:
        initial = self.element(reduce.operands[1], ())
        return type(initial) is Constant and is_exactly(initial.value, number)

    def finish(self, op: ops.Fold, fold: Fold, folded: Node) -> Node:
        """Applies the initial value, unless the fold has started from it, and rounds to the result's type."""
        if fold.region is not None:
            return folded
        dtype, start = fold.dtypes[0], fold.starts[0]
        if isinstance(op, ops.Reduce) and not fold.held.is_ordered:
            if not (type(start) is Constant and self._starts_from(op, start.value)):
                initial = convert(self.element(op.operands[1], ()), op.result.dtype, dtype)
                folded = apply(Op.named[str(fold.combiner)], dtype, initial, folded)
        return convert(folded, dtype, op.result.dtype)


def _step_region(op: ops.Fold, initials: list[Node]) -> Graph | None:
    """For an argmax or argmin that counts its steps from zero, without wrapping."""
    if op.combiner not in ("argmax", "argmin") or not isinstance(iota := op.operands[1].producer, ops.Iota):
        return None
    (value, index), first = op.results, initials[1]
    is_counting = op.iteration_space()[1] == (iota.iota_dimension,) and type(first) is Constant and first.value == 0
    if not is_counting or not index.dtype.is_integer or op.steps >= 1 << index.dtype.bits - 1 or value.dtype.is_complex:
        return None
    return regions.later_extreme_region(op.combiner, value.dtype, index.dtype)


def convert(node: Node, source: DType, to: DType) -> Node:
    return node if source is to else Apply(ops.Convert([Value(source, ())], [(to, ())]), [node])


def apply(kind: type[Op], dtype: DType, *arguments: Node) -> Node:
    return Apply(kind([Value(dtype, ())] * len(arguments), [(dtype, ())]), list(arguments))


def operand_places(op: Op, place: Place) -> list[Place]:
    """From a place in the op's iteration space."""
    axis_map = op.axis_map()
    return [axis_map.locate(slot, place, ZERO) for slot in range(len(op.operands))]


def _reduction(lowering: Lowering, op: ops.Fold, place: Place) -> Node:
    shape, reduced = op.iteration_space()
    axes = {dimension: Axis(shape[dimension]) for dimension in sorted(reduced)}
    kept = iter(place)
    whole = tuple([indexing.of(axes[axis]) if axis in axes else next(kept) for axis in range(len(shape))])
    fold = lowering.fold(op, whole, list(axes.values()))
    return lowering.finish(op, fold, fold)


def _guard(dtype: DType, conditions: list[Index], then: Callable[[], Node], otherwise: Callable[[], Node]) -> Node:
    if any(condition.high < 0 for condition in conditions):
        return otherwise()
    undecided = [condition for condition in conditions if condition.low < 0]
    return Guard(dtype, undecided, then(), otherwise()) if undecided else then()


def _pad(lowering: Lowering, op: ops.Pad, place: Place) -> Node:
    operand, padding = op.operands
    if not operand.size:
        return lowering.element(padding, ())
    inner, conditions = [], []
    for at, extent, whole, (low, _, interior) in zip(place, operand.shape, op.result.shape, op.paddings, strict=True):
        shifted, last = at - low, (extent - 1) * (interior + 1)
        if low > 0:
            conditions.append(shifted)
        if low + last < whole - 1:
            conditions.append(last - shifted)
        if interior:
            conditions.append(0 - shifted % (interior + 1))
        inner.append(ZERO if extent == 1 else shifted // (interior + 1))
    fill = functools.partial(lowering.element, padding, ())
    return _guard(operand.dtype, conditions, lambda: lowering.element(operand, tuple(inner)), fill)


def _concatenate(lowering: Lowering, op: ops.Concatenate, place: Place) -> Node:
    axis = op.dimension

    def among(pieces: list[Value], at: Index) -> Node:
        if len(pieces) == 1:
            within = ZERO if pieces[0].shape[axis] == 1 else at
            return lowering.element(pieces[0], (*place[:axis], within, *place[axis + 1 :]))
        left, right = pieces[: len(pieces) // 2], pieces[len(pieces) // 2 :]
        beyond = at - sum(piece.shape[axis] for piece in left)
        return _guard(op.result.dtype, [beyond], lambda: among(right, beyond), lambda: among(left, at))

    return among([operand for operand in op.operands if operand.size], place[axis])


def _gather(lowering: Lowering, op: ops.Gather, place: Place) -> Node:
    (operand, indices), sizes = op.operands, op.slice_sizes
    inner = list(op.axis_map().locate(0, place, ZERO))
    batch = tuple([at for axis, at in enumerate(place) if axis not in op.offset_dims])
    for axis, at in zip(op.start_index_map, lowering.index_vector(indices, batch, op.index_vector_dim), strict=True):
        inner[axis] += lowering.lookup(indices, at, operand.shape[axis] - sizes[axis])
    return lowering.element(operand, tuple(inner))
