"""Graphs of JAX functions, as the passes after `simplify` meet them."""

import collections

import jax

from jax_keel.bridge import lowering
from jax_keel.graph.reader import read
from jax_keel.graph.verifier import verify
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
