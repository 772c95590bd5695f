import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_keel.machine.target import host_target
from jax_keel.passes.select import running, select
from support.compare import assert_agrees
from support.graphs import find, graph_of
from support.interpreter import interpret

rng = np.random.default_rng(0)


def is_in_blocks(function, x):
    return any(op.block_steps for op in find(select(graph_of(function, x), host_target()), "cumulative"))


@pytest.mark.parametrize(
    ("function", "dtype", "shape", "axis", "reverse"),
    [
        (lax.cumsum, np.float32, (259,), 0, False),
        (lax.cumsum, np.float32, (3, 300), 1, True),
        (lax.cumsum, np.complex64, (200, 3), 0, True),
        (lax.cumsum, np.int8, (2, 256, 75), 1, False),
        (lax.cumsum, np.float32, (193, 45), 0, False),
        (lax.cummax, np.float32, (333,), 0, False),
    ],
)
def test_each_block_starts_from_the_fold_of_those_before(function, dtype, shape, axis, reverse, monkeypatch):
    monkeypatch.setattr(running, "BLOCK_ELEMENTS", 8)
    x, scan = rng.integers(-9, 99, shape).astype(dtype), lambda x: function(x, axis, reverse)
    assert is_in_blocks(scan, x)
    assert_agrees(interpret(scan, x)[0], scan(x))


def test_negative_zeros_stay_negative(monkeypatch):
    monkeypatch.setattr(running, "BLOCK_ELEMENTS", 8)
    x = np.full(300, -0.0, np.float32)
    found = interpret(jnp.cumsum, x)[0]
    assert_agrees(found, np.full(300, interpret(jnp.cumsum, x[:9])[0][-1]))


@pytest.mark.parametrize(
    ("function", "shape", "expected"),
    [
        (lax.cumsum, (1 << 18,), True),
        (lax.cumsum, (1 << 16,), False),
        (lax.cumprod, (1 << 18,), False),
        (lax.cumsum, (16, 1 << 17), False),
    ],
)
def test_only_long_sums_and_extrema_with_few_rows_take_two_passes(function, shape, expected):
    assert is_in_blocks(lambda x: function(x, x.ndim - 1), np.zeros(shape, np.float32)) == expected
