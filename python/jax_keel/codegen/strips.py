"""What the families that loop over flat axes share: loops over a part of an axis, and estimates."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from jax_keel.codegen.builder import Builder
from jax_keel.codegen.expression import Apply, Load, Node, walk
from jax_keel.codegen.index import ZERO, Axis, Index
from jax_keel.codegen.llvm.instructions import Reg
from jax_keel.codegen.point import Point, counter, lane_index
from jax_keel.ir.graph import Graph

# Longer vectors of narrow types gain little in a scatter or a running sum, and are slow to compile.
MOST_LANES = 16

# Takes the point, and how far it is from the span's first element.
Body = Callable[[Point, Reg], None]


def cycles(nodes: Sequence[Node]) -> float:
    """An estimate for one vector of each."""
    return sum(times * (node.op.cycles if type(node) is Apply else 0.5) for node, times in walk(nodes))


def reuses(region: Graph, address: Index, in_step: list[Node], others: Sequence[Node] = ()) -> list[tuple[int, int]]:
    """A result may overwrite an operand that only `in_step` reads, and only at the address being stored."""
    barred = {node.buffer for node, _ in walk(others) if type(node) is Load}
    barred |= {node.buffer for node, _ in walk(in_step) if type(node) is Load and node.address != address}
    return [
        (number, buffer)
        for number, result in enumerate(region.results)
        for buffer, operand in enumerate(region.parameters)
        if buffer not in barred and (operand.size, operand.nbytes) == (result.size, result.nbytes)
    ]


def vector_at(point: Point, axis: Axis, start: Index, lanes: int) -> Point:
    return point.at({axis: start + lane_index(lanes)}, lanes=lanes)


def strip_count(axis: Axis, size: int, lanes: int) -> int:
    return max(-(-(axis.extent // lanes * lanes) // size), 1)


@dataclass(frozen=True)
class Span:
    """Elements [first, stop) of an axis. There is at least one, and at most `longest`."""

    axis: Axis
    first: Reg
    stop: Reg
    longest: int

    @staticmethod
    def whole(point: Point, axis: Axis) -> Span:
        return Span.block(point, axis, axis.extent, ZERO)

    @staticmethod
    def block(point: Point, axis: Axis, size: int, number: Index) -> Span:
        first = point.index(number * size)
        if size >= axis.extent:
            return Span(axis, first, first.like(axis.extent), axis.extent)
        stop = first + size if axis.extent % size == 0 else point.b.minimum(first + size, axis.extent)
        return Span(axis, first, stop, size)

    @staticmethod
    def strip(point: Point, axis: Axis, size: int, lanes: int, number: Index) -> Span:
        """As a block, but the last also takes the elements that fill no vector."""
        if (count := strip_count(axis, size, lanes)) == 1:
            return Span.whole(point, axis)
        first, is_last = point.index(number * size), point.index(number).eq(count - 1)
        return Span(axis, first, point.b.select(is_last, axis.extent, first + size), size + lanes)

    @property
    def count(self) -> Reg:
        return self.stop - self.first

    def each(self, point: Point, body: Body) -> None:
        if self.axis.extent == 1:
            body(point, self.first)
            return
        with point.b.loop(self.first, self.stop) as loop:
            body(point.at({self.axis: counter(loop.index, self.axis.extent)}), loop.index - self.first)

    def pieces(self, b: Builder, size: int, body: Callable[[Span, Reg], None]) -> None:
        if size >= self.longest:
            body(self, self.first.like(0))
            return
        with b.loop(self.first, self.stop, size) as loop:
            body(Span(self.axis, loop.index, b.minimum(loop.index + size, self.stop), size), loop.index - self.first)

    def vectors(self, point: Point, lanes: int, body: Body) -> None:
        """The span must start at a whole vector. The axis may end in a shorter one: masks are slow on most CPUs."""
        b, (whole, rest) = point.b, divmod(self.axis.extent, lanes)
        if whole == 1 and self.longest == self.axis.extent:
            body(vector_at(point, self.axis, ZERO, lanes), self.first)
        elif whole and self.longest >= lanes:
            may_be_empty = rest > 0 and self.stop.constant is None
            with b.loop(self.first // lanes, self.stop // lanes, may_be_empty=may_be_empty) as loop:
                start = counter(loop.index, whole) * lanes
                body(vector_at(point, self.axis, start, lanes), loop.index * lanes - self.first)
        if rest:
            is_last = self.stop.eq(self.axis.extent)
            with contextlib.nullcontext() if is_last.constant else b.when(is_last):
                body(vector_at(point, self.axis, ZERO + whole * lanes, rest), whole * lanes - self.first)
