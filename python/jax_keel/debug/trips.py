"""Counts the trips of loops that run inside one kernel, where the runtime does not see them."""

from __future__ import annotations

from collections.abc import Collection

from jax_keel.debug.probes import wiring
from jax_keel.debug.work import loop_key
from jax_keel.ir import ops
from jax_keel.ir.dtypes import I64
from jax_keel.ir.editing import LoopEditor
from jax_keel.ir.graph import Graph, Value

# For a loop's key and one of these: how often that happens in one run of a region.
STARTS, TRIPS = "starts", "trips"
Counts = dict[tuple[object, str], Value]


def hidden_loops(graph: Graph) -> set[object]:
    """The keys of the loops of unknown length inside this graph's kernels."""
    kernels = [op for body in graph.bodies() for op in body.ops if isinstance(op, ops.RegisterFusion)]
    loops = [op for kernel in kernels for op in kernel.regions[0].walk() if isinstance(op, ops.While)]
    return {loop_key(loop) for loop in loops if loop.trip_count is None} - {None}


def return_counts(graph: Graph, keys: Collection[object]) -> list[tuple[object, str]]:
    """Makes an inlined graph give counts in place of its results, and says what each counts."""
    counts = _count(graph, keys)
    graph.results = list(counts.values())
    wiring.settle(graph)
    return list(counts)


def _count(graph: Graph, keys: Collection[object]) -> Counts:
    totals: Counts = {}
    for op in graph.ops:
        found: Counts = {}
        if isinstance(op, ops.While):
            each, editor = _count(op.body, keys), LoopEditor(op)
            if (key := loop_key(op)) in keys:
                each[key, TRIPS], found[key, STARTS] = ops.constant(1, I64), ops.constant(1, I64)
            for name, count in each.items():
                total = editor.add_carry(ops.constant(0, I64))
                total.following, found[name] = ops.Add.of(total.current, count), total.final
            editor.apply()
        elif isinstance(op, ops.Control):
            branches = [_count(region, keys) for region in op.regions]
            for name in dict.fromkeys([name for branch in branches for name in branch]):
                for region, branch in zip(op.regions, branches, strict=True):
                    region.results.append(branch.get(name) or ops.constant(0, I64))
                found[name] = wiring.add_result(op, op.regions[0].results[-1])
        for name, count in found.items():
            totals[name] = ops.Add.of(totals[name], count) if name in totals else count
    return totals
