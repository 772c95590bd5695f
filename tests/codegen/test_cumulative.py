import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from support.families import TARGETS, assert_builds_for_other_cpus, assert_equals_stock, kernel_of, run_family

rng = np.random.default_rng(0)
SHAPES = [((3,), 0), ((4, 16), 1), ((3, 101), 1), ((9, 3), 0), ((2, 5, 16), 1), ((4, 3, 23), 0), ((3, 1203), 0)]


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(("shape", "axis"), SHAPES)
def test_sums_along_and_across_vectors(shape, axis, reverse, target):
    x = rng.integers(-9, 9, shape).astype(np.float32)
    (found,) = run_family("cumulative", lambda x: lax.cumsum(2 * x, axis, reverse), x, target=target)
    flip = (lambda x: np.flip(x, axis)) if reverse else np.asarray
    np.testing.assert_array_equal(found, flip(np.cumsum(flip(2 * x), axis)), strict=True)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    ("function", "dtype"),
    [(lax.cumsum, np.int8), (lax.cumsum, np.complex64), (lax.cumprod, jnp.bfloat16), (lax.cummin, np.uint16)],
)
def test_other_types_and_combiners(function, dtype, axis):
    x = rng.choice([-2, -1, 1, 2], (5, 37)).astype(dtype)
    assert_equals_stock("cumulative", lambda x: function(x, axis), x)


def test_a_maximum_keeps_a_nan():
    x = np.array([1, 3, 2, 5, 4, 4, 9, 0, 1, np.nan, 20], np.float32)
    assert_equals_stock("cumulative", lax.cummax, x)


def test_a_long_sum_is_accurate_and_monotonic():
    x = rng.random(2_000_000, np.float32) * (rng.random(2_000_000) < 0.5)
    (found,) = run_family("cumulative", jnp.cumsum, x)
    np.testing.assert_allclose(found, np.cumsum(x, dtype=np.float64), rtol=2**-23)
    assert (np.diff(found) >= 0).all()


@pytest.mark.parametrize("axis", [0, 1])
def test_other_cpus_get_vector_code(axis):
    assert_builds_for_other_cpus("cumulative", lambda x: lax.cumsum(x, axis), np.zeros((5, 101), np.float32))


@pytest.mark.parametrize(
    ("terms", "is_in_place"),
    [(lambda x: 2 * x, True), (lambda x: x + x.T, False), (lambda x: x + x[0], False), (lambda x: x[::-1], False)],
)
def test_an_operand_is_overwritten_only_where_it_has_just_been_read(terms, is_in_place):
    kernel, _ = kernel_of("cumulative", lambda x: lax.cumsum(terms(x), 0), np.zeros((40, 40), np.float32))
    assert bool(kernel.reuses) == is_in_place
