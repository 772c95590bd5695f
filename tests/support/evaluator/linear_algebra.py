"""Linear algebra: as typed ops, as calls of LAPACK, and as calls of Keel's handlers."""

from functools import partial

import jax
import numpy as np
import scipy.linalg

from jax_keel.bridge import ffi_targets
from jax_keel.ir.graph import Value
from support.evaluator.bounded import Bounded, are_exact, limits, moved, unsettled
from support.evaluator.table import meaning

# The rounding errors of a transform or a factorisation, in units in the last place of its norm, for each level or row.
GROWTH = 8


def _each_matrix(function, operands, results):
    """`function` gives the error of the first result, to first order, and the results, of which the others are exact
    unless they are `Bounded`. None leaves them unsettled.
    """
    found = [unsettled(result) for result in results]
    values, errors = [x.value for x in found], [x.errors.copy() for x in found]
    for at in np.ndindex(operands[0].shape[:-2]):
        matrices = [x[at] for x in operands]
        if all((abs(x.wide) + x.errors < 1e15).all() for x in matrices) and (outcome := function(*matrices)):
            for value, error, answer in zip(values, errors, outcome[1:]):
                if isinstance(answer, Bounded):
                    value[at], error[at] = answer.value, answer.errors
                else:
                    value[at], error[at] = answer, outcome[0] + limits(value.dtype)[1] if error is errors[0] else 0
    return [Bounded(*pair) for pair in zip(values, errors)]


def _factors_error(a, whole, factors):
    """By norms. None if the matrix is too near a singular one."""
    noise = np.linalg.norm(a.errors) / np.linalg.norm(whole, 2) + len(whole) * limits(a.dtype)[0]
    share = 4 * np.linalg.cond(whole) * noise
    return share * np.linalg.norm(factors, 2) if share < 0.01 else None


def _cholesky(a, *, lower, keeps_the_rest=False):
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


def _factor_qr(a):
    """A column that starts near zero might have been reflected the other way."""
    leading = a.wide[:, : a.shape[0]]
    if not np.linalg.cond(leading) < 1e6:
        return None
    (factors, taus), _ = scipy.linalg.qr(a.wide, mode="raw")
    error = _factors_error(a, leading, np.eye(1))
    # tau is 0 only where the rest of a column is exactly zero, which rounding decides, except in the last row.
    if not error or (abs(taus[: len(factors) - 1]) < 1 + 10 * error).any() or (taus.real > 2 - 10 * error).any():
        return None
    return error * max(np.linalg.norm(factors, 2), 1), factors, Bounded(taus, np.full(taus.shape, 2 * error))


def _multiply_by_q(a, taus, c=None, *, left=True, adjoint=False):
    vectors, q = np.tril(a.wide, -1) + np.eye(*a.shape), np.eye(a.shape[0])
    for v, tau in zip(vectors.T, taus.wide[0]):
        q = q - tau * np.outer(q @ v, v.conj())
    noise = 8 * (np.tril(a.errors, -1).sum() + taus.errors.sum()) + GROWTH * a.shape[0] * limits(a.dtype)[0]
    if noise > 0.1:
        return None
    if c is None:
        return noise, q[:, : a.shape[1]]
    q = q.conj().T if adjoint else q
    return noise * np.linalg.norm(c.wide) + 2 * np.linalg.norm(c.errors), q @ c.wide if left else c.wide @ q


def _spectrum(op, a, values, lower=None):
    """By Weyl's bound. Vectors are unsettled. Without `lower` the values are singular values."""

    def function(a):
        found = np.linalg.svdvals(a.wide) if lower is None else np.linalg.eigvalsh(a.wide, "UL"[lower])
        return 2 * np.linalg.norm(a.errors) + GROWTH * max(a.shape) * limits(a.dtype)[0] * abs(found).max(), found, 0

    results = [unsettled(x) for x in op.results]
    results[values], results[-1] = _each_matrix(function, [a], [op.results[values], op.results[-1]])
    return results


def _swapped(x):
    return moved(lambda array: array.swapaxes(-1, -2), x)


def _as_row(taus):
    return taus.reshape(*taus.shape[:-1], 1, -1)


@meaning("cholesky", "factor_cholesky")
def _cholesky_op(op, a):
    return _each_matrix(lambda a: _cholesky(a, lower=op.lower), [a], op.results)


@meaning("factor_lu")
def _factor_lu_op(op, a):
    return _each_matrix(_factor_lu, [a], op.results)


@meaning("triangular_solve")
def _triangular_solve(op, a, b):
    flags = dict(left=op.left_side, lower=op.lower, unit=op.unit_diagonal, transpose=op.transpose_a[0])
    return _each_matrix(lambda a, b: _solve_triangular(a, b, **flags), [a, b], op.results)


@meaning("factor_qr")
def _factor_qr_op(op, a):
    return _each_matrix(_factor_qr, [a], op.results)


@meaning("multiply_by_q")
def _multiply_by_q_op(op, a, taus, *c):
    function = partial(_multiply_by_q, left=op.left_side, adjoint=op.adjoint)
    return _each_matrix(function, [a, _as_row(taus), *c], op.results)


@meaning("eigensystem", "factor_svd")
def _spectrum_op(op, a):
    return _spectrum(op, a, 1, getattr(op, "lower", None))


@meaning("pivots_to_permutation")
def _permutation(op, pivots):
    shape = op.results[0].shape
    orders = np.broadcast_to(np.arange(shape[-1], dtype=np.int32), shape).copy()
    is_wild = (pivots.errors > 0) | (pivots.value < 0) | (pivots.value >= shape[-1])
    for *at, row in np.argwhere(~is_wild):
        order, other = orders[tuple(at)], pivots.value[(*at, row)]
        order[[row, other]] = order[[other, row]]
    return [Bounded(orders).unsettled_where(is_wild.any(-1, keepdims=True))]


def on_stock(function, op, operands):
    if not are_exact(operands):
        return [unsettled(result) for result in op.results]
    with jax.default_device(jax.devices("cpu")[0]), jax.enable_x64():
        return [Bounded(np.asarray(x)) for x in function(*[x.value for x in operands])]


def lapack(op, *operands):
    """Matrices are stored by columns. The routines that Keel has its own code for are SciPy's, the others stock's."""
    has_layouts, routine = bool(op.operand_layouts), op.call_target_name[len("lapack_s") : -len("_ffi")]
    config, rank = op.backend_config, len(operands[0].shape)
    flag = lambda name: chr(config[name])
    functions = {
        "getrf": _factor_lu,
        "potrf": lambda a: _cholesky(a, lower=flag("uplo") == "L", keeps_the_rest=True),
        "trsm": lambda a, b: _solve_triangular(
            a,
            b,
            left=flag("side") == "L",
            lower=flag("uplo") == "L",
            unit=flag("diag") == "U",
            transpose=flag("trans_x"),
        ),
        "geqrf": _factor_qr,
        **dict.fromkeys(["orgqr", "ungqr"], _multiply_by_q),
        **dict.fromkeys(
            ["ormqr", "unmqr"], lambda *x: _multiply_by_q(*x, left=config["left"], adjoint=config["transpose"])
        ),
    }
    load = lambda x: x if has_layouts else _swapped(x.reshape(*x.shape[:-2], x.shape[-1], x.shape[-2]))
    if routine in ("syevd", "heevd", "gesdd", "gesvd"):
        return _spectrum(op, load(operands[0]), 1, flag("uplo") == "L" if "uplo" in config else None)
    if routine in functions:
        matrices = [load(x) if len(x.shape) == rank else _as_row(x) for x in operands]
        first, *others = _each_matrix(functions[routine], matrices, op.results)
        return [first if has_layouts else _swapped(first).reshape(first.shape), *others]
    ffi_targets.prepare(op.call_target_name)
    layouts = {"input_layouts": op.operand_layouts, "output_layouts": op.result_layouts} if has_layouts else {}
    call = jax.ffi.ffi_call(
        op.call_target_name,
        [jax.ShapeDtypeStruct(result.shape, result.dtype.numpy) for result in op.results],
        input_output_aliases={operand: result for result, operand in op.updates},
        **{name: [layout[::-1] for layout in each] for name, each in layouts.items()},
    )
    return on_stock(lambda *arrays: call(*arrays, **config), op, operands)


def _own(op, a, *others):
    """xla_ffi/handlers/linalg/matrices.h lists the flags."""
    bits = [bool(op.backend_config["flags"] >> bit & 1) for bit in range(1, 8)]
    from_columns, to_columns, lower, right, conjugate, transpose, unit = bits
    a, name = _swapped(a) if from_columns else a, op.call_target_name
    if name.endswith("values"):
        return _spectrum(op, a, 0, lower if name == "keel_eigenvalues" else None)
    if conjugate:
        a = Bounded(a.value.conj(), a.errors)
    function = {
        "keel_cholesky": partial(_cholesky, lower=lower),
        "keel_lu": _factor_lu,
        "keel_triangular_solve": partial(_solve_triangular, left=not right, lower=lower, unit=unit, transpose="N"),
        "keel_qr": _factor_qr,
        "keel_multiply_by_q": partial(_multiply_by_q, left=not right, adjoint=transpose),
    }[name]
    operands = [a, *[x if len(x.shape) == len(a.shape) else _as_row(x) for x in others]]
    if name == "keel_qr" and others:
        factors, taus = _each_matrix(_factor_qr, [a], [Value(op.results[0].dtype, a.shape), op.results[1]])
        product = _each_matrix(partial(_multiply_by_q, adjoint=True), [factors, _as_row(taus), *others], op.results[2:])
        return [_swapped(factors) if to_columns else factors[..., : op.results[0].shape[-2], :], taus, *product]
    whole = Value(op.results[0].dtype, operands[-1 if len(others) > (name == "keel_multiply_by_q") else 0].shape)
    first, *rest = _each_matrix(function, operands, [whole, *op.results[1:]])
    return [_swapped(first) if to_columns else first[..., : op.results[0].shape[-2], :], *rest]


HANDLERS = {
    f"keel_{name}": _own
    for name in ("cholesky", "lu", "triangular_solve", "qr", "multiply_by_q", "eigenvalues", "singular_values")
} | dict.fromkeys(["keel_permutation", "keel.pivots_to_permutation"], _permutation)
