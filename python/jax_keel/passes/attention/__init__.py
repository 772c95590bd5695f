"""Turns attention, and its gradient, into kernels that hold the scores of only a block of queries at a time.

`chains` finds the ops that work on a table of scores. Those whose operands are ready at the same time become one
kernel, which `regions` writes. A later kernel, such as the gradient's, computes the scores again, and takes each row's
maximum and sum from the earlier one. Scores that anything else reads are stored as well.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from jax_keel.ir import ops
from jax_keel.ir.decisions import Declined
from jax_keel.ir.editing import list_new_ops, remove_dead
from jax_keel.ir.graph import Graph, Op, Uses, Value
from jax_keel.passes.attention.chains import Chain, sums_exponentials
from jax_keel.passes.attention.layouts import Role, digits, having
from jax_keel.passes.attention.regions import Writer

# Fewer keys fill no tile.
LEAST_KEYS = 16
# With fewer queries for each head of keys, as in decoding, vectors run along a head's depth, which must be this long.
FEW_ROWS, LEAST_THIN_DEPTH = 8, 16
# So many queries of one head may be a single chunk, which more scores than this make too long for one thread.
BLOCK_ROWS, MOST_SERIAL_SCORES = 48, 1 << 14
# A smaller table may live in registers, with the whole loop round it.
LEAST_SCORES = 400
# Each worker packs a head's keys and values. Past this many elements, they must be far fewer than the scores.
MOST_PACKED = 1 << 22
# Each kernel computes the scores again. A gradient takes two, and a second derivative four.
MOST_KERNELS = 4

_SAME_ELEMENTS = (ops.StridedView, ops.Convert)


@dataclass
class _Kernel:
    # What it stores, each with the views that it does on the way.
    outputs: dict[Value, list[Op]] = field(default_factory=dict)
    members: set[Op] = field(default_factory=set)


def fuse_attention(graph: Graph) -> Graph:
    for body in graph.bodies():
        if totals := list(filter(sums_exponentials, body.ops)):
            _fuse_body(body, totals)
    return graph


def _fuse_body(graph: Graph, totals: list[Op]) -> None:
    uses, owners, chains = graph.uses(), dict[Op, Chain](), []
    for total in totals:
        assert isinstance(total, ops.Reduce)
        if total not in owners and (chain := Chain(total, uses, owners)).reads:
            owners.update(dict.fromkeys(chain.reads, chain))
            if reason := _objection(chain):
                Declined("attention in blocks", reason).note(total)
            else:
                chains.append(chain)
    if not chains:
        return
    position = {op: position for position, op in enumerate(graph.ops)}
    levels = _levels(graph, {op: chain for chain in chains for op in chain.reads})
    planned: list[tuple[Chain, _Kernel]] = []
    gone: set[Op] = set()
    for chain in chains:
        members = sorted(chain.reads, key=position.__getitem__)
        kernels, kept = _plan(chain, members, levels, uses)
        if len(kernels) > MOST_KERNELS:
            Declined("attention in blocks", "the scores would be computed too many times").note(members[0])
            continue
        if not all(any(map(chain.makes_scores, kernel.members)) for kernel in kernels):
            Declined("attention in blocks", "a table is made of the rows' statistics alone").note(members[0])
            continue
        planned += [(chain, kernel) for kernel in kernels]
        gone.update(chain.reads.keys() - kept, *[views for kernel in kernels for views in kernel.outputs.values()])
    replaced: dict[Value, Value] = {}
    for chain, kernel in planned:
        replaced |= Writer(chain, sorted(kernel.members, key=position.__getitem__), uses, gone).fusion(kernel.outputs)
    for old, new in replaced.items():
        # Other kernels read the old value too, so it changes hands and its readers stay as they are.
        old.producer, old.index = new.producer, new.index
        new.producer.results[new.index] = old
    graph.ops = [op for op in graph.ops if op not in gone]
    list_new_ops(graph)
    remove_dead(graph)


def _objection(chain: Chain) -> str | None:
    batch, rows, keys = map(chain.extent, (Role.BATCH, Role.ROW, Role.KEY))
    values = [op.operands[1 - slot] for op, (slot, summed) in chain.weighted.items() if summed is Role.KEY]
    if not values:
        return "no product with a short depth sums the weights over the keys"
    if keys < LEAST_KEYS or batch * rows * keys < LEAST_SCORES:
        return "there are too few keys or scores"
    if batch == 1 and rows <= BLOCK_ROWS and rows * keys > MOST_SERIAL_SCORES:
        return "a single block of queries would leave all threads but one idle"
    if rows < FEW_ROWS and not all(_is_thin(chain, op) for op in chain.reads if isinstance(op, ops.Dot)):
        return "there are few queries, and the keys do not lie along a long depth"
    depth = sum(x.size for x in values) // (batch * keys)
    if rows >= FEW_ROWS and keys * depth > MOST_PACKED and batch * rows < 8 * depth:
        return "packed keys and values would take more memory than the scores"
    factors = {x.behind(*_SAME_ELEMENTS) for op in filter(chain.makes_scores, chain.reads) for x in op.operands}
    if (
        batch == 1
        and len(factors) == 2
        and len(values) == 1
        and values[0].behind(*_SAME_ELEMENTS) in factors
        and len(chain.weighted) > 1
    ):
        return "it is a classifier's gradient, whose large products run better whole"
    return None


def _is_thin(chain: Chain, dot: Op) -> bool:
    """Whether its operand that has a line for each key has those lines in one piece."""
    for slot, (x, layout) in enumerate(zip(dot.operands, chain.reads[dot], strict=True)):
        if having(Role.KEY, layout) and not chain.is_inner(dot, slot):
            last = digits(layout)[-1]
            return (
                last.role is Role.DEPTH
                and last.extent >= LEAST_THIN_DEPTH
                and not isinstance(x.producer, ops.Transpose)
            )
    return False


def _levels(graph: Graph, owners: dict[Op, Chain]) -> dict[Op, int]:
    """How many kernels must have ended before each op can run. No kernel spans an effect."""
    levels, floor, highest = dict[Op, int](), 0, 0
    for op in graph.ops:
        if op.has_effect:
            floor = highest + 1
        level = floor
        for slot, x in enumerate(op.operands):
            leaves_chain = x.producer in owners and not owners[x.producer].is_inner(op, slot)
            level = max(level, levels.get(x.producer, 0) + leaves_chain)
        levels[op], highest = level, max(highest, level)
    return levels


def _plan(chain: Chain, members: list[Op], levels: dict[Op, int], uses: Uses) -> tuple[list[_Kernel], set[Op]]:
    """The kernels in their order, and the ops that also stay outside them, since others read their small results."""
    kernels, kept = defaultdict[int, _Kernel](_Kernel), set[Op]()
    for op in reversed(members):
        x = op.result
        reads = [(user, slot) for user in uses[x] for slot, operand in enumerate(user.operands) if operand is x]
        if op in chain.weighted:
            kernels[levels[op]].outputs[x] = _views_after(x, uses)
        elif uses.is_returned(x) or any(user in kept or not chain.is_inner(user, slot) for user, slot in reads):
            if isinstance(op, ops.Reduce) or (chain.has_keys(x) and not isinstance(op, ops.BroadcastInDim)):
                kernels[levels[op]].outputs[x] = []
            else:
                kept.add(op)
    ordered, homes = [kernels[level] for level in sorted(kernels)], dict[Op, _Kernel]()
    for kernel in ordered:
        pending = [x.producer for x in kernel.outputs]
        while pending:
            op = pending.pop()
            if isinstance(op, ops.Reduce) and homes.setdefault(op, kernel) is not kernel:
                homes[op].outputs[op.result] = []
            elif op not in kernel.members:
                kernel.members.add(op)
                pending += [x.producer for slot, x in enumerate(op.operands) if chain.is_inner(op, slot)]
    return ordered, kept


def _views_after(x: Value, uses: Uses) -> list[Op]:
    views: list[Op] = []
    while len(views) < 4 and uses.is_read_once(x) and isinstance(view := uses[x][0], (ops.Reshape, ops.Transpose)):
        views.append(view)
        x = view.result
    return views
