"""Interval arithmetic at run time: what an expression can be, for one row, at any of the keys that were left out.

Rounding to nearest is monotone. So an op that is monotone in each operand is bounded by what the same instruction
gives at the corners of its operands' intervals, with no margin.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

from jax_keel.codegen import elements
from jax_keel.codegen.elements import floats
from jax_keel.codegen.expression import Apply, Node
from jax_keel.codegen.families.attention.problem import Problem
from jax_keel.codegen.llvm.instructions import Reg
from jax_keel.codegen.point import Point
from jax_keel.codegen.types import BOOL
from jax_keel.ir import dtypes, ops
from jax_keel.ir.graph import Op

_MONOTONE = (ops.Add, ops.Subtract, ops.Multiply, ops.Divide, ops.Maximum, ops.Minimum, ops.Negate, ops.Convert)


class Interval(NamedTuple):
    """Where it `holds`, the value is no NaN and lies between the bounds. For a boolean it always holds."""

    low: Reg
    high: Reg
    holds: Reg


class Intervals:
    def __init__(self, problem: Problem, point: Point, fact: Callable[[Node], Interval | None]) -> None:
        self.problem, self.point, self.fact, self.b = problem, point, fact, point.b
        self.yes, self.no = self.b.constant(BOOL, 1), self.b.constant(BOOL, 0)
        self._known: dict[Node, Interval | None] = {}

    def of(self, node: Node) -> Interval | None:
        """None if nothing can be known of it."""
        if node not in self._known:
            self._known[node] = self.fact(node) or self._derive(node)
        return self._known[node]

    def _of_operand(self, node: Apply, slot: int) -> Interval | None:
        unknown = Interval(self.no, self.yes, self.yes) if node.op.operands[slot].dtype is dtypes.BOOL else None
        return self.of(node.arguments[slot]) or unknown

    def _derive(self, node: Node) -> Interval | None:
        if self.problem.is_uniform(node):
            x = self.point.value(node)
            if not isinstance(x, Reg) or not (x.type.is_float or x.type is BOOL):
                return None
            return Interval(x, x, ~self.b.is_nan(x) if x.type.is_float else self.yes)
        if type(node) is not Apply or not (node.op.result.dtype.is_float or node.op.result.dtype is dtypes.BOOL):
            return None
        if isinstance(node.op, ops.Select) and (condition := self._of_operand(node, 0)):
            if condition.low.constant == 1 or condition.high.constant == 0:
                return self._of_operand(node, 1 if condition.low.constant == 1 else 2)
        operands = [found for slot in range(len(node.arguments)) if (found := self._of_operand(node, slot))]
        if len(operands) < len(node.arguments):
            return None
        if isinstance(node.op, ops.Select):
            return self._select(*operands)
        if node.op.result.dtype is dtypes.BOOL:
            return self._predicate(node.op, operands)
        return self._number(node.op, operands)

    def _select(self, condition: Interval, then: Interval, otherwise: Interval) -> Interval:
        b = self.b
        low, high = b.minimum(then.low, otherwise.low), b.maximum(then.high, otherwise.high)
        choices = zip(then, (low, high, then.holds & otherwise.holds), otherwise, strict=True)
        return Interval(*[b.select(condition.low, x, b.select(condition.high, either, y)) for x, either, y in choices])

    def _predicate(self, op: Op, operands: list[Interval]) -> Interval | None:
        x, y = operands[0], operands[-1]
        if isinstance(op, ops.Not):
            return Interval(~x.high, ~x.low, self.yes)
        if isinstance(op, ops.And):
            return Interval(x.low & y.low, x.high & y.high, self.yes)
        if isinstance(op, ops.Or):
            return Interval(x.low | y.low, x.high | y.high, self.yes)
        if not isinstance(op, ops.Compare) or not x.low.type.is_float:
            return None
        below, above = (x.holds & y.holds & (first.high < second.low) for first, second in ((x, y), (y, x)))
        true, false = {"E": (self.no, below | above), "N": (below | above, self.no), "L": (below, above)}.get(
            op.comparison_direction[0], (above, below)
        )
        return Interval(true, ~false, self.yes)

    def _number(self, op: Op, operands: list[Interval]) -> Interval | None:
        b, x, holds = self.b, operands[0], functools.reduce(operator.and_, [x.holds for x in operands])
        if op.result.dtype not in dtypes.PLAIN_FLOATS:
            return None
        if isinstance(op, (ops.Exponential, ops.Exp2)):
            # Far below the least number, either is exactly zero. Nothing else about them is of use.
            vanishes = x.high < -1.5 * floats.bias(x.high)
            return Interval(x.low.like(0), b.select(vanishes, x.low.like(0), math.inf), holds)
        if isinstance(op, (ops.Tanh, ops.Logistic)):
            return Interval(x.low.like(-2), x.low.like(2), holds)
        if not isinstance(op, _MONOTONE):
            return None
        points = itertools.product(*[dict.fromkeys(x[:2]) for x in operands])
        corners = [elements.parts(elements.apply(b, op, point)[0])[0] for point in points]
        low, high = functools.reduce(b.minimum, corners), functools.reduce(b.maximum, corners)
        for corner in corners:
            holds &= ~b.is_nan(corner)
        if isinstance(op, ops.Multiply):
            # An infinity that meets a zero between the corners shows at them as both infinities.
            holds &= (low > -math.inf) | (high < math.inf)
        if isinstance(op, ops.Divide):
            holds &= (operands[1].low > 0) | (operands[1].high < 0)
        return Interval(low, high, holds)
