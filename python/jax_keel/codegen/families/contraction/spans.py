"""Loops over a part of an axis whose bounds only the running kernel knows."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from jax_keel.codegen.builder import Builder
from jax_keel.codegen.index import ZERO, Axis, Index
from jax_keel.codegen.llvm.instructions import Reg
from jax_keel.codegen.point import Point, counter
from jax_keel.codegen.strips import vector_at

# Takes the point, and how far it is from the span's first element.
Body = Callable[[Point, Reg], None]


@dataclass(frozen=True)
class Span:
    """Elements [first, stop) of an axis. There is at least one, and at most `longest`."""

    axis: Axis
    first: Reg
    stop: Reg
    longest: int

    @staticmethod
    def block(point: Point, axis: Axis, size: int, number: Index) -> Span:
        first = point.index(number * size)
        if size >= axis.extent:
            return Span(axis, first, first.like(axis.extent), axis.extent)
        stop = first + size if axis.extent % size == 0 else point.b.minimum(first + size, axis.extent)
        return Span(axis, first, stop, size)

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
        """The span must start at a whole vector. The axis may end in a shorter one."""
        b, (whole, rest) = point.b, divmod(self.axis.extent, lanes)
        if whole:
            may_be_empty = rest > 0 and self.stop.constant is None
            with b.loop(self.first // lanes, self.stop // lanes, may_be_empty=may_be_empty) as loop:
                start = counter(loop.index, whole) * lanes
                body(vector_at(point, self.axis, start, lanes), loop.index * lanes - self.first)
        if rest:
            with b.when(self.stop.eq(self.axis.extent)):
                body(vector_at(point, self.axis, ZERO + whole * lanes, rest), whole * lanes - self.first)
