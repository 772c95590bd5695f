"""Views: each element of the result is an element of an operand. One that would change nothing gives its operand."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jax_keel.ir.axes import Along, Axes, AxisMap, following
from jax_keel.ir.graph import Op, Type, Value


class View(Op):
    @property
    def arrays(self) -> list[Value]:
        """The leading operands, whose elements it passes on. The others are indices."""
        return self.operands[:1]


class StridedView(View):
    """A view of one operand at indices that are known while compiling.

    Its axis map is all that the compiler needs to know of it. Only a reshape has indices that are no plain sums.
    """

    def is_valid(self) -> bool:
        """Every index stays within the operand."""
        shape, (indices,) = self.result.shape, self.axis_map().reads
        for extent, (terms, offset) in zip(self.operand.shape, indices, strict=True):
            reaches = [stride * (shape[axis] - 1) for axis, stride in terms]
            low, high = (offset + sum(pick(reach, 0) for reach in reaches) for pick in (min, max))
            if low < 0 or high >= extent:
                return False
        return self.operand.dtype is self.result.dtype


class Reshape(StridedView, name="reshape"):
    def is_valid(self) -> bool:
        return (self.operand.dtype, self.operand.size) == (self.result.dtype, self.result.size)

    def axis_map(self) -> AxisMap:
        """Axes that are neither split nor merged pass through."""
        old, new = self.operand.shape, self.result.shape
        places = {(math.prod(new[:axis]), extent): axis for axis, extent in enumerate(new)}
        axes = [places.pop((math.prod(old[:axis]), extent), None) for axis, extent in enumerate(old)]
        return self._axis_map(following(axes), mixed=[axis for axis in range(len(new)) if axis not in axes])


class Transpose(StridedView, name="transpose"):
    permutation: Axes

    def infer(self) -> list[Type]:
        return [(self.operand.dtype, tuple([self.operand.shape[axis] for axis in self.permutation]))]

    def axis_map(self) -> AxisMap:
        return self._axis_map(following(map(self.permutation.index, range(len(self.permutation)))))


class Encoding(NamedTuple):
    """How an array's elements lie in memory: its axes from major to minor.

    With `panel`, the minor axis is cut into panels of so many elements, and an axis that counts them comes first.
    """

    order: Axes
    panel: int = 0

    def places(self, axes: Sequence[int]) -> Axes:
        """Where these axes of the array are among those of what is stored."""
        return tuple([self.order.index(axis) + bool(self.panel) for axis in axes])


class Pack(Transpose):
    """A copy that is wanted for its encoding. Its result has the shape of what is stored."""

    @property
    def label(self) -> str:
        return "pack"


class BroadcastInDim(StridedView, name="broadcast_in_dim"):
    broadcast_dimensions: Axes

    def is_valid(self) -> bool:
        axes = self.broadcast_dimensions
        fits = all(n in (1, self.result.shape[axis]) for n, axis in zip(self.operand.shape, axes, strict=True))
        return fits and len(set(axes)) == len(axes) and super().is_valid()

    def axis_map(self) -> AxisMap:
        shape, pairs = self.result.shape, zip(self.operand.shape, self.broadcast_dimensions, strict=True)
        return self._axis_map(following([axis if extent == shape[axis] else None for extent, axis in pairs]))


class Slice(StridedView, name="slice"):
    start_indices: Axes
    strides: Axes
    spelling = ("start_indices", "limit_indices", "strides")

    @property
    def limit_indices(self) -> Axes:
        steps = zip(self.start_indices, self.result.shape, self.strides, strict=True)
        return tuple([start + max((count - 1) * stride + 1, 0) for start, count, stride in steps])

    def axis_map(self) -> AxisMap:
        steps = enumerate(zip(self.start_indices, self.strides, strict=True))
        return self._axis_map([Along(((axis, stride),), start) for axis, (start, stride) in steps])


class Reverse(StridedView, name="reverse"):
    dimensions: Axes

    def infer(self) -> list[Type]:
        return [self.operand.type]

    def axis_map(self) -> AxisMap:
        indices = following(range(self.operand.rank))
        for axis in self.dimensions:
            indices[axis] = Along(((axis, -1),), self.operand.shape[axis] - 1)
        return self._axis_map(indices)


class Windows(StridedView, name="windows"):
    """Each of `dimensions` counts the positions of a window, and one new trailing axis for each counts within it."""

    dimensions: Axes
    window_strides: Axes
    window_dilations: Axes
    is_stablehlo = False

    @property
    def window_dimensions(self) -> Axes:
        return self.result.shape[self.operand.rank :]

    def axis_map(self) -> AxisMap:
        indices = following(range(self.operand.rank))
        steps = zip(self.dimensions, self.window_strides, self.window_dilations, strict=True)
        for within, (axis, stride, dilation) in enumerate(steps, self.operand.rank):
            indices[axis] = Along(((axis, stride), (within, dilation)))
        return self._axis_map(indices)


class Pad(View, name="pad"):
    """The second operand is the fill, of rank 0. Edge padding may be negative."""

    edge_padding_low: Axes
    edge_padding_high: Axes
    interior_padding: Axes

    @property
    def arrays(self) -> list[Value]:
        return self.operands

    @property
    def paddings(self) -> list[tuple[int, int, int]]:
        return list(zip(self.edge_padding_low, self.edge_padding_high, self.interior_padding, strict=True))

    def infer(self) -> list[Type]:
        spans = zip(self.operand.shape, self.paddings, strict=True)
        return [(self.operand.dtype, tuple([low + n + max(n - 1, 0) * gap + high for n, (low, high, gap) in spans]))]

    def axis_map(self) -> AxisMap:
        padded = [axis for axis, padding in enumerate(self.paddings) if any(padding)]
        return self._axis_map(following(range(self.operand.rank)), mixed=padded)


class Concatenate(View, name="concatenate"):
    dimension: int

    @property
    def arrays(self) -> list[Value]:
        return self.operands

    def infer(self) -> list[Type]:
        shape = list(self.operand.shape)
        shape[self.dimension] = sum(part.shape[self.dimension] for part in self.operands)
        return [(self.operand.dtype, tuple(shape))]

    def is_valid(self) -> bool:
        return len({(x.dtype, x.shape[: self.dimension], x.shape[self.dimension + 1 :]) for x in self.operands}) == 1

    def axis_map(self) -> AxisMap:
        return self._axis_map(*[following(range(x.rank)) for x in self.operands], mixed=[self.dimension])


def rearranged(view: Op, array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """A strided view of a NumPy array. Where `shape` is cut short along an independent axis, so is the array."""
    if isinstance(view, Reshape):
        return array.reshape(shape)
    if array.size == 1:
        return np.full(shape, array.reshape(()))
    return np.broadcast_to(array[view.axis_map().locate(0, np.indices(shape, sparse=True), 0)], shape)


def reshape(x: Value, shape: Sequence[int]) -> Value:
    return x if x.shape == tuple(shape) else Reshape([x], [(x.dtype, tuple(shape))]).result


def transpose(x: Value, permutation: Sequence[int]) -> Value:
    permutation = tuple(permutation)
    return x if permutation == tuple(range(x.rank)) else Transpose([x], permutation=permutation).result


def pack(x: Value, encoding: Encoding) -> Value:
    if not encoding.panel:
        return Pack([x], permutation=encoding.order).result
    *others, cut = encoding.order
    split = reshape(x, (*x.shape[:cut], x.shape[cut] // encoding.panel, encoding.panel, *x.shape[cut + 1 :]))
    return Pack([split], permutation=(cut, *[axis + (axis > cut) for axis in others], cut + 1)).result


def broadcast_in_dim(x: Value, shape: Sequence[int], dimensions: Sequence[int]) -> Value:
    shape, dimensions = tuple(shape), tuple(dimensions)
    if x.shape == shape and dimensions == tuple(range(x.rank)):
        return x
    return BroadcastInDim([x], [(x.dtype, shape)], broadcast_dimensions=dimensions).result


def reverse(x: Value, dimensions: Sequence[int]) -> Value:
    dimensions = tuple(sorted(axis for axis in dimensions if x.shape[axis] > 1))
    return Reverse([x], dimensions=dimensions).result if dimensions else x


def slice(x: Value, starts: Sequence[int], limits: Sequence[int], strides: Sequence[int] | None = None) -> Value:
    strides = (1,) * x.rank if strides is None else tuple(strides)
    shape = tuple([len(range(*bounds)) for bounds in zip(starts, limits, strides, strict=True)])
    if shape == x.shape:
        return x
    return Slice([x], [(x.dtype, shape)], start_indices=tuple(starts), strides=strides).result


def slice_axis(x: Value, axis: int, start: int, limit: int, stride: int = 1) -> Value:
    starts, limits, strides = [0] * x.rank, list(x.shape), [1] * x.rank
    starts[axis], limits[axis], strides[axis] = start, limit, stride
    return slice(x, starts, limits, strides)


def windows(
    x: Value, dimensions: Sequence[int], sizes: Sequence[int], strides: Sequence[int], dilations: Sequence[int]
) -> Value:
    if not dimensions:
        return x
    shape = list(x.shape)
    for axis, size, stride, dilation in zip(dimensions, sizes, strides, dilations, strict=True):
        shape[axis] = max((shape[axis] - (size - 1) * dilation - 1) // stride + 1, 0)
    axes, steps, gaps, types = tuple(dimensions), tuple(strides), tuple(dilations), [(x.dtype, (*shape, *sizes))]
    return Windows([x], types, dimensions=axes, window_strides=steps, window_dilations=gaps).result


def pad(x: Value, fill: Value, low: Sequence[int], high: Sequence[int], interior: Sequence[int] | None = None) -> Value:
    gaps = tuple([gap if n > 1 else 0 for gap, n in zip(interior or [0] * x.rank, x.shape, strict=True)])
    if not (any(low) or any(high) or any(gaps)):
        return x
    return Pad([x, fill], edge_padding_low=tuple(low), edge_padding_high=tuple(high), interior_padding=gaps).result


def concatenate(parts: Sequence[Value], dimension: int) -> Value:
    parts = [part for part in parts if part.shape[dimension]] or list(parts[:1])
    return parts[0] if len(parts) == 1 else Concatenate(parts, dimension=dimension).result
