"""Orders the ops of each region for a low memory peak and few copies.

A list scheduler follows a priority, with two exceptions. An op that frees as much as it allocates runs as soon as it
can, while its operands are still in cache; that is also what makes a long sum accumulate as its terms appear. An op
that overwrites a value waits for the value's other readers, for as long as anything else can run. Where memory
matters, several priorities are tried and the best order is kept.
"""

from __future__ import annotations

import heapq
from collections.abc import Mapping, Sequence

from jax_keel.analysis.aliasing import Lineage, is_background
from jax_keel.ir import ops
from jax_keel.ir.editing import substitute
from jax_keel.ir.graph import Graph, Op, Value
from jax_keel.plan.dependencies import Dependencies

# A peak below this fits the cache in any order, so a second attempt would only cost compile time.
_SMALL_PEAK_BYTES = 1 << 17


def order(graph: Graph, donors: Mapping[int, int] | None = None) -> Graph:
    """Reorders in place. `donors` maps a result to the argument whose memory it takes over."""
    lineage = Lineage()
    pending = [(graph, donors or {}, False)]
    for region, overwritten, atomic in pending:
        tasks = 0
        for op in region.ops:
            tasks += not isinstance(op, (ops.Alias, ops.Constant))
            if isinstance(op, ops.While):
                carries = {position: position for position in range(len(op.results))}
                pending += [(op.regions[0], {}, False), (op.regions[1], carries, op.atomic)]
            elif isinstance(op, ops.Parallel):
                pending.append((op.body, {}, False))
            elif isinstance(op, ops.Case):
                continued = {result: operand - 1 for result, operand in lineage.continued(op).items()}
                pending += [(branch, continued, False) for branch in op.regions]
        if tasks > 1:
            region.ops = _best_order(Dependencies(region, overwritten, lineage, atomic=atomic))
    for region, _, _ in pending:
        if any(isinstance(op, ops.Barrier) for op in region.ops):
            _empty_barriers(region)
    return graph


def _empty_barriers(graph: Graph) -> None:
    """The order now keeps what they ask for. They stay only so that streams do not undo it."""
    replaced: dict[Value, Value] = {}
    for op in graph.ops:
        if isinstance(op, ops.Barrier):
            replaced.update(zip(op.results, [replaced.get(x, x) for x in op.operands], strict=True))
            op.operands, op.results = [], []
    substitute(graph, replaced)


def _best_order(graph: Dependencies) -> list[Op]:
    cost, best = _schedule(graph, _delayed(graph))
    if cost > _SMALL_PEAK_BYTES:
        for priorities in (_on_demand(graph), range(len(graph.ops))):
            other_cost, other = _schedule(graph, priorities)
            if other_cost < cost:
                cost, best = other_cost, other
    return graph.with_views(best)


def _delayed(graph: Dependencies) -> list[int]:
    """The user's order, but an op waits for its first user if its results outweigh the operands that this keeps."""
    count = len(graph.ops)
    anchors = list(range(count))
    read_until = [0] * len(graph.sizes)
    for node, values in enumerate(graph.reads):
        for value in values:
            read_until[value] = node
    for node in range(count - 1, -1, -1):
        if graph.successors[node]:
            anchor = min([anchors[successor] for successor in graph.successors[node]])
            kept = sum([graph.sizes[value] for value in graph.reads[node] if read_until[value] < anchor])
            if kept < graph.allocated[node]:
                anchors[node] = anchor
                for value in graph.reads[node]:
                    read_until[value] = max(read_until[value], anchor)
    return [anchor * count + node for node, anchor in enumerate(anchors)]


def _on_demand(graph: Dependencies) -> list[int]:
    """Depth first from the results, the longest chain of operands first."""
    depths: list[int] = []
    for predecessors in graph.predecessors:
        depths.append(1 + max([depths[node] for node in predecessors], default=0))
    priorities = [-1] * len(depths)
    seen = [False] * len(depths)
    stack = [node for node in range(len(depths) - 1, -1, -1) if not graph.successors[node]]
    count = 0
    while stack:
        node = stack.pop()
        if node < 0:
            priorities[~node] = count
            count += 1
        elif not seen[node]:
            seen[node] = True
            stack.append(~node)
            stack += sorted(graph.predecessors[node], key=depths.__getitem__)
    return priorities


def _schedule(graph: Dependencies, priorities: Sequence[int]) -> tuple[int, list[int]]:
    """An order, after its cost: the peak of live bytes, plus the bytes that have to be copied."""
    sizes, reads, allocated = graph.sizes, graph.reads, graph.allocated
    missing = [len(predecessors) for predecessors in graph.predecessors]
    unread = [len(readers) for readers in graph.readers]
    # For a value, its readers that have yet to run and do not overwrite it. For an op, its claims that still have some.
    other_readers = [len(nodes) for nodes in graph.other_readers]
    blocked = [sum([other_readers[value] > 0 for value in claims]) if claims else 0 for claims in graph.claims]
    freed = [sum([sizes[value] for value in values if unread[value] == 1]) for values in reads]
    done = [False] * len(reads)
    eager: list[int] = []
    ready: list[tuple[int, int]] = []
    deferred: list[tuple[int, int, int]] = []
    # What needs a call in the background comes last, so that the call has work to overlap with.
    background = [node for node, op in enumerate(graph.ops) if is_background(op)]
    after_background = {successor for node in background for successor in graph.successors[node]}
    after_background.difference_update(background)

    def offer(node: int) -> None:
        if blocked[node] or node in after_background:
            copied = sum([graph.full_sizes[value] for value in graph.claims[node] if other_readers[value]])
            heapq.heappush(deferred, (copied, priorities[node], node))
        elif freed[node] >= allocated[node] and (freed[node] or graph.predecessors[node]):
            eager.append(node)
        else:
            heapq.heappush(ready, (priorities[node], node))

    for node, count in enumerate(missing):
        if not count:
            offer(node)
    sequence: list[int] = []
    live = peak = copied = 0
    while len(sequence) < len(reads):
        node = eager.pop() if eager else heapq.heappop(ready or deferred)[-1]  # type: ignore[misc]
        if done[node]:
            continue
        done[node] = True
        sequence.append(node)
        if blocked[node]:
            copied += sum([graph.full_sizes[value] for value in graph.claims[node] if other_readers[value]])
        live += allocated[node]
        peak = max(peak, live - min(freed[node], graph.reusable[node]))
        live -= freed[node] + graph.unused[node]
        for successor in reversed(graph.successors[node]):
            missing[successor] -= 1
            if not missing[successor]:
                offer(successor)
        for value in reads[node]:
            unread[value] -= 1
            if unread[value] == 1 and sizes[value]:
                last = next(reader for reader in graph.readers[value] if not done[reader])
                freed[last] += sizes[value]
                if not missing[last] and not blocked[last] and freed[last] >= allocated[last]:
                    eager.append(last)
        for value in graph.war_edges[node]:
            other_readers[value] -= 1
            if not other_readers[value]:
                for claimant in graph.claimants[value]:
                    blocked[claimant] -= 1
                    if not blocked[claimant] and not missing[claimant]:
                        offer(claimant)
    return peak + copied, sequence
