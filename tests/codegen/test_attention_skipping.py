import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_keel.codegen.families import attention
from jax_keel.codegen.families.attention import skipping
from jax_keel.passes import select
from support.compare import assert_agrees
from support.stock import on_stock

LENGTH = 150
TRIANGLE = np.tri(LENGTH, dtype=bool)
# Each takes the scores and booleans, which are true where a key counts.
MASKS = {
    "a finite fill": lambda s, mask: jnp.where(mask, s, -1e9),
    "an infinite fill": lambda s, mask: jnp.where(~mask, -jnp.inf, jnp.tanh(s)) * 2,
    "a bias": lambda s, mask: s - (1 - mask.astype(s.dtype)) * 1e4,
}


def build(masking, keel):
    def function(q, k, v, cotangent, mask):
        result, pull = jax.vjp(lambda q, k, v: jax.nn.softmax(masking(q @ k.mT, mask)) @ v, q, k, v)
        # A cotangent that does not wait for the result lets one kernel do both passes.
        return result, pull(cotangent if masking is MASKS["a bias"] else cotangent * jnp.cos(result))

    jitted = jax.jit(function)
    return lambda *arguments: jax.tree.map(np.asarray, jitted(*jax.device_put(arguments, keel)))


@pytest.fixture(autouse=True)
def no_program_is_small(monkeypatch):
    monkeypatch.setattr(select, "SMALL_OPS", 0)


def arrays():
    return list(np.random.default_rng(0).standard_normal((4, 2, LENGTH, 5), np.float32))


def cases():
    for mask in (TRIANGLE, TRIANGLE.T, TRIANGLE & ~np.tri(LENGTH, k=-9, dtype=bool), ~TRIANGLE, TRIANGLE & False):
        yield *arrays(), mask
    for which in range(4):
        for position in (0, LENGTH - 1):
            for value in (np.nan, np.inf, -1e30, 1e5):
                changed = arrays()
                changed[which][1, position, 2] = value
                yield *changed, TRIANGLE


@pytest.mark.parametrize("name", MASKS)
def test_skipping_changes_no_value_whatever_the_data(name, monkeypatch):
    keel = jax.devices("keel")[0]
    skips, whole = build(MASKS[name], keel), build(MASKS[name], keel)
    found = [skips(*case) for case in cases()]
    # The same blocks, but none is narrowed.
    monkeypatch.setattr(skipping, "LEAST_PANELS", LENGTH)
    for ours, case in zip(found, cases(), strict=True):
        assert_agrees(ours, whole(*case))


def test_a_nan_among_masked_values_reaches_every_row_and_a_masked_row_is_uniform():
    q, k, v, cotangent = arrays()
    v[0, -1, 0], mask = np.nan, TRIANGLE & (np.arange(LENGTH) != 3)[:, None]
    result = build(MASKS["a finite fill"], jax.devices("keel")[0])(q, k, v, cotangent, mask)[0]
    assert np.isnan(result[0, :, 0]).all() and np.isfinite(result[1]).all()
    assert_agrees(result[1, 3], v[1].mean(0), tolerance=1e-5)
    expected = on_stock(lambda q, k, v: jax.nn.softmax(jnp.where(mask, q @ k.mT, -1e9)) @ v, q, k, v)
    assert_agrees(result, expected, tolerance=1e-5)


@pytest.mark.parametrize("name", MASKS)
def test_the_proof_holds_for_ordinary_data(name, monkeypatch):
    """A block whose proof fails gives NaN here."""
    weigh, gates = attention._Attention._weigh, []

    def poisoned(self, point, rows):
        live = weigh(self, point, rows)
        gates.append(len(self.gates))
        with self.b.when(rows.first.eq(0) & live.stop.eq(self.blocks.panels)):
            for product in self.problem.weighted:
                self.b.store(self.b.constant(self.blocks.type, np.nan), self.sweeps.tables[product])
        return live

    monkeypatch.setattr(attention._Attention, "_weigh", poisoned)
    run = build(MASKS[name], jax.devices("keel")[0])
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(run(*arrays(), TRIANGLE)))
    assert gates == ([1] if name == "a bias" else [1, 1])
    assert np.isnan(run(*arrays(), TRIANGLE | True)[0]).any()
