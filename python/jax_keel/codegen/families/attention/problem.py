"""Reads a fusion of `passes/attention` as expressions over a batch, its rows and its keys."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from jax_keel.analysis.numerics import arithmetic_type
from jax_keel.codegen import index as indexing
from jax_keel.codegen.expression import Given, Node
from jax_keel.codegen.index import Atom, Axis, Index
from jax_keel.codegen.lowering import Lowering, Place, convert
from jax_keel.ir import ops
from jax_keel.ir.dtypes import DType
from jax_keel.ir.graph import Graph, Op, Value


class Output(NamedTuple):
    buffer: int
    dtype: DType
    address: Index


@dataclass(eq=False)
class Factor:
    """An operand of a product: a line of `depth` elements for each row, or for each key."""

    node: Node
    lines: Axis
    depth: Axis


@dataclass(eq=False)
class Scores:
    """A product that makes scores."""

    given: Given
    queries: Factor
    keys: Factor


@dataclass(eq=False)
class Weighted:
    """The sum of a factor's lines, each times its weight."""

    weights: Node
    factor: Factor
    outputs: list[Output] = field(default_factory=list)


@dataclass(eq=False)
class Statistic:
    """A fold of each row."""

    given: Given
    term: Node
    combiner: ops.Combiner
    dtype: DType
    outputs: list[Output] = field(default_factory=list)


class Problem:
    def __init__(self, region: Graph, lead: Op) -> None:
        self.dtype = arithmetic_type(lead.result.dtype)
        self.batch, self.rows, self.keys = map(Axis, lead.result.shape)
        # A sum over the rows is stored in this many parts.
        self.parts = Axis(max(op.blocks or 1 for op in region.ops if isinstance(op, ops.Dot)))
        self.scores: list[Scores] = []
        self.statistics: list[Statistic] = []
        self.weighted: list[Weighted] = []
        # Tables of scores that are results.
        self.stored: list[tuple[Node, Output]] = []
        self._lowering = Lowering(region)
        self._place = tuple(map(indexing.of, (self.batch, self.rows, self.keys)))
        self._factors: dict[tuple[Value, Axis], Factor] = {}
        self._sums: dict[Value, tuple[Weighted | Statistic, Place]] = {}
        self._sources: dict[Node, frozenset[Node | Atom]] = {}
        for op in region.ops:
            if isinstance(op, ops.Dot):
                self._read_product(op)
            elif isinstance(op, ops.Reduce):
                assert op.combiner
                term = self._lowering.element(op.operand, self._place)
                self.statistics.append(statistic := Statistic(Given(), term, op.combiner, op.result.dtype))
                self._lowering.given[op.result], self._sums[op.result] = statistic.given, (statistic, self._place[:2])
        for buffer, result in enumerate(region.results, len(region.parameters)):
            self._read_result(buffer, result)

    def _factor(self, x: Value, lines: Axis) -> Factor:
        if (x, lines) not in self._factors:
            depth = Axis(x.shape[2])
            node = self._lowering.element(x, tuple(map(indexing.of, (self.batch, lines, depth))))
            self._factors[x, lines] = Factor(convert(node, x.dtype, self.dtype), lines, depth)
        return self._factors[x, lines]

    def _read_product(self, dot: ops.Dot) -> None:
        left, right = dot.operands
        if dot.rhs.contracting == (2,):
            self.scores.append(Scores(Given(), self._factor(left, self.rows), self._factor(right, self.keys)))
            self._lowering.given[dot.result] = convert(self.scores[-1].given, self.dtype, dot.result.dtype)
            return
        summed, kept = (self.keys, self.rows) if dot.lhs.contracting == (2,) else (self.rows, self.keys)
        weights = convert(self._lowering.element(left, self._place), left.dtype, self.dtype)
        self.weighted.append(weighted := Weighted(weights, self._factor(right, summed)))
        axes = [self.parts] * bool(dot.blocks) + [self.batch, kept, weighted.factor.depth]
        self._sums[dot.result] = weighted, tuple(map(indexing.of, axes))

    def _read_result(self, buffer: int, result: Value) -> None:
        x, views = result, list[Op]()
        while isinstance(x.producer, (ops.Reshape, ops.Transpose)):
            views.insert(0, x.producer)
            x = x.producer.operand
        source, place = self._sums.get(x, (None, self._place))
        for view in views:
            if isinstance(view, ops.Transpose):
                place = tuple([place[axis] for axis in view.permutation])
            else:
                place = indexing.reshape(place, view.operand.shape, view.result.shape)
        output = Output(buffer, result.dtype, indexing.flatten(place, result.shape))
        if source:
            source.outputs.append(output)
        else:
            self.stored.append((self._lowering.element(x, self._place), output))

    def sources(self, node: Node) -> frozenset[Node | Atom]:
        """The axes, scores and statistics that a node depends on."""
        if node not in self._sources:
            own = [[node]] if type(node) is Given else [index.atoms() for index in node.indices()]
            self._sources[node] = frozenset[Node | Atom]().union(*own, *map(self.sources, node.children()))
        return self._sources[node]

    def needs_scores(self, node: Node) -> bool:
        return any(scores.given in self.sources(node) for scores in self.scores)

    def is_uniform(self, node: Node) -> bool:
        """Whether it is the same for all keys of a row."""
        return self.keys not in self.sources(node) and not self.needs_scores(node)

    @property
    def terms(self) -> list[Node]:
        """All that is computed for each score."""
        return [*(x.term for x in self.statistics), *(x.weights for x in self.weighted), *(x for x, _ in self.stored)]
