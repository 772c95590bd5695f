"""Brings a program's scratch under `memory_budget`, for as little extra time as it can."""

from __future__ import annotations

from collections.abc import Callable

from jax_keel.analysis.aliasing import Lineage
from jax_keel.errors import KeelError
from jax_keel.ir import ops
from jax_keel.ir.graph import Graph
from jax_keel.plan.eviction import Thrashing, evict
from jax_keel.plan.layout import Layout, Step
from jax_keel.plan.program import Space
from jax_keel.plan.residency import Policy
from jax_keel.plan.swap import SwapFile
from jax_keel.plan.usage import Usage

# Recomputation that adds no more than this part of the program's time is taken without looking at the disk.
_CHEAP_SHARE = 0.6
# Beyond this multiple of the program's time, an attempt is given up.
_MOST_EXTRA = 10
# Eviction knows nothing of copies and fragmentation. When they break the budget, it tries a lower target.
_ATTEMPTS = 8
_LEAST_STEP = 0.02


def fit(graph: Graph, budget: int, threads: int, lay_out: Callable[[Graph], Layout]) -> Layout:
    """The layout of `graph`, or of a graph that computes the same bits with less scratch."""
    layout = lay_out(graph)
    if layout.scratch_bytes(threads) <= budget:
        return layout
    usage = Usage(graph, Lineage())
    room = budget - (layout.scratch_bytes(threads) - layout.arena_bytes)

    def search(*, swaps: bool) -> tuple[float, Layout] | None:
        target, policy = room, Policy(swaps=swaps, most_extra_seconds=_MOST_EXTRA * usage.elapsed[-1])
        for _ in range(_ATTEMPTS):
            try:
                rewritten = evict(usage, target, policy, SwapFile())
            except Thrashing:
                break
            layout = lay_out(rewritten.graph)
            if layout.arena_bytes <= room:
                return rewritten.extra_seconds, layout
            if rewritten.peak > target:
                break
            overshoot = layout.arena_bytes - room
            target = rewritten.peak - max(min(overshoot, room // 8), int(_LEAST_STEP * room))
        return None

    found = [search(swaps=False)]
    if found[0] is None or found[0][0] > _CHEAP_SHARE * usage.elapsed[-1]:
        found.append(search(swaps=True))
    if any(found):
        return _with_totals(min(filter(None, found), key=lambda attempt: attempt[0])[1])
    # These do not depend on the budget, so the one that the error names is sure to work.
    barest = evict(usage, 0, Policy(recomputes=False, swaps=True), SwapFile())
    roomier = evict(usage, barest.peak, Policy(recomputes=False, swaps=True), SwapFile())
    layout = min(layout, lay_out(roomier.graph), lay_out(barest.graph), key=lambda layout: layout.arena_bytes)
    least = layout.scratch_bytes(threads)
    if least > budget:
        op = _fullest_step(layout).op
        # What a loop carries is mostly the stack that it saves for its gradient.
        other_ways = "put jax.checkpoint on the loop's body, " if isinstance(op, ops.While) else ""
        raise KeelError(
            f"{op} needs {_format(least)} of scratch at once, but memory_budget is {_format(budget)}.\n"
            f"Raise the budget to at least {least} bytes, {other_ways}or use a smaller batch."
        )
    return _with_totals(layout)


def _fullest_step(layout: Layout) -> Step:
    """The step with the most scratch of its own. Of control flow, that is what it carries."""

    def size(step: Step) -> int:
        roots = {place.buffer.root() for place in (*step.inputs, *step.outputs)}
        workers = step.op.kernel.scratch_bytes if isinstance(step.op, ops.Fusion) else 0
        return workers + sum(root.size for root in roots if root.space is Space.ARENA)

    return max((step for steps in layout.step_lists() for step in steps), key=size)


def _with_totals(layout: Layout) -> Layout:
    for steps in layout.step_lists():
        computed = set()
        for op in (step.op for step in steps if not step.is_copy):
            if ops.is_call_of(op, "keel_swap_out"):
                layout.swapped_bytes += op.operand.nbytes
            elif isinstance(op, ops.Fusion):
                # A recomputation shares the original's region.
                layout.recomputed_bytes += sum(x.nbytes for x in op.results) if op.regions[0] in computed else 0
                computed.add(op.regions[0])
    return layout


def _format(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:.4g} {('bytes', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
