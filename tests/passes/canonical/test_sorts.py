import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from support.graphs import graph_of, names
from support.stock import assert_same_bits, on_keel

rng = np.random.default_rng(0)
SPECIALS = [0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 1e-42, -1e-42]


def with_specials(dtype, *shape):
    x = rng.standard_normal(shape).round(2)
    return np.where(rng.random(shape) < 0.2, rng.choice(SPECIALS, shape), x).astype(dtype)


def test_jaxs_comparators_are_plain_orders():
    x = np.zeros((3, 50), np.complex64)
    found = names(graph_of(lambda x: (jnp.sort(x), jnp.lexsort(x.real), lax.top_k(x.imag, 3)), x))
    assert found["custom_call"] == 3 and not found["sort"]


@pytest.mark.parametrize("shape", [(2,), (43, 7), (9, 24), (3, 128), (3, 129), (2, 3000), (70_000,), (5, 33_000)])
def test_nans_and_zeros_keep_their_bits_and_order(shape):
    assert_same_bits(lambda x: (jnp.sort(x), jnp.argsort(x)), with_specials(np.float32, *shape))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, np.float64, np.complex64, jnp.float8_e4m3fn])
def test_every_float_type_along_the_first_axis(dtype):
    with jax.enable_x64():
        assert_same_bits(lambda x: jnp.argsort(x, 0, descending=True), with_specials(dtype, 300, 3))


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint16, np.int32, np.uint32, np.int64, np.uint64])
@pytest.mark.parametrize("bits", [0, 3, 63])
def test_integers_of_any_spread(dtype, bits):
    x = rng.integers(-(2**bits), 2**bits - 1, 40_000, endpoint=True).astype(dtype)
    with jax.enable_x64():
        np.testing.assert_array_equal(on_keel(jnp.argsort, x), np.argsort(x, kind="stable"))


def test_later_keys_break_ties():
    arrays = rng.integers(3, size=(2, 900), dtype=np.int32), *with_specials(np.float32, 2, 2, 900)
    assert_same_bits(lambda *arrays: lax.sort(arrays, num_keys=2), *arrays)


@pytest.mark.parametrize(("length", "k"), [(5, 5), (65, 1), (1000, 17), (1000, 166), (1000, 900), (40_000, 8000)])
def test_top_k_takes_the_first_of_equals(length, k):
    ordered = np.arange(length, dtype=np.float32)
    x = np.stack([rng.standard_normal(length, np.float32).round(1) + 9, ordered, -ordered, 0 * ordered])
    values, indices = on_keel(lambda x: lax.top_k(x, k), x)
    np.testing.assert_array_equal(indices, np.argsort(-x, kind="stable")[:, :k])
    np.testing.assert_array_equal(values, np.take_along_axis(x, indices, 1))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, jnp.bfloat16])
def test_top_k_orders_nans_and_zeros_as_stock_does(dtype):
    with jax.enable_x64():
        assert_same_bits(lambda x: lax.top_k(x, 30)[1], with_specials(dtype, 3, 40))


@pytest.mark.parametrize("function", [lax.approx_max_k, lax.approx_min_k])
def test_approximate_top_k_is_exact(function):
    assert_same_bits(lambda x: function(x, 4, reduction_dimension=0), rng.standard_normal((200, 3), np.float32))


@pytest.mark.parametrize(("length", "spread"), [(33, 9), (33, 200), (700, 2047), (700, 2048)])
def test_keys_of_a_narrow_range_are_counted_stably(length, spread):
    x = rng.integers(-5, 4, (3, length), dtype=np.int32)
    x[:, 0], x[:, -1] = -5, spread - 5
    np.testing.assert_array_equal(on_keel(jnp.argsort, x), np.argsort(x, kind="stable"))


@pytest.mark.parametrize("shape", [(43, 2), (9, 22), (9, 23)])
def test_short_rows_of_wide_keys_are_ordered_by_both_words(shape):
    x = (rng.integers(-2, 2, shape) << 32) + rng.choice([0, 1, 1 << 31], shape)
    with jax.enable_x64():
        assert_same_bits(lambda x: (jnp.argsort(x), lax.top_k(x, 2)), x)


def test_the_top_of_one_element_needs_no_sort():
    x = with_specials(np.float32, 40, 1)
    assert not names(graph_of(lambda x: lax.top_k(x, 1), x))["custom_call"]
    assert_same_bits(lambda x: lax.top_k(x, 1), x)
