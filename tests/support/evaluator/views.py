"""Ops that make or move elements and compute none."""

import numpy as np

from support.evaluator.bounded import Bounded, is_uncertain, moved
from support.evaluator.maps import convert, reinterpret
from support.evaluator.table import meaning


@meaning("constant", elementwise=True)
def _constant(op):
    return Bounded(op.value)


def along(vector, axis, rank):
    return vector.reshape([-1 if other == axis else 1 for other in range(rank)])


@meaning("iota", "dynamic_iota")
def _iota(op, *_):
    result, axis = op.results[0], op.iota_dimension
    counts = Bounded(along(np.arange(result.shape[axis]), axis, len(result.shape)))
    return convert(counts, result.dtype.numpy).broadcast_to(result.shape)


@meaning("get_dimension_size")
def _dimension_size(op, x):
    return Bounded(np.int32(x.shape[op.dimension]))


@meaning("optimization_barrier", elementwise=True)
def _barrier(op, *operands):
    return operands


@meaning("reshape", "dynamic_reshape")
def _reshape(op, x, *_):
    return x.reshape(op.results[0].shape)


@meaning("unpack")
def _unpack(op, x):
    return unpacked(x, op.result)


def unpacked(stored, like):
    """The array of that value's type whose elements share these bytes, the first lowest."""
    bits = like.dtype.bits
    sources, shifts = np.divmod(np.arange(like.size) * bits, 8)
    each = stored.reshape(-1)[sources]
    codes = (each.value >> shifts & (1 << bits) - 1).astype(np.uint8)
    return Bounded(codes.view(like.dtype.numpy), each.error).reshape(like.shape)


def packed(array, bits):
    fields = np.unpackbits(array.reshape(-1, 1).view(np.uint8), axis=1, count=bits, bitorder="little")
    return np.packbits(fields, bitorder="little")


@meaning("view")
def _view(op, x):
    result = op.results[0]
    first, count = op.offset // x.dtype.itemsize, result.nbytes // x.dtype.itemsize
    return reinterpret(x.reshape(-1)[first : first + count], result.dtype.numpy).reshape(result.shape)


@meaning("transpose")
def _transpose(op, x):
    return x.transpose(op.permutation)


@meaning("broadcast")
def _broadcast(op, x):
    return x.broadcast_to(op.results[0].shape)


@meaning("broadcast_in_dim", "dynamic_broadcast_in_dim")
def _broadcast_in_dim(op, x, *_):
    shape, axes = op.results[0].shape, op.broadcast_dimensions
    if axes:
        extents = dict(zip(axes, x.shape, strict=True))
        x = x.transpose(np.argsort(axes)).reshape([extents.get(axis, 1) for axis in range(len(shape))])
    return x.broadcast_to(shape)


@meaning("reverse")
def _reverse(op, x):
    return moved(lambda array: np.flip(array, op.dimensions), x)


@meaning("slice")
def _slice(op, x):
    return x[tuple(map(slice, op.start_indices, op.limit_indices, op.strides))]


@meaning("real_dynamic_slice")
def _real_dynamic_slice(op, x, *bounds):
    return x[tuple(map(slice, *[bound.value.tolist() for bound in bounds]))]


@meaning("concatenate")
def _concatenate(op, *parts):
    return moved(lambda *arrays: np.concatenate(arrays, op.dimension), *parts)


def pad(x, fill, lows, highs, gaps):
    sources, targets, shape = [], [], []
    for extent, low, high, gap in zip(x.shape, lows, highs, gaps, strict=True):
        shape.append(max(low + extent + max(extent - 1, 0) * gap + high, 0))
        places = low + np.arange(extent) * (gap + 1)
        sources.append(np.flatnonzero((places >= 0) & (places < shape[-1])))
        targets.append(places[sources[-1]])

    def padded(array, scalar):
        whole = np.full(shape, scalar, array.dtype)
        whole[np.ix_(*targets)] = array[np.ix_(*sources)]
        return whole

    return moved(padded, x, fill)


@meaning("pad")
def _pad(op, x, fill):
    return pad(x, fill, op.edge_padding_low, op.edge_padding_high, op.interior_padding)


@meaning("dynamic_pad")
def _dynamic_pad(op, x, fill, *amounts):
    return pad(x, fill, *[amount.value.tolist() for amount in amounts])


def windows(x, axes, sizes, strides, dilations):
    """Each of the axes counts windows, and a new last axis for each counts within a window."""
    for axis, size, stride, dilation in zip(axes, sizes, strides, dilations, strict=True):
        places = np.arange(0, x.shape[axis] - (size - 1) * dilation, stride)[:, None] + np.arange(size) * dilation
        x = moved(lambda array: np.moveaxis(array.take(places, axis), axis + 1, -1), x)
    return x


@meaning("windows")
def _windows(op, x):
    return windows(x, op.dimensions, op.window_dimensions, op.window_strides, op.window_dilations)


def _clamped_window(shape, sizes, starts):
    firsts = [min(max(int(start.value), 0), n - size) for start, n, size in zip(starts, shape, sizes, strict=True)]
    return tuple(slice(first, first + size) for first, size in zip(firsts, sizes))


@meaning("dynamic_slice")
def _dynamic_slice(op, x, *starts):
    return x[_clamped_window(x.shape, op.slice_sizes, starts)].unsettled_where(is_uncertain(*starts))


def with_part(x, index, part):
    def updated(array, new):
        array = array.copy()
        array[index] = new
        return array

    return moved(updated, x, part)


@meaning("dynamic_update_slice")
def _dynamic_update_slice(op, x, update, *starts):
    window = _clamped_window(x.shape, update.shape, starts)
    return with_part(x, window, update).unsettled_where(is_uncertain(*starts))


def window_places(shape, indices, vector_axis, indexed_axes, batch_pairs, sizes):
    """For a gather or a scatter: the flat place of each element, by the batch axes of `indices` and then the window.

    Starts are clamped. The second result says which windows fit without that, and the third which are unsettled.
    """
    if vector_axis == len(indices.shape):
        indices = indices[..., None]
    indices = moved(lambda array: np.moveaxis(array, vector_axis, -1), indices)
    numbers = (np.minimum(indices.value, 2**62) if indices.dtype == np.uint64 else indices.value).astype(np.int64)
    batch, steps = indices.shape[:-1], [int(np.prod(shape[axis + 1 :])) for axis in range(len(shape))]
    places, fits = np.zeros(batch, np.int64), np.ones(batch, bool)
    for component, axis in enumerate(indexed_axes):
        start = numbers[..., component].clip(0, shape[axis] - sizes[axis])
        places, fits = places + start * steps[axis], fits & (start == numbers[..., component])
    for axis, paired in batch_pairs:
        paired -= paired > vector_axis
        places = places + along(np.arange(batch[paired]), paired, len(batch)) * steps[axis]
    for size, step in zip(sizes, steps):
        places = np.asarray(places)[..., None] + np.arange(size) * step
    return np.asarray(places), np.asarray(fits), indices.errors.any(-1)


def batch_first(rank, window_axes):
    return [*(axis for axis in range(rank) if axis not in window_axes), *window_axes]


@meaning("gather")
def _gather(op, x, indices):
    result = op.results[0]
    if not x.value.size:
        return Bounded(np.zeros(result.shape, x.dtype))
    pairs = zip(op.operand_batching_dims, op.start_indices_batching_dims, strict=True)
    places, _, is_open = window_places(x.shape, indices, op.index_vector_dim, op.start_index_map, pairs, op.slice_sizes)
    found = x.reshape(-1)[places].unsettled_where(np.reshape(is_open, np.shape(is_open) + (1,) * len(x.shape)))
    order = batch_first(len(result.shape), op.offset_dims)
    return found.reshape([result.shape[axis] for axis in order]).transpose(np.argsort(order))
