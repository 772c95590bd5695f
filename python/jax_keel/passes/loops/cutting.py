"""Copies ops into a region in which they work on one stretch of an independent axis."""

from __future__ import annotations

from collections.abc import Sequence

from jax_keel.ir import ops
from jax_keel.ir.axes import Shape
from jax_keel.ir.graph import Op, Value, clone

# How many views in a row come inside with their reader.
_MOST_VIEWS = 8


class Cutter:
    """The stretch has `length` positions from `offset` on, which is a value of the region."""

    def __init__(self, offset: Value, length: int) -> None:
        self.offset, self.length = offset, length
        self._zero = ops.index(0)
        # The region's parameter for each value from outside, and its own value for each result of a copied op.
        self.inputs: dict[Value, Value] = {}
        self.inner: dict[Value, Value] = {}
        self._parts: dict[tuple[Value, int], Value] = {}

    def corner(self, value: Value, axis: int) -> list[Value]:
        return [self.offset if at == axis else self._zero for at in range(value.rank)]

    def copy(self, op: Op, cuts: Sequence[int | None], axis: int | None) -> None:
        """`cuts` has the axis of each operand. Without an `axis`, the results keep their shapes."""
        operands = [self._part(operand, at) for operand, at in zip(op.operands, cuts, strict=True)]
        types = [(x.dtype, x.shape if axis is None else self._shortened(x, axis)) for x in op.results]
        self.inner.update(zip(op.results, op.like(operands, types).results, strict=True))

    def _shortened(self, value: Value, axis: int) -> Shape:
        return (*value.shape[:axis], self.length, *value.shape[axis + 1 :])

    def _whole(self, value: Value, depth: int = 0) -> Value:
        """A view comes inside with its reader, or it would have to be stored."""
        op = value.producer
        is_free = isinstance(op, (ops.StridedView, ops.Iota)) and not isinstance(op, ops.Pack)
        if depth < _MOST_VIEWS and (is_free or (isinstance(op, ops.Constant) and value.size == 1)):
            return clone(op, [self._whole(operand, depth + 1) for operand in op.operands]).result
        return self.inputs.setdefault(value, Value(*value.type))

    def _part(self, value: Value, axis: int | None) -> Value:
        if value in self.inner:
            return self.inner[value]
        if axis is None:
            return self._whole(value)
        if (value, axis) not in self._parts:
            op, shape = value.producer, self._shortened(value, axis)
            if isinstance(op, ops.BroadcastInDim) and op.axis_map().sources(axis) == [None]:
                part = ops.broadcast_in_dim(self._whole(op.operand), shape, op.broadcast_dimensions)
            else:
                part = ops.dynamic_slice(self._whole(value), self.corner(value, axis), shape)
            self._parts[value, axis] = part
        return self._parts[value, axis]
