import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from support.graphs import names
from support.interpreter import fused
from support.stock import assert_close, assert_same_bits, on_keel


def pieces(count, rows, width):
    return [np.arange(rows * (width + i), dtype=np.int16).reshape(rows, -1) + i for i in range(count)]


@pytest.mark.parametrize(("count", "rows", "width"), [(2, 3, 5), (48, 1, 3000), (9, 700, 40), (128, 2, 1)])
def test_arrays_in_memory_are_concatenated_without_a_kernel(count, rows, width):
    def function(parts):
        return lax.concatenate(parts, 1)

    assert_same_bits(function, pieces(count, rows, width))
    assert "fusion" not in names(fused(function, pieces(count, rows, width)))


@pytest.mark.parametrize(("rows", "width"), [(1, 7), (500, 1), (30, 13)])
def test_many_computed_pieces_are_concatenated_in_steps(rows, width):
    assert_same_bits(lambda x: lax.concatenate([x * i for i in range(2, 37)], 1), *pieces(1, rows, width))


def test_a_long_sum_keeps_its_accuracy():
    total = on_keel(lambda x: jnp.broadcast_to(x, (3_000_000, 8)).sum(0), np.full(8, 0.1, np.float32))
    np.testing.assert_allclose(total, 300_000, rtol=3e-5)


def test_a_blocked_sum_adds_its_initial_value_once():
    assert on_keel(lambda x: lax.reduce(x, 7, lax.add, (0,)), np.ones(200_000, np.int32)) == 200_007


@pytest.mark.parametrize("combiner", [lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor, lax.max, lax.min])
@pytest.mark.parametrize("initial", [False, True])
def test_folds_of_bools(combiner, initial):
    x = np.random.default_rng(0).random((9, 70)) < np.linspace(0, 1, 9)[:, None]
    expected = np.full(9, initial)
    for column in x.T:
        expected = combiner(expected, column)
    np.testing.assert_array_equal(on_keel(lambda x: lax.reduce(x, initial, combiner, (1,)), x), expected)


def test_an_input_that_two_convolutions_read_is_kept_once():
    def loss(wide, narrow, x):
        h = jnp.tanh(x)
        return jnp.sin(lax.conv(h, wide, (1, 1), "SAME") + lax.conv(h, narrow, (1, 1), "SAME")).sum()

    rng = np.random.default_rng(0)
    arguments = [rng.standard_normal(s, np.float32) / 9 for s in [(8, 16, 3, 3), (8, 16, 1, 1), (4, 16, 32, 32)]]
    gradient = jax.grad(loss, (0, 1))
    assert all(x.shape != (4, 16, 32, 32) for op in fused(gradient, *arguments).ops for x in op.results)
    assert_close(gradient, *arguments, tolerance=1e-4)


@pytest.mark.parametrize("compare", [jnp.greater, jnp.greater_equal])
def test_comparing_the_clipped_value_changes_no_result(compare):
    x = np.float32([-np.inf, -1, -0.0, 0, 1, np.inf, np.nan] * 9)
    assert_same_bits(lambda x: (jnp.nan_to_num(jnp.maximum(x, 0)), compare(x, 0)), x)


def test_an_input_that_a_convolution_crops_is_not_read_from_the_copy():
    def function(x, kernel):
        h = x * x
        return lax.conv_general_dilated(h, kernel, (1, 1), [(-1, 2), (2, 2)]), h + h[::-1]

    rng = np.random.default_rng(0)
    assert_same_bits(function, *[rng.integers(1, 4, s).astype(np.float32) for s in [(4, 16, 32, 32), (8, 16, 3, 3)]])
