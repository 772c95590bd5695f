"""Large programs compile and run."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_keel.driver import session


@pytest.fixture(autouse=True)
def unverified(keel, monkeypatch):
    """The verifier would take most of the time."""
    monkeypatch.setattr(session, "observers", [])


@pytest.mark.parametrize("size", [1, 1000], ids=["in registers", "in memory"])
def test_a_hundred_nested_loops(size):
    def nest(depth, x, trips):
        if depth == 0:
            return x + 1
        return lax.fori_loop(0, trips + (depth % 25 == 0), lambda _, x: nest(depth - 1, x, trips), x)

    limit = sys.getrecursionlimit()
    # JAX itself needs some thirty frames for each level.
    sys.setrecursionlimit(10_000)
    try:
        lowered = jax.jit(lambda x, trips: nest(100, x, trips)).lower(np.zeros(size, np.float32), 1)
    finally:
        sys.setrecursionlimit(limit)
    np.testing.assert_array_equal(lowered.compile()(np.zeros(size, np.float32), 1), np.full(size, 16))


def test_a_chain_of_a_hundred_thousand_ops():
    def hundred(x, y):
        for _ in range(50):
            x = (x ^ y) + y
        return x

    def chain(link, x, y):
        for _ in range(1000):
            x = link(x, y)
        return x

    x, y = np.random.default_rng(0).integers(1 << 32, size=(2, 100), dtype=np.uint32)
    # The inner jit is traced once, which spares JAX's time and none of Keel's.
    found = jax.jit(chain, static_argnums=0)(jax.jit(hundred), x, y)
    np.testing.assert_array_equal(found, chain(hundred, x, y))


def test_ten_thousand_arguments_and_results():
    arguments = list(np.arange(30_000, dtype=np.float32).reshape(10_000, 3))
    total, doubled = jax.jit(lambda xs: (jnp.stack(xs).max(0), [lax.add(x, x) for x in xs]))(arguments)
    np.testing.assert_array_equal(total, arguments[-1])
    np.testing.assert_array_equal(doubled, 2 * np.array(arguments))


def test_a_constant_of_a_gigabyte():
    table = np.arange(1 << 28, dtype=np.int32)
    indices = np.array([0, 12345, (1 << 28) - 1])
    np.testing.assert_array_equal(jax.jit(lambda indices: jnp.take(table, indices))(indices), indices)
