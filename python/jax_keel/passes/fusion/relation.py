"""How the elements of a value line up with the points of a loop nest that reads it."""

from __future__ import annotations

from collections.abc import Container, Sequence

from jax_keel.ir import ops
from jax_keel.ir.graph import Op

# The nest's points in row-major order, as alternating runs of (extent, kept). The value has one element for each
# combination of the kept runs, in the same order.
Runs = tuple[tuple[int, bool], ...]
# None is any other relation.
Relation = Runs | None
# The k-th point reads the k-th element.
SAME: Runs = ()


def runs(shape: Sequence[int], dropped: Container[int]) -> Runs:
    found: list[tuple[int, bool]] = []
    for axis, extent in enumerate(shape):
        if extent != 1:
            kept = axis not in dropped
            if found and found[-1][1] == kept:
                found[-1] = (found[-1][0] * extent, kept)
            else:
                found.append((extent, kept))
    return SAME if len(found) == 1 and found[0][1] else tuple(found)


def through_view(view: Op, relation: Relation) -> Relation:
    """The relation of a view's first operand, given its result's."""
    if isinstance(view, ops.Reshape):
        return relation
    shape, operand = view.result.shape, view.operand
    if operand.size > view.result.size:
        return None
    # Each long axis of the operand must run, in order, along an axis of the result that is as long.
    kept: list[int] = []
    for extent, (terms, offset) in zip(operand.shape, view.axis_map().reads[0], strict=True):
        if extent != 1:
            (axis, stride), *others = terms or ((0, 0),)
            if others or offset or stride != 1 or shape[axis] != extent or (kept and axis <= kept[-1]):
                return None
            kept.append(axis)
    if operand.size == view.result.size:
        return relation
    return runs(shape, set(range(len(shape))).difference(kept)) if relation == SAME else None
