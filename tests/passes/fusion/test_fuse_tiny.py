import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_keel.ir import ops
from jax_keel.ir.verifier import Level, verify
from jax_keel.passes.fusion.tiny import fuse_tiny
from support.graphs import graph_of, names

TINY, LARGE = np.ones(3, np.float32), np.ones((300, 3), np.float32)


def fused(function, *arguments):
    graph = fuse_tiny(graph_of(function, *arguments))
    verify(graph, Level.ROUNDED, "fuse_tiny")
    return graph


def churn(x, rounds=4):
    for _ in range(rounds):
        x = jnp.roll(x, 1) / x.sum() + jnp.sqrt(x)
    return x


def test_a_tiny_loop_takes_in_what_surrounds_it():
    assert names(fused(lambda x: churn(lax.fori_loop(0, 9, lambda _, x: churn(x), churn(x))), TINY)) == {"fusion": 1}


def test_tiny_ops_on_both_sides_of_a_large_one_are_two_kernels():
    assert names(fused(lambda x, y: churn(jnp.exp(y * churn(x)).sum(0)), TINY, LARGE))["fusion"] == 2


def test_a_few_tiny_ops_are_left_to_their_consumer():
    assert "fusion" not in names(fused(lambda x, y: y * jnp.sqrt(x + 1), TINY, LARGE))


def test_a_loop_with_too_much_code_is_fused_in_pieces():
    counts = names(fused(lambda x: lax.fori_loop(0, 9, lambda _, x: churn(x, 150), x), TINY))
    assert counts["while"] == 1 and counts["fusion"] > 2


def test_a_loop_with_an_effect_stays_a_loop():
    def step(_, x):
        jax.debug.print("{}", x, ordered=True)
        return churn(x)

    counts = names(fused(lambda x: lax.fori_loop(0, 9, step, x), TINY))
    assert counts["while"] == counts["custom_call"] == counts["fusion"] == 1


def test_a_loop_that_mixes_its_rows_is_not_taken_for_a_batch():
    assert "while" in names(fused(lambda y: lax.fori_loop(0, 9, lambda _, y: y - y.mean(0) * y[:, :1], y), LARGE))


def test_a_batched_solve_is_one_kernel_but_a_lone_one_is_left_to_handlers():
    assert names(fused(jnp.linalg.solve, np.ones((99, 3, 3)), np.ones((99, 3, 1)))) == {"fusion": 1}
    assert sum(isinstance(op, ops.LinearAlgebra) for op in fused(jnp.linalg.solve, np.eye(3), TINY).ops) == 3
