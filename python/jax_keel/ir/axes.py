"""Axis maps: which element of each operand an op reads for each element of its result."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

Shape = tuple[int, ...]
Axes = tuple[int, ...]


class Along(NamedTuple):
    """An index along one axis of an operand: `offset + sum(stride * point[axis])`, for each (axis, stride)."""

    terms: tuple[tuple[int, int], ...] = ()
    offset: int = 0


# The index is zero, or comes from data.
FIXED = Along()
_FOLLOWING = [Along(((axis, 1),)) for axis in range(128)]


def following(axes: Iterable[int | None]) -> list[Along]:
    """Indices that equal the point's along these axes. None stands for `FIXED`."""
    return [FIXED if axis is None else _FOLLOWING[axis] for axis in axes]


@dataclass(slots=True)
class AxisMap:
    """An op does one step of work at each point of `shape`. Its results have the axes that are not `folded`.

    `reads` has, for each operand, an index along each of its axes. That is all there is to a strided view or a fold.
    Other ops add to these indices, or guard them, but only along axes that are `mixed` or whose extent they change.
    """

    shape: Shape
    operand_shapes: Sequence[Shape]
    reads: Sequence[Sequence[Along]]
    folded: Axes = ()
    # Along these, elements interact or depend on their position in a way that `reads` does not show.
    mixed: Container[int] = ()

    def sources(self, result_axis: int) -> list[int | None] | None:
        """The axis of each operand that runs in step with an axis of the result, or None for an operand without one.

        The op then does the same independent work at each position, so it can be cut or batched along that axis.
        Gives None if it cannot.
        """
        axis = [k for k in range(len(self.shape)) if k not in self.folded][result_axis] if self.folded else result_axis
        if axis in self.mixed:
            return None
        found: list[int | None] = []
        for shape, indices in zip(self.operand_shapes, self.reads, strict=True):
            found.append(None)
            for own, index in enumerate(indices):
                if index is FIXED:
                    continue
                if index == _FOLLOWING[axis] and shape[own] == self.shape[axis] and found[-1] is None:
                    found[-1] = own
                elif axis in [term[0] for term in index.terms]:
                    return None
        return found

    def follow(self, slot: int, own: int) -> list[int | None] | None:
        """The `sources` that include this axis of an operand, and after them the axis of the result that they are for.

        The slots after the operands' stand for the results.
        """
        for axis in range(len(self.shape) - len(self.folded)):
            if (sources := self.sources(axis)) is not None and [*sources, axis][min(slot, len(sources))] == own:
                return [*sources, axis]
        return None

    def locate(self, slot: int, point: Sequence[Any], zero: Any) -> tuple[Any, ...]:
        """Where operand `slot` is read at a point. Indices may be symbols or NumPy arrays: they only add and scale."""
        place = []
        for terms, offset in self.reads[slot]:
            index = zero
            for axis, stride in terms:
                term = point[axis] if stride == 1 else point[axis] * stride
                index = term if index is zero else index + term
            place.append(index + offset if offset else index)
        return tuple(place)
