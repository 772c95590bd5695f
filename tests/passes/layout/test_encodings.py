"""An operand is packed where that can be done once: before a loop, or in the initialiser."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_keel
from jax_keel.ir import ops
from jax_keel.ir.verifier import ENCODED, verify
from jax_keel.machine.target import host_target
from jax_keel.passes.layout.encodings import encode
from support.graphs import find, graph_of
from support.stock import assert_close, assert_same_bits

X = np.random.default_rng(0).standard_normal((203, 7)).astype(np.float32)


def integers(*shape):
    return np.random.default_rng(1).integers(-3, 4, shape).astype(np.float32)


def encoded(function, *arguments):
    graph = encode(graph_of(function, *arguments), host_target())
    verify(graph, ENCODED, "encode")
    return graph


def packs(graph):
    return [op for op in graph.walk() if isinstance(op, ops.Pack)]


def descend(x, w):
    return w - 0.01 * jnp.tanh(x @ w) @ x


def nested(x, w):
    def epoch(i, w):
        return lax.cond(i % 3 > 0, lambda: lax.fori_loop(0, i, lambda _, w: descend(x, w), w), lambda: -w)

    return lax.fori_loop(0, 9, epoch, w)


def test_a_tall_matrix_is_packed_once_outside_all_loops():
    graph = encoded(nested, X, X[0])
    assert [op in graph.ops for op in packs(graph)] == [True]
    assert all((7, 203) in [x.shape for x in dot.operands] for dot in find(graph, "dot_general"))
    assert_close(nested, X, X[0], tolerance=1e-4)


def test_a_pack_stays_in_the_branch_that_holds_its_loop():
    def function(x, w):
        return lax.cond(w[0] > 0, lambda: lax.fori_loop(0, 9, lambda _, w: descend(x, w), w), lambda: w)

    graph = encoded(function, X, X[0])
    assert [op in find(graph, "case")[0].regions[1].ops for op in packs(graph)] == [True]
    assert_close(function, X, X[0], tolerance=1e-4)


@pytest.mark.parametrize("rows", [40, 50], ids=["whole", "slice"])
def test_a_matrix_that_tiles_would_transpose_is_packed_before_the_loop(rows):
    def function(h, w):
        return lax.fori_loop(0, 5, lambda _, h: jnp.sign(h @ w[-40:].T), h)

    arguments = integers(12, 40), integers(rows, 40)
    graph = encoded(function, *arguments)
    assert [op in graph.ops for op in packs(graph)] == [True]
    assert [op.rhs.contracting for op in find(graph, "dot_general")] == [(0,)]
    assert_same_bits(function, *arguments)


@pytest.mark.parametrize("function", [descend, nested])
@pytest.mark.parametrize("rows", [203, 150], ids=["whole", "slice"])
def test_a_constant_is_packed_by_the_initialiser_and_not_kept_twice(function, rows):
    def closed(w):
        return function(jnp.asarray(X)[:rows], w)

    graph = encoded(closed, X[0])
    assert not packs(graph)
    assert [op.result.shape for op in find(graph, "constant") if op.result.rank == 2] == [(7, rows)]
    assert_close(closed, X[0], tolerance=1e-4)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: descend(x, x[0]),
        lambda x: lax.fori_loop(0, 9, lambda _, x: x + descend(x, x[0]), x),
        lambda x: lax.fori_loop(0, 3, lambda _, w: descend(x, w), x[0]),
        lambda x: lax.fori_loop(0, 9, lambda i, w: descend(lax.dynamic_slice_in_dim(x, i, 150), w), x[0]),
    ],
    ids=["used once", "changes", "few trips", "moving slice"],
)
def test_a_matrix_that_would_be_packed_again_and_again_stays(function):
    assert not packs(encoded(function, X))


def test_explain_says_why_a_matrix_is_not_packed():
    assert "a packed operand" in [x.choice for x in jax_keel.explain(descend, X, X[0]).declined]


def recur(h, w, transposed=False):
    return lax.fori_loop(0, 9, lambda _, h: jnp.sign(h @ (w.T if transposed else w)), h)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_loops_weights_are_packed_in_panels_before_it(transposed):
    function, arguments = lambda h, w: recur(h, w, transposed), (integers(14, 128), integers(128, 128))
    graph = encoded(function, *arguments)
    assert [(op in graph.ops, op.result.rank) for op in packs(graph)] == [(True, 3)]
    assert_same_bits(function, *arguments)


def test_a_constant_filter_is_stored_in_panels_only():
    def function(x):
        layouts = "NHWC", "HWIO", "NHWC"
        return lax.conv_general_dilated(x, integers(3, 3, 64, 128), (1, 1), "SAME", dimension_numbers=layouts) + 1

    graph = encoded(function, integers(1, 7, 7, 64))
    assert not packs(graph) and [op.result.rank for op in find(graph, "constant") if op.result.size > 1] == [5]
    assert_same_bits(function, integers(1, 7, 7, 64))


@pytest.mark.parametrize(
    ("rows", "size", "dtype"),
    [
        (14, 64, "float32"),
        (14, 130, "float32"),
        (600, 128, "float32"),
        (2, 512, "float32"),
        (14, 2048, "float32"),
        (14, 256, "bfloat16"),
    ],
    ids=["small", "ragged", "many rows", "streamed", "too much scratch", "narrow"],
)
def test_other_weights_get_no_panels(rows, size, dtype):
    assert not packs(encoded(recur, jnp.zeros((rows, size), dtype), jnp.zeros((size, size), dtype)))
