import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from support.graphs import graph_of, names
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
