"""A program while it is being planned: steps that read and write buffers, on one timeline.

Control flow is laid flat on that timeline. A loop's step spans its body's steps, and whatever the loop takes from
outside lives through all of them, so one arena serves every level of nesting.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from jax_keel.ir import ops
from jax_keel.ir.graph import Graph, Op, Value
from jax_keel.machine import costs
from jax_keel.plan.program import Port, Space


@dataclass(eq=False, slots=True)
class Buffer:
    """Memory that is in use from time `first` to time `last`, both included. `op` makes its first contents."""

    size: int
    op: Op
    first: int = -1
    last: int = -1
    space: Space = Space.ARENA
    index: int = 0
    offset: int = 0
    # The buffer that this one has been made a part of, and whose address it has.
    owner: Buffer | None = None

    def root(self) -> Buffer:
        root = self
        while root.owner is not None:
            root = root.owner
        if root is not self:
            self.owner = root
        return root


class Place(NamedTuple):
    """Where a value is."""

    buffer: Buffer
    offset: int
    value: Value


@dataclass(eq=False, slots=True)
class Step:
    """One task to be: `op` itself, or a copy that is made for its sake.

    The inputs of a `while` end with its predicate, if it has one. The outputs of a `parallel` end with its arenas.
    """

    op: Op
    inputs: list[Place]
    outputs: list[Place]
    first: int
    last: int
    is_copy: bool = False
    regions: Sequence[list[Step]] = ()
    # Of a `parallel`: where a block has its number, and then its results.
    block_places: Sequence[Place] = ()
    # An estimate for one core.
    seconds: float = 0.0
    # No earlier step may run beside it, or beside a later one.
    follows_barrier: bool = False
    stream: int = 0
    waits: tuple[int, ...] = ()

    def runs_or(self, guess: float) -> float:
        """How often its regions run, given a guess for a loop of unknown length."""
        if isinstance(self.op, ops.Parallel):
            return self.op.count
        return self.op.trips_or(guess) if isinstance(self.op, ops.While) else 1

    @property
    def workers(self) -> int:
        """How many threads may run its regions at once."""
        return self.outputs[-1].value.shape[0] if self.block_places else 1


@dataclass(slots=True)
class Vacancy:
    """A result's buffer holds nothing from time `first` to time `last`, so temporaries may live in it."""

    buffer: Buffer
    first: int
    last: int


@dataclass(slots=True)
class Group:
    """The buffers that only one stream touches from time `first` to time `last`, while other streams run too."""

    first: int
    last: int
    members: list[Buffer]


@dataclass
class Layout:
    graph: Graph
    arguments: list[Port]
    results: list[Port]
    steps: list[Step] = field(default_factory=list)
    constants: list[np.ndarray] = field(default_factory=list)
    # The temporaries. Once placed, each is in the arena or in a vacancy.
    buffers: list[Buffer] = field(default_factory=list)
    vacancies: list[Vacancy] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)
    arena_bytes: int = 0
    # The most bytes that are in use in the arena at once: no placement can do with less.
    live_bytes: int = 0
    # What a memory budget has cost: the bytes of the values that are computed again, and of those swapped out.
    recomputed_bytes: int = 0
    swapped_bytes: int = 0

    def step_lists(self) -> Iterator[list[Step]]:
        """The program's own list and those of all control flow, outer before inner."""
        found = [self.steps]
        for steps in found:
            yield steps
            found.extend(region for step in steps for region in step.regions)

    def scratch_bytes(self, threads: int) -> int:
        """The arena, and what the workers of the most demanding kernel need."""
        most, pending = 0, [(self.steps, 1)]
        for steps, workers in pending:
            for step in steps:
                pending += [(region, workers * step.workers) for region in step.regions]
                if isinstance(step.op, ops.Fusion) and not step.is_copy and (kernel := step.op.kernel).scratch_bytes:
                    sharing = workers * -(-kernel.chunks // max(kernel.grain, 1))
                    most = max(most, kernel.scratch_bytes * min(threads, sharing))
        return self.arena_bytes + most


def op_seconds(op: Op) -> float:
    """Of a fusion or a custom call."""
    if isinstance(op, ops.Fusion):
        return costs.seconds(costs.TASK_CYCLES) + op.kernel.seconds
    if isinstance(op, ops.HandlerCall) and op.seconds is not None:
        return op.seconds
    size = sum(value.nbytes for value in (*op.operands, *op.results))
    return costs.seconds(costs.HANDLER_CYCLES + size * costs.HANDLER_BYTE_CYCLES)


def total_seconds(steps: Sequence[Step]) -> float:
    return sum([step.seconds for step in steps])


def control_seconds(op: Op, regions: Sequence[Sequence[Step]]) -> float:
    longest = costs.seconds(costs.TASK_CYCLES) + max(map(total_seconds, regions))
    if not isinstance(op, ops.While):
        return longest * (op.count if isinstance(op, ops.Parallel) else 1)
    trips = op.trip_count
    return math.inf if trips is None else trips * longest if trips else 0.0
