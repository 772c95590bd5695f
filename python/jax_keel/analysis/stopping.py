"""Shows that a loop over a batch changes nothing for a member that has stopped, so that each may stop by itself.

`vmap` writes such loops in one way, which `unify` marks. Equinox, and so Optimistix and Diffrax, write another:

    while any(p(x)) and i < n:  new = f(x);  x = where(a, new, x);  a = a and p(new);  i += 1
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Container, Hashable, Mapping
from typing import Any

from jax_keel.analysis.hashing import operation
from jax_keel.ir import ops
from jax_keel.ir.dtypes import BOOL
from jax_keel.ir.graph import Graph, Op, Uses, Value, new_ops

# How many ops before a loop are looked at, to see what its carries start as.
_MOST_OPS_BEFORE = 64
# Above the denormals of every type.
_TINY = 1e-4
_RELATIONS: dict[str, Callable[[Any, Any], bool]] = {
    x: getattr(operator, x.lower()) for x in ("EQ", "NE", "LT", "LE", "GT", "GE")
}


def local_exit(loop: ops.While, batched: Container[Value], outside: Uses) -> ops.Reduce | None:
    """The `any` in the loop's condition that a part of the batch may ask of its own members alone.

    Nothing else in the loop may mix members. `batched` are the values that have the batch's axis.
    """
    condition, body = loop.regions
    tests = [x.producer for x in _conjuncts(condition.results[0])]
    found = [op for op in tests if isinstance(op, ops.Reduce) and op.combiner == "or" and op.operand in batched]
    if len(found) != 1 or ops.number(found[0].operands[1]) is not False:
        return None
    if loop.is_lane_wise:
        return found[0]
    carries = body.parameters[: len(loop.results)]
    # What counts the trips would differ between the parts.
    is_read = [bool(outside[x]) or outside.is_returned(x) for x in loop.results]
    if any(read and carry not in batched for carry, read in zip(carries, is_read, strict=True)):
        return None
    inner = condition.uses()
    # The `any` may decide nothing but whether the loop goes on.
    if not all(inner.is_read_once(x) for x in _chain(condition.results[0])[1:]):
        return None
    wanted = found[0].operand
    flags = [slot for slot, x in enumerate(carries) if x.type == wanted.type and x.rank == 1 and x in batched]
    return found[0] if any(_is_guarded_by(loop, slot, wanted, batched) for slot in flags) else None


def _chain(x: Value) -> list[Value]:
    values = [x]
    for value in values:
        if isinstance(value.producer, ops.And):
            values += [operand for operand in value.producer.operands if operand not in values]
    return values


def _conjuncts(x: Value) -> list[Value]:
    return [value for value in _chain(x) if not isinstance(value.producer, ops.And)]


def _is_guarded_by(loop: ops.While, slot: int, wanted: Value, batched: Container[Value]) -> bool:
    """Whether a trip changes no member while carry `slot` is all false, and that is only ever set where `wanted` is."""
    condition, body = loop.regions
    terms, count = _Terms(), len(loop.results)
    names: list[Any] = list(body.parameters)

    stopped = terms.run(body, [*names[:slot], False, *names[slot + 1 :]])
    pairs = zip(body.parameters, body.results, strict=False)
    if any(carry in batched and stopped[result] != stopped[carry] for carry, result in pairs):
        return False

    # To assume the flag for one member is to assume it for all, since a member's results depend on no other's.
    going = terms.run(body, [*names[:slot], True, *names[slot + 1 :]])
    following = [*[going[x] for x in body.results], *names[count:]]
    if not _implies(following[slot], terms.run(condition, following)[wanted]):
        return False

    before = terms.run(Graph([], _ops_before(loop.operands)), [])
    first = [before.get(x, x) for x in loop.operands]
    return _implies(first[slot], terms.run(condition, first)[wanted])


def _ops_before(values: list[Value]) -> list[Op]:
    """The nearest maps, broadcasts and constants that these values are made by, in order."""
    reached = [x.producer for x in values]
    inside: set[Op] = set()
    for op in reached:
        is_near = len(inside) < _MOST_OPS_BEFORE + 2 * len(values)
        if is_near and op not in inside and isinstance(op, (ops.Map, ops.BroadcastInDim, ops.Constant)):
            inside.add(op)
            reached += [x.producer for x in op.operands]
    return new_ops(values, set(reached) - inside)


def _implies(given: Any, wanted: Any) -> bool:
    return given is False or (wanted is not False and _factors(wanted) <= _factors(given))


def _factors(term: Any) -> frozenset[Any]:
    return frozenset() if term is True else term if isinstance(term, frozenset) else frozenset([term])


class _Terms:
    """Names values by how they are computed. A term is a bool, a set of terms that all hold, or an opaque name.

    An array whose elements are all alike has the term of that element, whatever its shape.
    """

    def __init__(self) -> None:
        self._names: dict[Hashable, object] = {}
        self._numbers: dict[object, Any] = {}
        self._splats: set[Any] = {True, False}

    def run(self, graph: Graph, arguments: list[Any]) -> Mapping[Value, Any]:
        terms = dict(zip(graph.parameters, arguments, strict=True))
        for op in graph.ops:
            operands = [terms.get(x, x) for x in op.operands]
            if isinstance(op, (ops.Control, ops.HandlerCall)):
                terms.update((x, object()) for x in op.results)
            elif len(op.results) == 1 and (term := self._simplified(op, operands)) is not None:
                terms[op.result] = term
            else:
                terms.update((x, self._name(op, x, operands)) for x in op.results)
        return terms

    def _is_splat(self, term: Any) -> bool:
        return self._splats.issuperset(_factors(term))

    def _name(self, op: Op, result: Value, operands: list[Any]) -> object:
        is_splat = not result.shape or (isinstance(op, ops.Map) and all(map(self._is_splat, operands)))
        shapes = () if isinstance(op, ops.Map) else tuple([x.shape for x in op.operands])
        key = operation(op), result.index, result.dtype, () if is_splat else result.shape, shapes, *operands
        name = self._names.setdefault(key, object())
        if is_splat:
            self._splats.add(name)
            if isinstance(op, ops.Constant):
                self._numbers[name] = ops.number(result)
        return name

    def _simplified(self, op: Op, operands: list[Any]) -> Any:
        if isinstance(op, ops.Constant):
            return ops.number(op.result) if op.result.dtype is BOOL else None
        if isinstance(op, (ops.BroadcastInDim, ops.Reshape)):
            if not op.operand.shape:
                self._splats.update(_factors(operands[0]))
            return operands[0] if self._is_splat(operands[0]) else None
        if isinstance(op, ops.Select) and isinstance(operands[0], bool):
            return operands[1 if operands[0] else 2]
        if isinstance(op, ops.Not) and isinstance(operands[0], bool):
            return not operands[0]
        if isinstance(op, ops.And) and op.result.dtype is BOOL:
            both = _factors(operands[0]) | _factors(operands[1])
            return False if False in both else both if len(both) > 1 else next(iter(both), True)
        if isinstance(op, ops.Compare):
            x, y = (self._numbers.get(term) for term in operands)
            # Only a NaN, a denormal or two zeros can compare otherwise in a kernel.
            is_clear = x is not None and y is not None and all(n == 0 or abs(n) > _TINY for n in (x, y))
            if is_clear and (x or y or op.operand.dtype.is_integer):
                return _RELATIONS[op.comparison_direction](x, y)
        return None
