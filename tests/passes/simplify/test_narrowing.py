"""A slice of a fold becomes a fold of slices, where nothing else reads the rest."""

import jax.numpy as jnp
import numpy as np
import pytest

from jax_keel.ir.verifier import NATIVE, verify
from jax_keel.passes.simplify.narrowing import narrow
from support.graphs import find, graph_of, run_on_stock

# Small integers, so that every order of summation gives the same bits.
X, W = np.random.default_rng(0).integers(-3, 4, (2, 12, 12)).astype(np.float32)


def shapes(name, function):
    graph = narrow(graph_of(function, X, W))
    verify(graph, NATIVE, "narrow")
    np.testing.assert_array_equal(run_on_stock(graph, X, W)[0], function(X, W))
    return [op.result.shape for op in find(graph, name)]


@pytest.mark.parametrize(
    ("name", "function", "shape"),
    [
        ("dot_general", lambda x, w: (x @ w)[-1:], (1, 12)),
        ("dot_general", lambda x, w: jnp.abs(x @ w + w)[2:9:3, :5], (3, 5)),
        ("reduce", lambda x, w: (x * w).sum(1)[3:7], (4,)),
    ],
)
def test_only_the_part_that_is_read_is_computed(name, function, shape):
    assert shapes(name, function) == [shape]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: (y := x @ w)[:2] + y[5:7] * y.max(),
        lambda x, w: (y := jnp.abs(x @ w))[:2] + y.max(),
        lambda x, w: (x @ w)[::-1].T.reshape(-1)[5:19],
    ],
    ids=["read twice", "its map is read twice", "behind a reshape"],
)
def test_a_fold_whose_rest_may_be_read_stays_whole(function):
    assert shapes("dot_general", function) == [(12, 12)]
