import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_keel.codegen.families import attention as family
from jax_keel.driver import session
from jax_keel.machine.target import host_target
from jax_keel.passes import select
from jax_keel.passes.attention import fuse_attention
from support.compare import assert_agrees
from support.generator.coverage import observing
from support.graphs import graph_of
from support.stock import on_keel, on_stock

attend = jax.nn.dot_product_attention


@pytest.fixture(autouse=True)
def no_program_is_small(monkeypatch):
    monkeypatch.setattr(select, "SMALL_OPS", 0)


def normal(*shapes, dtype=np.float32):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def with_gradient(function, count=3):
    def both(*arguments):
        result, pull = jax.vjp(lambda *first: function(*first, *arguments[count:]), *arguments[:count])
        return result, pull(jnp.cos(result))

    return both


def kernels(graph):
    return [op for op in graph.walk() if getattr(op, "family", None) == "attention"]


def check(function, *arguments, count, tolerance=2e-5):
    """Gives the size of the largest array in memory."""
    graphs = {}
    with observing(lambda stage, graph, _: graphs.update({stage.name: graph})):
        found = on_keel(function, *arguments)
    assert len(kernels(graphs["schedule"])) == count
    assert_agrees(found, on_stock(function, *arguments), tolerance=tolerance)
    return max(x.size for body in graphs["schedule"].bodies() for op in body.ops for x in op.results)


def by_hand(change=lambda s: s, softmax=jax.nn.softmax):
    return lambda q, k, v, *more: softmax(change(q @ k.mT / 3, *more)) @ v


def causal(scores, fill=-1e9):
    return jnp.where(jnp.tri(*scores.shape[-2:], dtype=bool), scores, fill)


def plain_softmax(s):
    weights = jnp.exp(s - s.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def merged_heads(q, k, v):
    scores = (q.reshape(4, 70, 6) @ k.reshape(4, 70, 6).mT).reshape(2, 2, 70, 70)
    return (jax.nn.softmax(causal(scores)).reshape(4, 70, 70) @ v.reshape(4, 70, 6)).reshape(q.shape)


def keys_first(q, k, v):
    return jnp.einsum("hkq,hkd->hqd", jax.nn.softmax(jnp.einsum("hkd,hqd->hkq", k, q), axis=1), v)


def flax_with_dropout(q, k, v):
    mask = nn.make_causal_mask(q[..., 0, 0])
    return nn.dot_product_attention(q, k, v, mask=mask, dropout_rate=0.25, dropout_rng=jax.random.key(0))


HEADS = [(2, 100, 9), (2, 131, 9), (2, 131, 20)]
SPELLINGS = {
    "grouped heads, a window and lengths": (
        lambda *x: attend(*x, local_window_size=(20, 3), key_value_seq_lengths=jnp.array([90, 40])),
        [(2, 75, 4, 8), (2, 96, 2, 8), (2, 96, 2, 8)],
    ),
    "flax with dropout": (flax_with_dropout, [(2, 80, 2, 8)] * 3),
    "one long head": (lambda *x: attend(*x, is_causal=True), [(1, 290, 1, 5)] * 3),
    "a soft cap": (by_hand(lambda s: causal(5 * jnp.tanh(s / 5))), HEADS),
    "a differentiated maximum": (by_hand(lambda s: causal(s, -jnp.inf), plain_softmax), HEADS),
    "log-sum-exp": (by_hand(causal, lambda s: jnp.exp(s - jax.nn.logsumexp(s, -1, keepdims=True))), HEADS),
    "merged heads": (merged_heads, [(2, 2, 70, 6)] * 3),
    "keys first": (keys_first, HEADS),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_attention_and_its_gradient_never_hold_the_scores(name):
    function, shapes = SPELLINGS[name]
    assert check(with_gradient(function), *normal(*shapes), count=2) < 13_000


@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.bfloat16, 2e-2), (np.float64, 1e-13)])
def test_other_types(dtype, tolerance):
    function = with_gradient(lambda *x: by_hand(causal)(*x) if dtype is np.float64 else attend(*x, is_causal=True))
    shapes = HEADS if dtype is np.float64 else [(1, 80, 2, 8)] * 3
    with jax.enable_x64():
        check(function, *normal(*shapes, dtype=dtype), count=2, tolerance=tolerance)


@pytest.mark.parametrize("changes", [dict(vector_bytes=64, vector_registers=32), dict(vector_bytes=16)])
def test_other_vectors_and_a_kernel_that_looks_for_ctrl_c(monkeypatch, changes):
    monkeypatch.setattr(session, "host_target", lambda: dataclasses.replace(host_target(), **changes))
    monkeypatch.setattr(family, "CANCELLABLE_SECONDS", 0)
    check(with_gradient(by_hand(causal)), *normal(*HEADS), count=2)


def test_long_rows_are_fetched_ahead():
    """In float64, since in float32 the keys' gradient cancels so far that stock's own is no reference."""
    arguments = normal((1, 50, 40), (1, 6007, 40), (1, 6007, 20), dtype=np.float64)
    with jax.enable_x64(True):
        check(with_gradient(by_hand()), *arguments, count=2, tolerance=1e-12)


@pytest.mark.parametrize("count", [1, 10])
def test_a_cache_is_read_up_to_a_position_that_comes_at_run_time(count):
    def step(q, keys, values, start):
        return attend(q, keys[1], values[1], mask=(jnp.arange(350) <= start + jnp.arange(count)[:, None])[None, None])

    q, keys, values = normal((1, count, 6, 19), *[(2, 1, 350, 2, 19)] * 2)
    keys[:, :, 280:], values[1, 0, -1, 0, -1] = np.nan, np.inf
    check(step, q, keys, values, np.int32(270), count=1)


def test_weights_and_the_gradient_of_a_bias_are_stored_for_their_readers():
    def function(q, k, v, bias):
        weights = jax.nn.softmax(q @ k.mT / 3 + bias)
        return weights @ v + weights[..., 5:25]

    check(with_gradient(function, 4), *normal(*HEADS, (100, 131)), count=2)


def test_scores_that_meet_their_own_transpose_are_read_from_memory():
    check(by_hand(lambda s: s + s.mT), *normal(*[(2, 64, 4)] * 3), count=2)


def test_layers_that_follow_each_other_get_kernels_of_their_own():
    layer = by_hand(causal)
    check(with_gradient(lambda q, k, v: layer(layer(q, k, v), k, v)), *normal(*[(2, 64, 4)] * 3), count=4)


def test_no_kernel_spans_an_effect():
    seen = []

    def function(q, k, v):
        weights = jax.nn.softmax(q @ k.mT)
        first = weights @ v
        jax.debug.callback(lambda: seen.append(1), ordered=True)
        jax.debug.callback(lambda x: seen.append(2), v, ordered=True)
        return first, weights @ k

    check(function, *normal(*HEADS), count=2)
    assert seen == [1, 2] * 2


def classifier(x, w, labels):
    return jax.grad(lambda x, w: (jax.nn.log_softmax(x @ w) * labels).sum(), (0, 1))(x, w)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (by_hand(), [(8, 7, 4), (8, 64, 4), (8, 64, 4)]),
        (lambda q, k, v: jax.nn.softmax(q @ k) @ v, [(8, 7, 16), (8, 16, 64), (8, 64, 16)]),
        (by_hand(), [(48, 4), (400, 4), (400, 4)]),
        (by_hand(), [(64, 1), (1 << 17, 1), (1 << 17, 33)]),
        (by_hand(), [(8, 64, 4), (8, 15, 4), (8, 15, 4)]),
        (by_hand(), [(64, 257), (64, 257), (64, 4)]),
        (by_hand(softmax=jnp.tanh), HEADS),
        (by_hand(softmax=lambda s: jax.nn.softmax(s, 0)), HEADS),
        (by_hand(softmax=lambda s: jax.nn.softmax(s, (1, 2))), HEADS),
        (lambda q, k: jax.nn.softmax(q @ k.mT), HEADS[:2]),
        (classifier, [(64, 8), (8, 100), (64, 100)]),
    ],
    ids="shallow transposed serial packed short deep no-softmax over-heads over-rows no-values classifier".split(),
)
def test_near_misses_are_left_alone(function, shapes):
    assert not kernels(fuse_attention(graph_of(function, *[np.zeros(shape, np.float32) for shape in shapes])))
