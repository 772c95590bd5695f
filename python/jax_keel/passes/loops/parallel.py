"""Turns loops into parallel regions, whose blocks run on separate workers without meeting at every op.

A loop whose trips pass nothing on, as `lax.map` and `slabs` make it, gets a block for each trip. A loop over a batch
gets blocks of members, each of which runs the whole loop: see `batches.py`. Neither depends on the number of threads.
"""

from __future__ import annotations

import numpy as np

from jax_keel.analysis.induction import overwritten_axis, step_of
from jax_keel.analysis.work import Work
from jax_keel.ir import ops
from jax_keel.ir.decisions import Declined
from jax_keel.ir.dtypes import I32, DType
from jax_keel.ir.editing import rebind, remove_dead, set_results
from jax_keel.ir.graph import Graph, Op, Uses, Value
from jax_keel.passes.loops.batches import can_run_in_block, split_batch

# Less work than this does not repay waking workers and giving them their operands.
LEAST_CYCLES = 150_000
# A shorter trip is mostly the runtime's own work, and the loop is better off as one kernel.
LEAST_TRIP_CYCLES = 3000
# A region with this many blocks leaves no core for another inside it.
ENOUGH_BLOCKS = 64


def parallelise(graph: Graph) -> Graph:
    # With each graph, the number of blocks that run it side by side.
    pending = [(graph, 1)]
    for body, blocks in pending:
        if not any(isinstance(op, ops.Control) for op in body.ops):
            continue
        uses, listed, body.ops = body.uses(), body.ops, []
        for op in listed:
            made = _rewrite(op, uses, blocks) if isinstance(op, ops.While) else None
            body.ops += made or [op]
            if isinstance(last := body.ops[-1], ops.Parallel):
                if blocks * last.count < ENOUGH_BLOCKS and not last.is_lockstep:
                    pending.append((last.body, blocks * last.count))
            elif isinstance(op, ops.Control) and made is None:
                pending += [(region, blocks) for region in op.regions]
        if body.ops != listed:
            remove_dead(body)
    return graph


def _rewrite(loop: ops.While, uses: Uses, blocks: int) -> list[Op] | None:
    """The ops that take over the loop's results, the region last. The loop itself if nothing in it is worth a look."""
    if loop.atomic:
        return None
    cycles = Work(Graph([], [loop])).cycles()
    if cycles < LEAST_CYCLES:
        return [loop]
    if _is_paired(loop, uses):
        Declined("a parallel region", "a memory budget may have to checkpoint it with its gradient").note(loop)
        return None
    if loop.trip_count and cycles >= loop.trip_count * LEAST_TRIP_CYCLES and (made := _split_trips(loop, blocks > 1)):
        return made
    return split_batch(loop, uses) if blocks == 1 else None


def _is_paired(loop: ops.While, uses: Uses) -> bool:
    """Whether it seems a scan whose stacks its gradient reads, or that gradient. A budget may not change the bits, so
    the two stay loops with or without one.
    """
    stacks = [x for x in (*loop.operands, *loop.results) if x.rank and x.shape[0] == loop.trip_count]
    others = [op for x in stacks for op in (x.producer, *uses[x]) if op is not loop]
    return any(isinstance(op, ops.While) and op.trip_count == loop.trip_count for op in others)


def _split_trips(loop: ops.While, is_nested: bool) -> list[Op] | None:
    """For a counted loop whose carries are counters, or arrays of which each trip writes its own window."""
    body, count, users = loop.body, loop.trip_count or 0, loop.body.uses()
    steps = {slot: step for slot in range(len(loop.results)) if (step := step_of(body, slot)) is not None}
    windows = {slot: overwritten_axis(loop, slot, users) for slot in range(len(loop.results)) if slot not in steps}
    outputs = {slot: window for slot, window in windows.items() if window}
    directions = {is_reversed for _, is_reversed in outputs.values()}
    if len(outputs) < len(windows) or len(directions) != 1 or not 1 < count < 1 << 30:
        return None
    (is_reversed,) = directions
    if reason := _obstacle(loop, is_reversed or is_nested):
        Declined("trips side by side", reason).note(loop)
        return None

    block = Value(I32, ())
    trip = ops.Subtract.of(ops.index(count - 1), block) if is_reversed else block
    inputs = loop.invariants
    counters, finals = {}, []
    for slot, step in steps.items():
        first, dtype = loop.operands[slot], loop.operands[slot].dtype
        known = ops.splat_value(first)
        start = Value(dtype, ()) if known is None else ops.constant(known, dtype)
        inputs |= {start: first} if known is None else {}
        counters[body.parameters[slot]] = _advance(start, ops.convert(trip, dtype), step)
        distance = _wrapped(count * step, dtype)
        finals += [distance.producer, ops.Add([first, distance])]
        set_results(finals[-1], [loop.results[slot]])
    region = rebind(body, [block, *inputs], counters, [body.results[slot].producer.operands[1] for slot in outputs])
    remove_dead(region)
    axes = tuple([axis for axis, _ in outputs.values()])
    parallel = ops.Parallel(list(inputs.values()), (), [region], loop.source, count=count, axes=axes)
    set_results(parallel, [loop.results[slot] for slot in outputs])
    for op in (*finals, *region.ops):
        op.source = op.source or loop.source
    return [*finals, parallel]


def _obstacle(loop: ops.While, needs_no_python: bool) -> str | None:
    """The runtime makes the calls of Python in the order of the blocks, and one at a time, so they must be rare."""
    if loop.has_effect:
        return "it has an effect"
    pending = [(loop.body, False)]
    for graph, is_in_branch in pending:
        for op in graph.ops:
            if isinstance(op, ops.Control):
                pending += [(region, is_in_branch or isinstance(op, ops.Case)) for region in op.regions]
            elif not (is_in_branch and not needs_no_python if isinstance(op, ops.Callback) else can_run_in_block(op)):
                return f"it calls {op.label}"
    return None


def _advance(start: Value, trips: Value, step: int) -> Value:
    distance = trips if step == 1 else ops.Multiply.of(trips, _wrapped(step, start.dtype))
    return distance if ops.number(start) == 0 else ops.Add.of(start, distance)


def _wrapped(number: int, dtype: DType) -> Value:
    return ops.constant(np.array(number % (1 << 64), np.uint64).astype(dtype.numpy), dtype)
