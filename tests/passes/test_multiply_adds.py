import numpy as np

from graphs import graph_of, names
from interpreter import interpret
from jax_keel.passes.multiply_adds import join_multiply_adds
from jax_keel.target import AVX2, SSE2

X = np.full(100, 1 + 2.0**-12, np.float32)


def test_a_product_is_not_rounded_before_its_sum():
    found = interpret(lambda x, y, z: (x * y - z, z - x * x), X, X, X * X, tiny=True)
    np.testing.assert_array_equal(found, [np.full(100, 2.0**-24), np.full(100, -(2.0**-24))])


def test_a_product_with_another_use_stays():
    assert "fma" not in names(join_multiply_adds(graph_of(lambda x, y: (x * y + 1, x * y), X, X), AVX2))


def test_only_wide_floats_on_a_cpu_with_fma_are_contracted():
    def count(x, target):
        return names(join_multiply_adds(graph_of(lambda x: x * x + x, x), target))["fma"]

    assert [count(X, AVX2), count(X, SSE2), count(X.astype(np.float16), AVX2), count(X.astype(int), AVX2)] == [
        1,
        0,
        0,
        0,
    ]
