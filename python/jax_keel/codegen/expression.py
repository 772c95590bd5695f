"""What one element of a fused value is, as a tree over symbolic indices. Schedules decide where it is evaluated."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from jax_keel.codegen.index import Atom, Axis, Index
from jax_keel.ir import ops
from jax_keel.ir.dtypes import DType
from jax_keel.ir.graph import Graph, Op


class Node:
    __slots__ = ()

    def children(self) -> Sequence[Node]:
        return ()

    def indices(self) -> Sequence[Index]:
        return ()


@dataclass(eq=False, slots=True)
class Load(Node):
    """Element `address` of the kernel's buffer number `buffer`, which has `size` elements."""

    dtype: DType
    buffer: int
    size: int
    address: Index
    # Above 1, so many elements share a byte, and only `Point.value` can read them.
    per_byte: int = 1

    def indices(self) -> Sequence[Index]:
        return (self.address,)


@dataclass(eq=False, slots=True)
class Constant(Node):
    dtype: DType
    value: Any


@dataclass(eq=False, slots=True)
class Position(Node):
    """An index as a number."""

    dtype: DType
    index: Index

    def indices(self) -> Sequence[Index]:
        return (self.index,)


@dataclass(eq=False, slots=True)
class Apply(Node):
    """A map. It stands for its first result; `Pick` gives the others."""

    op: Op
    arguments: list[Node]

    def children(self) -> Sequence[Node]:
        return self.arguments


@dataclass(eq=False, slots=True)
class Pick(Node):
    source: Node
    position: int

    def children(self) -> Sequence[Node]:
        return (self.source,)


@dataclass(eq=False, slots=True)
class Guard(Node):
    """`then` where no condition is negative, and `otherwise` elsewhere. An arm reads memory only where it is taken."""

    dtype: DType
    conditions: list[Index]
    then: Node
    otherwise: Node

    def children(self) -> Sequence[Node]:
        return self.then, self.otherwise

    def indices(self) -> Sequence[Index]:
        return self.conditions


@dataclass(eq=False, slots=True)
class Fold(Node):
    """A reduction of `inputs` over `axes`. It stands for its first result.

    Accumulators begin as `starts`. Unless `held.is_ordered`, they may do so in many lanes and blocks. A sum has one
    result, but may have more accumulators: one for its error, and last one for the current run of terms.
    """

    dtypes: list[DType]
    axes: list[Axis]
    inputs: list[Node]
    starts: list[Node]
    combiner: str | None
    region: Graph | None
    held: ops.Accumulator
    # A cheaper region that does the same for a lane's next step.
    step_region: Graph | None = None

    @property
    def steps(self) -> int:
        return math.prod(axis.extent for axis in self.axes)

    def children(self) -> Sequence[Node]:
        return [*self.inputs, *self.starts]


class Given(Node):
    """A value that the schedule supplies, such as a contraction's accumulator."""

    __slots__ = ()


class Lookup(Atom):
    """An index read from data, clamped to its bounds."""

    __slots__ = ("node",)

    def __init__(self, node: Node, low: int, high: int) -> None:
        super().__init__(low, high)
        self.node = node


def walk(roots: Sequence[Node]) -> Iterator[tuple[Node, int]]:
    """Every node under `roots` once, with how often it is evaluated for one evaluation of the roots."""
    seen: set[Node] = set()
    stack = [(root, 1) for root in roots]
    while stack:
        node, times = stack.pop()
        if node in seen:
            continue
        seen.add(node)
        yield node, times
        inner = times * node.steps if type(node) is Fold else times
        stack.extend([(child, inner) for child in node.children()])
        for index in node.indices():
            stack.extend([(atom.node, times) for atom in index.atoms() if type(atom) is Lookup])


def outer_loads(roots: Sequence[Node]) -> list[Load]:
    """Those whose address is known without the axes of a fold under `roots`, so that it can be fetched ahead."""
    nodes = [node for node, _ in walk(roots)]
    folded = {axis for node in nodes if type(node) is Fold for axis in node.axes}

    def is_within_fold(load: Load) -> bool:
        return any(not folded.isdisjoint(index.atoms()) for node, _ in walk([load]) for index in node.indices())

    return [node for node in nodes if type(node) is Load and not (folded and is_within_fold(node))]
