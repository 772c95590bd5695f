"""Rewrites an ordered region so that its temporaries stay under a target, by recomputing and swapping them.

It plays the region through. When memory runs out, it evicts the value that is cheapest to get back for its size and
for how long it will not be missed, and it brings values back when they are read. This is Dynamic Tensor
Rematerialization (Kirisame et al.), at compile time and so with knowledge of the future.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from jax_keel.ir import ops
from jax_keel.ir.editing import remove_dead
from jax_keel.ir.graph import Graph, Op, Value
from jax_keel.plan.residency import Policy, Residency, is_repeatable
from jax_keel.plan.swap import SwapFile, transfer_seconds
from jax_keel.plan.usage import Usage

# Reading starts this many times its estimated duration before the value is needed...
_PREFETCH_LEAD = 2
# ...while the values that wait to be used take no more than this part of the target.
_PREFETCH_SHARE = 1 / 3


class Thrashing(Exception):
    """Recomputation has taken longer than the policy allows, or would repeat an op that must run once."""


@dataclass
class Rewritten:
    graph: Graph
    # It exceeds the target if one op, with what cannot be evicted, needs more.
    peak: int
    extra_seconds: float


def evict(usage: Usage, target: int, policy: Policy, file: SwapFile) -> Rewritten:
    return _Player(usage, target, policy, file).play()


class _Player:
    def __init__(self, usage: Usage, target: int, policy: Policy, file: SwapFile) -> None:
        self.usage, self.target, self.policy, self.file = usage, target, policy, file
        self.memory = Residency(usage, target, policy)
        # The latest copy of each value of the old graph in the new one.
        self.copies: dict[Value, Value] = {value: value for value in usage.graph.parameters}
        self.ops: list[Op] = [op for op in usage.graph.ops if isinstance(op, ops.Constant)]
        self.copies.update((op.result, op.result) for op in self.ops)
        # Writing starts as soon as a value exists, though the reason for it shows only later.
        self.writes_after: dict[Op, list[Op]] = {}
        self.prefetched: set[Value] = set()
        self.peak = 0
        self.extra_seconds = 0.0

    def play(self) -> Rewritten:
        usage, memory = self.usage, self.memory
        for memory.now, op in enumerate(usage.ops):
            self.run(op)
            memory.retire_operands(op)
        results = [self.copy_of(result) for result in usage.graph.results]
        listed = [each for op in self.ops for each in (op, *self.writes_after.get(op, ()))]
        graph = Graph(usage.graph.parameters, listed, results)
        remove_dead(graph)
        return Rewritten(graph, self.peak, self.extra_seconds)

    def run(self, wanted: Op) -> None:
        """Runs an op, after those that compute its missing operands again."""
        memory = self.memory
        # With each op, the operands that were computed for it, which stay until it has run.
        stack: list[tuple[Op, list[Value]]] = [(wanted, [])]
        memory.awaited.update(self.usage.operands[wanted])
        while stack:
            op, held = stack[-1]
            operands = self.usage.operands[op]
            lost = next((value for value in operands if memory.is_lost(value)), None)
            if lost is not None:
                self.extra_seconds += self.usage.seconds[lost.producer]
                if self.extra_seconds > self.policy.most_extra_seconds or not is_repeatable(lost.producer):
                    raise Thrashing
                held.append(lost)
                memory.locked[lost] += 1
                memory.awaited.update(self.usage.operands[lost.producer])
                stack.append((lost.producer, []))
                continue
            stack.pop()
            memory.locked.subtract(held)
            memory.locked.update(operands)
            for value in operands:
                if not memory.has(value):
                    self.make_room(self.usage.sizes[value])
                    self.swap_in(value)
            self.prefetched.difference_update(operands)
            self.execute(op, is_first=not stack)
            memory.locked.subtract(operands)
            memory.awaited.subtract(operands)

    def execute(self, op: Op, *, is_first: bool) -> None:
        usage, memory = self.usage, self.memory
        size = sum(usage.sizes.get(result, 0) for result in op.results)
        inner = usage.inner_peak(op)
        self.make_room(size + inner, op)
        regions = self.fit_regions(op, self.target - memory.used - size) if op in usage.regions else op.regions
        self.peak = max(self.peak, memory.used + size)
        new = [result for result in op.results if result not in self.copies or not memory.has(result)]
        for result in new:
            memory.add(result)
        if is_first and memory.on_disk:
            memory.locked.update(op.results)
            memory.used += inner
            self.prefetch()
            memory.used -= inner
            memory.locked.subtract(op.results)
        operands = [self.copy_of(operand) for operand in op.operands]
        self.ops.append(op.like(operands))
        self.ops[-1].regions = regions
        self.copies.update((result, self.ops[-1].results[result.index]) for result in new)

    def fit_regions(self, op: Op, room: int) -> list[Graph]:
        regions = []
        for usage in self.usage.regions[op]:
            inner = Rewritten(usage.graph, usage.peak, 0.0)
            if usage.peak > room:
                # Blocks have one stream, and would share their places in the file.
                policy = replace(self.policy, swaps=False) if isinstance(op, ops.Parallel) else self.policy
                inner = evict(usage, room, policy, self.file)
            regions.append(inner.graph)
            self.peak = max(self.peak, self.target - room + inner.peak)
            self.extra_seconds += self.usage.trips[op] * inner.extra_seconds
        return regions

    def make_room(self, size: int, op: Op | None = None, not_before: float = -1) -> bool:
        """Evicts values that are not read before `not_before`, or that `op` can write its results over."""
        memory = self.memory
        overwritable = memory.overwritable(op) if op else []
        while memory.used + size > self.target:
            victim, swaps = memory.choose_victim(overwritable, not_before)
            if victim is None:
                return False
            if swaps and victim not in memory.on_disk:
                copy = self.copies[victim]
                start, memory.on_disk[victim] = self.file.swap_out(copy)
                self.writes_after.setdefault(copy.producer, []).append(start)
                self.ops.append(memory.on_disk[victim])
                self.extra_seconds += transfer_seconds(victim.nbytes)
            memory.remove(victim)
            self.prefetched.discard(victim)
        return True

    def swap_in(self, value: Value) -> None:
        self.ops.append(self.file.swap_in(self.memory.on_disk[value]))
        self.copies[value] = self.ops[-1].result
        self.memory.add(value)
        self.peak = max(self.peak, self.memory.used)
        self.extra_seconds += transfer_seconds(value.nbytes)

    def prefetch(self) -> None:
        usage, memory = self.usage, self.memory
        reads = {value: usage.next_read(value, memory.now + 1) for value in memory.on_disk if not memory.has(value)}
        waiting = sum(usage.sizes[value] for value in self.prefetched)
        for value in sorted(reads, key=reads.__getitem__):
            waiting += usage.sizes[value]
            if reads[value] == math.inf or waiting > _PREFETCH_SHARE * self.target:
                return
            wait = usage.elapsed[int(reads[value])] - usage.elapsed[memory.now + 1]
            if wait > _PREFETCH_LEAD * transfer_seconds(waiting):
                return
            if not self.make_room(usage.sizes[value], not_before=reads[value] + 1):
                return
            self.swap_in(value)
            self.prefetched.add(value)

    def copy_of(self, value: Value) -> Value:
        base, offset = value, 0
        while isinstance(alias := base.producer, ops.Alias):
            base, offset = alias.operand, offset + alias.offset
        if base is value:
            return self.copies[value]
        self.ops.append(ops.Alias([self.copies[base]], [value.type], [], value.producer.source, offset=offset))
        return self.ops[-1].result
