import jax.numpy as jnp
import numpy as np
from jax import lax

from graphs import find, graph_of
from jax_keel.ir.verifier import verify
from jax_keel.passes.layout.tall_matrices import transpose_tall_matrices
from stock import assert_close

X = np.random.default_rng(0).standard_normal((203, 7)).astype(np.float32)


def descend(x, w):
    return w - 0.01 * jnp.tanh(x @ w) @ x


def nested(x):
    def epoch(i, w):
        return lax.cond(i % 3 > 0, lambda: lax.fori_loop(0, i, lambda _, w: descend(x, w), w), lambda: -w)

    return lax.fori_loop(0, 9, epoch, x[0])


def test_a_matrix_is_transposed_once_outside_all_loops():
    graph = transpose_tall_matrices(graph_of(nested, X))
    verify(graph, "tall_matrices")
    assert [op in graph.ops for op in find(graph, "transpose")] == [True]
    assert all((7, 203) in [x.shape for x in dot.operands] for dot in find(graph, "dot_general"))
    assert_close(nested, X, tolerance=1e-4)


def test_a_matrix_that_changes_or_is_used_once_stays():
    for function in (lambda x: descend(x, x[0]), lambda x: lax.fori_loop(0, 9, lambda _, x: x + descend(x, x[0]), x)):
        assert not find(transpose_tall_matrices(graph_of(function, X)), "transpose")
