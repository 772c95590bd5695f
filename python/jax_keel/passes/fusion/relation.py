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
    operand, shape = view.operands[0], view.result.shape
    if isinstance(view, ops.BroadcastInDim):
        kept = [axis for axis, extent in zip(view.broadcast_dimensions, operand.shape, strict=True) if extent != 1]
        if kept != sorted(kept):
            return None
        if operand.size == view.result.size:
            return relation
        return runs(shape, set(range(len(shape))).difference(kept)) if relation == SAME else None
    if isinstance(view, ops.Transpose):
        moved = [axis for axis in view.permutation if operand.shape[axis] != 1]
        return relation if moved == sorted(moved) else None
    return None
