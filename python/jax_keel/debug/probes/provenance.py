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
from jax_keel.ir.editing import LoopEditor, add_input
from jax_keel.ir.graph import Graph, Op, Value

# Added to the stamp of an infinity, so that the stamp of any NaN is less.
INFINITE = 1 << 61
# The stamp of a finite element, and of a constant until an op uses it.
NONE = 1 << 62


def can_be_nan(x: Value) -> bool:
    return bool(x.size) and (x.dtype.is_float or x.dtype.is_complex)


def is_nan(x: Value) -> Value:
    return ops.compare("NE", x, x)


def _is_finite(x: Value) -> Value:
    if x.dtype.is_complex:
        return ops.And.of(*[ops.IsFinite.of(part.of(x)) for part in (ops.Real, ops.Imag)])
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

    def _hand_in(self, op: ops.Control, count: int) -> None:
        """The shadows of the last `count` operands."""
        for position in range(len(op.operands) - count, len(op.operands)):
            if can_be_nan(op.operands[position]):
                own = [region.parameters[position - len(op.operands)] for region in op.regions]
                self._shadows.update(zip(own, add_input(op, self.shadow(op.operands[position])), strict=True))

    def _loop(self, op: ops.While, base: Value) -> Value:
        self._hand_in(op, len(op.operands) - len(op.results))
        editor = LoopEditor(op)
        shadows = {x: editor.add_carry(self.shadow(x.first)) for x in list(editor.carries) if can_be_nan(x.first)}
        for x, shadow in shadows.items():
            self._shadows.update(zip((*x.parameters, x.final), (*shadow.parameters, shadow.final), strict=True))
        bases = editor.add_carry(base)
        self._region(op.condition, bases.tested)
        bases.following = _plus(self._region(op.body, bases.current), self.period)
        for x, shadow in shadows.items():
            shadow.following = self.shadow(x.following)
        editor.apply()
        return bases.final

    def _case(self, op: ops.Case, base: Value) -> Value:
        self._hand_in(op, len(op.operands) - 1)
        floats = [position for position, x in enumerate(op.results) if can_be_nan(x)]
        for branch, start in zip(op.regions, add_input(op, base), strict=True):
            end = self._region(branch, start)
            branch.results += [*[self.shadow(branch.results[position]) for position in floats], end]
        for position in floats:
            self._shadows[op.results[position]] = wiring.add_result(op, op.regions[0].results[len(op.results)])
        return wiring.add_result(op, base)

    def _derive(self, op: Op, result: Value, stamp: Value) -> Value:
        operands, types = op.operands, [(I64, result.shape)]
        if isinstance(op, ops.Barrier):
            return self.shadow(operands[result.index])
        if isinstance(op, ops.View) and len(op.arrays) == 1:
            return op.like([self.shadow(op.operand), *operands[1:]], types).result
        if isinstance(op, (ops.View, ops.DynamicUpdateSlice)):
            # An update in a loop must not cost a pass over the whole array.
            kept, arrays = ([], op.arrays) if isinstance(op, ops.View) else ([self.shadow(op.operand)], operands[1:2])
            parts = kept + [_claim(x, [self.shadow(x)], stamp) for x in arrays]
            return op.like(parts + operands[len(parts) :], types).result
        if isinstance(op, ops.Scatter) and len(op.results) == 1:
            return self._scatter(op, stamp)
        return _claim(result, self._inherited(op, result), stamp)

    def _scatter(self, op: ops.Scatter, stamp: Value) -> Value:
        (x, indices, updates), region = op.operands, op.regions[0]
        if region.results == region.parameters[1:]:
            inserted = _claim(updates, [self.shadow(updates)], stamp)
            return ops.scatter(self.shadow(x), indices, inserted, "assign", **vars(op))
        merged = ops.scatter(self.shadow(x), indices, self.shadow(updates), "minimum", **vars(op))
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
        if isinstance(op, ops.Fold) and all(map(regions.is_elementwise, op.regions)):
            axis_map, inherited = op.axis_map(), []
            sources = [axis_map.sources(axis) or [] for axis in range(result.rank)]
            for slot, x in enumerate(op.operands):
                if can_be_nan(x):
                    kept = {own: axis for axis, found in enumerate(sources) if (own := found[slot]) is not None}
                    folded = least(self.shadow(x), [own for own in range(x.rank) if own not in kept])
                    inherited.append(ops.broadcast_in_dim(folded, result.shape, [kept[own] for own in sorted(kept)]))
            return inherited
        return [least(x) for x in shadows]
