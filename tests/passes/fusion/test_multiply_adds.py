import jax.numpy as jnp
import numpy as np
import pytest

from jax_keel.machine.target import AVX2, SSE2
from jax_keel.passes.fusion.multiply_adds import join_multiply_adds
from support.graphs import graph_of, names
from support.interpreter import interpret

X = np.full(100, 1 + 2.0**-12, np.float32)


def test_a_product_is_not_rounded_before_its_sum():
    found = interpret(lambda x, y, z: (x * y - z, z - x * x), X, X, X * X, tiny=True)
    np.testing.assert_array_equal(found, [np.full(100, 2.0**-24), np.full(100, -(2.0**-24))])


def test_a_product_with_another_use_stays():
    assert "fma" not in names(join_multiply_adds(graph_of(lambda x, y: (x * y + 1, x * y), X, X), AVX2))


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b, same: a * b - b * a,
        lambda a, b, same: a * b - same * b,
        lambda a, b, same: a * b + (-b) * same,
        lambda a, b, same: a * b - (same.T * b.T).T,
        lambda a, b, same: (a * b + a) - (b * a + a) + 0 * jnp.sin(a * b),
        lambda a, b, same: jnp.cross(a, same),
    ],
)
def test_equal_products_cancel(function):
    a, b = np.random.default_rng(0).random((2, 50, 3), np.float32)
    np.testing.assert_array_equal(interpret(function, a, b, a, tiny=True), 0)


def test_only_wide_floats_on_a_cpu_with_fma_are_contracted():
    def count(x, target):
        return names(join_multiply_adds(graph_of(lambda x: x * x + x, x), target))["fma"]

    assert [count(X, AVX2), count(X, SSE2), count(X.astype(np.float16), AVX2), count(X.astype(int), AVX2)] == [
        1,
        0,
        0,
        0,
    ]
