"""Graphs of JAX functions, as the passes after `simplify` meet them."""

import collections

import jax
import numpy as np

from jax_keel.bridge import tracing
from jax_keel.bridge.stock import compile_on_stock
from jax_keel.ir.stablehlo.reader import read
from jax_keel.ir.stablehlo.writer import write
from jax_keel.ir.verifier import CANONICAL, verify
from jax_keel.passes.canonical import unify
from jax_keel.passes.canonical.inline import inline
from jax_keel.passes.simplify import simplify
from support.compare import assert_agrees


def raw_graph(function, *arguments):
    """Every argument is a parameter, used or not."""
    return inline(read(tracing.lower(jax.jit(function, keep_unused=True), *arguments)[0]).graph)


def unified_graph(function, *arguments):
    graph = unify(raw_graph(function, *arguments))
    verify(graph, CANONICAL, "unify")
    return graph


def graph_of(function, *arguments):
    graph = simplify(unified_graph(function, *arguments))
    verify(graph, CANONICAL, "simplify")
    return graph


def names(graph):
    """How often each op occurs, in control flow too."""
    return collections.Counter(op.name for body in graph.bodies() for op in body.ops)


def find(graph, name):
    return [op for op in graph.walk() if op.name == name]


def run_on_stock(graph, *arguments):
    """For a graph of StableHLO's own ops."""
    return compile_on_stock(write(graph))([np.asarray(x) for x in jax.tree.leaves(arguments)])


assert_same_bits = assert_agrees


def checked_graph(function, *arguments):
    """`graph_of`, once stock XLA has got the same bits from it as from the function."""
    graph = graph_of(function, *arguments)
    with jax.default_device(jax.devices("cpu")[0]):
        assert_agrees(run_on_stock(graph, *arguments), jax.jit(function)(*arguments))
    return graph
