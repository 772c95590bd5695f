"""Writes the loops over a list of axes, or over a share of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from jax_keel.codegen import index as indexing
from jax_keel.codegen.builder import KernelBuilder
from jax_keel.codegen.index import ZERO, Atom, Axis, Index
from jax_keel.codegen.instructions import Reg
from jax_keel.codegen.machine import I64, U64
from jax_keel.codegen.nest.loops import Loops
from jax_keel.codegen.point import counter, lane_index


@dataclass(frozen=True)
class Place:
    """Where the loops stand. `lanes` is None until the vector axis is entered."""

    axes: dict[Atom, Index]
    lanes: int | None = None
    mask: Reg | None = None


@dataclass(frozen=True)
class Parts:
    """The outer `depth` loops, cut into `count` parts of `length` trips of the last of them."""

    depth: int
    length: int
    count: int


Visit = Callable[[Place, list[Reg]], list[Reg]]


class Sweeper:
    def __init__(self, b: KernelBuilder, loops: Loops) -> None:
        self.b = b
        self.loops = loops

    def trips(self, axis: Axis) -> int:
        return -(-axis.extent // self.loops.lanes) if axis is self.loops.vector else axis.extent

    def cut(self, axes: Sequence[Axis], wanted: int) -> Parts:
        """Into at least `wanted` parts, if there are that many trips."""
        if not axes:
            return Parts(0, 1, 1)
        depth, count = 1, self.trips(axes[0])
        if count >= wanted or self.b.generic:
            return Parts(1, 1, count)
        while depth < len(axes) and count < wanted:
            trips = self.trips(axes[depth])
            length = max(trips // -(-wanted // count), 1)
            if length * self.loops.lanes < 256 and depth == len(axes) - 1 and count >= 16:
                break
            depth, count = depth + 1, count * -(-trips // length)
            if length > 1:
                return Parts(depth, length, count)
        return Parts(depth, 1, count)

    def share(
        self, axes: Sequence[Axis], parts: Parts, begin: Reg, end: Reg, place: Place, carried: list[Reg], visit: Visit
    ) -> list[Reg]:
        """Visits the places of parts [begin, end), of which there is at least one."""
        if parts.depth == 0:
            return visit(place, carried)
        if parts.depth == 1:
            return self._over(axes, begin, end, place, carried, visit)
        b, last = self.b, axes[parts.depth - 1]
        with b.loop(begin, end, carried=carried) as loop:
            counts = [*map(self.trips, axes[: parts.depth - 1]), -(-self.trips(last) // parts.length)]
            number = loop.index.bitcast(U64)
            digits = [(number // math.prod(counts[at + 1 :]) % count).bitcast(I64) for at, count in enumerate(counts)]

            def enter(depth: int, place: Place, carried: list[Reg]) -> list[Reg]:
                if depth < parts.depth - 1 or parts.length == 1:
                    if depth == parts.depth:
                        return self.sweep(axes[depth:], place, carried, visit)
                    return self._at(axes[depth], digits[depth], place, carried, lambda *x: enter(depth + 1, *x))
                first = digits[depth] * parts.length
                stop = b.minimum(first + parts.length, self.trips(last))
                return self._over(axes[depth:], first, stop, place, carried, visit)

            loop.next = enter(0, place, loop.carried)
        return loop.results

    def sweep(self, axes: Sequence[Axis], place: Place, carried: list[Reg], visit: Visit) -> list[Reg]:
        """Visits every place."""
        if not axes:
            return visit(place, carried)
        b, lanes = self.b, self.loops.lanes if axes[0] is self.loops.vector else 1
        trips = (b.extent(axes[0].extent) + (lanes - 1)) // lanes if b.generic else b.extent(self.trips(axes[0]))
        return self._over(axes, b.constant(I64, 0), trips, place, carried, visit)

    def _whole_trips(self, axis: Axis) -> int:
        """The trips that the main code makes, which leaves at most one to a tail."""
        loops = self.loops
        return axis.extent // loops.lanes if axis is loops.vector and not loops.is_masked else self.trips(axis)

    def _main(self, axis: Axis, trip: Reg, place: Place) -> Place:
        b, loops = self.b, self.loops
        trips = self._whole_trips(axis)
        index = counter(trip, trips) if trip.constant is None else ZERO + int(trip.constant)
        if axis is not loops.vector:
            return replace(place, axes={**place.axes, axis: index})
        mask = b.first_lanes(b.extent(axis.extent) - trip * loops.lanes, loops.lanes) if loops.is_masked else None
        first = counter(trip * loops.lanes, trips * loops.lanes) if b.generic else index * loops.lanes
        return Place({**place.axes, axis: first + lane_index(loops.lanes)}, loops.lanes, mask)

    def _tail(self, axis: Axis, place: Place) -> Place:
        """Where masks are dear, the tail is a vector of just the lanes that are left."""
        lanes, left = self.loops.lanes, axis.extent % self.loops.lanes
        mask = self.b.first_lanes(left, lanes) if self.b.target.cheap_masks else None
        lanes = left if mask is None else lanes
        return Place({**place.axes, axis: lane_index(lanes) + (axis.extent - left)}, lanes, mask)

    def _at(self, axis: Axis, trip: Reg, place: Place, carried: list[Reg], visit: Visit) -> list[Reg]:
        whole = self._whole_trips(axis)
        if whole in (0, self.trips(axis)):
            return visit(self._main(axis, trip, place) if whole else self._tail(axis, place), carried)
        return self.b.choose(
            trip < whole,
            lambda: visit(self._main(axis, trip, place), carried),
            lambda: visit(self._tail(axis, place), carried),
        )

    def _over(
        self, axes: Sequence[Axis], begin: Reg, end: Reg, place: Place, carried: list[Reg], visit: Visit
    ) -> list[Reg]:
        """Trips [begin, end) of the first axis, and all of the others."""
        b, axis = self.b, axes[0]
        whole = self._whole_trips(axis)

        def main(stop: Reg) -> list[Reg]:
            if whole == 1 and not b.generic:
                return self.sweep(axes[1:], self._main(axis, b.constant(I64, 0), place), carried, visit)
            with b.loop(begin, stop, carried=carried) as loop:
                loop.next = self.sweep(axes[1:], self._main(axis, loop.index, place), loop.carried, visit)
            return loop.results

        def tail(carried: list[Reg]) -> list[Reg]:
            return self.sweep(axes[1:], self._tail(axis, place), carried, visit)

        if whole == self.trips(axis):
            return main(end)
        if not whole:
            return tail(carried)
        if end.constant is not None and begin.constant is not None:
            return tail(main(b.constant(I64, whole)))
        after = b.choose(begin < whole, lambda: main(b.minimum(end, whole)), lambda: carried)
        return b.choose(end > whole, lambda: tail(after), lambda: after)


def resolve(loops: Loops, axes: dict[Atom, Index], *, reduced: bool) -> dict[Atom, Index]:
    """The body's own kept or reduced axes, at a place of the loops."""
    mine = loops.reduced if reduced else loops.kept
    return {
        axis: indexing.substitute(index, axes)
        for axis, index in loops.bindings.items()
        if all(atom in mine for atom in index.terms)
    }
