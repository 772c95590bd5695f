"""Corners where a backend is known to go wrong. Expected values come from the specification or from NumPy."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from support.stock import assert_same_bits, on_keel

rng = np.random.default_rng(0)
NAN, INF = np.nan, np.inf


def check(function, arguments, expected):
    np.testing.assert_array_equal(on_keel(function, *arguments), expected)


def test_scatter_drops_updates_that_are_out_of_range():
    at = np.array([0, 3, -4, 2, 2**31 - 1, -(2**31), 2], np.int32)
    check(lambda x, at: x.at[at].add(1), (np.zeros(3, np.float32), at), [1, 0, 2])


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.uint32])
def test_gather_clamps_indices(dtype):
    def take(x, at):
        return lax.gather(x, at, lax.GatherDimensionNumbers((1,), (), (0,)), (2,), mode="promise_in_bounds")

    at = np.array([[np.iinfo(dtype).min], [1], [4], [np.iinfo(dtype).max]], dtype)
    check(take, (np.arange(5, dtype=np.float32), at), [[0, 1], [1, 2], [3, 4], [3, 4]])


def test_index_vectors_without_components_start_at_the_origin():
    def function(x, at):
        rows = lax.gather(x, at, lax.GatherDimensionNumbers((1,), (), ()), (2,))
        return lax.scatter_add(x.at[:].multiply(2), at, rows, lax.ScatterDimensionNumbers((1,), (), ()))

    check(function, (np.float32([1, 2, 3]), np.zeros((4, 0), np.int32)), [6, 12, 6])


@pytest.mark.parametrize("length", [5, 1000, 70_001])
def test_the_first_nan_wins_extrema(length):
    x = rng.standard_normal(length, np.float32)
    x[length // 2 :] = NAN
    check(lambda x: [x.argmax(), x.argmin(), x.max(), x.min()], (x,), [length // 2, length // 2, NAN, NAN])


def test_maximum_and_minimum_keep_a_nan_on_either_side():
    x, y = np.array([[NAN, 1, NAN, INF], [1, NAN, NAN, NAN]], np.float32)
    check(lambda x, y: [jnp.maximum(x, y), jnp.minimum(x, y)], (x, y), np.full((2, 4), NAN))


def test_sort_puts_nans_last():
    check(jnp.argsort, (np.array([-NAN, INF, 0, NAN, -0.0, -INF], np.float32),), [5, 2, 4, 1, 0, 3])


@pytest.mark.parametrize("dtype", [np.int8, np.int32])
def test_division_by_zero_and_overflow(dtype):
    least = np.iinfo(dtype).min
    x, y = np.array([[7, -7, 0, least], [0, 0, 0, -1]], dtype)
    check(lambda x, y: [lax.div(x, y), lax.rem(x, y)], (x, y), [[-1, -1, -1, least], [7, -7, 0, 0]])
    check(lambda x: [lax.div(x, dtype(0)), lax.div(x, dtype(-1))], (x,), [[-1] * 4, [-7, 7, 0, least]])
    check(lax.div, (x.astype(np.uint8), np.zeros(4, np.uint8)), [255] * 4)


@pytest.mark.parametrize("dtype", [np.int8, np.int32])
def test_shifts_past_the_width(dtype):
    bits = np.iinfo(dtype).bits
    x, by = np.array([[-5, 5, -5, 5], [bits, bits + 1, -1, 127]], dtype)
    shifts = lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic
    check(lambda x, by: [shift(x, by) for shift in shifts], (x, by), [[0] * 4, [0] * 4, [-1, 0, -1, 0]])


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.uint32])
def test_floats_saturate_when_they_become_integers(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    x = np.array([NAN, INF, -INF, 1e20, -1e20, high + 1, -0.9, 1.9], np.float32)
    check(lambda x: x.astype(dtype), (x,), [0, high, low, high, low, high, 0, 1])


def test_erf_of_eight_bit_floats():
    assert_same_bits(lax.erf, np.linspace(-2, 2, 9).astype(jnp.float8_e4m3fn))


def test_an_empty_reduction_gives_its_initial_value():
    def reductions(x):
        return [x.sum(0), x.prod(0), x.max(0, initial=-INF), (x > 0).all(0), (x.T @ x)[0]]

    check(reductions, (np.zeros((0, 2), np.float32),), [[0, 0], [1, 1], [-INF, -INF], [1, 1], [0, 0]])


def test_rank_zero_bitcast_and_reverse():
    def function(x):
        return lax.bitcast_convert_type(x, np.int32), lax.bitcast_convert_type(x, np.uint8), lax.rev(x, ())

    assert_same_bits(function, np.float32(-1.5))


def test_row_sums_of_squares_of_a_tall_product():
    x, w = rng.integers(-4, 5, (32_769, 3)).astype(np.float32), rng.integers(-4, 5, (3, 3)).astype(np.float32)
    check(lambda x, w: ((x @ w) ** 2).sum(1), (x, w), ((x @ w) ** 2).sum(1))


@pytest.mark.parametrize("axis", [0, 3, 7])
def test_a_broadcast_product_of_rank_eight_summed_over_one_axis(axis):
    x, y = (
        rng.integers(-4, 5, shape).astype(np.float32) for shape in [(2, 1, 3, 4, 1, 2, 1, 5), (2, 3, 1, 4, 2, 1, 3, 5)]
    )
    check(lambda x, y: (x * y).sum(axis), (x, y), (x * y).sum(axis))


def test_the_float32_mean_of_a_hundred_million_elements():
    x = rng.random(10_000, np.float32)
    found = on_keel(lambda x: (x[:, None] + x).mean(), x)
    np.testing.assert_allclose(found, 2 * x.mean(dtype=np.float64), rtol=1e-6)


def test_positions_past_two_to_the_thirty_one():
    def count(x, y):
        return (x[:, None] == y).sum(dtype=np.int32)

    x, y = np.arange(2**16 + 1, dtype=np.int32), np.arange(2**15 + 1, dtype=np.int32) + 2**15
    check(count, (x, y), 2**15 + 1)
