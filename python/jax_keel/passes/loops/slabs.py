"""Runs a large product and all that reads it slab by slab, so that it stays in cache and is never whole.

    softmax(q @ k.T) @ v    becomes    for heads in slabs: out[heads] = softmax(q[heads] @ k[heads].T) @ v[heads]

This needs an axis along which nothing mixes until the large values have been reduced to small ones.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from jax_keel.ir import ops
from jax_keel.ir.decisions import Declined
from jax_keel.ir.dtypes import I32
from jax_keel.ir.editing import remove_dead
from jax_keel.ir.graph import Graph, Op, Uses, Value, collect
from jax_keel.passes.loops.cutting import Cutter

# A slab is work enough for many threads, and fits their second caches together.
SLAB_BYTES = 2 << 20
# A value counts as small if the product is this many times its size. Fewer slabs than this are not worth a loop.
SHRINKAGE = 4
# Each slab of a product that is cut by rows packs its other operand again, which this many rows repay.
LEAST_ROWS = 256
# How far the search for the product's last reader goes.
MAX_SPAN = 256


@dataclass
class _Chain:
    """`axes` says along which axis each value of `inside` is cut. Ops `after` read its results, but are not cut."""

    inside: list[Op] = field(default_factory=list)
    after: list[Op] = field(default_factory=list)
    axes: dict[Value, int] = field(default_factory=dict)
    # For each op inside, the axis at which each operand is cut, if it is.
    cuts: dict[Op, list[int | None]] = field(default_factory=dict)
    end: int = 0


def slabs(graph: Graph) -> Graph:
    pending = graph.bodies()
    while pending:
        body = pending.pop()
        if any(map(_is_large_product, body.ops)):
            pending += _cut_chains(body)
    return graph


def _is_large_product(op: Op) -> bool:
    if not isinstance(op, ops.Product) or op.result.nbytes < SHRINKAGE * SLAB_BYTES // 2:
        return False
    return all(2 * operand.size <= op.result.size for operand in op.operands)


def _cut_chains(graph: Graph) -> list[Graph]:
    """Gives the bodies of the new loops, which may be cut again along another axis."""
    uses = graph.uses()
    order, bodies = graph.ops, []
    graph.ops = []
    position = 0
    while position < len(order):
        op = order[position]
        found = _best_chain(order, position, uses) if _is_large_product(op) else None
        if found is None:
            graph.ops.append(op)
            position += 1
            continue
        chain, count = found
        skipped = {*chain.inside, *chain.after}
        graph.ops += [other for other in order[position : chain.end] if other not in skipped]
        outputs = [x for x in chain.axes if uses.is_returned(x) or any(user not in chain.cuts for user in uses[x])]
        created = _loop(chain, count, outputs)
        # At once, since a later chain looks through views, and must not find what has moved into this loop.
        for old, new in zip(outputs, created[-1].results[1:], strict=True):
            uses.replace(old, new)
        graph.ops += [*created, *chain.after]
        bodies.append(created[-1].regions[1])
        position = chain.end
    remove_dead(graph)
    return bodies


def _best_chain(order: list[Op], start: int, uses: Uses) -> tuple[_Chain, int] | None:
    """The axis to cut, best a batch axis, and into how many slabs."""
    dot = order[start]
    assert isinstance(dot, ops.Dot)
    product, batch = dot.result, len(dot.lhs.batch)
    wanted = -(-product.nbytes // SLAB_BYTES)
    options: list[tuple[_Chain, int]] = []
    for axis, extent in enumerate(product.shape[:-1]):
        if axis == batch and options:
            break
        rows = math.prod(product.shape[batch:-1])
        most = extent if axis < batch else min(extent, rows // LEAST_ROWS)
        counts = [count for count in range(2, min(most, 4 * wanted) + 1) if extent % count == 0]
        if counts and (chain := _follow(order, start, axis, uses)):
            options.append((chain, next((count for count in counts if count >= wanted), counts[-1])))
            if options[-1][1] >= wanted:
                return options[-1]
    if not options:
        Declined("slabs", "no axis divides evenly and stays independent until the product has been reduced").note(dot)
    return max(options, key=lambda option: option[1], default=None)


def _follow(order: list[Op], start: int, axis: int, uses: Uses) -> _Chain | None:
    chain = _Chain()
    limit = order[start].result.size // SHRINKAGE
    pending_readers: set[Op] = {order[start]}
    late: set[Value] = set()
    for position in range(start, min(start + MAX_SPAN, len(order))):
        op = order[position]
        if op.has_effect:
            return None
        inputs = [(slot, chain.axes[x]) for slot, x in enumerate(op.operands) if x in chain.axes]
        found = None
        if position == start or (inputs and isinstance(op, ops.FUSABLE)):
            found = op.axis_map().follow(*inputs[0] if inputs else (len(op.operands), axis))
        *cuts, cut = found or [None]
        if cut is not None and late.isdisjoint(op.operands) and all(cuts[slot] == at for slot, at in inputs):
            chain.inside.append(op)
            chain.cuts[op] = cuts
            for result in op.results:
                chain.axes[result] = cut
                if result.size > limit:
                    if uses.is_returned(result):
                        return None
                    pending_readers.update(uses[result])
        elif op in pending_readers:
            return None
        elif inputs or not late.isdisjoint(op.operands):
            chain.after.append(op)
            late.update(op.results)
        pending_readers.discard(op)
        if not pending_readers:
            chain.end = position + 1
            return chain
    return None


def _loop(chain: _Chain, count: int, outputs: list[Value]) -> list[Op]:
    """The ops that replace a chain, the last of them a loop that gives a counter and then the outputs."""
    first = chain.inside[0].result
    length = first.shape[chain.axes[first]] // count
    counter, carries = Value(I32, ()), [Value(*output.type) for output in outputs]
    cutter = Cutter(ops.Multiply.of(counter, ops.index(length)), length)
    for op in chain.inside:
        cutter.copy(op, chain.cuts[op], chain.axes[op.result])
    updated = [
        ops.dynamic_update_slice(carry, cutter.inner[output], cutter.corner(output, chain.axes[output]))
        for carry, output in zip(carries, outputs, strict=True)
    ]
    parameters = [counter, *carries, *cutter.inputs.values()]
    body = collect(parameters, [ops.Add.of(counter, ops.index(1)), *updated])
    condition = ops.build([x.type for x in parameters], lambda at, *_: ops.compare("LT", at, ops.index(count)))
    starts = [ops.index(0), *(ops.splat(0, *output.type) for output in outputs)]
    loop = ops.While([*starts, *cutter.inputs], None, [condition, body], trip_count=count)
    created = [*collect([], starts).ops, loop]
    for op in (*created, *body.ops, *condition.ops):
        op.source = op.source or first.producer.source
    return created
