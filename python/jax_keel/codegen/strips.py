"""Loops that the scatter, cumulative and sort schedules share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from jax_keel.codegen.expression import Apply, Node, walk
from jax_keel.codegen.index import ZERO, Axis, Index, of, unflatten
from jax_keel.codegen.point import Point, counter, lane_index

# Longer vectors of narrow types gain little in these schedules, and are slow to compile.
MOST_LANES = 16


def place_of(axis: Axis, shape: Sequence[int]) -> tuple[Index, ...]:
    """The place in `shape` whose row-major offset is `axis`."""
    return unflatten(of(axis), shape)


def cycles(nodes: Sequence[Node]) -> float:
    """An estimate for one vector of each."""
    return sum(times * (node.op.cycles if type(node) is Apply else 0.5) for node, times in walk(nodes))


def vector_at(point: Point, axis: Axis, start: Index, lanes: int) -> Point:
    return point.at({axis: start + lane_index(lanes)}, lanes=lanes)


@dataclass(frozen=True)
class Strips:
    """An axis cut into strips of `vectors` vectors. The last strip also takes the elements that fill no vector.

    These are one shorter vector, not a masked one, since masked stores are slow on most CPUs.
    """

    axis: Axis
    lanes: int
    vectors: int

    @property
    def count(self) -> int:
        return max(-(-(self.axis.extent // self.lanes) // self.vectors), 1)

    def sweep(self, point: Point, strip: Index, body: Callable[[Point, Index], None]) -> None:
        """Calls `body` at each vector of a strip, with the offset of its lanes from the start of the strip."""
        b, (whole, rest) = point.b, divmod(self.axis.extent, self.lanes)
        first = strip * self.vectors

        def visit(vector: Index, lanes: int) -> None:
            inner = vector_at(point, self.axis, vector * self.lanes, lanes)
            body(inner, (vector - first) * self.lanes + lane_index(lanes))

        if whole == 1:
            visit(ZERO, self.lanes)
        elif whole:
            start = point.index(first)
            with b.loop(start, whole if self.count == 1 else b.minimum(start + self.vectors, whole)) as loop:
                visit(counter(loop.index, whole), self.lanes)
        if rest and self.count == 1:
            visit(ZERO + whole, rest)
        elif rest:
            with b.when(point.index(strip).eq(self.count - 1)):
                visit(ZERO + whole, rest)


def each(point: Point, axis: Axis, body: Callable[[Point], None]) -> None:
    """A scalar loop over an axis."""
    if axis.extent == 1:
        body(point)
        return
    with point.b.loop(0, axis.extent) as loop:
        body(point.at({axis: counter(loop.index, axis.extent)}))
