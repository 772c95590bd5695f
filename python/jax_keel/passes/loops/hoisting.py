"""Moves work that is the same on every trip out of a loop, by default unless its result would cost much memory."""

from __future__ import annotations

from collections.abc import Callable

from jax_keel.analysis.aliasing import updates
from jax_keel.ir import ops
from jax_keel.ir.editing import add_input, remove_dead, substitute
from jax_keel.ir.graph import Control, Graph, Op, Value, clone
from jax_keel.ir.rewrite import Replacement, rewrite, rule

# A result that is larger than what it is computed from is still kept if it has no more bytes than this:
# a cheap one if it stays in the first caches, and a costly one if it is small beside any machine's memory.
_KEPT_CHEAP_BYTES = 1 << 14
_KEPT_COSTLY_BYTES = 1 << 24
# A conversion, if it stays in the second caches. Narrow weights and real numbers made complex are never written out.
_KEPT_CONVERTED_BYTES = 1 << 20

# Whether to store an op's results outside, given the bytes that it is computed from.
Policy = Callable[[Op, int], bool]


def hoist_invariants(loop: ops.While) -> Replacement:
    return hoist(loop, _is_worth_keeping)


def hoist_kernels(graph: Graph) -> Graph:
    """A scheduled kernel that makes the same on every trip, such as a dot's operand, runs once before the loop.

    Its results take memory either way. But one that the loop overwrites or passes on would have to be copied instead.
    """
    if not any(isinstance(op, Control) for op in graph.ops):
        return graph

    @rule(ops.While, ops.Parallel)
    def hoist_invariant_kernels(loop: ops.While | ops.Parallel) -> Replacement:
        written = set(loop.body.results)
        for op in reversed(loop.body.ops):
            if isinstance(op, ops.Case) or (isinstance(op, ops.Alias) and op.result in written):
                written.update(op.operands)
            written.update([op.operands[slot] for _, slot in updates(op)])

        def is_kept(op: Op, _: int) -> bool:
            is_small = sum(x.nbytes for x in op.results) <= _KEPT_COSTLY_BYTES
            return isinstance(op, ops.Fusion) and is_small and written.isdisjoint(op.results)

        return hoist(loop, is_kept)

    return rewrite(graph, hoist_invariant_kernels)


def hoist(op: Control, is_kept: Policy) -> Replacement:
    """For a rule on a loop or a branch: computes before it what its regions compute from its inputs alone."""
    hoisted = [_hoist(op, region, is_kept) for region in op.regions]
    if not any(hoisted):
        return None
    op = op.like(op.operands)
    for position, (region, found) in enumerate(zip(op.regions, hoisted, strict=True)):
        substitute(region, {inner: add_input(op, outer)[position] for inner, outer in found.items()})
        remove_dead(region)
    return op


def _hoist(owner: Control, region: Graph, is_kept: Policy) -> dict[Value, Value]:
    """The values that the region should be given, each with a free-standing copy that computes it outside."""
    outside = owner.inputs(region)
    # For each invariant, how many bytes hold it or, if it is never stored, what it is computed from.
    footprints = {parameter: parameter.nbytes for parameter in outside}
    invariant, kept = [], set()
    for op in region.ops:
        if not all(x in footprints for x in op.operands) or not _may_move(op, owner):
            continue
        invariant.append(op)
        inputs = sum(footprints[x] for x in set(op.operands))
        if is_kept(op, inputs):
            kept.add(op)
        footprints.update((x, x.nbytes if op in kept else min(inputs, x.nbytes)) for x in op.results)
    if not kept:
        return {}
    needed = dict.fromkeys(region.results)
    for op in reversed(region.ops):
        if op not in kept and (op.has_effect or any(x in needed for x in op.results)):
            needed.update(dict.fromkeys(op.operands))
    for op in invariant:
        outside.update(zip(op.results, clone(op, [outside[x] for x in op.operands]).results, strict=True))
    return {x: outside[x] for x in needed if x.producer in kept}


def _may_move(op: Op, owner: Control) -> bool:
    """What may fail or never end must not run unless its region would have run."""
    if op.has_effect or isinstance(op, ops.Barrier):
        return False
    is_sure = isinstance(owner, ops.While) and bool(owner.trip_count)
    if isinstance(op, ops.Fusion) and op.scheduled and op.scheduled.is_cancellable:
        return is_sure
    return is_sure or not isinstance(op, (ops.Control, ops.HandlerCall, ops.Communication))


def _is_worth_keeping(op: Op, input_bytes: int) -> bool:
    if isinstance(op, (*ops.SOURCES, ops.StridedView)):
        return False
    size = sum(x.nbytes for x in op.results)
    is_conversion = isinstance(op, ops.Convert) and op.operand.dtype.size >= 4 and op.result.dtype.is_float
    if is_conversion and input_bytes >= op.operand.nbytes:
        return size <= max(input_bytes, _KEPT_CONVERTED_BYTES)
    if isinstance(op, ops.View) or (isinstance(op, ops.Map) and op.is_cheap):
        return size <= max(input_bytes, _KEPT_CHEAP_BYTES)
    return not isinstance(op, ops.Map) or size <= max(input_bytes, _KEPT_COSTLY_BYTES)
