"""Graphs of JAX functions, as the passes after `simplify` meet them."""

import collections

import jax
import numpy as np

from jax_keel.bridge import lowering
from jax_keel.bridge.stock import compile_on_stock
from jax_keel.graph.reader import read
from jax_keel.graph.verifier import verify
from jax_keel.graph.writer import write
from jax_keel.passes.simplify import simplify
from jax_keel.passes.unify import unify


def raw_graph(function, *arguments):
    """Every argument is a parameter, used or not."""
    return read(lowering.lower(jax.jit(function, keep_unused=True), *arguments)[0]).graph


def unified_graph(function, *arguments):
    graph = unify(raw_graph(function, *arguments))
    verify(graph, "unify")
    return graph


def graph_of(function, *arguments):
    graph = simplify(unified_graph(function, *arguments))
    verify(graph, "simplify")
    return graph


def names(graph):
    """How often each op occurs, in control flow too."""
    return collections.Counter(op.name for body in graph.bodies() for op in body.ops)


def find(graph, name):
    return [op for op in graph.walk() if op.name == name]


def run_on_stock(graph, *arguments):
    """For a graph of StableHLO's own ops."""
    return compile_on_stock(write(graph))([np.asarray(x) for x in jax.tree.leaves(arguments)])


def assert_same_bits(actual, expected):
    """NaNs count as equal, and zeros of different sign do not."""
    actual, expected = jax.tree.leaves(actual), jax.tree.leaves(expected)
    assert len(actual) == len(expected)
    for x, y in zip(map(np.asarray, actual), map(np.asarray, expected), strict=True):
        assert (x.dtype, x.shape) == (y.dtype, y.shape)
        if jax.numpy.issubdtype(x.dtype, np.floating):
            x, y = x.astype(np.float64), y.astype(np.float64)
            np.testing.assert_array_equal(np.signbit(x) & (x == 0), np.signbit(y) & (y == 0))
        np.testing.assert_array_equal(x, y)


def checked_graph(function, *arguments):
    """`graph_of`, once stock XLA has got the same bits from it as from the function."""
    graph = graph_of(function, *arguments)
    with jax.default_device(jax.devices("cpu")[0]):
        actual = run_on_stock(graph, *arguments)
        try:
            assert_same_bits(actual, jax.jit(function)(*arguments))
        except AssertionError:
            # jaxlib 0.10.2 miscompiles some whole programs with branches and loops, and then differs from itself.
            if jax.__version__ != "0.10.2":
                raise
            assert_same_bits(actual, function(*jax.tree.map(jax.numpy.asarray, arguments)))
    return graph
