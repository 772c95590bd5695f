import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_keel.ir.verifier import Level, verify
from jax_keel.passes.loops import slabs
from support.graphs import graph_of, names, run_on_stock


@pytest.fixture(autouse=True)
def small_slabs(monkeypatch):
    monkeypatch.setattr(slabs, "SLAB_BYTES", 4096)
    monkeypatch.setattr(slabs, "LEAST_ROWS", 4)


def attention(q, k, v):
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k)
    weights = jax.nn.softmax(jnp.where(jnp.tri(32, dtype=bool), scores, -1e9))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v)


def cut(function, *shapes):
    rng = np.random.default_rng(0)
    arguments = [rng.standard_normal(shape).astype(np.float32) for shape in shapes]
    graph = slabs.slabs(graph_of(function, *arguments))
    verify(graph, Level.NATIVE, "slabs")
    expected = run_on_stock(graph_of(function, *arguments), *arguments)
    for ours, theirs in zip(run_on_stock(graph, *arguments), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5)
    return graph


def largest_product(graph):
    return max(op.result.nbytes for op in graph.walk() if op.name == "dot_general")


def test_attention_scores_exist_one_head_at_a_time():
    assert largest_product(cut(attention, *[(2, 32, 3, 4)] * 3)) == 32 * 32 * 4


def test_a_wide_hidden_layer_is_cut_by_rows():
    assert largest_product(cut(lambda x, w, v: jnp.tanh(x @ w) @ v, (96, 4), (4, 64), (64, 3))) <= 4096


def test_small_values_from_within_the_chain_come_out_whole():
    def function(x, y):
        scores = x @ y.T
        best = scores.max(1)
        return best.sum(), jnp.exp(scores - best[:, None]).sum(1), scores.argmin(1)

    assert largest_product(cut(function, (96, 4), (64, 4))) <= 4096


@pytest.mark.parametrize(
    "function",
    [
        lambda s: jnp.tanh(s),
        lambda s: s.sum(0) + s.sum(1)[:64],
        lambda s: (s - s.max(1).sum()).sum(1),
    ],
    ids=["it is a result", "rows mix", "rows mix through a small value"],
)
def test_a_product_that_is_needed_whole_stays(function):
    assert "while" not in names(cut(lambda x, y: function(x @ y.T), (96, 4), (64, 4)))


def test_a_chain_reads_a_view_that_an_earlier_chain_has_made():
    def function(q, k, v):
        scores = jnp.einsum("bqd,bkd->bqk", q, k)
        heads = jnp.einsum("bqk,bkd->bqd", jnp.tanh(scores), v).reshape(4, 32, 2, 2)
        other = jnp.einsum("bqk,bkd->bqd", jnp.sin(scores), v)
        return other, jnp.tanh(jnp.einsum("bqhd,bkhd->bqk", heads, heads)).sum(-1)

    assert names(cut(function, *[(4, 32, 4)] * 3))["while"] == 2


PICKS = np.arange(64).reshape(4, 16, 1) * 7 % 32
READERS = {
    "gather": lambda p: jnp.take_along_axis(p, PICKS, -1, mode="clip"),
    "scatter": lambda p: jax.vmap(jax.vmap(lambda x, i: x.at[jnp.concatenate([i, i // 2])].add(9)))(p, PICKS).max(-1),
    "pad": lambda p: jax.lax.pad(p, 7.0, [(0, 0, 0), (0, 0, 0), (1, -3, 1)])[..., ::3].sum(-1),
    "concatenate": lambda p: jnp.concatenate([p[..., 5:], -p[..., ::-1]], -1).max(-1),
    "reversed batch": lambda p: (p + p[::-1]).sum(-1),
}


@pytest.mark.parametrize("reader", READERS)
def test_any_reader_is_cut_along_an_axis_that_it_leaves_alone(reader):
    assert largest_product(cut(lambda x, y: READERS[reader](x @ y), (4, 16, 4), (4, 4, 64))) < 4 * 16 * 64 * 4
