"""Writes the loops over a list of axes, or over a share of them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from jax_keel.codegen import index as indexing
from jax_keel.codegen.access import Counter
from jax_keel.codegen.builder import KernelBuilder
from jax_keel.codegen.families.nest.loops import Loops
from jax_keel.codegen.index import ZERO, Atom, Axis, Index
from jax_keel.codegen.llvm.instructions import Reg
from jax_keel.codegen.point import counter, lane_index
from jax_keel.codegen.types import I64, U64
from jax_keel.machine.splitting import COSTLY_CHUNKS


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


@dataclass(frozen=True)
class Runs:
    """What is carried goes through `end` after at most `visits` visits, and after the last."""

    visits: int
    end: Callable[[list[Reg]], list[Reg]]


@dataclass(frozen=True)
class _Piece:
    """Trips [first, stop) of a loop, which have one body. The first is at element `start`, and each takes `step`."""

    first: int
    stop: int
    start: int = 0
    step: int = 1
    is_whole: bool = False


def _vector_pieces(loops: Loops) -> list[_Piece]:
    """Between any two breaks: the whole vectors, and then one trip for what is left."""
    assert loops.vector
    if loops.is_masked:
        return [_Piece(0, -(-loops.vector.extent // loops.lanes), 0, loops.lanes)]
    pieces, first = [], 0
    for start, stop in itertools.pairwise([0, *loops.breaks, loops.vector.extent]):
        whole, left = divmod(stop - start, loops.lanes)
        for count, at, step in ((whole, start, loops.lanes), (left > 0, stop - left, left)):
            if count:
                pieces.append(_Piece(first, first + count, at, step))
                first += count
    return pieces


class Sweeper:
    def __init__(self, b: KernelBuilder, loops: Loops, runs: Runs | None = None) -> None:
        self.b = b
        self.runs = runs
        self.loops = loops
        self._vector_pieces = _vector_pieces(loops) if loops.vector else []

    def _pieces(self, axis: Axis) -> list[_Piece]:
        return self._vector_pieces if axis is self.loops.vector else [_Piece(0, axis.extent)]

    def trips(self, axis: Axis) -> int:
        return self._pieces(axis)[-1].stop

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
            if length * self.loops.lanes < 256 and depth == len(axes) - 1 and count >= COSTLY_CHUNKS:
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
            return self.sweep([], place, carried, visit)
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
            return self.runs.end(visit(place, carried)) if self.runs else visit(place, carried)
        b, lanes = self.b, self.loops.lanes if axes[0] is self.loops.vector else 1
        trips = (b.extent(axes[0].extent) + (lanes - 1)) // lanes if b.generic else b.extent(self.trips(axes[0]))
        return self._over(axes, b.constant(I64, 0), trips, place, carried, visit)

    def _enter(self, axis: Axis, piece: _Piece, trip: Reg, place: Place) -> Place:
        b, loops = self.b, self.loops
        if b.generic:
            first = counter(trip * piece.step, piece.stop * piece.step)
        elif piece.stop - piece.first == 1:
            first = ZERO + piece.start
        else:
            first = (Index({Counter(trip, piece.first, piece.stop - 1): 1}) - piece.first) * piece.step + piece.start
        if axis is not loops.vector:
            return replace(place, axes={**place.axes, axis: first})
        lanes, mask = piece.step, None
        if loops.is_masked and not piece.is_whole:
            mask = b.first_lanes(b.extent(axis.extent) - trip * lanes, lanes)
        elif 1 < lanes < loops.lanes and loops.masks_tail:
            lanes, mask = loops.lanes, b.first_lanes(lanes, loops.lanes)
        return Place({**place.axes, axis: first + lane_index(lanes)}, lanes, mask)

    def _at(self, axis: Axis, trip: Reg, place: Place, carried: list[Reg], visit: Visit) -> list[Reg]:
        def among(piece: _Piece, *later: _Piece) -> list[Reg]:
            if not later:
                return visit(self._enter(axis, piece, trip, place), carried)
            return self.b.choose(trip < piece.stop, lambda: among(piece), lambda: among(*later))

        return among(*self._pieces(axis))

    def _over(
        self, axes: Sequence[Axis], begin: Reg, end: Reg, place: Place, carried: list[Reg], visit: Visit
    ) -> list[Reg]:
        """Trips [begin, end) of the first axis, and all of the others."""
        b, axis = self.b, axes[0]

        def run(piece: _Piece, first: Reg, stop: Reg, carried: list[Reg]) -> list[Reg]:
            if piece.stop - piece.first == 1 and not b.generic:
                return self.sweep(axes[1:], self._enter(axis, piece, first, place), carried, visit)
            if self.runs and len(axes) == 1:
                with b.loop(first, stop, self.runs.visits, carried) as outer:
                    end = b.minimum(outer.index + self.runs.visits, stop)
                    with b.loop(outer.index, end, carried=outer.carried) as loop:
                        loop.next = visit(self._enter(axis, piece, loop.index, place), loop.carried)
                    outer.next = self.runs.end(loop.results)
                return outer.results
            with b.loop(first, stop, carried=carried) as loop:
                loop.next = self.sweep(axes[1:], self._enter(axis, piece, loop.index, place), loop.carried, visit)
            return loop.results

        def run_shared(piece: _Piece, carried: list[Reg]) -> list[Reg]:
            first, stop = b.maximum(begin, piece.first), b.minimum(end, piece.stop)
            return b.choose(first < stop, lambda: run(piece, first, stop, carried), lambda: carried)

        pieces = self._pieces(axis)
        if axis is self.loops.vector and self.loops.masks_last_only:
            (piece,) = pieces
            whole = b.extent(axis.extent) // piece.step
            stop, before = b.minimum(end, whole), carried
            most = b.choose(
                begin < stop, lambda: run(replace(piece, is_whole=True), begin, stop, before), lambda: before
            )
            last = self._enter(axis, piece, whole, place)
            return b.choose(end > whole, lambda: self.sweep(axes[1:], last, most, visit), lambda: most)
        if len(pieces) == 1:
            return run(pieces[0], begin, end, carried)
        for piece in pieces:
            if begin.constant is None or end.constant is None:
                carried = run_shared(piece, carried)
            else:
                carried = run(piece, b.constant(I64, piece.first), b.constant(I64, piece.stop), carried)
        return carried


def resolve(loops: Loops, axes: dict[Atom, Index], *, reduced: bool) -> dict[Atom, Index]:
    """The body's own kept or reduced axes, at a place of the loops."""
    mine = loops.reduced if reduced else loops.kept
    return {
        axis: indexing.substitute(index, axes)
        for axis, index in loops.bindings.items()
        if all(atom in mine for atom in index.terms)
    }
