import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from support.graphs import find, graph_of, names
from support.stock import assert_same_bits

rng = np.random.default_rng(0)


def pooling_gradient(window, strides, padding):
    def gradient(x):
        pooled, pull_back = jax.vjp(lambda x: lax.reduce_window(x, -jnp.inf, lax.max, window, strides, padding), x)
        return pull_back(jnp.arange(1.0, pooled.size + 1).reshape(pooled.shape))

    return gradient


def test_a_pooling_gradient_is_maps_and_views():
    found = names(graph_of(pooling_gradient((1, 3, 3, 1), (1, 2, 2, 1), "SAME"), np.zeros((2, 9, 9, 8), np.float32)))
    assert not found["scatter"] and not found["reduce"]


@pytest.mark.parametrize(
    ("window", "strides", "padding"),
    [
        ((1, 2, 2), (1, 2, 2), "VALID"),
        ((3, 3, 1), (2, 2, 1), "SAME"),
        ((2, 1, 2), (3, 2, 1), "VALID"),
        ((5, 5, 1), (4, 5, 1), "SAME"),
        ((5, 1, 4), (1, 1, 1), "VALID"),
    ],
)
def test_the_first_of_equal_maxima_takes_the_gradient(window, strides, padding):
    x = rng.choice([0, 1, 2, 3, np.nan], (9, 11, 10), p=[0.3, 0.3, 0.2, 0.18, 0.02]).astype(np.float32)
    assert_same_bits(pooling_gradient(window, strides, padding), x)


@pytest.mark.parametrize(
    ("initial", "function", "extent", "options", "places"),
    [
        (0.0, lax.add, 1, {}, 1),
        (0.0, lax.add, 2, {}, 3),
        (0.0, lax.add, 3, {"window_strides": (3, 1)}, 3),
        (0.0, lax.add, 3, {"window_dilation": (2, 1)}, 3),
        (1.0, lax.max, 2, {}, 3),
        (0.0, lax.add, 5, {}, 9),
        (1.0, lax.add, 2, {}, 9),
        (0.0, lax.add, 2, {"base_dilation": (2, 1)}, 9),
    ],
)
def test_a_window_loses_the_places_that_only_hold_idle_padding(initial, function, extent, options, places):
    def pool(x):
        reach = 4 * options.get("window_dilation", (1,))[0]
        return lax.reduce_window(x, initial, function, (9, 1), padding=((reach, reach), (0, 0)), **options)

    x = rng.choice([-0.0, 0.0, -1, 2, 3], (extent, 20)).astype(np.float32)
    assert [op.steps for op in find(graph_of(pool, x), "reduce")] == [places] * (places > 1)
    if initial == 0 or function is lax.max:
        assert_same_bits(pool, x)
