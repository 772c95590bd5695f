"""Runs independent work side by side, where single steps leave cores idle and the gain is worth the memory.

Streams part at the start of a stretch of steps and meet again at its end. Within it nobody knows which stream is
ahead, so a buffer that several streams touch lives through the whole stretch. The buffers that one stream keeps to
itself still share memory with each other, as a group. A stretch therefore ends wherever its streams meet anyway.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

from jax_keel.analysis import aliasing
from jax_keel.ir import ops
from jax_keel.machine.costs import CYCLE_SECONDS, EVENT_CYCLES, FORK_CYCLES, UNKNOWN_TRIPS, seconds
from jax_keel.plan.events import add_events, finished_prefixes, hazards
from jax_keel.plan.layout import Buffer, Group, Layout, Step, total_seconds
from jax_keel.plan.program import Space

MOST_STREAMS = 8
# What a stretch must save. A worker may have to be woken for it, and the estimates are rough.
LEAST_GAIN_SECONDS = 15e-6
LEAST_SPEEDUP = 1.25
# A step that the thread pool speeds up by this much has no need of a stream.
_BUSY_SPEEDUP = 1.5
# A handler that takes this long probably has threads of its own.
_THREADED_HANDLER_SECONDS = 3e-4
# The guess for a kernel that holds a loop of unknown length.
_UNBOUNDED_KERNEL_SECONDS = 1e-4
# Each stream may need as much memory as the stretch did in order, and all together this much more.
_SPARE_BYTES = 1 << 18


def assign_streams(layout: Layout, threads: int) -> None:
    costs = _Costs(threads)
    pending = [(layout.steps, False)]
    for steps, atomic in pending:
        if threads < 2 or total_seconds(steps) < 2 * LEAST_GAIN_SECONDS:
            continue
        after: list[set[int]] = []
        concurrent: set[int] = set()
        for start, streams in _concurrent_stretches(steps, costs, atomic):
            stop = start + len(streams)
            if _share_memory(layout, steps[start:stop], streams):
                after = after or hazards(steps)
                _fork_and_join(steps, start, streams, after)
                concurrent.update(range(start, stop))
        if after:
            add_events(steps, after)
        for position, step in enumerate(steps):
            # A block is one stream.
            if step.regions and position not in concurrent and not step.block_places:
                pending += [(region, isinstance(step.op, ops.While) and step.op.atomic) for region in step.regions]


def assign_background_stream(layout: Layout) -> bool:
    """Puts the calls that are marked `background` on a stream of their own, and says whether there are any.

    Such a call starts no earlier than it stands. Whoever made it keeps its operands alive, by an op that reads its
    results, until it has finished. If nothing reads a result, its memory is free at once, so the call stays in order.
    """
    found = False
    atomic: set[int] = set()
    for steps in layout.step_lists():
        atomic.update(id(x.regions[1]) for x in steps if x.regions and isinstance(x.op, ops.While) and x.op.atomic)
        if any(aliasing.is_background(step.op) for step in steps):
            found = True
            after, previous = hazards(steps), None
            for position, step in enumerate(steps):
                if step.is_copy or not aliasing.is_background(step.op) or _has_unread_result(step):
                    previous = position
                else:
                    step.stream = 1
                    after[position].update(() if previous is None else (previous,))
            if id(steps) in atomic:
                _await_failures(steps, after)
            add_events(steps, after)
    return found


def _await_failures(steps: Sequence[Step], after: list[set[int]]) -> None:
    """An atomic body may write its state behind its last step that can fail. By then all such must have finished."""
    fallible = [position for position, step in enumerate(steps) if not step.is_copy and aliasing.can_fail(step.op)]
    if fallible and fallible[-1] + 1 < len(steps):
        after[fallible[-1] + 1].update(fallible)


def _has_unread_result(step: Step) -> bool:
    return any(place.buffer.size and place.buffer.last == step.last for place in step.outputs)


class _Costs:
    """A step's work in seconds of one core, and the time that it takes when it has all cores to itself."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._known: dict[Step, tuple[float, float]] = {}

    def of(self, step: Step) -> tuple[float, float]:
        if step not in self._known:
            self._known[step] = self._estimate(step)
        return self._known[step]

    def total(self, steps: Sequence[Step]) -> tuple[float, float]:
        costs = [self.of(step) for step in steps]
        return sum([work for work, _ in costs]), sum([alone for _, alone in costs])

    def _estimate(self, step: Step) -> tuple[float, float]:
        op = step.op
        if step.regions:
            trips = step.runs_or(UNKNOWN_TRIPS)
            work, alone = max([self.total(region) for region in step.regions])
            alone = max(alone / step.workers, work / self.threads) if step.block_places else alone
            return min(trips * work, 1e9), min(trips * alone, 1e9)
        work = _UNBOUNDED_KERNEL_SECONDS if step.seconds == math.inf else step.seconds
        if step.is_copy:
            return work, work
        if not isinstance(op, ops.Fusion):
            return work, work / self.threads if work > _THREADED_HANDLER_SECONDS else work
        kernel = op.kernel
        if kernel.chunks <= kernel.grain:
            return work, work
        return work, work / min(self.threads, -(-kernel.chunks // kernel.grain)) + seconds(FORK_CYCLES)


def _calls_python(step: Step) -> bool:
    if step.regions:
        return any(_calls_python(inner) for region in step.regions for inner in region)
    return isinstance(step.op, ops.PythonCall)


def _concurrent_stretches(steps: Sequence[Step], costs: _Costs, atomic: bool) -> Iterator[tuple[int, list[int]]]:
    """The start of each, and the streams of its steps."""
    for start, stop in _idle_ranges(steps, costs, atomic):
        if streams := choose_streams(steps[start:stop], costs):
            for first, end in itertools.pairwise(_meetings(steps[start:stop], streams, costs)):
                if len(set(streams[first:end])) > 1:
                    yield start + first, streams[first:end]


def _idle_ranges(steps: Sequence[Step], costs: _Costs, atomic: bool) -> Iterator[tuple[int, int]]:
    """Ranges that mostly leave cores idle. Effects and calls of Python stay out of them, and barriers end them."""
    start, idle = 0, 0.0
    for position, step in enumerate(steps):
        if step.follows_barrier:
            if position - start > 1:
                yield start, position
            start, idle = position, 0.0
        work, alone = costs.of(step)
        idle += -alone if work > _BUSY_SPEEDUP * alone else alone
        if idle < 0 or step.op.has_effect or _calls_python(step) or (atomic and aliasing.can_fail(step.op)):
            if position - start > 1:
                yield start, position
            start, idle = position + 1, 0.0
    if len(steps) - start > 1:
        yield start, len(steps)


def choose_streams(steps: Sequence[Step], costs: _Costs) -> list[int] | None:
    """Puts each step where it can start first. Gives None if the whole does not pay."""
    work, in_order = costs.total(steps)
    if in_order - work / costs.threads < LEAST_GAIN_SECONDS:
        return None
    count, event = min(costs.threads, MOST_STREAMS), seconds(EVENT_CYCLES)
    free = [0.0] + [seconds(FORK_CYCLES)] * (count - 1)
    streams: list[int] = []
    ends: list[float] = []
    for step, earlier in zip(steps, hazards(steps), strict=True):
        ready = max([ends[other] for other in earlier], default=0.0)
        sources = {streams[other] for other in earlier}
        starts = [max(ready, free[stream]) + event * len(sources - {stream}) for stream in range(count)]
        stream = starts.index(min(starts))
        free[stream] = starts[stream] + costs.of(step)[1]
        streams.append(stream)
        ends.append(free[stream])
    side_by_side = max(*ends, work / costs.threads) + event
    pays = in_order - side_by_side >= LEAST_GAIN_SECONDS and in_order >= LEAST_SPEEDUP * side_by_side
    return streams if pays else None


def _meetings(steps: Sequence[Step], streams: Sequence[int], costs: _Costs) -> list[int]:
    """The positions, both ends among them, at which waiting for all earlier steps delays at most an event's worth."""
    changes = [0] * (len(steps) + 1)
    for position, finished in enumerate(finished_prefixes(streams, hazards(steps))):
        cycles = round(costs.of(steps[position])[0] / CYCLE_SECONDS)
        changes[finished + 1] += cycles
        changes[position + 1] -= cycles
    return [position for position, delayed in enumerate(itertools.accumulate(changes)) if delayed <= EVENT_CYCLES]


def _temporaries(step: Step) -> Iterator[Buffer]:
    steps = [step]
    for inner in steps:
        steps += itertools.chain.from_iterable(inner.regions)
        for place in (*inner.inputs, *inner.outputs):
            root = place.buffer.root()
            if root.space is Space.ARENA and root.size:
                yield root


def _peak(buffers: Iterable[Buffer]) -> int:
    changes = sorted(change for x in buffers for change in ((x.first, x.size), (x.last + 1, -x.size)))
    return max(itertools.accumulate(size for _, size in changes), default=0)


def _share_memory(layout: Layout, steps: Sequence[Step], streams: Sequence[int]) -> bool:
    """Makes lifetimes safe for these streams, unless that takes too much memory."""
    first, last = steps[0].first, steps[-1].last
    keepers: dict[Buffer, int] = {}
    for step, stream in zip(steps, streams, strict=True):
        for buffer in _temporaries(step):
            is_private = first <= buffer.first and buffer.last <= last and keepers.get(buffer, stream) == stream
            keepers[buffer] = stream if is_private else -1
    kept: dict[int, list[Buffer]] = {}
    for buffer, stream in keepers.items():
        kept.setdefault(stream, []).append(buffer)
    shared = kept.pop(-1, [])
    needed = sum(buffer.size for buffer in shared) + sum(map(_peak, kept.values()))
    if needed > len(set(streams)) * _peak(keepers) + _SPARE_BYTES:
        return False
    for buffer in shared:
        buffer.first, buffer.last = min(buffer.first, first), max(buffer.last, last)
    layout.groups += [Group(first, last, members) for members in kept.values()]
    return True


def _fork_and_join(steps: Sequence[Step], start: int, streams: Sequence[int], after: list[set[int]]) -> None:
    stop = start + len(streams)
    # Where a barrier parts two stretches, the first step here is the one at which the earlier streams meet.
    entry = after[start] | {start - 1} if start else set()
    for position, stream in enumerate(streams, start):
        steps[position].stream = stream
        after[position] |= entry
    if stop < len(steps):
        after[stop].update(range(start, stop))
