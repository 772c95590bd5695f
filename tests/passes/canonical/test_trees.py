"""Folds by a user's region keep the order of their operands, in chains and in trees."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from support.graphs import graph_of, names
from support.stock import on_keel


def first(a, b):
    return jnp.where(a != 0, a, b)


def rounded_first(a, b):
    """The same by arithmetic, which makes it a tree's."""
    return a + b * (a == 0)


def sparse(shape, dtype):
    rng = np.random.default_rng(0)
    return (rng.integers(1, 100, shape) * (rng.random(shape) < 0.15)).astype(dtype)


def running(region, x, axis, reverse):
    window, padding = [1] * x.ndim, [(0, 0)] * x.ndim
    window[axis], padding[axis] = x.shape[axis], (0, x.shape[axis] - 1) if reverse else (x.shape[axis] - 1, 0)
    return lax.reduce_window(x, x.dtype.type(0), region, window, [1] * x.ndim, padding)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(("region", "dtype"), [(first, np.int32), (rounded_first, np.float32)])
@pytest.mark.parametrize(("shape", "axis"), [((6,), 0), ((3, 601), 1), ((45, 70), 0), ((2, 40, 3), 1)])
def test_a_running_fold_need_not_commute(shape, axis, region, dtype, reverse):
    x = sparse(shape, dtype)
    lines = np.moveaxis(x, axis, 0)
    spans = [lines[at:] if reverse else lines[: at + 1] for at in range(len(lines))]
    expected = [np.take_along_axis(span, (span != 0).argmax(0, keepdims=True), 0)[0] for span in spans]
    found = on_keel(lambda x: running(region, x, axis, reverse), x)
    np.testing.assert_array_equal(np.moveaxis(found, axis, 0), expected)


def test_a_backward_fill_in_registers():
    x = np.int32([[0, 3, 0, 5, 0, 7]] * 4)
    assert on_keel(lambda x: lax.map(lambda row: running(first, row, 0, True), x), x)[0].tolist() == [3, 3, 5, 5, 7, 7]


@pytest.mark.parametrize(("shape", "axes"), [((601,), (0,)), ((7, 3, 50), (0, 2)), ((40, 5, 9), (0, 1))])
def test_a_tree_keeps_the_order_and_counts_the_initial_value_once(shape, axes):
    """Composes the maps t -> a * t + b."""

    def compose(f, g):
        return f[0] * g[0], f[1] * g[0] + g[1]

    a, b = np.random.default_rng(1).choice(np.float32([-1, 1]), shape), sparse(shape, np.float32)
    initial = np.float32(-1), np.float32(5)
    steps = [np.moveaxis(x, axes, range(len(axes))).reshape(-1, *np.delete(shape, axes)) for x in (a, b)]
    found = on_keel(lambda *x: lax.reduce(x, initial, compose, axes), a, b)
    np.testing.assert_array_equal(found, functools.reduce(compose, zip(*steps, strict=True), initial))


def test_only_long_folds_that_round_become_trees():
    def count(region, length):
        graph = graph_of(lambda x: lax.reduce(x, np.float32(0), region, (0,)), np.zeros(length, np.float32))
        return names(graph)["reduce"]

    assert [count(jnp.hypot, 32), count(jnp.hypot, 33), count(first, 1000)] == [1, 2, 1]


@pytest.mark.parametrize(("shape", "axes"), [((5,), (0,)), ((16**3 + 1,), (0,)), ((37, 20), (1,)), ((70, 11), (0,))])
def test_a_costly_region_runs_in_loops(shape, axes):
    x = np.random.default_rng(0).standard_normal(shape).astype(np.float32)
    found = on_keel(lambda x: lax.reduce(x, -np.float32(np.inf), jnp.logaddexp, axes), x)
    np.testing.assert_allclose(found, np.logaddexp.reduce(x.astype(float), axes), rtol=1e-6)


def test_a_region_that_reads_bits_keeps_its_narrow_type():
    def either(a, b):
        bits = lax.bitcast_convert_type(a, np.uint16) | lax.bitcast_convert_type(b, np.uint16)
        return lax.bitcast_convert_type(bits, np.float16)

    x = sparse(100, np.float16) % 2 * np.float16(1.5)
    assert on_keel(lambda x: lax.reduce(x, np.float16(0), either, (0,)), x) == 1.5
