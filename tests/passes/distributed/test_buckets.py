import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

from jax_keel.driver import session
from jax_keel.ir import ops
from jax_keel.passes.distributed import buckets
from support.meshes import assert_as_stock

RNG = np.random.default_rng(0)


@pytest.fixture
def steps(monkeypatch):
    """The top-level steps of the programs that the test compiles."""
    found, lay_out = [], session.lay_out

    def recording(*arguments, **keywords):
        layout = lay_out(*arguments, **keywords)
        found.extend(step for step in layout.steps if not step.is_copy)
        return layout

    monkeypatch.setattr(session, "lay_out", recording)
    return found


def all_reduces(steps):
    return [step for step in steps if step.op.label == ops.SumBlocks.name]


def test_a_hundred_gradients_share_a_few_buckets_that_overlap_the_backward_pass(steps, monkeypatch):
    monkeypatch.setattr(buckets, "_LEAST_BYTES", 1)
    layers = [(RNG.standard_normal((8, 8), np.float32) / 8, np.zeros(8, np.float32)) for _ in range(50)]

    def loss(layers, x):
        for w, b in layers:
            x = x + jnp.tanh(x @ w + b) / 8
        return jnp.mean(x**2)

    def step(x, *leaves):
        local = lambda x, layers: jax.tree.map(lambda p, g: p - lax.pmean(g, "a"), layers, jax.grad(loss)(layers, x))
        layers = list(zip(leaves[::2], leaves[1::2]))
        return jax.shard_map(local, in_specs=(P("a"), P()), out_specs=P(), check_vma=False)(x, layers)

    x = RNG.standard_normal((64, 8), np.float32)
    assert_as_stock(step, (x, P("a")), *[(leaf, P()) for leaf in jax.tree.leaves(layers)], a=2)
    first, *_, last = found = all_reduces(steps)
    assert len(found) <= 4 and sum(len(step.op.operands) for step in found) == 100
    between = steps[steps.index(first) + 1 : steps.index(last)]
    assert first.stream == 1 and any(step.stream == 0 and not step.waits for step in between)


def test_only_independent_sums_over_the_same_groups_share_a_bucket(steps):
    def body(x):
        first, other, count = lax.psum(x, "a"), lax.psum(x, "b"), lax.psum((x > 0).astype(int), "a")
        return lax.psum(first * x, "a"), other, count

    spec, x = P(("a", "b")), RNG.standard_normal((8, 3), np.float32)
    function = lambda x: jax.shard_map(body, in_specs=spec, out_specs=spec, check_vma=False)(x)
    assert_as_stock(function, (x, spec), a=2, b=2)
    assert sorted(len(step.op.operands) for step in all_reduces(steps)) == [1, 1, 2]


@pytest.mark.parametrize("is_read_twice", [False, True])
def test_a_weight_gradient_is_transposed_by_its_dot_and_not_after_the_sum(steps, is_read_twice):
    def function(x, y):
        total = lax.dot_general(x, y, (((0,), (0,)), ((), ())))
        return total.T, total * 2 if is_read_twice else ()

    x, y = (RNG.standard_normal((64, width), np.float32) for width in (3, 5))
    assert_as_stock(function, (x, P("a")), (y, P("a")), a=2)
    assert [step.op.result.shape for step in all_reduces(steps)] == [(3, 5) if is_read_twice else (5, 3)]
