"""Fourier transforms, linear algebra, random bits and custom calls, Keel's own handlers among them."""

import itertools
import math

import jax
import numpy as np
import scipy.linalg

from jax_keel.bridge import ffi_targets
from jax_keel.ir import ops
from jax_keel.ir.graph import Value
from support.evaluator.bounded import Bounded, are_exact, limits, moved, rounded_within, unsettled
from support.evaluator.folds import top_k
from support.evaluator.maps import arithmetic, threefry
from support.evaluator.table import MEANINGS, meaning

# The rounding errors of a transform or a factorisation, in units in the last place of its norm, for each level or row.
GROWTH = 8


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


def _keel_fft(op, x, roots, *factors):
    """xla_ffi/handlers/fft.cc describes the operands."""
    config, result, length = op.backend_config, op.results[0], roots.value.size
    is_inverse, scale, dtype = bool(config["inverse"]), float(config["scale"]), result.dtype.numpy
    if config["real"] and not is_inverse:
        return _transformed(np.fft.rfft, x.reshape(-1, 2 * length), (1,), dtype).reshape(result.shape)
    if config["real"]:
        return _transformed(np.fft.irfft, x.reshape(-1, length + 1), (1,), dtype, scale).reshape(result.shape)
    if x.dtype.kind != "c":
        x = Bounded(np.ascontiguousarray(x.value).reshape(-1).view(roots.dtype), x.errors.reshape(-1, 2).sum(1))
    twiddles = factors[0].wide.reshape(length, -1, 1) if factors else np.ones((length, 1, 1))

    def function(wide):
        forward = np.fft.fft(wide.conj() if is_inverse else wide, axis=1) * twiddles * scale
        return forward.conj() if is_inverse else forward

    found = _transformed(function, x.reshape(-1, *twiddles.shape[:2], config["inner"]), (1,), roots.dtype, scale)
    found = found.transpose((0, 2, 1, 3)).reshape(-1)
    if dtype.kind != "c":
        found = Bounded(np.ascontiguousarray(found.value).view(dtype), found.errors.repeat(2))
    return found.reshape(result.shape)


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


def _each_matrix(function, operands, results):
    """`function` gives the error of the first result, to first order, and the results. None leaves them unsettled."""
    found = [unsettled(result) for result in results]
    values, errors = [x.value for x in found], [x.errors.copy() for x in found]
    for at in np.ndindex(operands[0].shape[:-2]):
        matrices = [x[at] for x in operands]
        if all((abs(x.wide) + x.errors < 1e15).all() for x in matrices) and (outcome := function(*matrices)):
            for value, error, answer in zip(values, errors, outcome[1:]):
                value[at], error[at] = answer, outcome[0] + limits(value.dtype)[1] if error is errors[0] else 0
    return [Bounded(*pair) for pair in zip(values, errors)]


def _factors_error(a, whole, factors):
    """By norms. None if the matrix is too near a singular one."""
    noise = np.linalg.norm(a.errors) / np.linalg.norm(whole, 2) + len(whole) * limits(a.dtype)[0]
    share = 4 * np.linalg.cond(whole) * noise
    return share * np.linalg.norm(factors, 2) if share < 0.01 else None


def _cholesky(a, *, lower, keeps_the_rest):
    triangle = np.tril if lower else np.triu
    whole = triangle(a.wide) + triangle(a.wide, -1 if lower else 1).conj().T
    if np.linalg.eigvalsh(whole)[0] <= 1e-10:
        return None
    factor = scipy.linalg.cholesky(whole, lower)
    error = _factors_error(a, whole, factor)
    return error and (error, factor + (a.wide - triangle(a.wide)) * keeps_the_rest, 0)


def _solve_triangular(a, b, *, left, lower, unit, transpose):
    """Element by element, as in section 8.2 of Higham's "Accuracy and Stability of Numerical Algorithms"."""
    t, spread = (np.tril(x) if lower else np.triu(x) for x in (a.wide, a.errors))
    if unit:
        np.fill_diagonal(t, 1)
    if abs(t.diagonal()).min() < 1e-10 or np.linalg.cond(t) > 1e6:
        return None
    t = t.conj() if transpose in "CA" else t
    t, spread = (t.T, spread.T) if (transpose != "N") == left else (t, spread)
    b = b if left else b.transpose((1, 0))
    spread = spread + GROWTH * len(t) * limits(a.dtype)[0] * abs(t)
    x, gain = np.linalg.solve(t, b.wide), abs(np.linalg.inv(2 * np.diag(abs(t.diagonal())) - abs(t)))
    error = 2 * gain @ (b.errors + spread @ abs(x))
    return None if (gain @ spread).sum(1).max() > 0.25 else (error, x) if left else (error.T, x.T)


def _factor_lu(a):
    """A pivot that only just wins might have lost."""
    if a.shape[0] != a.shape[1] or not np.linalg.cond(a.wide) < 1e6:
        return None
    factors, pivots = scipy.linalg.lu_factor(a.wide)
    error = _factors_error(a, a.wide, factors)
    return (error, factors, pivots + 1, 0) if error and abs(np.tril(factors, -1)).max() + error < 0.9 else None


@meaning("cholesky")
def _cholesky_op(op, a):
    return _each_matrix(lambda a: _cholesky(a, lower=op.lower, keeps_the_rest=False), [a], op.results)


@meaning("factor_cholesky")
def _factor_cholesky_op(op, a):
    return _each_matrix(lambda a: _cholesky(a, lower=op.lower, keeps_the_rest=True), [a], op.results)


@meaning("factor_lu")
def _factor_lu_op(op, a):
    return _each_matrix(_factor_lu, [a], op.results)


@meaning("triangular_solve")
def _triangular_solve(op, a, b):
    flags = dict(left=op.left_side, lower=op.lower, unit=op.unit_diagonal, transpose=op.transpose_a[0])
    return _each_matrix(lambda a, b: _solve_triangular(a, b, **flags), [a, b], op.results)


def _on_stock(function, op, operands):
    if not are_exact(operands):
        return [unsettled(result) for result in op.results]
    with jax.default_device(jax.devices("cpu")[0]), jax.enable_x64():
        return [Bounded(np.asarray(x)) for x in function(*[x.value for x in operands])]


def _lapack(op, *operands):
    """Matrices are stored by columns. The routines that Keel may write out are SciPy's, the others stock's."""
    has_layouts, routine = bool(getattr(op, "operand_layouts", None)), op.call_target_name[len("lapack_s") :]
    swap = lambda x: moved(lambda array: array.swapaxes(-1, -2), x) if x.dtype.kind != "i" and len(x.shape) > 1 else x
    flag = lambda name: chr(op.backend_config[name])
    functions = {
        "getrf_ffi": _factor_lu,
        "potrf_ffi": lambda a: _cholesky(a, lower=flag("uplo") == "L", keeps_the_rest=True),
        "trsm_ffi": lambda a, b: _solve_triangular(
            a,
            b,
            left=flag("side") == "L",
            lower=flag("uplo") == "L",
            unit=flag("diag") == "U",
            transpose=flag("trans_x"),
        ),
    }
    if routine not in functions:
        ffi_targets.prepare(op.call_target_name)
        layouts = {"input_layouts": op.operand_layouts, "output_layouts": op.result_layouts} if has_layouts else {}
        call = jax.ffi.ffi_call(
            op.call_target_name,
            [jax.ShapeDtypeStruct(result.shape, result.dtype.numpy) for result in op.results],
            input_output_aliases={operand: result for result, operand in op.updates},
            **{name: [layout[::-1] for layout in each] for name, each in layouts.items()},
        )
        return _on_stock(lambda *arrays: call(*arrays, **op.backend_config), op, operands)
    if not has_layouts:
        operands = [swap(x.reshape(*x.shape[:-2], x.shape[-1], x.shape[-2])) for x in operands]
    first, *others = _each_matrix(functions[routine], operands, op.results)
    return [first if has_layouts else swap(first).reshape(first.shape), *others]


@meaning("rng_bit_generator")
def _random_bits(op, state):
    """Which bits go where is defined by what stock does."""
    bits, algorithm = op.results[1], getattr(jax.lax.RandomAlgorithm, f"RNG_{op.rng_algorithm}")
    return _on_stock(lambda key: jax.lax.rng_bit_generator(key, bits.shape, bits.dtype.numpy, algorithm), op, [state])


@meaning("rng")
def _draw(op, *_):
    return unsettled(op.results[0])


def _approximate_top_k(op, x, *_):
    is_descending, axis = "_gt_" in op.called_computations[0], int(op.backend_config["reduction_dim"])
    return top_k(op, x, axis=axis, descending=is_descending, signed_zeros=False)


_TARGETS = {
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
    "mhlo.erf": lambda op, x: arithmetic("erf", x),
    "mhlo.topk": top_k,
}


@meaning("custom_call")
def _custom_call(op, *operands):
    target = op.call_target_name
    return (_lapack if target.startswith("lapack_") else _TARGETS[target])(op, *operands)
