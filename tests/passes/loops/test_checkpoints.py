import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_keel
from support.compare import assert_agrees

pytestmark = pytest.mark.usefixtures("keel")
RANDOM = np.random.default_rng(0)
U = RANDOM.uniform(-1, 1, (40, 48)).astype(np.float32)


def diffuse(u, k):
    return u + k * (jnp.roll(u, 1, 0) + jnp.roll(u, -1, 1) - 2 * u) + 0.01 * u * (1 - u * u)


def pde(steps, **keywords):
    def loss(u, k):
        return (lax.scan(lambda u, _: (diffuse(u, k), None), u, length=steps, **keywords)[0] ** 2).sum()

    return jax.value_and_grad(loss, (0, 1)), (U, np.float32(0.1))


def forced(reverse):
    """It has inputs, a large and a small output, a sum within the step, and enough scalars for a kernel of them."""

    def loss(u, forces):
        def step(carry, force):
            u, t = carry
            gain = 0.1 * jnp.sin(t) ** 2 / (1 + t * t) + 0.01 * jnp.exp(-t) * jnp.cos(3 * t + 1)
            u = diffuse(u, gain) + 0.01 * force * jnp.tanh(u.mean(1, keepdims=True))
            return (u, t + 0.01), (u[::4] * 2, u.sum())

        (u, _), (rows, sums) = lax.scan(step, (u, 0.0), forces, reverse=reverse)
        return u.sum() + (sums**2).sum(), rows

    return jax.value_and_grad(loss, (0, 1), has_aux=True), (U, RANDOM.normal(size=(61, 48)).astype(np.float32))


def spectral_network():
    """Dots and a handler in both loops."""

    def loss(u, w):
        def step(u, _):
            return jnp.tanh(jnp.fft.irfft(jnp.fft.rfft(u) * 0.9) @ w) + 0.5 * u, None

        return lax.scan(step, u, length=50)[0].sum()

    return jax.grad(loss, (0, 1)), (np.tile(U, (2, 1)), RANDOM.normal(0, 0.1, (48, 48)).astype(np.float32))


def compiled(function, arguments, budget):
    with jax_keel.options(memory_budget=budget):
        executable = jax.jit(function).lower(*arguments).compile()
    return executable, executable.memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize(
    ("case", "share"),
    [(pde(1000), 0.05), (pde(36, unroll=2), 0.6), (forced(False), 0.4), (forced(True), 0.4), (spectral_network(), 0.4)],
)
def test_a_scan_is_checkpointed_and_keeps_its_bits(case, share):
    free, scratch = compiled(*case, None)
    frugal, less = compiled(*case, int(scratch * share))
    assert less <= scratch * share
    for found, expected in zip(jax.tree.leaves(frugal(*case[1])), jax.tree.leaves(free(*case[1])), strict=True):
        assert np.isfinite(expected).all()
        assert_agrees(np.asarray(found), np.asarray(expected))


def test_a_scan_that_fits_is_left_alone_and_the_least_budget_works():
    function, arguments = pde(100)
    with jax_keel.options(memory_budget=jax_keel.explain(function, *arguments).scratch_bytes):
        assert jax_keel.explain(function, *arguments).recomputed_bytes == 0
    with pytest.raises(jax_keel.KeelError) as refusal:
        compiled(function, arguments, 1000)
    with jax_keel.options(memory_budget=int(re.search(r"at least (\d+) bytes", str(refusal.value))[1])):
        report = jax_keel.explain(function, *arguments)
    assert report.recomputed_bytes >= 100 * U.nbytes > report.scratch_bytes


def there_and_back(read=lambda stack, n: stack[39 - n], trips=40, step=jnp.sin, also=lambda stack: 0):
    def function(u):
        u, stack = lax.scan(lambda u, _: (step(jnp.roll(u, (1, 1), (0, 1))), u), u, length=40)
        return lax.fori_loop(0, trips, lambda n, u: jnp.roll(u, (1, 1), (0, 1)) * read(stack, n), u) + also(stack)

    return function


def with_effect(u):
    jax.debug.callback(lambda _: None, u[0, 0])
    return u


def is_checkpointed(function):
    with jax_keel.options(memory_budget=30 * U.nbytes):
        try:
            return jax_keel.explain(function, U).recomputed_bytes >= 40 * U.nbytes
        except jax_keel.KeelError as error:
            assert "Raise the budget" in str(error)
            return False


def test_loops_need_not_come_from_a_gradient():
    assert is_checkpointed(there_and_back())


@pytest.mark.parametrize(
    "change",
    [
        dict(read=lambda stack, n: stack[n]),
        dict(read=lambda stack, n: stack[39 - n] + stack[38 - n]),
        dict(read=lambda stack, n: lax.dynamic_slice_in_dim(stack, 39 - n, 2).sum(0)),
        dict(trips=39),
        dict(also=lambda stack: stack.sum(0)),
        dict(step=with_effect),
        dict(step=lambda u: jax.pure_callback(np.sin, u, u)),
    ],
)
def test_a_near_miss_keeps_its_stack(change):
    assert not is_checkpointed(there_and_back(**change))
