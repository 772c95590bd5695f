"""Joins streams with the fewest events that keep every buffer's reads and writes in order."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from jax_keel.plan.layout import Place, Step
from jax_keel.plan.program import Space


def _memory(place: Place) -> Hashable:
    """An empty value has no memory, but orders its readers after its maker all the same."""
    return place.buffer.root() if place.buffer.size else place.value


def hazards(steps: Sequence[Step]) -> list[set[int]]:
    """For each step, the earlier ones that wrote what it touches or read what it writes, and the previous effect."""
    writers: dict[Hashable, int] = {}
    readers: dict[Hashable, list[int]] = {}
    found = []
    for position, step in enumerate(steps):
        earlier = set()
        for place in step.inputs:
            if place.buffer.space is not Space.ARGUMENT and place.buffer.space is not Space.CONSTANT:
                memory = _memory(place)
                earlier.add(writers.get(memory, position))
                readers.setdefault(memory, []).append(position)
        written = [_memory(place) for place in step.outputs]
        if step.op.has_effect and not step.is_copy:
            written.append("effects")
        for memory in written:
            earlier.add(writers.get(memory, position))
            earlier.update(readers.pop(memory, ()))
            writers[memory] = position
        earlier.discard(position)
        found.append(earlier)
    return found


def finished_prefixes(streams: Sequence[int], after: Sequence[set[int]]) -> list[int]:
    """For each step, how many steps from the first on have surely all finished when it starts."""
    firsts, successors = dict.fromkeys(streams, len(streams)), [0] * len(streams)
    for position, stream in reversed(list(enumerate(streams))):
        successors[position], firsts[stream] = firsts[stream], position
    # For each step, the first step of each stream that may not have finished when it has.
    frontiers: list[dict[int, int]] = []
    newest = dict.fromkeys(streams, firsts)
    prefixes = []
    for position, stream in enumerate(streams):
        known = [newest[stream], *[frontiers[earlier] for earlier in after[position]]]
        frontier = {other: max([x[other] for x in known]) for other in firsts}
        prefixes.append(min(frontier.values()))
        newest[stream] = frontier | {stream: successors[position]}
        frontiers.append(newest[stream])
    return prefixes


def add_events(steps: Sequence[Step], after: Sequence[set[int]]) -> None:
    """Makes each step wait for those that `after` names, leaving out every wait that the others imply."""
    # For each step, the last step of each stream that has finished when it has.
    clocks: list[dict[int, int]] = []
    newest: dict[int, int] = {}
    for position, step in enumerate(steps):
        clock = dict(clocks[newest[step.stream]]) if step.stream in newest else {}
        waits = []
        for earlier in sorted(after[position], reverse=True):
            if earlier > clock.get(steps[earlier].stream, -1):
                waits.append(earlier)
                for stream, finished in clocks[earlier].items():
                    clock[stream] = max(clock.get(stream, -1), finished)
        step.waits = tuple(reversed(waits))
        clock[step.stream] = newest[step.stream] = position
        clocks.append(clock)
