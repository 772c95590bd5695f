"""Decides which ops are computed once (roots), and which are recomputed inside each root that needs them.

A forward sweep sums up what recomputing each value would take. A backward sweep then knows, at each op, every way
in which roots read it, and weighs that against a round trip through memory.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from itertools import accumulate

from jax_keel.analysis.hashing import operation
from jax_keel.analysis.storage import storage
from jax_keel.ir import ops
from jax_keel.ir.graph import PARAMETER, Graph, Op, Value
from jax_keel.machine.costs import KERNEL_CYCLES, ROUND_TRIP_BANDWIDTH, TYPICAL_LANES
from jax_keel.machine.target import ALIGNMENT
from jax_keel.passes.fusion.growth import NO_GROWTH, Growth
from jax_keel.passes.fusion.relation import SAME, Relation, through_view
from jax_keel.passes.select.residuals import KEPT_BYTES

# Lowering recurses on the depth of inlined ops, and LLVM's time is quadratic in a kernel's size.
MAX_DEPTH = 96
MAX_OPS = 240
# Each part of a concatenation is a branch or a loop nest of its own.
MAX_PARTS = 64
# A value that is read in more ways than this is computed once, however cheap it is.
MAX_READS = 24
# One kernel may compare stored elements, or take their parts, this many times over.
FEW_READS = 3
# How many ops may be written out again to spare one value its trip through memory.
MAX_REPEATED_OPS = 24
# A fold of up to TINY_FOLD steps counts as a map. Up to SHORT_FOLD it may be inlined where it is read once.
TINY_FOLD = 4
SHORT_FOLD = 32
# The most cycles a vector that are spent again so that a large array need not be kept.
REDONE_CYCLES = 24
# A running sum goes one vector at a time, so a longer chain than this would wait on itself. It works in place anyway.
CUMULATED_CYCLES = 30
# A chain of more cycles a vector, and of this many in all, may get a kernel of its own before a scatter.
SCATTERED_CYCLES, SCATTERED_WORK = 16, 10_000
# A run of this many elements, all on one side of a padding's edge, fills enough vectors to pay for a branch.
UNPADDED_RUN = 32

_OWN_FAMILIES: dict[type[Op], ops.Family] = {ops.Scatter: "scatter", ops.Cumulative: "cumulative", ops.Sort: "sort"}


def is_literal(op: Op) -> bool:
    """A constant that goes into the code."""
    return isinstance(op, ops.Constant) and op.results[0].size == 1


def family_of(op: Op) -> ops.Family | None:
    """None for an op that `fuse` leaves as it is."""
    if isinstance(op, ops.Contraction):
        return op.family
    return _OWN_FAMILIES.get(type(op), "nest") if isinstance(op, ops.FUSABLE) else None


def updated_operands(op: Op) -> list[Value]:
    return op.operands[: len(op.results)] if isinstance(op, (ops.DynamicUpdateSlice, ops.Scatter)) else []


def whole_operands(op: Op) -> list[Value]:
    """The leading operands that must be in memory."""
    return updated_operands(op) if isinstance(op, ops.FUSABLE) else op.operands


def _parts(cone: list[Op]) -> int:
    return sum([len(op.operands) for op in cone if isinstance(op, ops.Concatenate)])


def _outer_window(gather: ops.Gather) -> int:
    """How often a nest comes back to each index. A window's axes before the indices' own are outer loops."""
    shape, window = gather.result.shape, gather.offset_dims
    last = max([axis for axis, extent in enumerate(shape) if extent > 1 and axis not in window], default=0)
    return math.prod([shape[axis] for axis in window if axis < last])


@dataclass(slots=True)
class Root:
    """An op that is computed once. One without a family is no kernel, and reads its operands whole."""

    family: ops.Family | None
    # The root and what is inlined into it.
    cone: list[Op] = field(default_factory=list)
    reads: dict[Value, Relation] = field(default_factory=dict)
    # It stays a kernel of its own, so that it can run before the update that overwrites what it reads.
    is_pinned: bool = False
    # Of a view that needs no kernel, because its bytes lie in its operand from here on.
    offset: int | None = None


@dataclass(slots=True)
class _RecomputeCost:
    """What one element takes to recompute from memory."""

    ops: int = 0
    cycles: float = 0.0
    leaves: frozenset[Value] = frozenset()


@dataclass(slots=True)
class _Read:
    count: float
    relation: Relation
    depth: int
    # Tiles and overlapping windows come back to each element many times, and want plain strides.
    is_repeated: bool = False
    growth: Growth = NO_GROWTH


def _is_too_costly_for(scatter: ops.Scatter, cost: _RecomputeCost, size: int) -> bool:
    """Whether a scatter would compute a long chain on one thread, or in vectors that its short rows do not fill."""
    if cost.cycles <= SCATTERED_CYCLES or size * cost.cycles / TYPICAL_LANES < SCATTERED_WORK:
        return False
    shape = scatter.operands[-1].shape
    entries = [axis for axis, extent in enumerate(shape) if extent > 1 and axis not in scatter.update_window_dims]
    row = math.prod(shape[max(entries, default=-1) + 1 :])
    return 1 < row < TYPICAL_LANES or (math.prod(scatter.window) == 1 and not scatter.input_batching_dims)


# The root, and the views on the way from it. Reads with one key are at one index, so they share their work.
_Reads = dict[tuple[Op, Hashable], _Read]
_NOTHING = _RecomputeCost()


class Roots:
    """`kernels` has every root, last first."""

    def __init__(self, graph: Graph, generic: bool) -> None:
        self.generic = generic
        self.position = {op: position for position, op in enumerate(graph.ops)}
        self.kernels: dict[Op, Root] = {}
        self._stored = {result.producer for result in graph.results}
        self._pinned: set[Op] = set()
        self._costs: dict[Op, _RecomputeCost] = {}
        self._leaves: dict[Op, frozenset[Value]] = {}
        # How many dots come before each op.
        counts = accumulate([isinstance(op, ops.Product) for op in graph.ops])
        self._products = dict(zip(graph.ops, counts, strict=True))
        self._reads: dict[Value, _Reads] = {}
        # For each tiled dot, the ops that widen its operands.
        self._widening: dict[Op, frozenset[Op]] = {}
        self._users = graph.uses()
        for op in graph.ops:
            if not isinstance(op, ops.FUSABLE):
                self._stored.update([operand.producer for operand in op.operands])
            elif updated := updated_operands(op):
                self._protect_update(op, updated)
        for op in graph.ops:
            self._weigh(op)
        for op in reversed(graph.ops):
            if not is_literal(op):
                self._decide(op)
        for parameter in graph.parameters:
            self._record_reads(parameter)

    def _protect_update(self, update: Op, updated: list[Value]) -> None:
        """Lets reads of the old array finish before the update starts, which spares a copy of it."""
        for array in updated:
            self._stored.add(array.producer)
            for reader in self._users[array]:
                is_window = isinstance(reader, (ops.DynamicSlice, ops.Slice, ops.Gather))
                if is_window and 4 * reader.result.size <= array.size and array.nbytes > 1024:
                    self._pinned.add(reader)
        for operand in update.operands[len(updated) :]:
            if self._may_read(operand, updated):
                self._stored.add(operand.producer)

    def _may_read(self, value: Value, arrays: list[Value]) -> bool:
        """Whether recomputing the value may read one of the arrays. A search that gives up says that it may."""
        earliest = min([self.position.get(array.producer, -1) for array in arrays])
        pending, seen = [value], {value}
        while pending and len(seen) < MAX_OPS:
            value = pending.pop()
            if value in arrays:
                return True
            op = value.producer
            if self._can_inline(op) and op not in self._pinned and self.position[op] > earliest:
                pending.extend([operand for operand in op.operands if operand not in seen])
                seen.update(op.operands)
        return bool(pending)

    def _can_inline(self, op: Op) -> bool:
        if isinstance(op, ops.Fold):
            if self.generic or op.blocks or family_of(op) != "nest":
                return False
            return op.steps <= SHORT_FOLD
        return isinstance(op, ops.FUSABLE) and not isinstance(op, (*ops.STRUCTURED, ops.Pack))

    def _weigh(self, op: Op) -> None:
        if op in self._pinned or not self._can_inline(op):
            return
        count, cycles = (1, op.cycles) if isinstance(op, ops.Map) else (0, 0.0)
        if not isinstance(op, (ops.Map, ops.StridedView, ops.DynamicSlice)):
            count, cycles = 2, TYPICAL_LANES if isinstance(op, ops.Gather) else 1.0
        leaves: set[Value] = set()
        size = op.results[0].size
        for operand in set(op.operands):
            cost = self._cost_of(operand, size if isinstance(op, (ops.BroadcastInDim, ops.Product)) else 0)
            count += cost.ops
            cycles += cost.cycles if operand.size > 1 or size == 1 else 0
            leaves.update(cost.leaves)
        if isinstance(op, ops.Fold):
            steps = op.steps
            count, cycles = (count + 1) * steps, (cycles + 1) * steps
        if isinstance(op, ops.Map):
            # Summed products join the contractions' epilogues one by one, and do not all wait in memory.
            products = [x for x in leaves if x.size == size and family_of(x.producer) == "contraction"]
            if len(products) > 1 and isinstance(op, ops.Add):
                self._stored.add(op)
        self._leaves[op] = frozenset(leaves if len(leaves) < 16 else op.operands)
        if op not in self._stored:
            self._costs[op] = _RecomputeCost(count, cycles, self._leaves[op])

    def _cost_of(self, value: Value, spread: int) -> _RecomputeCost:
        """A costly value that is shared or broadcast will most likely be stored, and so counts as a load."""
        cost = self._costs.get(value.producer)
        if cost is None:
            return _NOTHING if is_literal(value.producer) else _RecomputeCost(0, 0.0, frozenset((value,)))
        ways = 2 if len(self._users[value]) > 1 and len(set(self._users[value])) > 1 else 1
        count = max(ways * value.size, spread)
        if cost.ops and count > value.size:
            if not self._is_worth_repeating(cost, value.size, value.nbytes, ways, count):
                return _RecomputeCost(0, 0.0, frozenset((value,)))
        return cost

    def _decide(self, op: Op) -> None:
        reads = self._reads.get(op.results[0], {}) if op.results else {}
        if len(op.results) > 1:
            reads = {key: read for result in op.results for key, read in self._reads.get(result, {}).items()}
        if op in self._costs and op not in self._stored and self._should_inline(op, reads):
            for root in {root for root, _ in reads}:
                self.kernels[root].cone.append(op)
            self._pass_on(op, reads)
            return
        for result in op.results:
            self._record_reads(result)
        if (offset := self._view_offset(op)) is not None:
            self._stored.add(op.operands[0].producer)
        family = family_of(op) if offset is None else None
        self.kernels[op] = Root(family, [op], is_pinned=op in self._pinned, offset=offset)
        if family is None:
            self.kernels[op].reads = dict.fromkeys(op.operands)
        else:
            self._start(op, family)

    def _view_offset(self, op: Op) -> int | None:
        """Where the bytes of a view that must be in memory lie in its operand, if they are there already."""
        if not isinstance(op, ops.StridedView) or op in self._pinned or is_literal(op.operands[0].producer):
            return None
        operand = op.operands[0]
        if not isinstance(op, ops.Slice):
            return 0 if op.result.size == operand.size and through_view(op, SAME) == SAME else None
        if operand.producer in self._costs or self.generic or any(stride != 1 for stride in op.strides):
            return None
        axis = next((axis for axis, extent in enumerate(op.result.shape) if extent != 1), operand.rank)
        if op.result.shape[axis + 1 :] != operand.shape[axis + 1 :]:
            return None
        offset = 0
        for start, extent in zip(op.start_indices, operand.shape, strict=True):
            offset = offset * extent + start
        offset *= operand.dtype.size
        return offset if offset % ALIGNMENT == 0 else None

    def _transposes_a_fold(self, view: Op) -> bool:
        """Whether it transposes a short fold that nothing else reads, which is then best stored transposed."""
        if not isinstance(view, ops.Transpose):
            return False
        value = view.operands[0]
        while len(self._users[value]) == 1 and isinstance(value.producer, ops.Reshape):
            value = value.producer.operands[0]
        return len(self._users[value]) == 1 and isinstance(value.producer, ops.Fold) and value.producer in self._costs

    def _pads_pools_cheaply(self, pad: Op, reads: _Reads) -> bool:
        """Whether it is the padding of pooling windows alone, and its branches cost them less than a copy would.

        The windows must be small enough to be written out. Then either whole vectors take the same side, or one axis
        is padded, to at least twice its extent.
        """
        if not isinstance(pad, ops.Pad) or any(interior for _, _, interior in pad.paddings) or self.generic:
            return False
        views = self._users[pad.result]
        if not all(isinstance(view, ops.Windows) for view in views) or any(family_of(x) != "nest" for x, _ in reads):
            return False
        if not all(isinstance(x, ops.Reduce) and x.in_order for view in views for x in self._users[view.result]):
            return False
        x = pad.operands[0]
        axes = [axis for axis, (low, high, _) in enumerate(pad.paddings) if low or high]
        run = math.prod(x.shape[max(axes, default=0) + 1 :])
        return run >= UNPADDED_RUN or (len(axes) == 1 and pad.result.size >= 2 * x.size)

    def _should_inline(self, op: Op, reads: _Reads) -> bool:
        if self._widening and reads:
            reads = {
                key: x for key, x in reads.items() if not (op in self._widening.get(key[0], ()) and x.growth.admits(op))
            }
            if not reads:
                return True
        cost = self._costs[op]
        size = op.results[0].size
        is_view = isinstance(op, (ops.StridedView, ops.Iota, ops.DynamicSlice)) and not self._transposes_a_fold(op)
        is_view = is_view or self._pads_pools_cheaply(op, reads)
        count = 0.0
        for (root, _), read in reads.items():
            if read.depth > MAX_DEPTH + 8 * is_view or (len(self.kernels[root].cone) > MAX_OPS and not is_view):
                return False
            if not isinstance(op, ops.Map) and not read.growth.admits(op):
                return False
            if isinstance(op, ops.Concatenate) and _parts([op, *self.kernels[root].cone]) > MAX_PARTS:
                return False
            if read.is_repeated and not is_view and not isinstance(op, ops.Convert) and size > 1:
                return False
            if isinstance(root, ops.Cumulative) and cost.cycles > CUMULATED_CYCLES and not is_view:
                return False
            if isinstance(root, ops.Scatter) and not is_view and _is_too_costly_for(root, cost, size):
                return False
            count += read.count
        if is_view:
            return len(reads) <= MAX_READS or not cost.ops or isinstance(op, ops.BroadcastInDim)
        if isinstance(op, ops.Fold) and op.steps > TINY_FOLD:
            # As a root it still joins the maps that follow, and can be one stage of a softmax.
            ((root, _), *others) = reads
            is_pool = isinstance(op, ops.Product) or isinstance(op.operands[0].producer, ops.Windows)
            return not others and count <= size and (is_pool or isinstance(root, ops.Fold))
        if len(reads) == 1 and (count <= size or size == 1):
            return True
        if isinstance(op, (ops.Compare, ops.Real, ops.Imag)) and cost.ops == 1 and len({x for x, _ in reads}) == 1:
            # It is smaller than its operand, but storing it would read that too, and the one kernel may do so anyway.
            if count <= FEW_READS * size:
                return True
        nbytes = sum([result.nbytes for result in op.results])
        if nbytes >= KEPT_BYTES and count <= len(reads) * size and self._should_rematerialise(op, cost, reads):
            return True
        return len(reads) <= MAX_READS and self._is_worth_repeating(cost, size, nbytes, len(reads), count)

    def _should_rematerialise(self, op: Op, cost: _RecomputeCost, reads: _Reads) -> bool:
        """Whether a reader far ahead loads the op's inputs anyway, as an activation's gradient does."""
        last = max([root for root, _ in reads], key=self.position.__getitem__)
        if len(reads) > 3 or cost.cycles > REDONE_CYCLES or self._products[last] - self._products[op] < 2:
            return False
        large = {leaf for leaf in cost.leaves if 8 * leaf.size > op.results[0].size}
        return large <= self._leaves.get(last, frozenset())

    def _record_reads(self, value: Value) -> None:
        for (root, _), read in self._reads.pop(value, {}).items():
            known = self.kernels[root].reads
            known[value] = read.relation if known.get(value, read.relation) == read.relation else None

    def _add(self, value: Value, key: tuple[Op, Hashable], read: _Read) -> None:
        if value.producer is PARAMETER or not is_literal(value.producer):
            reads = self._reads.setdefault(value, {})
            known = reads.get(key)
            if known is not None and known.relation != read.relation:
                reads[key] = replace(max(known, read, key=lambda either: either.depth), relation=None)
            elif known is None or known.depth < read.depth:
                reads[key] = read
            if known is not None and known.growth != read.growth:
                reads[key] = replace(reads[key], growth=known.growth.join(read.growth))

    def _start(self, root: Op, family: str) -> None:
        """Notes how a root reads its operands."""
        if isinstance(root, (ops.Map, ops.View)):
            self._pass_on(root, {(root, None): _Read(root.results[0].size, SAME, 0)})
            return
        points = math.prod(root.iteration_space()[0])
        if family == "contraction":
            self._widening[root] = storage(root.operands[0]).widening | storage(root.operands[1]).widening
        for slot, operand in enumerate(root.operands):
            is_input = slot < len(root.results) if isinstance(root, ops.Reduce) else slot == 1
            if family == "nest" and not isinstance(root, ops.Product) and is_input:
                self._add(operand, (root, None), _Read(points, SAME, 1))
            else:
                count = points if isinstance(root, ops.Product) else operand.size
                self._add(operand, (root, (None, slot)), _Read(count, None, 1, family == "contraction"))

    def _pass_on(self, op: Op, reads: _Reads) -> None:
        """Notes how the readers of an inlined op thereby read its operands."""
        if isinstance(op, ops.Map):
            for key, read in reads.items():
                deeper = _Read(read.count, read.relation, read.depth + 1, read.is_repeated, read.growth)
                for operand in op.operands:
                    self._add(operand, key, deeper)
            return
        size = op.results[0].size
        overlaps = isinstance(op, ops.Windows) and size > op.operands[0].size
        for (root, path), read in reads.items():
            for slot, operand in enumerate(op.operands):
                count, relation = read.count, None
                step: tuple = (path, slot)
                if isinstance(op, ops.StridedView):
                    relation = through_view(op, read.relation)
                    step += (operation(op), op.result.shape)
                else:
                    step += (op,)
                    if isinstance(op, ops.Fold):
                        count *= op.steps
                    elif not isinstance(op, ops.Gather):
                        count *= min(operand.size / size, 1)
                    elif slot:
                        count *= min(operand.size * _outer_window(op) / size, 1)
                key = root, path if isinstance(op, ops.Reshape) else step
                is_repeated, growth = read.is_repeated or overlaps, read.growth.through(op)
                self._add(operand, key, _Read(count, relation, read.depth + 1, is_repeated, growth))

    def _is_worth_repeating(self, cost: _RecomputeCost, size: int, nbytes: int, ways: int, count: float) -> bool:
        """Whether a value that is read in `ways` ways, `count` elements in all, is better recomputed than stored."""
        if cost.ops * (ways - 1) > MAX_REPEATED_OPS:
            return False
        leaf_bytes = sum([leaf.nbytes if leaf.size <= size else size * leaf.dtype.size for leaf in cost.leaves])
        arithmetic = max(count - size, 0) * cost.cycles / TYPICAL_LANES if size > 1 else 0
        repeating = arithmetic / 2 + (ways - 1) * leaf_bytes / ROUND_TRIP_BANDWIDTH
        # Without the one term that does not grow with the shape, generic code decides alike for all.
        return repeating <= ways * nbytes / ROUND_TRIP_BANDWIDTH + (0 if self.generic and size > 1 else KERNEL_CYCLES)
