"""A result may take a donated argument's memory only once nothing needs what that holds."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from support.stock import on_stock

NEAR_MISSES = {
    "swapped": lambda a, b: (b, a),
    "one value twice": lambda a, b: (a + b,) * 2,
    "transposed": lambda a, b: (a.T, b @ a),
    "shifted": lambda a, b: (a.at[1:].set(a[:-1]), jnp.roll(b, 64)),
    "updated from itself": lambda a, b: (b[::-1], a.at[0].set(a[1])),
    "minus its own row": lambda a, b: (a - a[0], b - b[:, :1]),
    "halves exchanged": lambda a, b: (jnp.cumsum(b[::-1], 0), jnp.concatenate([a[64:], a[:64]])),
    "crossed in a branch": lambda a, b: lax.cond(a[0, 0] > 0, lambda: (b, a.at[0].add(b[1])), lambda: (a, a)),
    "carry and invariant": lambda a, b: lax.fori_loop(
        0, 9, lambda i, c: (c[1].at[i].set(c[0][i + 1] + a[i]), jnp.roll(c[0], 1, 0)), (a, b)
    ),
}


@pytest.mark.parametrize("function", NEAR_MISSES.values(), ids=NEAR_MISSES)
def test_donation_changes_no_result(keel, function):
    a, b = np.random.default_rng(0).integers(-4, 5, (2, 128, 128)).astype(np.float32)
    for a[0, 0] in (1, -1):
        found = jax.jit(function, donate_argnums=(0, 1))(jnp.array(a) + 0, jnp.array(b) + 0)
        np.testing.assert_array_equal(found, on_stock(function, a, b))
