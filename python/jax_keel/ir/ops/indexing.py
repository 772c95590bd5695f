"""Reads and writes at indices that come from data. A window that does not fit is moved, or by a scatter dropped."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from jax_keel.ir.axes import Along, Axes, AxisMap, Shape, following
from jax_keel.ir.graph import Op, Type, Value, types_of
from jax_keel.ir.ops.folds import Combiner, Combining, combiner_region
from jax_keel.ir.ops.views import View, reshape, slice_axis


def _others(rank: int, excluded: Iterable[int]) -> list[int]:
    return sorted(set(range(rank)).difference(excluded))


def _picking(rank: int, axes: dict[int, int]) -> list[Along]:
    return following(map(axes.get, range(rank)))


def _is_window(whole: Value, part: Value, starts: list[Value]) -> bool:
    fits = all(inner <= outer for inner, outer, _ in zip(part.shape, whole.shape, starts, strict=True))
    return fits and whole.dtype is part.dtype and all(not x.shape and x.dtype.is_integer for x in starts)


class DynamicSlice(View, name="dynamic_slice"):
    """The operands are an array, then a start for each axis."""

    spelling = ("slice_sizes",)

    @property
    def slice_sizes(self) -> Shape:
        return self.result.shape

    def is_valid(self) -> bool:
        return _is_window(self.operand, self.result, self.operands[1:])

    def axis_map(self) -> AxisMap:
        return self._axis_map(following(range(self.result.rank)))


class DynamicUpdateSlice(Op, name="dynamic_update_slice"):
    """The operands are an array, the update, then a start for each axis."""

    def infer(self) -> list[Type]:
        return [self.operand.type]

    def is_valid(self) -> bool:
        return _is_window(self.operand, self.operands[1], self.operands[2:])

    def iteration_space(self) -> tuple[Shape, Axes]:
        return self.operands[1].shape, ()

    def axis_map(self) -> AxisMap:
        return self._axis_map(*[following(range(self.result.rank))] * 2)


class Gather(View, name="gather"):
    offset_dims: Axes
    collapsed_slice_dims: Axes
    start_index_map: Axes
    index_vector_dim: int
    operand_batching_dims: Axes = ()
    start_indices_batching_dims: Axes = ()
    spelling = ("dimension_numbers", "slice_sizes", "indices_are_sorted")

    @property
    def offsets(self) -> dict[int, int]:
        """The result's axis for each axis of the operand along which a window extends."""
        dropped = (*self.collapsed_slice_dims, *self.operand_batching_dims)
        return dict(zip(_others(self.operand.rank, dropped), self.offset_dims, strict=True))

    @property
    def slice_sizes(self) -> Shape:
        offsets, shape = self.offsets, self.result.shape
        return tuple([shape[offsets[k]] if k in offsets else min(n, 1) for k, n in enumerate(self.operand.shape)])

    def is_valid(self) -> bool:
        batch = [n for axis, n in enumerate(self.operands[1].shape) if axis != self.index_vector_dim]
        fits = all(size <= extent for size, extent in zip(self.slice_sizes, self.operand.shape, strict=True))
        return fits and batch == [n for axis, n in enumerate(self.result.shape) if axis not in self.offset_dims]

    def axis_map(self) -> AxisMap:
        """An index vector is read from its first component on."""
        operand, indices = self.operands
        own = _others(indices.rank, [self.index_vector_dim])
        batch = dict(zip(own, _others(self.result.rank, self.offset_dims), strict=True))
        paired = zip(self.operand_batching_dims, self.start_indices_batching_dims, strict=True)
        axes = self.offsets | {axis: batch[index_axis] for axis, index_axis in paired}
        return self._axis_map(_picking(operand.rank, axes), _picking(indices.rank, batch))


class Scatter(Combining, name="scatter"):
    """The operands are the arrays, the indices, then the updates of each array."""

    update_window_dims: Axes
    inserted_window_dims: Axes
    scatter_dims_to_operand_dims: Axes
    index_vector_dim: int
    input_batching_dims: Axes = ()
    scatter_indices_batching_dims: Axes = ()
    unique_indices: bool = False
    indices_are_sorted: bool = False
    spelling = ("scatter_dimension_numbers", "unique_indices", "indices_are_sorted")

    @property
    def offsets(self) -> dict[int, int]:
        """The result's axis for each axis of the updates along which a window extends."""
        dropped = (*self.inserted_window_dims, *self.input_batching_dims)
        return dict(zip(self.update_window_dims, _others(self.operand.rank, dropped), strict=True))

    @property
    def window(self) -> list[int]:
        """With an extent for every axis of the result."""
        extents = {axis: self.operands[-1].shape[own] for own, axis in self.offsets.items()}
        return [extents.get(axis, 1) for axis in range(self.operand.rank)]

    def infer(self) -> list[Type]:
        return types_of(self.operands[: len(self.operands) // 2])

    def axis_map(self) -> AxisMap:
        count, rank = len(self.results), self.result.rank
        indices, updates = self.operands[count], self.operands[-1]
        batch = dict(zip(self.scatter_indices_batching_dims, self.input_batching_dims, strict=True))
        pairs = zip(_others(updates.rank, self.update_window_dims), _others(indices.rank, [self.index_vector_dim]))
        axes = self.offsets | {own: batch[index_axis] for own, index_axis in pairs if index_axis in batch}
        arrays, parts = [following(range(rank))] * count, [_picking(updates.rank, axes)] * count
        return self._axis_map(*arrays, _picking(indices.rank, batch), *parts, mixed=self.inserted_window_dims)


def dynamic_slice(x: Value, starts: Sequence[Value], sizes: Sequence[int]) -> Value:
    return x if tuple(sizes) == x.shape else DynamicSlice([x, *starts], [(x.dtype, tuple(sizes))]).result


def dynamic_update_slice(x: Value, update: Value, starts: Sequence[Value]) -> Value:
    return update if update.shape == x.shape else DynamicUpdateSlice([x, update, *starts]).result


def gather(
    x: Value, indices: Value, *, slice_sizes: Sequence[int], index_vector_dim: int, **axes: Sequence[int]
) -> Value:
    """`axes` are the other attributes of `Gather`."""
    numbers: dict[str, Any] = {key: tuple(value) for key, value in axes.items()}
    dropped = (*numbers["collapsed_slice_dims"], *numbers.get("operand_batching_dims", ()))
    shape = [extent for axis, extent in enumerate(indices.shape) if axis != index_vector_dim]
    for position, axis in zip(numbers["offset_dims"], _others(x.rank, dropped), strict=True):
        shape.insert(position, slice_sizes[axis])
    return Gather([x, indices], [(x.dtype, tuple(shape))], index_vector_dim=index_vector_dim, **numbers).result


def scatter(x: Value, indices: Value, updates: Value, combiner: Combiner, /, **attributes: Any) -> Value:
    """`attributes` are those of `Scatter`. A combiner among them gives way to the one that is named."""
    numbers: dict[str, Any] = {key: tuple(x) if isinstance(x, list) else x for key, x in attributes.items()}
    numbers["combiner"] = combiner
    return Scatter([x, indices, updates], None, [combiner_region(combiner, x.dtype)], **numbers).result


def index_component(indices: Value, axis: int, position: int) -> Value:
    """One coordinate of every index vector."""
    if axis == indices.rank:
        return indices
    shape = indices.shape[:axis] + indices.shape[axis + 1 :]
    return reshape(slice_axis(indices, axis, position, position + 1), shape)
