import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax import lax

from jax_keel.passes.fusion.tiny import fuse_tiny
from support.graphs import find, graph_of, names
from support.stock import assert_same_bits, on_keel

A = np.linspace(0.1, 9, 500 * 70, dtype=np.float32).reshape(500, 70)


def lambert(a):
    """The body shares the condition's product, so only the condition could fuse it with its difference."""

    def step(x):
        return x - (x * jnp.exp(x) - a) / (x * jnp.exp(x) + jnp.exp(x))

    return lax.while_loop(lambda x: jnp.abs(x * jnp.exp(x) - a).max() > 1e-5, step, jnp.full_like(a, 2))


def test_the_active_members_are_found_once_a_trip():
    (loop,) = find(graph_of(jax.vmap(lambert), A), "while")
    assert loop.is_lane_wise and names(loop.regions[0]).keys() == {"constant", "reduce"}
    # Stock XLA never finishes this loop.
    np.testing.assert_allclose(on_keel(jax.vmap(lambert), A), scipy.special.lambertw(A).real, atol=2e-5)


def test_a_loop_that_freezes_nothing_is_left_alone():
    (loop,) = find(graph_of(lambda x: lax.while_loop(lambda x: (x < 9).any(), lambda x: x + 1, x), A), "while")
    assert not loop.is_lane_wise


@pytest.mark.parametrize("side", [4, 32])
def test_an_element_that_has_stopped_starts_again_when_its_neighbour_changes(side):
    def front(wet):
        return (jnp.roll(wet, 1, 0) | jnp.roll(wet, -1, 0) | jnp.roll(wet, 1, 1) | jnp.roll(wet, -1, 1)) > wet

    def flood(wet):
        return lax.while_loop(lambda wet: front(wet).any(), lambda wet: jnp.where(front(wet), 1, wet), wet)

    wet = np.zeros((side, side), np.int32)
    wet[1, 1] = 1
    assert on_keel(flood, wet).all()


@pytest.mark.parametrize(("steps", "table", "limit"), [(5, 20, 64), (25, 20, 24), (25, 30, 64), (65, 20, 64)])
def test_the_outputs_of_a_short_batched_scan_stay_in_memory(steps, table, limit):
    weights = np.arange(table, dtype=np.int32)

    def function(x):
        return lax.scan(lambda h, y: (h // 2 + y * jnp.asarray(weights)[y % table],) * 2, x[0], x)[1]

    x = np.random.default_rng(0).integers(100, size=(steps, 9, 27), dtype=np.int32)
    assert [op.limit for op in find(fuse_tiny(graph_of(function, x)), "fusion")] == [limit]
    assert_same_bits(function, x)


def test_a_branch_that_passes_a_large_array_on_is_left_to_the_runtime():
    graph = fuse_tiny(graph_of(lambda x, p: lax.cond(p, jnp.negative, lambda x: x, x), A, True))
    assert [op.name for op in graph.ops if op.regions] == ["case"]
