"""Runs a loop over a batch in blocks of members, each of which makes all the trips by itself.

    while any(active): x = step(x)    becomes    for each block, side by side: while any(active[block]): ...

This needs an axis along which no op of the loop mixes members. Two kinds of ops may still concern the whole batch: a
reduction by `any`, `all`, `max` or `min`, and a call of Python that is given no member's data. The blocks then run in
lockstep, and meet at those. The size of a block can change bits, and so follows from the shapes alone.
"""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field

from jax_keel.analysis.independence import MIN_BATCH, Axes, Batch, cross_op, flood, follow
from jax_keel.analysis.registers import Survey
from jax_keel.analysis.stopping import local_exit
from jax_keel.analysis.work import Work
from jax_keel.ir import ops
from jax_keel.ir.decisions import Declined
from jax_keel.ir.dtypes import BOOL, I32
from jax_keel.ir.editing import is_free, remove_dead, set_results, substitute
from jax_keel.ir.graph import PARAMETER, Graph, Op, Type, Uses, Value, new_ops
from jax_keel.machine import costs, splitting
from jax_keel.passes.fusion import tiny
from jax_keel.passes.simplify import simplify

# Blocks that pool a reduction are fewer, since one thread passes the data of each meeting round.
MOST_BLOCKS, MOST_POOLING_BLOCKS = 64, 16
# A block has copies of its part of the loop's operands, and should work in the core's own caches.
MOST_BLOCK_BYTES = 2 << 20
# In lockstep all blocks hold theirs at once.
MOST_LOCKSTEP_BYTES = 8 << 20
# How much slower on two threads the blocks may seem. The estimate leaves out that they stay in cache and stop early.
MOST_SLOWDOWN = 1.1
# How much more work is accepted to have blocks for more cores, and how much where the estimate is known to be too high.
SPARE_WORK, MOST_SPARE_WORK = 1.1, 1.6
# Blocks of small members hold a multiple of this, so that they fill vectors.
LANES = costs.TYPICAL_LANES
# So many members can be the lanes of one kernel, which needs no region to share them between threads.
LEAST_LANES = MIN_BATCH

# Taking an element twice does not change what these give, and nor does the order.
_POOLING = ("or", "and", "maximum", "minimum")


def can_run_in_block(op: Op) -> bool:
    """Whether several workers may run it at once, in any order. Of a user's handler that is not known."""
    if isinstance(op, ops.CustomCall):
        return not op.has_effect and op.call_target_name.startswith(("keel_", "lapack_"))
    return not isinstance(op, (ops.HandlerCall, ops.Communication))


@dataclass
class _Batch:
    members: int
    # Along such an axis lie the members, each with the same number of elements.
    axes: Axes
    # The reductions over the whole batch.
    pooled: set[Op] = field(default_factory=set)
    is_lockstep: bool = False

    def cross(self, op: Op, value: Value, found: Axes) -> list[Value] | None:
        axis = found[value]
        if not value.size:
            return None
        if isinstance(op, ops.SOURCES):
            return [value]
        if isinstance(op, ops.Reshape):
            other = op.result if value is op.operand else op.operand
            before = math.prod(value.shape[:axis])
            fits = [
                k for k, n in enumerate(other.shape) if math.prod(other.shape[:k]) == before and not n % self.members
            ]
            return [value, other] if fits and found.setdefault(other, fits[0]) == fits[0] else None
        if isinstance(op, ops.Reduce) and value is op.operand and axis in op.dimensions and op.combiner in _POOLING:
            self.pooled.add(op)
            return [value]
        if isinstance(op, ops.CustomCall) and axis < _batch_rank(op):
            values = [*op.operands, *op.results]
            return values if all([found.setdefault(x, axis) == axis for x in values]) else None
        return cross_op(op, value, found)

    def type_of(self, x: Value, size: int, axis: int | None) -> Type:
        """In a block of `size` members."""
        return x.dtype, tuple([n // self.members * size if k == axis else n for k, n in enumerate(x.shape)])


def _batch_rank(call: ops.CustomCall) -> int:
    """How many leading axes of all its arrays a handler is known to treat as a batch."""
    rank = call.operand.rank - 2 if call.call_target_name.startswith("lapack_") else 0
    if call.call_target_name == "keel_fft":
        rank = int(min(call.backend_config["axes"]))
    rank = 1 if call.call_target_name == "keel_argsort" else max(rank, 0)
    return rank if len({x.shape[:rank] for x in (*call.operands, *call.results)}) == 1 else 0


def split_batch(loop: ops.While, uses: Uses) -> list[Op] | None:
    """A region that takes over the loop's results; or the loop, if one kernel will run its members side by side."""
    if (batch := _find_batch(loop)) is None:
        return None
    if not all(isinstance(op, ops.Callback) or can_run_in_block(op) for op in Graph([], [loop]).walk()):
        Declined("blocks of the batch", "it calls something that cannot run in blocks").note(loop)
        return None
    batch.is_lockstep = _settle_exits(loop, batch, uses)
    if not batch.is_lockstep and _fits_lanes(loop, batch):
        return [loop]
    if (size := _block_size(loop, batch)) is None:
        Declined("blocks of the batch", "they would repeat or copy more than they gain").note(loop)
        return None
    return [_Writer(batch, size).region(loop, uses)]


def _find_batch(loop: ops.While) -> _Batch | None:
    """Tries the axes of the largest carry, first the one whose extent the most carries have."""
    seed = max(loop.results, key=lambda x: x.size, default=None)
    if seed is None:
        return None
    extents = Counter(extent for x in loop.results for extent in set(x.shape))
    for axis in sorted(range(seed.rank), key=lambda axis: -extents[seed.shape[axis]]):
        batch = _Batch(seed.shape[axis], {seed: axis})
        if batch.members > 1 and flood(loop, batch.axes, batch.cross):
            return batch
    return None


def _settle_exits(op: Op, batch: _Batch, uses: Uses) -> bool:
    """Lets each loop ask only its own block whether to go on, where that changes nothing. True if blocks must meet."""
    meetings = []
    for region in op.regions:
        inside = region.uses() if any(isinstance(x, ops.Control) for x in region.ops) else uses
        for x in region.ops:
            is_control = isinstance(x, ops.Control)
            if _settle_exits(x, batch, inside) if is_control else x in batch.pooled or isinstance(x, ops.Callback):
                meetings.append(x)
    if len(meetings) == 1 and isinstance(op, ops.While) and meetings[0] in op.condition.ops:
        if local_exit(op, batch.axes, uses) is meetings[0]:
            batch.pooled.remove(meetings.pop())
    return bool(meetings)


def _fits_lanes(loop: ops.While, batch: _Batch) -> bool:
    weight = Survey(Batch([batch.axes])).weigh(loop)
    if weight is None or weight.instructions > tiny.MAX_LOOP_INSTRUCTIONS:
        return False
    seed, axis = next(iter(batch.axes.items()))
    return batch.members >= LEAST_LANES and follow(loop, {seed: axis}) is not None


def _block_size(loop: ops.While, batch: _Batch) -> int | None:
    members, work = batch.members, Work(Graph([], [loop]), batch.axes, batch.members)
    copied = sum([x.nbytes for x in (*loop.operands, *loop.results) if x in batch.axes and not is_free(x)]) / members
    meetings = sum([work.runs[op] for op in batch.pooled])
    has_matrices = any(isinstance(op, ops.LinearAlgebra) for op in work.runs)
    unit = LANES if work.is_narrow or (has_matrices and members >= LANES * LANES) else 1
    most = MOST_POOLING_BLOCKS if batch.pooled else MOST_BLOCKS
    sizes = {splitting.round_up(-(-members // count), unit) for count in range(2, most + 1)}
    # More blocks than there are cores, if it takes those to make them small.
    if not batch.is_lockstep and copied * min(sizes) > MOST_BLOCK_BYTES:
        sizes = {max(int(MOST_BLOCK_BYTES / copied) // unit, 1) * unit}

    def block_cycles(size: int) -> float:
        return work.cycles(size) + size * copied / costs.COPY_BANDWIDTH + meetings * costs.KERNEL_CYCLES

    def total(size: int) -> float:
        return -(-members // size) * block_cycles(size)

    def score(size: int) -> tuple[float, int]:
        count = -(-members // size)
        return splitting.score(count, total(size), 0), size

    fitting = [x for x in sizes if x < members and x * copied <= MOST_BLOCK_BYTES]
    if batch.is_lockstep and members * copied > MOST_LOCKSTEP_BYTES:
        fitting = []
    size = min(fitting, key=score, default=None)
    if size is None:
        return None
    whole = work.cycles(members)
    forking = min(whole, whole / 2 + work.kernels * costs.FORK_CYCLES)
    in_blocks = -(-members // (2 * size)) * block_cycles(size) + meetings * costs.FORK_CYCLES
    if in_blocks > MOST_SLOWDOWN * forking:
        return None
    if batch.pooled:
        return size
    # Smaller blocks win back what they repeat if they stop by themselves, or if their values then fit the registers.
    wins_back = work.is_narrow or any(isinstance(op, ops.While) and op.is_lane_wise for op in work.runs)
    spare = MOST_SPARE_WORK if wins_back else SPARE_WORK
    return min(x for x in fitting if total(x) <= spare * total(size))


class _Writer:
    def __init__(self, batch: _Batch, size: int) -> None:
        self.batch, self.size, self.count = batch, size, -(-batch.members // size)
        # Such a source is cut where it stands, so every region is told the block's number.
        self.passes_number = False

    def region(self, loop: ops.While, uses: Uses) -> ops.Parallel:
        axes, number = self.batch.axes, Value(I32, ())
        self.passes_number = any(self._is_cut(op) for region in loop.regions for op in region.walk())
        inputs: dict[Value, Value] = {}
        taken: dict[tuple[Value, int | None], Value] = {}

        def take(x: Value, axis: int | None) -> Value:
            op = x.producer
            if (x, axis) in taken:
                pass
            elif isinstance(op, ops.BroadcastInDim):
                sources = None if axis is None else op.axis_map().sources(axis)
                source = take(op.operand, sources[0] if sources else None)
                taken[x, axis] = op.like([source], [self.batch.type_of(x, self.size, axis)]).result
            else:
                is_remade = isinstance(op, ops.SOURCES) and is_free(x)
                whole = op.like([]).result if is_remade else inputs.setdefault(x, Value(*x.type))
                taken[x, axis] = self._cut(whole, axis, number)
            return taken[x, axis]

        copy = self._copy(loop, [take(x, axes.get(x)) for x in loop.operands], number)
        wanted = [x for x in loop.results if uses[x] or uses.is_returned(x)]
        listed = [*new_ops(copy.operands, {PARAMETER}), copy]
        body = Graph([number, *inputs.values()], listed, [copy.results[x.index] for x in wanted])
        for op in body.walk():
            op.source = op.source or loop.source
        if self.size == 1:
            simplify(body)
        places, is_lockstep = tuple([axes.get(x) for x in wanted]), self.batch.is_lockstep
        parallel = ops.Parallel(
            list(inputs), (), [body], loop.source, count=self.count, axes=places, is_lockstep=is_lockstep
        )
        set_results(parallel, wanted)
        return parallel

    def _is_cut(self, op: Op) -> bool:
        axis = self.batch.axes.get(op.result) if isinstance(op, ops.SOURCES) else None
        return axis is not None and (not isinstance(op, ops.Iota) or op.iota_dimension == axis)

    def _cut(self, whole: Value, axis: int | None, number: Value) -> Value:
        """The last block is moved back until it fits."""
        if axis is None:
            return whole
        _, shape = self.batch.type_of(whole, self.size, axis)
        start, zero = ops.Multiply.of(number, ops.index(shape[axis])), ops.index(0)
        return ops.dynamic_slice(whole, [start if k == axis else zero for k in range(whole.rank)], shape)

    def _copy(self, op: Op, operands: list[Value], number: Value) -> Op:
        """The op that gives a block's part of this one's results."""
        batch = self.batch
        if self._is_cut(op):
            return self._cut(op.like([]).result, batch.axes[op.result], number).producer
        twin = op.like(operands, [batch.type_of(x, self.size, batch.axes.get(x)) for x in op.results])
        if isinstance(op, ops.Control):
            twin.operands += [number] * self.passes_number
            twin.regions = [self._copy_region(region) for region in op.regions]
            if isinstance(twin, ops.While) and twin.is_lane_wise:
                twin.is_lane_wise = batch.pooled.isdisjoint(op.regions[0].ops)
                _assume_active(twin)
            return twin
        twin.regions = [region.copy() for region in op.regions]
        if isinstance(twin, ops.HandlerCall) and twin.seconds and op.results and op.result in batch.axes:
            twin.seconds /= self.count
        if op not in batch.pooled:
            return twin
        assert isinstance(op, ops.Reduce) and op.combiner
        types = [(op.result.dtype, (self.count, *op.result.shape))]
        name, seconds = ops.GATHER_BLOCKS, costs.seconds(costs.KERNEL_CYCLES)
        parts = ops.CustomCall(twin.results, types, call_target_name=name, seconds=seconds, can_fail=False)
        return ops.reduce(parts.result, [0], op.combiner).producer

    def _copy_region(self, region: Graph) -> Graph:
        batch, number = self.batch, Value(I32, ())
        copies = {x: Value(*batch.type_of(x, self.size, batch.axes.get(x))) for x in region.parameters}
        graph, known = Graph([*copies.values(), *[number] * self.passes_number]), {PARAMETER}
        for op in region.ops:
            twin = self._copy(op, [copies[x] for x in op.operands], number)
            graph.ops += [*new_ops(twin.operands, known), twin]
            known.add(twin)
            copies.update(zip(op.results, twin.results, strict=True))
        graph.results = [copies[x] for x in region.results]
        return graph


def _assume_active(loop: ops.While) -> None:
    """A loop that runs while its one member is active need not ask that again for each carry."""
    test = loop.condition.results[0].producer
    if not loop.is_lane_wise or not isinstance(test, ops.Reduce) or test.operand.size != 1:
        return
    if test.operand in loop.condition.parameters and ops.number(test.operands[1]) is False:
        mask = loop.body.parameters[loop.condition.parameters.index(test.operand)]
        true = ops.splat(True, BOOL, mask.shape)
        substitute(loop.body, {mask: true})
        loop.body.ops[:0] = new_ops([true], {PARAMETER})
        remove_dead(loop.body)
        loop.is_lane_wise = False
