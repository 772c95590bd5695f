"""Finds the stacks that one loop fills row by row and another reads back, as the gradient of a scan does."""

from __future__ import annotations

from dataclasses import dataclass

from jax_keel.analysis.induction import progression
from jax_keel.ir import ops
from jax_keel.ir.graph import Graph, Value


@dataclass(frozen=True)
class Sweeps:
    """Two loops of a fused graph. The last trip of `backward` reads what the first of `forward` wrote, and so on."""

    forward: ops.While
    backward: ops.While
    # For each carry of `forward` that is such a stack and has no other use: which operand of `backward` it becomes.
    stacks: dict[int, int]
    # The other carries that `forward` writes and never reads, and those of them that get one row on each trip.
    outputs: frozenset[int]
    row_outputs: frozenset[int]

    @property
    def trips(self) -> int:
        return self.forward.trip_count or 0

    @property
    def states(self) -> list[int]:
        """The carries from which `forward` can start again."""
        return [n for n in range(len(self.forward.results)) if n not in self.stacks and n not in self.outputs]


def find_sweeps(graph: Graph) -> list[Sweeps]:
    """Among the ops of this one graph. No loop is in two pairs."""
    loops = [op for op in graph.ops if isinstance(op, ops.While) and op.trip_count and not op.atomic]
    if len(loops) < 2:
        return []
    uses, free, found = graph.uses(), set(loops), []
    for forward in loops:
        readers = {x: uses[x][0] for x in forward.results if uses.is_read_once(x) and uses[x][0] in free}
        if forward not in free or not readers or not _can_run_again(forward):
            continue
        backward = readers[max(readers, key=lambda x: x.nbytes)]
        if isinstance(backward, ops.While) and backward.trip_count == forward.trip_count:
            passed = {x.index: backward.operands.index(x) for x, reader in readers.items() if reader is backward}
            if (sweeps := _pair(forward, backward, passed)).stacks:
                found.append(sweeps)
                free -= {forward, backward}
    return found


def _can_run_again(loop: ops.While) -> bool:
    """Python may answer differently the second time, and may be counting its calls."""
    return not loop.has_effect and not any(isinstance(op, ops.PythonCall) for op in loop.body.walk())


def _pair(forward: ops.While, backward: ops.While, passed: dict[int, int]) -> Sweeps:
    writer, reader, trips = _Unfused(forward), _Unfused(backward), forward.trip_count or 0
    updates = {slot: update for slot in range(len(forward.results)) if (update := writer.only_update(slot))}
    by_rows = {
        slot
        for slot, update in updates.items()
        if update.operand.shape[:1] == (trips,) and update.operands[1].shape[0] == 1 and writer.is_addressed(slot)
    }
    mirrored = {(0, 1): (trips - 1, -1), (trips - 1, -1): (0, 1)}
    stacks = {}
    for slot in sorted(by_rows & passed.keys()):
        stack, row, start, *_ = updates[slot].operands
        order = progression(writer.loop, start)
        if row.shape[1:] == stack.shape[1:] and order in mirrored and reader.reads_rows(passed[slot], mirrored[order]):
            stacks[slot] = passed[slot]
    return Sweeps(forward, backward, stacks, frozenset(updates.keys() - stacks), frozenset(by_rows - stacks.keys()))


class _Unfused:
    """A copy of a loop with the ops of its kernels written out, so that an index can be followed through them."""

    def __init__(self, loop: ops.While) -> None:
        fused, body = loop.body, Graph(loop.body.parameters)
        values: dict[Value, Value] = {x: x for x in fused.parameters}
        for op in fused.ops:
            operands = [values[x] for x in op.operands]
            if isinstance(op, ops.Fusion):
                values.update(zip(op.results, op.regions[0].copy_into(body.ops, operands), strict=True))
            else:
                body.ops.append(op.like(operands))
                values.update(zip(op.results, body.ops[-1].results, strict=True))
        body.results = [values[x] for x in fused.results]
        self.loop = loop.like(loop.operands)
        self.loop.regions[1] = body
        self.body, self.uses, self.kernels = body, body.uses(), fused.uses()

    def is_addressed(self, slot: int) -> bool:
        """Whether its kernels take it from memory. One in registers was chosen for the shapes that it has."""
        users = self.kernels[self.body.parameters[slot]]
        return all(isinstance(op, ops.Fusion) and not isinstance(op, ops.RegisterFusion) for op in users)

    def only_update(self, slot: int) -> ops.DynamicUpdateSlice | None:
        """The op that writes a part of a carry, if the loop does nothing else with that carry."""
        carry, results = self.body.parameters[slot], self.body.results
        update = results[slot].producer
        if not isinstance(update, ops.DynamicUpdateSlice) or update.operand is not carry:
            return None
        is_private = self.uses.is_read_once(carry) and not self.uses[update.result]
        return update if is_private and results.count(update.result) == 1 else None

    def reads_rows(self, slot: int, order: tuple[int, int]) -> bool:
        """Whether an operand is an invariant of which each trip reads within one row, in this order."""
        stack = self.body.parameters[slot]
        if slot < len(self.loop.results) or self.uses.is_returned(stack) or not self.is_addressed(slot):
            return False
        return all(
            isinstance(op, ops.DynamicSlice)
            and op.result.shape[0] == 1
            and progression(self.loop, op.operands[1]) == order
            for op in self.uses[stack]
        )
