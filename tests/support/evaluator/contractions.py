"""Dots and convolutions."""

import math

import numpy as np

from support.evaluator.bounded import OPEN_SIGN, Bounded, is_float, moved
from support.evaluator.sums import bounded_sum, with_open_zeros
from support.evaluator.table import meaning
from support.evaluator.views import pad, windows


def _product(x, y):
    """BLAS may skip a zero, and so miss that it meets an infinity."""
    return x @ y if np.isfinite(x).all() and np.isfinite(y).all() else np.einsum("bik,bkj->bij", x, y)


def _contract(x, y, contracting, batching, dtype):
    """The result's axes are the batch, the rest of `x`, then the rest of `y`."""
    matrices, shape = [], [x.shape[axis] for axis in batching[0]]
    for z, summed, batch in zip((x, y), contracting, batching):
        free = [axis for axis in range(len(z.shape)) if axis not in (*summed, *batch)]
        groups = (batch, summed, free) if matrices else (batch, free, summed)
        extents = [math.prod(z.shape[axis] for axis in group) for group in groups]
        matrices.append(z.transpose([axis for group in groups for axis in group]).reshape(extents))
        shape += [z.shape[axis] for axis in free]
    accumulator = np.float32 if is_float(dtype) and dtype.itemsize < 4 else dtype
    total = bounded_sum(_product, matrices, matrices[0].shape[2], dtype, accumulator=accumulator)
    return with_open_zeros(total).reshape(shape)


@meaning("dot")
def _dot(op, x, y):
    return _contract(x, y, ([len(x.shape) - 1], [0]), ([], []), op.results[0].dtype.numpy)


@meaning("dot_general")
def _dot_general(op, x, y):
    contracting = op.lhs.contracting, op.rhs.contracting
    batching = op.lhs.batch, op.rhs.batch
    total = _contract(x, y, contracting, batching, op.results[0].dtype.numpy)
    if permutation := getattr(op, "permutation", None):
        total = total.transpose(permutation)
    if blocks := getattr(op, "blocks", None):
        # Which steps a block takes is the kernel's choice. Here the first takes all.
        return moved(lambda array: np.stack([array, *[np.zeros_like(array)] * (blocks - 1)]), total)
    return total


@meaning("convolution")
def _convolution(op, x, kernel):
    rank = len(x.shape)
    spatial = list(range(2, rank))
    x = x.transpose([op.input_batch_dimension, op.input_feature_dimension, *op.input_spatial_dimensions])
    features = op.kernel_output_feature_dimension, op.kernel_input_feature_dimension
    kernel = kernel.transpose([*features, *op.kernel_spatial_dimensions])
    kernel = moved(lambda array: np.flip(array, [a for a, flips in zip(spatial, op.window_reversal) if flips]), kernel)
    # Padding may be multiplied or skipped, which differs where the kernel is not finite.
    zero = Bounded(np.zeros((), x.dtype), OPEN_SIGN if is_float(x.dtype) else None)
    lows, highs = ([0, 0, *(pair[side] for pair in op.padding)] for side in (0, 1))
    x = pad(x, zero, lows, highs, [0, 0, *(dilation - 1 for dilation in op.lhs_dilation)])
    x = windows(x, spatial, kernel.shape[2:], op.window_strides, op.rhs_dilation)
    groups, (batch, inputs, *rest) = op.feature_group_count * op.batch_group_count, x.shape
    if op.batch_group_count > 1:
        x, group_axis = x.reshape(groups, batch // groups, inputs, *rest), 0
    else:
        x, group_axis = x.reshape(batch, groups, inputs // groups, *rest), 1
    kernel = kernel.reshape(groups, kernel.shape[0] // groups, *kernel.shape[1:])
    contracting = [2, *range(rank + 1, 2 * rank - 1)], range(2, rank + 1)
    total = _contract(x, kernel, contracting, ([group_axis], [0]), op.results[0].dtype.numpy)
    total = total.transpose([1, 0, rank, *spatial])
    total = total.reshape(total.shape[0], groups * total.shape[2], *total.shape[3:])
    order = [op.output_batch_dimension, op.output_feature_dimension, *op.output_spatial_dimensions]
    return total.transpose(np.argsort(order))
