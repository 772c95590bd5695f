"""Sums, running folds, dots and convolutions of unkind data are at most 4 times as far from the truth as stock's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from support.stock import on_keel, on_stock

F32, F64 = np.float32, np.float64


def repeated(rng, shape):
    return np.full(shape, 0.1)


def dominant(rng, shape):
    """About one term of each sum, whichever axes it runs over, dwarfs the others."""
    x = rng.random(shape) + 0.5
    x[np.indices(shape).sum(0) % max(shape) == 1] = 1e7
    return x


def large_mean(rng, shape):
    return rng.standard_normal(shape) + 1000


def errors(function, exact, shapes, dtype):
    """Keel's and stock's largest relative error on each kind of data, in units of the type's epsilon."""
    rng = np.random.default_rng(0)
    for kind in (repeated, dominant, large_mean):
        first, *others = shapes
        arguments = [kind(rng, first), *[np.ones(s) if kind is repeated else rng.random(s) + 0.5 for s in others]]
        arguments = [x.astype(dtype) for x in arguments]
        wide = np.longdouble if dtype is F64 else F64
        with jax.enable_x64():
            truth = exact(*[x.astype(wide) for x in arguments])
            found = [run(function, *arguments).astype(wide) for run in (on_keel, on_stock)]
        yield kind.__name__, *[float(np.max(abs(x - truth) / abs(truth)) / jnp.finfo(dtype).eps) for x in found]


def assert_accurate(function, exact, shapes, dtype=F32):
    """Stock is sometimes exact by luck, so it counts as wrong by at least one unit."""
    found = list(errors(function, exact, shapes, dtype))
    assert all(ours <= 4 * max(theirs, 1) for _, ours, theirs in found), found


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((300_000,), 0), ((20, 30_000), 1), ((20_000, 24), 0), ((3000, 3), 0), ((50, 500), 1), ((60, 9, 70), (0, 2))],
)
def test_sums(shape, axis, dtype):
    assert_accurate(lambda x: x.sum(axis), lambda x: np.sum(x, axis), [shape], dtype)


@pytest.mark.parametrize("dtype", [F32, F64, jnp.bfloat16])
@pytest.mark.parametrize(("shape", "axis"), [((100_000,), 0), ((3000, 40), 0)])
def test_running_sums(shape, axis, dtype):
    assert_accurate(lambda x: lax.cumsum(x, axis), lambda x: np.cumsum(x, axis), [shape], dtype)


@pytest.mark.parametrize("dtype", [F32, jnp.bfloat16])
def test_a_users_folds(dtype):
    assert_accurate(lambda x: lax.reduce(x, dtype(0), jnp.hypot, (0,)), np.linalg.norm, [(100_001,)], dtype)
    assert_accurate(lax.cumlogsumexp, np.logaddexp.accumulate, [(20_001,)], dtype)


@pytest.mark.parametrize(
    ("formula", "shapes"),
    [
        ("k,k", [(300_000,), (300_000,)]),
        ("bk,bk->b", [(9, 20_000), (9, 20_000)]),
        ("ik,k", [(4, 50_000), (50_000,)]),
        ("ik,k", [(64, 4096), (4096,)]),
        ("k,kj", [(4096,), (4096, 64)]),
        ("k,kj", [(900,), (900, 16)]),
        ("ik,jk", [(3, 20_000), (3, 20_000)]),
        ("ki,kj", [(20_000, 3), (20_000, 3)]),
        ("ik,kj", [(64, 1024), (1024, 64)]),
        ("ik,kj", [(384, 2048), (2048, 512)]),
        ("ik,kj", [(8, 8192), (8192, 512)]),
        ("ki,kj", [(30_000, 16), (30_000, 32)]),
    ],
)
def test_dots(formula, shapes):
    assert_accurate(lambda *x: jnp.einsum(formula, *x), lambda *x: np.einsum(formula, *x, optimize=True), shapes)


@pytest.mark.parametrize("groups", [1, 32])
@pytest.mark.parametrize("which", ["result", "input gradient", "filter gradient"])
def test_convolutions(which, groups):
    image, kernel = (4, 24, 24, 32), (3, 3, 32 // groups, 32)

    def convolve(x, w):
        return lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"), groups)

    function, shapes = {
        "result": (convolve, [image, kernel]),
        "input gradient": (lambda y, w: jax.vjp(lambda x: convolve(x, w), y)[1](y)[0], [image, kernel]),
        "filter gradient": (
            lambda x, y: jax.vjp(lambda w: convolve(x, w), jnp.ones(kernel, x.dtype))[1](y)[0],
            [image] * 2,
        ),
    }[which]
    assert_accurate(function, lambda *x: on_stock(function, *x), shapes)


def test_segment_sums():
    segments = np.arange(300_000) % 7
    assert_accurate(lambda x: jax.ops.segment_sum(x, segments, 7), lambda x: np.bincount(segments, x), [segments.shape])


def test_cross_entropy_of_a_confident_model():
    x = np.random.default_rng(0).standard_normal((16, 32_000), F32)
    x[:, 77] = 20
    exact = np.logaddexp.reduce(x.astype(F64), 1) - 20
    np.testing.assert_allclose(on_keel(lambda x: -jax.nn.log_softmax(x)[:, 77], x), exact, rtol=5e-3)


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("exponent", [3.0, 4.0])
def test_constant_powers_are_within_one_unit(exponent, dtype):
    x = np.random.default_rng(0).uniform(-2, 2, 20_000).astype(dtype)
    edges = np.array([-0.0, np.inf, -np.inf, np.nan, -np.finfo(dtype).max, -np.finfo(dtype).tiny], dtype)
    exact = x.astype(np.longdouble) ** exponent
    with jax.enable_x64():
        assert (abs(on_keel(lambda x: x**exponent, x) - exact) / np.spacing(abs(exact).astype(dtype))).max() <= 1
        found, expected = (run(lambda x: x**exponent, edges) for run in (on_keel, on_stock))
    assert list(map(repr, found)) == list(map(repr, expected))
