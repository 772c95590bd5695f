"""The debug modes. Each is a pass that adds host calls to the graph as read, whose ops are still the user's own."""

from __future__ import annotations

from jax_keel.bridge.request import Request
from jax_keel.debug.probes.nan_check import add_nan_check
from jax_keel.debug.probes.nan_replay import Compiler
from jax_keel.debug.probes.nan_stops import add_nan_stops
from jax_keel.debug.probes.observe import add_observers
from jax_keel.ir.graph import Graph


def instrument(graph: Graph, request: Request, compile_graph: Compiler, devices: int) -> Graph:
    """`compile_graph` builds the programs that trace a NaN back."""
    users_ops = set(graph.walk())
    if request.options.check_nans:
        add_nan_check(graph, request, compile_graph, devices)
    if request.options.check_nans == "all":
        add_nan_stops(graph, users_ops, request)
    if request.modes:
        add_observers(graph, users_ops, request)
    return graph
