"""Puts roots that can share a loop nest into one kernel.

A nest runs over `size` points. With a reduction it also has a `pattern`, which says which points form a row; it may
then sweep each row several times, and holds roots of two sizes: one element a point, or one element a row.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from jax_keel.ir import ops
from jax_keel.ir.decisions import Declined
from jax_keel.ir.graph import Op, Value
from jax_keel.passes.fusion.relation import SAME, Relation, Runs, runs
from jax_keel.passes.fusion.roots import MAX_OPS, Root, Roots, updated_operands

# Each array that a kernel walks needs a register for its address, and a way in the cache.
MAX_ARRAYS = 24
# How many groups the search for a cycle may visit before the merge is given up.
MAX_SEARCH = 96
# How many earlier readers of an array a root tries to join.
SIBLINGS = 3
# What a contraction's epilogue can do at the speed of whole vectors.
_EPILOGUE_OPS = (ops.Map, ops.Reshape, ops.BroadcastInDim, ops.Slice, ops.DynamicSlice, ops.Iota)


def _blocks(op: Op) -> int | None:
    return op.blocks if isinstance(op, ops.Fold) else None


class Group:
    """`position` orders groups so that each comes after its `sources`."""

    def __init__(self, op: Op, root: Root, position: int) -> None:
        self.members = [op]
        self.lead = op
        self.family = root.family
        self.position = position
        # What it reads from other groups, and how. A value that members read in different ways has None.
        self.reads: dict[Value, Relation] = dict(root.reads)
        self.updated = set(updated_operands(op))
        self.op_count = len(root.cone)
        self.sources: dict[Group, None] = {}
        self.sinks: dict[Group, None] = {}
        self.is_open = root.family in ("nest", "contraction") and not root.is_pinned
        self.size = self.rows = 0
        self.pattern: Runs | None = None
        self.blocks = _blocks(op)
        self.is_epilogue = root.family == "nest" and all(isinstance(inner, _EPILOGUE_OPS) for inner in root.cone)
        if root.family == "contraction":
            self.size = op.result.size
        elif root.family == "nest":
            shape, reduced = op.iteration_space()
            self.size = math.prod(shape)
            if isinstance(op, ops.Fold):
                self.pattern = runs(shape, reduced)
                self.rows = 0 if self.blocks else op.result.size
                # A row of one step could not be told from a point.
                self.is_open &= self.pattern != SAME


def form_groups(roots: Roots) -> list[Group]:
    """In an order that respects dependencies and effects."""
    grouping = _Grouping(roots)
    for op in reversed(roots.kernels):
        grouping.add(op)
    return sorted(dict.fromkeys(grouping.group_of.values()), key=lambda group: group.position)


class _Grouping:
    def __init__(self, roots: Roots) -> None:
        self.roots = roots
        self.group_of: dict[Op, Group] = {}
        self.readers: dict[Value, list[Op]] = {}
        self.last_effect: Group | None = None

    def add(self, op: Op) -> None:
        root, group_of = self.roots.kernels[op], self.group_of
        group = group_of[op] = Group(op, root, len(group_of))
        sources = [group_of[value.producer] for value in root.reads if value.producer in group_of]
        if op.has_effect:
            sources += [self.last_effect] if self.last_effect else []
            self.last_effect = group
        for source in sources:
            group.sources[source] = source.sinks[group] = None
        if not group.is_open or group.family != "nest":
            return
        aligned = [value for value, relation in root.reads.items() if relation is not None]
        produced = [value for value in aligned if value.producer in group_of]
        for value in sorted(produced, key=lambda value: (-value.size, -group_of[value.producer].position)):
            self.try_merge(group_of[value.producer], group_of[op])
        for value in aligned:
            if root.reads[value] == SAME and value.size > 1:
                readers = self.readers.setdefault(value, [])
                for sibling in readers[: -SIBLINGS - 1 : -1]:
                    if group_of[sibling].size == group_of[op].size:
                        self.try_merge(group_of[sibling], group_of[op])
                readers.append(op)

    def try_merge(self, one: Group, other: Group) -> None:
        if one is other or not (one.is_open and other.is_open) or one.op_count + other.op_count > MAX_OPS:
            return
        host, guest = (one, other) if _rank(one) >= _rank(other) else (other, one)
        if not _fits(host, guest) or not self._lines_up(host, guest, host) or not self._lines_up(guest, host, host):
            return
        if len(host.reads.keys() | guest.reads.keys()) + len(host.members) + len(guest.members) > MAX_ARRAYS:
            return Declined("fusion with its neighbour", "the kernel would walk too many arrays").note(guest.lead)
        if self._make_adjacent(*sorted((one, other), key=lambda group: group.position)):
            self._absorb(host, guest)

    def _lines_up(self, reader: Group, writer: Group, host: Group) -> bool:
        """Whether each value that passes between them is at hand in the point or the row that needs it."""
        if not writer.updated.isdisjoint(reader.reads):
            return False
        for member in reader.members:
            for value, relation in self.roots.kernels[member].reads.items():
                if self.group_of.get(value.producer) is writer:
                    if isinstance(value.producer, ops.DynamicUpdateSlice) or _blocks(value.producer):
                        return False
                    if relation is None or (relation != SAME and relation != host.pattern):
                        return False
        return True

    def _make_adjacent(self, early: Group, late: Group) -> bool:
        """Reorders the groups between them so that both can take one position, unless a path runs through a third."""
        low, high = early.position, late.position
        before = _reach(late, lambda group: group.sources, early, low, high)
        after = None if before is None else _reach(early, lambda group: group.sinks, late, low, high)
        if before is None or after is None:
            return False
        positions = sorted([group.position for group in (*before, *after, early, late)])
        for group, position in zip((*before, early, late, *after), positions, strict=True):
            group.position = position
        return True

    def _absorb(self, host: Group, guest: Group) -> None:
        for member in guest.members:
            self.group_of[member] = host
        host.members += guest.members
        reads = {**guest.reads, **host.reads}
        host.reads = {value: how for value, how in reads.items() if self.group_of.get(value.producer) is not host}
        host.updated |= guest.updated
        host.op_count += guest.op_count
        host.is_epilogue &= guest.is_epilogue
        for source in guest.sources:
            del source.sinks[guest]
            if source is not host:
                source.sinks[host] = host.sources[source] = None
        for sink in guest.sinks:
            del sink.sources[guest]
            if sink is not host:
                sink.sources[host] = host.sinks[sink] = None


def _rank(group: Group) -> tuple[bool, bool, int]:
    """The group that ranks higher decides the loops."""
    return group.family == "contraction", group.pattern is not None, -group.position


def _fits(host: Group, guest: Group) -> bool:
    if host.family == "contraction":
        return guest.is_epilogue and guest.size == host.size
    if guest.pattern is not None:
        return guest.pattern == host.pattern and guest.blocks == host.blocks
    return guest.size in (host.size, host.rows)


def _reach(
    start: Group, neighbours: Callable[[Group], dict[Group, None]], goal: Group, low: int, high: int
) -> list[Group] | None:
    """The groups strictly between two positions that `start` leads to, in order. None if they lead on to `goal`."""
    found: dict[Group, None] = {}
    pending = [start]
    while pending:
        group = pending.pop()
        for neighbour in neighbours(group):
            if neighbour is goal and group is not start:
                return None
            if low < neighbour.position < high and neighbour not in found:
                found[neighbour] = None
                pending.append(neighbour)
        if len(found) > MAX_SEARCH:
            return None
    return sorted(found, key=lambda group: group.position)
