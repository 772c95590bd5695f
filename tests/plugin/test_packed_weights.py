"""Weights that come back unchanged are packed once. The copy changes no bit, and never outlives its array's bytes."""

import ctypes

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from support.processes import run_script

RANDOM = np.random.default_rng(0)
X, W = RANDOM.standard_normal((40, 300), np.float32), RANDOM.standard_normal((300, 304), np.float32)
product = jax.jit(jnp.matmul)


@pytest.fixture
def arrays(keel):
    """Arrays that Keel owns, and a function that counts the copies of W's size made since."""
    x, w = jax.block_until_ready([jax.device_put(array, keel) + 0 for array in (X, W)])
    before = keel.memory_stats()["bytes_in_use"]
    return x, w, lambda: round((keel.memory_stats()["bytes_in_use"] - before) / W.nbytes)


def run(function, *arguments):
    return np.array(function(*arguments))


def test_the_second_call_packs_and_the_copy_dies_with_its_array(arrays):
    x, w, copies = arrays
    results, counts = zip(*[(run(product, x, w).tobytes(), copies()) for _ in range(4)])
    assert counts == (0, 1, 1, 1) and len(set(results)) == 1
    run(product, x[:30], w)
    assert copies() == 1
    w.delete()
    assert copies() == -1


def test_a_donation_ends_the_copy(arrays):
    x, w, copies = arrays
    expected, _ = run(product, x, w), run(product, x, w)
    w = jax.jit(jnp.negative, donate_argnums=0)(w).block_until_ready()
    assert copies() == 0
    np.testing.assert_array_equal(run(product, x, w), -expected)


def test_weights_that_are_new_at_each_call_are_never_packed(arrays):
    x, w, copies = arrays
    step, history = jax.jit(lambda x, w: w - 1e-3 * jax.grad(lambda w: jnp.tanh(x @ w).sum())(w)), [w]
    for _ in range(3):
        history.append(step(x, history[-1]).block_until_ready())
    assert copies() == 3


def test_a_branch_that_is_not_taken_fills_no_copy(arrays):
    x, w, copies = arrays
    maybe = jax.jit(lambda taken, x, w: lax.cond(taken, lambda: x @ w, lambda: jnp.zeros((40, 304))))
    assert not any(run(maybe, False, x, w).any() for _ in range(3)) and copies() == 0
    assert len({run(maybe, True, x, w).tobytes() for _ in range(3)}) == 1 and copies() == 1


def test_memory_that_numpy_owns_is_not_packed(arrays, keel):
    x, _, copies = arrays
    raw = np.empty(W.nbytes + 64, np.uint8)
    owned = raw[-raw.ctypes.data % 64 :][: W.nbytes].view(np.float32).reshape(W.shape)
    owned[...] = W
    w = jax.device_put(owned, keel)
    expected, *_ = [run(product, x, w) for _ in range(3)]
    owned *= 2
    np.testing.assert_array_equal(run(product, x, w), 2 * expected)
    assert copies() == 0


def test_a_view_ends_the_copy_while_it_lasts(arrays):
    x, w, copies = arrays
    expected, _ = run(product, x, w), run(product, x, w)
    view = memoryview(w)
    run(product, x, w), run(product, x, w)
    # As a library does that was given the array through DLPack.
    ctypes.memmove(np.asarray(view).ctypes.data, (-W).tobytes(), W.nbytes)
    np.testing.assert_array_equal(run(product, x, w), -expected)
    assert copies() == 0
    del view
    assert all((run(product, x, w) == -expected).all() for _ in range(3)) and copies() == 1


def test_the_copies_have_a_cap(tmp_path):
    script = """
        import jax, jax.numpy as jnp
        x, weights = jnp.ones((40, 300)), [jnp.full((300, 384), float(n)) for n in range(4)]
        used = lambda: jax.devices()[0].memory_stats()["bytes_in_use"]
        before = used()
        assert all((jax.device_get(x @ w) == 300 * n).all() for _ in range(3) for n, w in enumerate(weights))
        print(round((used() - before) / weights[0].nbytes))
    """
    assert run_script(script, tmp_path, JAX_PLATFORMS="keel", JAX_KEEL_PACKED_WEIGHTS="1MB").stdout.strip() == "2"
