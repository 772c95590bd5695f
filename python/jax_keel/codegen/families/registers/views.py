"""Views whose indices are known while compiling. They rearrange references, and generate no code."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from jax_keel.codegen.families.registers.bank import Array
from jax_keel.ir.axes import Shape
from jax_keel.ir.graph import Op


def _broadcast(op: Op, operands: Sequence[Array], shape: Shape) -> Array:
    array, axes = operands[0], op.broadcast_dimensions
    if array.size == 1:
        return np.full(shape, array.item())
    extents = dict(zip(axes, array.shape, strict=True))
    ordered = array.transpose(np.argsort(axes)).reshape([extents.get(axis, 1) for axis in range(len(shape))])
    return np.broadcast_to(ordered, shape)


def _windows(op: Op, operands: Sequence[Array], shape: Shape) -> Array:
    places = list(np.indices(shape))
    rank = operands[0].ndim
    steps = zip(op.dimensions, places[rank:], op.window_strides, op.window_dilations, strict=True)
    for axis, within, stride, dilation in steps:
        places[axis] = places[axis] * stride + within * dilation
    return operands[0][tuple(places[:rank])]


def _pad(op: Op, operands: Sequence[Array], shape: Shape) -> Array:
    result, array = np.full(shape, operands[1].item()), operands[0]
    steps = zip(array.shape, op.edge_padding_low, op.interior_padding, strict=True)
    places = [low + np.arange(extent) * (gap + 1) for extent, low, gap in steps]
    kept = [(at >= 0) & (at < extent) for at, extent in zip(places, shape, strict=True)]
    result[np.ix_(*[at[keep] for at, keep in zip(places, kept, strict=True)])] = array[np.ix_(*kept)]
    return result


# Each takes the op, its operands and the result's shape.
STATIC_VIEWS: dict[str, Callable[[Op, Sequence[Array], Shape], Array]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda op, arrays, _: np.concatenate(arrays, op.dimension),
    "pad": _pad,
    "reshape": lambda op, arrays, shape: arrays[0].reshape(shape),
    "reverse": lambda op, arrays, _: np.flip(arrays[0], op.dimensions),
    "slice": lambda op, arrays, _: arrays[0][tuple(map(slice, op.start_indices, op.limit_indices, op.strides))],
    "transpose": lambda op, arrays, _: arrays[0].transpose(op.permutation),
    "windows": _windows,
}
