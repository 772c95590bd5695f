"""Makes a graph track where each NaN and infinity came from.

Every float array gets a shadow of stamps, one for each element. A stamp is `base + number`, where `number` counts the
ops in program order and `base` grows with every trip of any loop, so an earlier event has a smaller stamp. An element
that is not finite has the least stamp of those that it was computed from, or else that of the op that made it.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from jax_keel.debug.probes import wiring
from jax_keel.ir import ops, regions
from jax_keel.ir.dtypes import I64
from jax_keel.ir.graph import Graph, Op, Value

# Added to the stamp of an infinity, so that the stamp of any NaN is less.
INFINITE = 1 << 61
# The stamp of a finite element, and of a constant until an op uses it.
NONE = 1 << 62

_MOVES = STRIDED_VIEWS | {"dynamic_slice", "gather", "optimization_barrier"}
_INSERTIONS = ("pad", "concatenate", "dynamic_update_slice")


def can_be_nan(x: Value) -> bool:
    return bool(x.size) and (x.dtype.is_float or x.dtype.is_complex)


def is_nan(x: Value) -> Value:
    return ops.compare("NE", x, x)


def _is_finite(x: Value) -> Value:
    if x.dtype.is_complex:
        return ops.And.of(*[ops.IsFinite.of(ops.map(part, x)) for part in ("real", "imag")])
    return ops.IsFinite.of(x)


def least(stamps: Value, axes: Sequence[int] | None = None) -> Value:
    return ops.reduce(stamps, range(stamps.rank) if axes is None else axes, "minimum")


def _plus(stamp: Value, amount: int) -> Value:
    return ops.Add.of(stamp, ops.constant(amount, I64))


def _earliest(stamps: Sequence[Value], like: Value) -> Value:
    """Each is a scalar, or of the shape of `like`."""
    spread = [x if x.shape == like.shape else ops.broadcast_in_dim(x, like.shape, ()) for x in stamps]
    return functools.reduce(ops.Minimum.of, spread)


def _claim(x: Value, inherited: Sequence[Value], stamp: Value) -> Value:
    own = ops.select(is_nan(x), *[_earliest([y], x) for y in (stamp, _plus(stamp, INFINITE))])
    return ops.select(_is_finite(x), ops.splat(NONE, I64, x.shape), _earliest([own, *inherited], x))


class Provenance:
    """Edits the graph, which must then be settled. Its parameters take the first numbers."""

    def __init__(self, graph: Graph) -> None:
        self._first = len(graph.parameters)
        self.period = len(graph.parameters) + sum(len(body.ops) for body in graph.bodies())
        # By number: each op, its graph and its stamp.
        self.sites: dict[int, tuple[Op, Graph, Value]] = {}
        self._shadows = {
            x: _claim(x, (), ops.constant(number, I64)) for number, x in enumerate(graph.parameters) if can_be_nan(x)
        }
        self._region(graph, ops.constant(0, I64))

    def shadow(self, x: Value) -> Value:
        return self._shadows.get(x) or ops.splat(NONE, I64, x.shape)

    def _region(self, graph: Graph, base: Value) -> Value:
        """Gives the base at the region's end."""
        for op in graph.ops:
            number = self._first + len(self.sites)
            stamp = _plus(base, number)
            self.sites[number] = op, graph, stamp
            if isinstance(op, ops.While):
                base = self._loop(op, base)
            elif isinstance(op, ops.Case):
                base = self._case(op, base)
            elif not isinstance(op, ops.Constant):
                self._shadows.update((x, self._derive(op, x, stamp)) for x in op.results if can_be_nan(x))
        return base

    def _hand_in(self, op: Op, count: int) -> None:
        """The shadows of the last `count` operands."""
        for position in range(len(op.operands) - count, len(op.operands)):
            if can_be_nan(op.operands[position]):
                own = [region.parameters[position - len(op.operands)] for region in op.regions]
                self._shadows.update(zip(own, wiring.add_input(op, self.shadow(op.operands[position])), strict=True))

    def _loop(self, op: Op, base: Value) -> Value:
        condition, body = op.regions
        self._hand_in(op, len(op.operands) - len(op.results))
        floats = [position for position, x in enumerate(op.results) if can_be_nan(x)]
        for position in floats:
            own = [region.parameters[position] for region in op.regions]
            self._shadows.update(zip(own, wiring.add_carry(op, self.shadow(op.operands[position])), strict=True))
            self._shadows[op.results[position]] = op.results[-1]
        bases = wiring.add_carry(op, base)
        self._region(condition, bases[0])
        end = self._region(body, bases[1])
        body.results += [*[self.shadow(body.results[position]) for position in floats], _plus(end, self.period)]
        return op.results[-1]

    def _case(self, op: Op, base: Value) -> Value:
        self._hand_in(op, len(op.operands) - 1)
        floats = [position for position, x in enumerate(op.results) if can_be_nan(x)]
        for branch, start in zip(op.regions, wiring.add_input(op, base), strict=True):
            end = self._region(branch, start)
            branch.results += [*[self.shadow(branch.results[position]) for position in floats], end]
        for position in floats:
            self._shadows[op.results[position]] = wiring.add_result(op, op.regions[0].results[len(op.results)])
        return wiring.add_result(op, base)

    def _derive(self, op: Op, result: Value, stamp: Value) -> Value:
        name, operands = op.name, op.operands
        if name == "optimization_barrier":
            return self.shadow(operands[result.index])
        if name in _MOVES:
            return Op(
                name, [self.shadow(operands[0]), *operands[1:]], [(I64, result.shape)], dict(op.attributes)
            ).result
        if name in _INSERTIONS:
            # An update in a loop must not cost a pass over the whole array.
            start = name == "dynamic_update_slice"
            arrays = len(operands) if name == "concatenate" else 2
            parts = [self.shadow(x) for x in operands[:start]]
            parts += [_claim(x, [self.shadow(x)], stamp) for x in operands[start:arrays]]
            return Op(name, parts + operands[arrays:], [(I64, result.shape)], dict(op.attributes)).result
        if name == "scatter" and len(op.results) == 1:
            return self._scatter(op, stamp)
        return _claim(result, self._inherited(op, result), stamp)

    def _scatter(self, op: Op, stamp: Value) -> Value:
        (x, indices, updates), region = op.operands, op.regions[0]
        if region.results == region.parameters[1:]:
            inserted = _claim(updates, [self.shadow(updates)], stamp)
            return ops.scatter(self.shadow(x), indices, inserted, "assign", **op.attributes)
        merged = ops.scatter(self.shadow(x), indices, self.shadow(updates), "minimum", **op.attributes)
        return _claim(op.result, [merged], stamp)

    def _inherited(self, op: Op, result: Value) -> list[Value]:
        """The stamps of the elements that each element of the result depends on, or of some more."""
        shadows = [self.shadow(x) for x in op.operands if can_be_nan(x)]
        if isinstance(op, ops.Select):
            # JAX turns a failed factorisation into NaN constants. If NaNs were why it failed, they are the origin.
            chosen = ops.select(op.operands[0], *shadows)
            is_constant = ops.And.of(is_nan(result), ops.compare("EQ", chosen, ops.splat_like(NONE, chosen)))
            return [ops.select(is_constant, _earliest(shadows, result), chosen)]
        if isinstance(op, ops.Map) and not isinstance(op, ops.BitcastConvert):
            return shadows
        if isinstance(op, ops.Reduce) and regions.is_elementwise(op.regions[0]):
            return [least(x, op.dimensions) if x.shape else x for x in shadows]
        if isinstance(op, ops.Product) and len(shadows) == 2:
            inherited, free = [], len(op.lhs.batch)
            for side, shadow in zip(("lhs", "rhs"), shadows, strict=True):
                batch, summed = (op.attributes[f"{side}_{role}_dimensions"] for role in ("batching", "contracting"))
                others = [axis for axis in range(shadow.rank) if axis not in batch and axis not in summed]
                axes = [batch.index(a) if a in batch else free + others.index(a) for a in sorted((*batch, *others))]
                inherited.append(ops.broadcast_in_dim(least(shadow, summed), result.shape, axes))
                free += len(others)
            return inherited
        return [least(x) for x in shadows]
