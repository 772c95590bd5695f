"""Fourier transforms, random bits and custom calls, Keel's own handlers among them."""

import itertools
import math

import jax
import numpy as np

from jax_keel.ir import ops
from jax_keel.ir.graph import Value
from support.evaluator.bounded import Bounded, limits, moved, rounded_within, unsettled
from support.evaluator.control import gather_blocks
from support.evaluator.folds import top_k
from support.evaluator.linear_algebra import GROWTH, HANDLERS, lapack, on_stock
from support.evaluator.maps import arithmetic, threefry
from support.evaluator.table import MEANINGS, meaning


def _transformed(function, x, axes, dtype, scale=1.0):
    """Each result is a sum of all elements along the axes, with weights of size `scale`."""
    total, spread = (array.sum(axes, keepdims=True) * scale for array in (abs(x.wide), x.errors))
    levels = math.log2(math.prod(x.shape[axis] for axis in axes)) + 4
    radius = spread + GROWTH * levels * limits(dtype)[0] * total + limits(dtype)[1]
    return rounded_within(function(x.wide), np.where(total < 1e30, radius, np.inf), dtype)


@meaning("fft")
def _fft(op, x):
    lengths, axes = op.fft_length, tuple(range(-len(op.fft_length), 0))
    function = getattr(np.fft, op.fft_type.lower() + "n")
    scale = 2 / math.prod(lengths) if op.fft_type.startswith("I") else 1
    return _transformed(lambda wide: function(wide, lengths, axes), x, axes, op.results[0].dtype.numpy, scale)


def _keel_fft(op, x):
    axes, inverse, result = tuple(op.backend_config["axes"]), op.backend_config["inverse"], op.results[0]
    lengths = [(result if inverse else x).shape[axis] for axis in axes]
    function = getattr(np.fft, "i" * bool(inverse) + "r" * (x.dtype != result.dtype.numpy) + "fftn")
    scale = 2 / math.prod(lengths) if inverse else 1
    return _transformed(lambda wide: function(wide, lengths, axes), x, axes, result.dtype.numpy, scale)


def _keel_argsort(op, *words):
    order = np.lexsort([word.value for word in reversed(words)])[:, : op.results[0].shape[1]]
    return Bounded(order.astype(np.int32)).unsettled_where(sum(word.errors for word in words).any(1, keepdims=True))


def _keel_concatenate(op, *pieces):
    result = op.results[0]
    rows = result.nbytes // int(op.backend_config["ends"][-1])
    return moved(lambda *arrays: np.hstack([x.reshape(rows, -1) for x in arrays]), *pieces).reshape(result.shape)


def _csr_product(op, values, starts, columns, dense):
    """Each row is the dot of its entries with the rows that they name."""
    rows = []
    for first, stop in itertools.pairwise(starts.value):
        pair = values[first:stop], moved(lambda array: array[columns.value[first:stop]], dense)
        dot = ops.dot_general(*[Value(op.operand.dtype, x.shape) for x in pair], ((0,), (0,))).producer
        rows.append(MEANINGS[dot.name](dot, *pair) if stop > first else Bounded(np.zeros_like(dense.value[0])))
    return moved(lambda *arrays: np.stack(arrays), *rows)


@meaning("rng_bit_generator")
def _random_bits(op, state):
    """Which bits go where is defined by what stock does."""
    bits, algorithm = op.results[1], getattr(jax.lax.RandomAlgorithm, f"RNG_{op.rng_algorithm}")
    return on_stock(lambda key: jax.lax.rng_bit_generator(key, bits.shape, bits.dtype.numpy, algorithm), op, [state])


@meaning("rng")
def _draw(op, *_):
    return unsettled(op.results[0])


def _approximate_top_k(op, x, *_):
    is_descending, axis = "_gt_" in op.called_computations[0], int(op.backend_config["reduction_dim"])
    return top_k(op, x, axis=axis, descending=is_descending, signed_zeros=False)


_TARGETS = {
    **HANDLERS,
    "ApproxTopK": _approximate_top_k,
    "LayoutConstraint": lambda op, x: x,
    "Sharding": lambda op, x: x,
    "cpu_csr_sparse_dense_ffi": _csr_product,
    "cpu_digamma_ffi": lambda op, x: arithmetic("digamma", x),
    "cpu_lgamma_ffi": lambda op, x: arithmetic("lgamma", x),
    "keel.next_after": lambda op, x, y: arithmetic("next_after", x, y),
    "keel.erf_inv": lambda op, x: arithmetic("erf_inv", x),
    "keel.threefry2x32": threefry,
    "keel_argsort": _keel_argsort,
    "keel_concatenate": _keel_concatenate,
    "keel_csr_product": _csr_product,
    "keel_draw": _draw,
    "keel_fft": _keel_fft,
    "keel_gather_blocks": gather_blocks,
    "mhlo.erf": lambda op, x: arithmetic("erf", x),
    "mhlo.topk": top_k,
}


@meaning("custom_call")
def _custom_call(op, *operands):
    target = op.call_target_name
    return (lapack if target.startswith("lapack_") else _TARGETS[target])(op, *operands)
