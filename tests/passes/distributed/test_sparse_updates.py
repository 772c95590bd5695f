"""Gradient descent on a table touches only the rows that were looked up, and gives the bits of the dense step."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_keel
from jax_keel.passes.distributed import sparse_updates
from support.compare import assert_agrees
from support.stock import on_keel

rng = np.random.default_rng(0)
TABLE = rng.standard_normal((200, 8), np.float32)
TABLE[[1, 3, 100]] = [[-0.0], [np.inf], [0.0]]
ROWS = np.array([5, 5, 199, -1, 0, 200, -300, 5, 100], np.int32)
UPDATES = rng.standard_normal((9, 8), np.float32)

STEPS = {
    "difference": (True, lambda table, g: table - 0.1 * g),
    "sum": (True, lambda table, g: -0.1 * g + table),
    "scaled twice": (True, lambda table, g: table + -(g / 3) * 0.7),
    "plain": (True, lambda table, g: table - g),
    "ascent, which makes +0 of -0": (False, lambda table, g: table + 0.1 * g),
    "reversed": (False, lambda table, g: g - table),
    "infinite rate": (False, lambda table, g: table - np.inf * g),
    "unknown rate": (False, lambda table, g: table - table[0, 0] * g),
    "divisor": (False, lambda table, g: table - 2 / g),
    "read twice": (False, lambda table, g: (table - 0.1 * g, g)),
    "not zeros": (False, lambda table, g: table - 0.1 * (g + 1)),
}


def is_sparse(function, *arguments):
    return any(kernel.ops.count("scatter") for kernel in jax_keel.explain(function, *arguments).kernels[-1:])


@pytest.mark.parametrize("name", STEPS)
def test_only_a_step_that_leaves_the_other_rows_alone_is_sparse(name, monkeypatch):
    expected, step = STEPS[name]

    def make():
        return lambda table, rows, updates: step(table, jnp.zeros_like(table).at[rows].add(updates))

    assert is_sparse(make(), TABLE, ROWS, UPDATES) == expected
    if expected:
        found = on_keel(make(), TABLE, ROWS, UPDATES)
        monkeypatch.setattr(sparse_updates, "LEAST_RATIO", 10**9)
        assert not is_sparse(make(), TABLE, ROWS, UPDATES)
        assert_agrees(found, on_keel(make(), TABLE, ROWS, UPDATES))


def test_windows_of_several_rows_stay_dense():
    def step(table, starts):
        windows = jax.vmap(lambda table, start: jax.lax.dynamic_slice(table, (start, 0), (2, 8)), (None, 0))
        return table - 0.1 * jax.grad(lambda table: windows(table, starts).sum())(table)

    assert not is_sparse(step, TABLE, ROWS[:3])


LOOKUPS = {
    "columns": ((8, 200), lambda table, rows: table[:, rows.reshape(3, 3)]),
    "two indices": ((50, 4, 8), lambda table, rows: table[rows % 51, :, rows % 9]),
    "elements": ((1600,), lambda table, rows: table[rows.astype(np.uint8)]),
    "batched": ((2, 100, 8), lambda table, rows: jax.vmap(lambda x, own: x[own])(table, rows[:8].reshape(2, 4))),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_any_form_of_lookup_gives_the_bits_of_the_dense_step(name, monkeypatch):
    shape, look_up = LOOKUPS[name]

    def make():
        return lambda table, rows: table - 0.1 * jax.grad(lambda table: (look_up(table, rows) ** 2).sum())(table)

    assert is_sparse(make(), TABLE.reshape(shape), ROWS)
    found = on_keel(make(), TABLE.reshape(shape), ROWS)
    monkeypatch.setattr(sparse_updates, "LEAST_RATIO", 10**9)
    assert_agrees(found, on_keel(make(), TABLE.reshape(shape), ROWS))


def test_the_scratch_holds_an_integer_for_each_row_and_no_gradient_of_the_table():
    table = jax.ShapeDtypeStruct((100_000, 64), np.float32)
    step = lambda table, rows: table - 0.1 * jax.grad(lambda table: jnp.tanh(table[rows]).sum())(table)
    assert jax_keel.explain(jax.jit(step, donate_argnums=0), table, ROWS).scratch_bytes < 5 * 100_000
