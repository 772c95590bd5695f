"""The graph IR: typed values, ops that keep StableHLO's names and meaning, and closed regions."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from jax_keel.ir import ops
from jax_keel.ir.dtypes import DType

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Source:
    """Where the user wrote an op, and the `named_scope` path round it."""

    file: str = ""
    line: int = 0
    scope: str = ""

    def __str__(self) -> str:
        return f"{self.file.rpartition('/')[2]}:{self.line}" if self.file else "an unknown line"


class Value:
    """A row-major array that is assigned once: result `index` of `producer`, or a parameter of a graph."""

    __slots__ = ("dtype", "index", "producer", "shape", "size")

    def __init__(self, dtype: DType, shape: Shape, producer: Op | None = None, index: int = 0) -> None:
        self.dtype = dtype
        self.shape = shape
        self.size = math.prod(shape)
        self.producer: Op = producer or PARAMETER
        self.index = index

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.size

    @property
    def type(self) -> tuple[DType, Shape]:
        return self.dtype, self.shape

    def __repr__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


class Op:
    """One operation. Its attributes read as fields, as in `op.permutation`; `graph/vocabulary.py` lists them."""

    __slots__ = ("attributes", "name", "operands", "regions", "results", "source")

    def __init__(
        self,
        name: str,
        operands: Sequence[Value],
        types: Iterable[tuple[DType, Shape]],
        attributes: dict[str, Any] | None = None,
        regions: Sequence[Graph] = (),
        source: Source | None = None,
    ) -> None:
        self.name = name
        self.operands = list(operands)
        self.results = [Value(dtype, shape, self, index) for index, (dtype, shape) in enumerate(types)]
        self.attributes = attributes if attributes is not None else {}
        self.regions = list(regions)
        self.source = source

    @property
    def result(self) -> Value:
        return self.results[0]

    @property
    def has_effect(self) -> bool:
        """Such an op is never removed, merged or repeated, and keeps its order among its like."""
        return bool(self.has_effect)

    @property
    def label(self) -> str:
        """What to call it before a user: a custom call by its handler, and a fusion by its lead."""
        if isinstance(self, ops.CustomCall):
            return str(self.attributes.get("call_target_name", self.name)).partition(":")[0]
        if not isinstance(self, ops.Fusion) or not self.regions[0].ops:
            return self.name
        inside, roots = self.regions[0].ops, self.roots
        return (
            inside[roots[0]].name
            if roots
            else next((op for op in inside if isinstance(op, ops.While)), inside[-1]).name
        )

    def __getattr__(self, name: str) -> Any:
        if name != "attributes" and name in self.attributes:
            return self.attributes[name]
        raise AttributeError(name)

    def __repr__(self) -> str:
        return f"{self.label} at {self.source or Source()}"


# The producer of every parameter, so that a rule can ask any value for `producer.name`.
PARAMETER = Op("parameter", (), ())


@dataclass(eq=False)
class Graph:
    """Ops in an order that respects their dependencies. A graph is closed: it reads only its own values."""

    parameters: list[Value] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)

    def users(self) -> dict[Value, list[Op]]:
        """The ops that read each value, once for each operand slot. Being a result is no use."""
        users: dict[Value, list[Op]] = {value: [] for value in self.parameters}
        for op in self.ops:
            for operand in op.operands:
                users[operand].append(op)
            for result in op.results:
                users[result] = []
        return users

    def walk(self) -> Iterator[Op]:
        """Every op, those in regions included."""
        pending = [self]
        while pending:
            for op in pending.pop().ops:
                yield op
                pending.extend(op.regions)

    def bodies(self) -> list[Graph]:
        """This graph and the regions of all control flow in it, outer before inner."""
        found = [self]
        for graph in found:
            found.extend(region for op in graph.ops if isinstance(op, ops.Control) for region in op.regions)
        return found

    def copy_into(self, ops: list[Op], arguments: Sequence[Value]) -> list[Value]:
        """Appends a copy of this graph, applied to `arguments`, to `ops`, and gives the copy's results."""
        copies = dict(zip(self.parameters, arguments, strict=True))
        for op in self.ops:
            ops.append(clone(op, [copies[operand] for operand in op.operands]))
            copies.update(zip(op.results, ops[-1].results, strict=True))
        return [copies[result] for result in self.results]

    def copy(self) -> Graph:
        graph = Graph([Value(*parameter.type) for parameter in self.parameters])
        graph.results = self.copy_into(graph.ops, graph.parameters)
        return graph


def clone(op: Op, operands: Sequence[Value]) -> Op:
    """The same op on other operands, with regions of its own."""
    types = [(result.dtype, result.shape) for result in op.results]
    return Op(op.name, operands, types, dict(op.attributes), [region.copy() for region in op.regions], op.source)


def collect(parameters: Sequence[Value], results: Sequence[Value]) -> Graph:
    """The graph of the free-standing ops that compute `results` from `parameters`."""
    return Graph(list(parameters), new_ops(results, {PARAMETER}), list(results))


def new_ops(values: Iterable[Value], known: set[Op]) -> list[Op]:
    """The ops behind `values` that are not yet `known`, in dependency order. They become known."""
    ordered: list[Op] = []
    stack = [(value.producer, False) for value in reversed(list(values))]
    while stack:
        op, expanded = stack.pop()
        if expanded:
            ordered.append(op)
        elif op not in known:
            known.add(op)
            stack.append((op, True))
            stack.extend((operand.producer, False) for operand in reversed(op.operands))
    return ordered
