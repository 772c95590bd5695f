"""Leaves out the keys that a mask rules out for a whole block of queries, where that provably changes nothing.

A *gate* is a mask or a bias on the way from the scores to an exponential. The block first scans its gates from both
ends of the keys, and works on the panels between. Then it proves, row by row and from the statistics that it has found,
that each key left out would have been below each maximum and have added an exact zero to each sum. That takes zero
weights and finite factors. If the proof fails, as for a row that is all masked or a NaN among the values, the block is
done again with all keys. The proof goes by induction over the sweeps: a statistic is right if the earlier ones are.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from jax_keel.codegen import elements
from jax_keel.codegen.builder import KernelBuilder
from jax_keel.codegen.expression import Apply, Node, walk
from jax_keel.codegen.families.attention.blocks import Blocks, Live
from jax_keel.codegen.families.attention.intervals import Interval, Intervals
from jax_keel.codegen.families.attention.problem import Factor, Problem
from jax_keel.codegen.index import ZERO
from jax_keel.codegen.llvm.instructions import Reg
from jax_keel.codegen.point import Point, counter
from jax_keel.codegen.strips import Span, vector_at
from jax_keel.codegen.types import BOOL, I32, Type
from jax_keel.ir import ops

# With fewer panels of keys, there is less to save than the proof costs.
LEAST_PANELS = 4
# A bias counts as a mask where it is below the first, which BERT's -10000 is. Others may meanwhile reach the second.
MASKING_BIAS, OTHER_BIAS = -9000.0, 1000.0


@dataclass(frozen=True)
class Bounds:
    """What the scan has seen of a node at every score that it leaves out."""

    node: Node
    type: Type
    low: float
    high: float


class Gate(NamedTuple):
    # The first are those of the mask itself.
    bounds: list[Bounds]
    # Those whose magnitudes the proof needs.
    factors: list[Factor]


def find_gates(blocks: Blocks) -> list[Gate]:
    """Those for which a proof can be written."""
    problem = blocks.problem
    if problem.stored or blocks.panels < max(LEAST_PANELS, 2):
        return []
    exponentials = [
        x for x, _ in walk(problem.terms) if type(x) is Apply and isinstance(x.op, (ops.Exponential, ops.Exp2))
    ]
    masks, biases = list[Bounds](), list[Bounds]()
    for node, _ in walk(exponentials):
        if type(node) is not Apply or not problem.needs_scores(node):
            continue
        scored = list(map(problem.needs_scores, node.arguments))
        if isinstance(node.op, ops.Select) and not scored[0] and scored[1] != scored[2]:
            masks.append(Bounds(node.arguments[0], BOOL, scored[2], scored[2]))
        elif isinstance(node.op, (ops.Add, ops.Subtract)) and not all(scored) and node.op.result.dtype.is_float:
            bias, type_ = node.arguments[scored[0]], elements.register_type(node.op.result.dtype)
            is_negated = isinstance(node.op, ops.Subtract) and scored[0]
            for found, limit in ((masks, MASKING_BIAS), (biases, OTHER_BIAS)):
                found.append(Bounds(bias, type_, *((-limit, math.inf) if is_negated else (-math.inf, limit))))
    biases = [x for x in biases if not problem.is_uniform(x.node)]
    gates = [[x, *(y for y in biases if y.node is not x.node)] for x in dict.fromkeys(masks)]
    return [needed for gate in gates if not problem.is_uniform(gate[0].node) and (needed := _needed(blocks, gate))]


def _needed(blocks: Blocks, bounds: list[Bounds]) -> Gate | None:
    """Writes the proof into a function that is thrown away, to see whether it can be done and what it reads."""
    b, problem, read, factors = KernelBuilder(blocks.b.target), blocks.problem, set[Node](), dict[Factor, Reg]()
    point = Point(b).at({problem.batch: ZERO, problem.rows: ZERO})
    point.known = {x.given: [b.load(elements.register_type(x.dtype), b.buffer(0))] for x in problem.statistics}
    proof = prove(problem, point, bounds, lambda x: factors.setdefault(x, b.load(blocks.type, b.buffer(0))), read)
    if proof is None or bounds[0].node not in read:
        return None
    return Gate([x for x in bounds if x.node in read], list(factors))


def prove(
    problem: Problem, point: Point, bounds: list[Bounds], largest: Callable[[Factor], Reg], read: set[Node]
) -> Reg | None:
    """Whether the keys left out would change nothing in this row. The point knows its statistics."""
    b, yes = point.b, point.b.constant(BOOL, 1)
    facts = {x.node: Interval(b.constant(x.type, x.low), b.constant(x.type, x.high), yes) for x in bounds}

    def fact(node: Node) -> Interval | None:
        read.add(node)
        for scores in problem.scores:
            if node is scores.given:
                # Twice the bound of the exact sum leaves room for its roundings.
                size = largest(scores.queries) * largest(scores.keys) * (2 * scores.keys.depth.extent)
                return Interval(-size, size, size < math.inf)
        return facts.get(node)

    def is_zero(x: Interval) -> Reg:
        return x.holds & x.low.eq(0) & x.high.eq(0)

    intervals, claims = Intervals(problem, point, fact), []
    for statistic in problem.statistics:
        if (term := intervals.of(statistic.term)) is None:
            return None
        found = point.register(statistic.given)
        beyond = term.high < found if statistic.combiner == "maximum" else term.low > found
        claims.append(is_zero(term) if statistic.combiner == "add" else term.holds & beyond)
    for product in problem.weighted:
        if (weights := intervals.of(product.weights)) is None:
            return None
        claims.append(is_zero(weights) & (largest(product.factor) < math.inf))
    return functools.reduce(operator.and_, claims)


def narrow(blocks: Blocks, point: Point, gate: Gate, rows: Span, live: Live) -> Live:
    """Drops the panels at either end in which the gate's bounds hold for all rows."""
    b, problem = blocks.b, blocks.problem
    differs_by_row = any(problem.rows in problem.sources(x.node) for x in gate.bounds)

    def is_ruled_out(panel: Reg) -> Reg:
        # The last panel reaches back, so that it is whole.
        last = problem.keys.extent - blocks.width
        first = panel * blocks.width
        start = (
            counter(b.minimum(first, last), last + 1)
            if last % blocks.width
            else counter(panel, blocks.panels) * blocks.width
        )
        stop = rows.stop if differs_by_row else rows.first + 1
        with b.loop(rows.first, stop, carried=[b.splat(b.constant(I32, -1), blocks.lanes)]) as loop:
            row, (inside,) = point.at({problem.rows: counter(loop.index, problem.rows.extent)}), loop.carried
            for offset, lanes in blocks.vectors(blocks.width):
                here = vector_at(row, problem.keys, start + offset, lanes)
                for bounds in gate.bounds:
                    inside = b.select(_is_within(here.register(bounds.node), bounds), inside, 0)
            loop.next = [inside]
        return ~b.any(loop.results[0].eq(0))

    def drops(is_more: Reg, panel: Reg) -> Reg:
        return is_more & is_ruled_out(panel)

    (stop,) = b.repeat([live.stop], lambda x: drops(x[0] - 1 > live.first, x[0] - 1), lambda x: [x[0] - 1])
    (first,) = b.repeat([live.first], lambda x: drops(x[0] + 1 < stop, x[0]), lambda x: [x[0] + 1])
    return Live(first, stop)


def _is_within(x: Reg, bounds: Bounds) -> Reg:
    if bounds.type is BOOL:
        return x if bounds.low else ~x
    return x <= bounds.high if bounds.low == -math.inf else x >= bounds.low
