"""Moves work that is the same on every trip out of a loop, unless keeping its result would cost much memory."""

from __future__ import annotations

from jax_keel.ir import ops
from jax_keel.ir.editing import remove_dead
from jax_keel.ir.graph import Graph, Op, Value, clone
from jax_keel.ir.rewrite import Replacement

# A result that is larger than what it is computed from is still kept if it has no more bytes than this:
# a cheap one if it stays in the first caches, and a costly one if it is small beside any machine's memory.
_KEPT_CHEAP_BYTES = 1 << 14
_KEPT_COSTLY_BYTES = 1 << 24


def hoist_invariants(op: Op) -> Replacement:
    count = len(op.results)
    if not count:
        return None
    hoisted = [_hoist(op, region) for region in op.regions]
    if not any(hoisted):
        return None
    for region, own in zip(op.regions, hoisted, strict=True):
        parameters = {x: Value(*x.type) for found in hoisted for x in found}
        region.parameters += parameters.values()
        if own:
            for inner in region.ops:
                inner.operands = [parameters.get(x, x) for x in inner.operands]
            region.results = [parameters.get(x, x) for x in region.results]
            remove_dead(region)
    return ops.control(
        "while", op.operands + [x for found in hoisted for x in found.values()], op.regions, **op.attributes
    )


def _hoist(loop: Op, region: Graph) -> dict[Value, Value]:
    """The values that the region should be given, each with a free-standing copy that computes it outside."""
    count = len(loop.results)
    # For each invariant, how many bytes hold it or, if it is never stored, what it is computed from.
    footprints = {parameter: parameter.nbytes for parameter in region.parameters[count:]}
    invariant, kept = [], set()
    for op in region.ops:
        if not all(x in footprints for x in op.operands) or not _may_move(op, loop):
            continue
        invariant.append(op)
        inputs = sum(footprints[x] for x in set(op.operands))
        if _is_worth_keeping(op, inputs):
            kept.add(op)
        footprints.update((x, x.nbytes if op in kept else min(inputs, x.nbytes)) for x in op.results)
    if not kept:
        return {}
    needed = dict.fromkeys(region.results)
    for op in reversed(region.ops):
        if op not in kept and (op.has_effect or any(x in needed for x in op.results)):
            needed.update(dict.fromkeys(op.operands))
    outside = dict(zip(region.parameters[count:], loop.operands[count:], strict=True))
    for op in invariant:
        outside.update(zip(op.results, clone(op, [outside[x] for x in op.operands]).results, strict=True))
    return {x: outside[x] for x in needed if x.producer in kept}


def _may_move(op: Op, loop: Op) -> bool:
    """What may fail or never end must not run unless the loop would have run it."""
    if op.has_effect or isinstance(op, ops.Barrier):
        return False
    return bool(loop.trip_count) or not (isinstance(op, ops.Control) or isinstance(op, ops.CustomCall))


def _is_worth_keeping(op: Op, input_bytes: int) -> bool:
    if isinstance(op, ops.SOURCES) or isinstance(op, ops.StridedView):
        return False
    size = sum(x.nbytes for x in op.results)
    if op.name in CHEAP_MAPS or isinstance(op, ops.View):
        return size <= max(input_bytes, _KEPT_CHEAP_BYTES)
    return not isinstance(op, ops.Map) or size <= max(input_bytes, _KEPT_COSTLY_BYTES)
