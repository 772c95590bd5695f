"""Merges the buffers of one region: results into their destinations, and kernels' results into dead operands."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from jax_keel.plan.layout import Buffer, Place

Move = tuple[Place, Buffer]


class Sharing:
    """A destination holds its old contents up to time `last`, then nothing, and from time `filled` on its result."""

    def __init__(self, destinations: Sequence[Buffer]) -> None:
        self.filled = dict.fromkeys(destinations, 0)
        # For each buffer that the region made, in order: the operands that die at its birth and may be overwritten.
        self.predecessors: dict[Buffer, list[Buffer]] = {}
        self._overwritten: set[Buffer] = set()

    def settle(self, results: Sequence[Place], end: int) -> list[Move]:
        """Has each result computed in its destination if that is free in time. Gives the copies that remain."""
        moves = []
        # The results of a loop's condition have no destinations.
        for place, destination in zip(results, self.filled, strict=False):
            buffer = place.buffer
            if buffer is destination or not destination.size:
                continue
            is_movable = buffer in self.predecessors and buffer.owner is None and buffer.size == destination.size
            if not (is_movable and self._move_into(buffer, destination)):
                self.filled[destination] = end
                moves.append((place, destination))
        return moves

    def reuse_operands(self) -> None:
        """Lets kernels write over operands. It goes backwards, so that a chain that ends in a destination is in it."""
        for buffer, predecessors in reversed(self.predecessors.items()):
            for predecessor in predecessors:
                if predecessor not in self._overwritten and self._join(predecessor, buffer.owner or buffer):
                    self._overwritten.add(predecessor)
                    break

    def _join(self, earlier: Buffer, later: Buffer) -> bool:
        if later in self.filled:
            return earlier not in self.filled and self._move_into(earlier, later)
        if earlier in self.filled:
            if later.last >= self.filled[earlier]:
                return False
            later.owner, earlier.last = earlier, later.last
        else:
            earlier.owner, later.first = later, earlier.first
        return True

    def _move_into(self, buffer: Buffer, destination: Buffer) -> bool:
        if buffer.first <= destination.last:
            if destination not in self.predecessors[buffer] or destination in self._overwritten:
                return False
            self._overwritten.add(destination)
            # Its memory is decided, so it must not take another operand's as well.
            self.predecessors[buffer] = []
        buffer.owner = destination
        self.filled[destination] = buffer.first
        return True


def sequence_moves(moves: Sequence[Move], temporary: Callable[[Place], Place]) -> Iterator[tuple[Place, Place]]:
    """Copies, as (source, destination), that have the effect of making all `moves` at once.

    A destination is written after every copy from it. Carries that go round in a cycle need one temporary.
    """
    sources = {destination: source for source, destination in moves}
    readers = dict.fromkeys(sources, 0)
    for source in sources.values():
        if source.buffer in readers:
            readers[source.buffer] += 1

    def drain(destination: Buffer) -> Iterator[tuple[Place, Place]]:
        while destination in sources and not readers[destination]:
            source = sources.pop(destination)
            yield source, Place(destination, 0, source.value)
            destination = source.buffer
            if destination in readers:
                readers[destination] -= 1

    for destination in readers:
        yield from drain(destination)
    for destination in readers:
        if destination in sources:
            source = sources[destination]
            sources[destination] = temporary(source)
            yield source, sources[destination]
            readers[source.buffer] -= 1
            yield from drain(source.buffer)
