"""Keel's own factorisations and solves, beside SciPy's LAPACK."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from jax import lax

import jax_keel
from jax_keel.passes.select import linear_algebra
from support.compare import assert_agrees
from support.stock import assert_close, on_keel, on_stock

every_type = pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex64, np.complex128])
# Round the widths of packs, blocks and panels. The batches run in lanes, but for the last.
SQUARES = [(1, 1), (2, 2), (5, 5), (16, 16), (27, 27), (100, 100), (11, 9, 9), (2, 3, 13, 13), (2, 50, 50)]
OBLONGS = [(3, 37), (70, 21), (21, 70), (9, 1), (5, 23, 4), (5, 4, 23)]


@pytest.fixture(autouse=True)
def x64():
    with jax.enable_x64():
        yield


def normal(shape, dtype):
    rng = np.random.default_rng(sum(shape))
    return (
        rng.standard_normal(shape) + (1j * rng.standard_normal(shape) if np.dtype(dtype).kind == "c" else 0)
    ).astype(dtype)


def definite(shape, dtype):
    x = normal(shape, dtype)
    return (x @ x.conj().mT / shape[-1] + np.eye(shape[-1])).astype(dtype)


def poisoned(a, lower=True):
    """The triangle that must not be read is NaN."""
    inside = np.tri(a.shape[-1], dtype=bool)
    return np.where(inside if lower else inside.T, a, np.nan).astype(a.dtype)


def wide(a):
    return a.astype(np.result_type(a, np.float64))


def for_each(function, arrays):
    """In one program, which is quicker than many."""
    return zip(arrays, on_keel(lambda arrays: [function(x) for x in arrays], arrays), strict=True)


def assert_near(found, expected, ulps):
    """In units in the last place of each matrix's largest element."""
    assert found.shape == expected.shape
    scale = abs(expected).max((-2, -1), keepdims=True)
    assert (abs(found - expected) <= ulps * np.finfo(found.dtype).eps * scale).all(), found.shape


def calls(function, *arguments):
    kernels = jax_keel.explain(function, *arguments).kernels
    return [kernel.ops[0] if kernel.family == "handler" else kernel.family for kernel in kernels]


def cholesky(a):
    return lax.linalg.cholesky(a, symmetrize_input=False)


def eigenvalues(a, lower=True):
    return lax.linalg.eigh(a, lower=lower, symmetrize_input=False)[1]


def raw_qr(a):
    factors, taus = jnp.linalg.qr(a, mode="raw")
    return factors.mT, taus


@every_type
def test_cholesky_reads_one_triangle(dtype):
    arrays = [poisoned(definite(shape, dtype)) for shape in SQUARES]
    for a, lower in for_each(cholesky, arrays):
        assert_near(lower, np.linalg.cholesky(wide(np.nan_to_num(a))), 4)
    for a, upper in for_each(jax.scipy.linalg.cholesky, [np.ascontiguousarray(a.mT) for a in arrays[5:7]]):
        assert_near(upper, np.linalg.cholesky(wide(np.nan_to_num(a)), upper=True), 4)


@pytest.mark.parametrize("shape", [(5, 3, 3), (5, 12, 12), (5, 60, 60)])
def test_cholesky_fails_as_stock_does(shape):
    a = definite(shape, np.float64)
    a[1, -1, -1], a[3] = -1, 0
    assert_close(cholesky, a, tolerance=1e-14)
    # Whether stock's OpenBLAS takes a NaN pivot for a failure depends on its version. LAPACK does.
    a[2, 2, 1] = np.nan
    np.testing.assert_array_equal(on_keel(cholesky, a)[2], np.tril(np.full(shape[1:], np.nan)))


@every_type
def test_lu_has_the_pivots_of_lapack(dtype):
    for a, (factors, pivots, order) in for_each(
        lax.linalg.lu, [normal(shape, dtype) for shape in SQUARES[::2] + OBLONGS]
    ):
        steps = min(a.shape[-2:])
        lower, upper = np.tril(wide(factors), -1)[..., :steps], np.triu(factors)[..., :steps, :]
        assert_near(
            np.take_along_axis(a, order[..., None], -2), (lower + np.eye(*lower.shape[-2:])) @ upper, 4 + steps / 4
        )
        for at in np.ndindex(a.shape[:-2]):
            assert_agrees(pivots[at], scipy.linalg.lu_factor(a[at])[1].astype(np.int32))


@pytest.mark.parametrize("shape", [(4, 10, 10), (4, 41, 41)])
def test_lu_of_singular_matrices_and_ties(shape):
    a = normal(shape, np.float64)
    a[0, :, 3], a[1], a[2], a[3] = 0, 0, 49, np.eye(shape[-1])[::-1]
    factors, pivots, _ = on_keel(lax.linalg.lu, a)
    assert np.isfinite(factors).all() and factors[0, 3, 3] == 0 and not factors[1].any()
    assert not np.triu(factors[2])[1:].any()
    assert (pivots[1:3] == np.arange(shape[-1])).all()
    assert_agrees(pivots[[0, 3]], on_stock(lax.linalg.lu, a)[1][[0, 3]])


def test_pivots_out_of_range_do_what_stock_does():
    pivots = np.random.default_rng(0).integers(-30, 30, (3, 11), np.int32)
    assert_close(lambda x: lax.linalg.lu_pivots_to_permutation(x, 14), pivots)


@every_type
def test_triangular_solves(dtype):
    forms = itertools.product([True, False], [True, False], "NTC", [((), 47, 1), ((3,), 10, 1), ((2,), 14, 29)])
    forms = [
        *forms,
        (True, False, "T", ((), 131, 130)),
        (False, True, "N", ((), 130, 131)),
        (True, True, "N", ((), 1, 9)),
    ]
    arrays, flags = [], []
    for number, (left, lower, how, (batch, order, sides)) in enumerate(forms):
        a = definite((*batch, order, order), dtype) + normal((order, order), dtype) / order
        arrays.append(
            (poisoned(a, lower), normal((*batch, order, sides)[: len(batch)] + (order, sides)[:: 2 * left - 1], dtype))
        )
        flags.append(dict(left_side=left, lower=lower, transpose_a=how != "N", conjugate_a=how == "C"))
        flags[-1]["unit_diagonal"] = number % 5 == 0
    solved = on_keel(lambda arrays: [lax.linalg.triangular_solve(*x, **y) for x, y in zip(arrays, flags)], arrays)
    for (a, b), given, x in zip(arrays, flags, solved, strict=True):
        a = wide(np.nan_to_num(a))
        a = np.where(np.eye(a.shape[-1]), 1, a) if given["unit_diagonal"] else a
        a = a.conj().mT if given["conjugate_a"] else a.mT if given["transpose_a"] else a
        assert_near(x, np.linalg.solve(a, b) if given["left_side"] else np.linalg.solve(a.mT, b.mT).mT, 8)


def test_a_singular_triangle_spoils_only_the_later_unknowns():
    a = definite((30, 30), np.float64)
    a[17, 17] = 0
    for _, x in for_each(lambda b: lax.linalg.triangular_solve(a, b, left_side=True, lower=True), [a[:, :1], a[:, :9]]):
        assert np.isfinite(x[:17]).all() and not np.isfinite(x[17:]).any()


@every_type
def test_qr_has_the_signs_of_lapack(dtype):
    arrays = [normal(shape, dtype) for shape in [(1, 1), (27, 27), (11, 9, 9), (230, 21), (21, 70), (9, 1), (5, 4, 23)]]
    for a, (q, r, whole, alone) in for_each(
        lambda a: (*jnp.linalg.qr(a), jnp.linalg.qr(a, "complete")[0], jnp.linalg.qr(a + a, "r")), arrays
    ):
        assert_near(a, wide(q) @ r, 12)
        assert_near(whole.conj().mT @ whole, np.broadcast_to(np.eye(a.shape[-2]), whole.shape), 12)
        assert_near(r, np.linalg.qr(wide(a), "r"), 200)
        assert_agrees(alone, r + r)


@every_type
def test_products_with_q(dtype):
    def products(a):
        factors, c = raw_qr(a), a[..., :3] + 1
        sides = itertools.product([True, False], [False, True])
        found = [lax.linalg.ormqr(*factors, c if left else c.mT, left=left, transpose=flip) for left, flip in sides]
        return jnp.linalg.qr(a, "complete")[0], *found

    for a, (q, *found) in for_each(products, [normal(shape, dtype) for shape in [(37, 6), (7, 6, 4), (5, 9)]]):
        c, adjoint = wide(a[..., :3] + 1), q.conj().mT
        for x, expected in zip(found, [q @ c, adjoint @ c, c.mT @ q, c.mT @ adjoint], strict=True):
            assert_near(x, expected, 8)


@every_type
@pytest.mark.parametrize("shape", [(9, 4), (90, 13)])
def test_qr_of_extreme_and_special_matrices(dtype, shape):
    a, limits = normal(shape, dtype), np.finfo(dtype)
    spoilt, faint = a.copy(), np.triu(a) + np.tril(a, -1) * limits.tiny**0.75
    spoilt[5, 2] = np.nan
    batch = np.stack([a * (limits.max / 1e3), a * (limits.tiny / limits.eps**2), 0 * a, np.triu(a), faint, spoilt])
    factors, taus = on_keel(raw_qr, batch)
    for matrix, found, tau in zip(batch[:-1], factors, taus):
        (expected, expected_tau), _ = scipy.linalg.qr(matrix, mode="raw")
        assert_near(np.triu(found), np.triu(expected), 30)
        assert_near(tau[None], expected_tau[None], 30)
    assert np.isfinite(factors[-1, :, :2]).all() and np.isfinite(factors[-1, :2, 3:]).all()
    assert np.isnan(factors[-1, 2:, 2:]).all()


def hard_matrices(shape, dtype):
    """Random, extreme, zero, of low rank, graded both ways, diagonal, and with close values."""
    a, limits = normal((8, *shape), dtype), np.finfo(dtype)
    grades = np.geomspace(1, 1e-6, shape[0])[:, None] * np.geomspace(1, 1e-6, shape[1])
    extreme = [a[0] * (limits.max / 1e3), a[0] * (limits.tiny / limits.eps**2), 0 * a[0], 1 + 0 * a[0]]
    eye, band = np.eye(*shape), np.eye(*shape, 1) + np.eye(*shape, -1)
    special = [a[1] * grades, a[1] * grades[::-1, ::-1], eye * a[2], eye + 1e-7 * a[3], band, a[4] * (a[5].real > 1)]
    return np.stack([*a, *extreme, *special]).astype(dtype)


@every_type
def test_eigenvalues(dtype):
    arrays = [poisoned(hard_matrices((order, order), dtype)) for order in (2, 3, 6, 21, 40)]
    for a, (lower, upper) in for_each(lambda a: (eigenvalues(a), eigenvalues(a.mT, False)), arrays):
        assert_near(lower[:, None], np.linalg.eigvalsh(wide(np.nan_to_num(a)))[:, None], 6 + a.shape[-1] / 2)
        assert_agrees(upper, lower)


@every_type
def test_singular_values(dtype):
    arrays = [hard_matrices(shape, dtype) for shape in [(1, 1), (2, 2), (3, 3), (9, 9), (40, 4), (3, 7), (5, 1)]]
    for a, found in for_each(jnp.linalg.svdvals, arrays):
        assert_near(found[:, None], np.linalg.svdvals(wide(a))[:, None], 6)


@pytest.mark.parametrize("function", [eigenvalues, jnp.linalg.svdvals])
def test_spectra_keep_small_blocks_and_fail_alone(function):
    a = np.stack([scipy.linalg.block_diag(definite((2, 2), np.float32), 1e-15 * definite((3, 3), np.float32))] * 3)
    a[1, 3, 1], a[2, 0, 0] = np.nan, np.inf
    found = on_keel(function, a)
    np.testing.assert_allclose(np.sort(found[0]), np.linalg.eigvalsh(wide(a[0])), rtol=2e-6)
    assert np.isnan(found[1:]).all()


def test_lapack_takes_what_is_too_large(monkeypatch):
    for name in vars(linear_algebra):
        if name.endswith(("_BYTES", "_ELEMENTS")):
            monkeypatch.setattr(linear_algebra, name, 0)

    def everything(a):
        factors = cholesky(a), cholesky(-a), jnp.linalg.inv(a), *jnp.linalg.qr(a)
        return *factors, lax.linalg.ormqr(*raw_qr(a), a, left=False), eigenvalues(a), jnp.linalg.svdvals(a)

    for dtype in (np.float64, np.complex128):
        a = definite((2, 10, 10), dtype)
        assert {x for x in calls(everything, a) if x.startswith("keel_")} == {"keel_permutation"}
        assert_close(everything, a, tolerance=1e-12)


def test_vectors_are_those_of_lapack_in_a_batch_that_threads_share():
    a = normal((3, 70, 4, 4), np.float64)
    for function in (jnp.linalg.eigh, jnp.linalg.svd, jnp.linalg.eig):
        assert_agrees(on_keel(function, a), on_stock(function, a))


def test_nothing_but_the_calls_passes_over_the_matrices():
    a, b = definite((20, 20), np.float32), normal((20,), np.float32)
    solve = lambda a, b: jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(a), b)
    assert calls(solve, a, b) == ["keel_cholesky", "keel_triangular_solve", "keel_triangular_solve"]
    assert calls(lambda a: lax.linalg.lu(a)[0], a) == ["keel_lu"]


@pytest.mark.parametrize(("shape", "dtype"), [((40, 5), np.complex64), ((9, 7, 3), np.float64)])
def test_least_squares_stores_no_reflectors_unless_the_side_depends_on_them(shape, dtype):
    def solve(a, side):
        factors, taus = raw_qr(a)
        r = factors[..., : shape[-1], :]
        c = lax.linalg.ormqr(factors, taus, side(a, r), transpose=True)
        return lax.linalg.triangular_solve(r, c[..., : shape[-1], :], left_side=True)

    a = normal(shape, dtype)
    for side, joins in (lambda a, r: a[..., :2] ** 2, True), (lambda a, r: a[..., :1] ** 2 + r[..., :1, :1], False):
        function = functools.partial(solve, side=side)
        assert ("keel_multiply_by_q" not in calls(function, a)) == joins
        assert_close(function, a, tolerance=100 * np.finfo(dtype).eps)


def test_other_masks_of_a_factor_stay():
    def masked(a):
        raw, (rows, columns) = lax.linalg.cholesky_p.bind(a), jnp.indices(a.shape[-2:])
        others = jnp.tril(raw, -1), jnp.tril(raw, 1), jnp.triu(raw)
        return raw, *others, jnp.where(rows >= columns, raw, 1), jnp.where(rows >= columns, raw, -0.0)

    a = definite((2, 12, 12), np.float32)
    a[1] *= -1
    assert_close(masked, a)


def test_a_malformed_call_is_refused():
    results = [jax.ShapeDtypeStruct((3, 3), np.float32), jax.ShapeDtypeStruct((), np.int32)]
    call = jax.ffi.ffi_call("keel_cholesky", results)
    with pytest.raises(jax.errors.JaxRuntimeError, match="do not fit"):
        on_keel(lambda a: call(a, cycles=np.int64(1), flags=np.uint32(0)), np.eye(9, dtype=np.float32))
