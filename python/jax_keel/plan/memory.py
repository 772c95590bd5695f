"""The memory plan, from an ordered graph to addresses."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from jax_keel.graph.ir import Graph
from jax_keel.plan.buffers import assign_buffers
from jax_keel.plan.layout import Layout
from jax_keel.plan.program import ALIGNMENT


def lay_out(
    graph: Graph, donors: Mapping[int, int], spare_donors: Sequence[int] = (), budget: int | None = None
) -> Layout:
    layout = assign_buffers(graph, donors, spare_donors)
    for buffer in layout.buffers:
        buffer.offset = layout.arena_bytes
        layout.arena_bytes += -(-buffer.size // ALIGNMENT) * ALIGNMENT
    return layout
