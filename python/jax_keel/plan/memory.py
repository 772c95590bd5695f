"""The memory plan, from an ordered graph to addresses."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from jax_keel import _native
from jax_keel.ir.graph import Graph
from jax_keel.plan.buffers import assign_buffers
from jax_keel.plan.layout import Layout
from jax_keel.plan.planner import place
from jax_keel.plan.streams import assign_background_stream, assign_streams


def fits(graph: Graph, donors: Mapping[int, int], spare_donors: Sequence[int], budget: int) -> bool:
    """Whether the graph meets the budget as it stands."""
    return lay_out(graph, donors, spare_donors).scratch_bytes(_native.thread_count()) <= budget


def lay_out(
    graph: Graph,
    donors: Mapping[int, int],
    spare_donors: Sequence[int] = (),
    budget: int | None = None,
    threads: int | None = None,
) -> Layout:
    """Assigns buffers, streams and offsets. Under a budget, `Layout.graph` may recompute and swap values."""
    threads = threads or _native.thread_count()
    layout = assign_buffers(graph, donors, spare_donors, threads)
    # Devices that communicate fill the cores between them, so their one other stream is for that.
    if not assign_background_stream(layout):
        assign_streams(layout, threads)
    if layout.buffers:
        place(layout)
    if budget is None or layout.scratch_bytes(threads) <= budget:
        return layout

    from jax_keel.plan.budget import fit

    def lay_out_frugally(graph: Graph) -> Layout:
        layout = assign_buffers(graph, donors, spare_donors)
        assign_background_stream(layout)
        place(layout)
        return layout

    return fit(graph, budget, threads, lay_out_frugally)
