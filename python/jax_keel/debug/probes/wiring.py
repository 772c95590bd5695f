"""Threads extra values through control flow, in place. Edits may use free-standing ops until `settle` lists them."""

from __future__ import annotations

from collections.abc import Sequence

from jax_keel.ir import ops
from jax_keel.ir.axes import Shape
from jax_keel.ir.dtypes import I32, I64, DType
from jax_keel.ir.graph import PARAMETER, Graph, Op, Value, new_ops

# For each loop round a region, outermost first: the loop, and the index of its current trip.
Counters = list[tuple[Op, Value]]


def add_input(op: Op, value: Value) -> list[Value]:
    """Hands a value to each region of a `while` or `case`, and gives their new parameters."""
    op.operands.append(value)
    for region in op.regions:
        region.parameters.append(Value(*value.type))
    return [region.parameters[-1] for region in op.regions]


def add_result(op: Op, like: Value) -> Value:
    op.results.append(Value(*like.type, op, len(op.results)))
    return op.results[-1]


def add_carry(loop: Op, first: Value) -> list[Value]:
    """The parameters of the condition and the body. The caller appends the next value to the body's results."""
    position = len(loop.results)
    loop.operands.insert(position, first)
    add_result(loop, first)
    for region in loop.regions:
        region.parameters.insert(position, Value(*first.type))
    return [region.parameters[position] for region in loop.regions]


def count_trips(graph: Graph) -> dict[Graph, Counters]:
    """Gives every loop a counter, and every region the counters of the loops round it."""
    counters: dict[Graph, Counters] = {graph: []}
    for body in graph.bodies():
        for op in body.ops:
            if isinstance(op, ops.Control):
                passed = [(loop, add_input(op, counter)) for loop, counter in counters[body]]
                if isinstance(op, ops.While):
                    passed.append((op, add_carry(op, ops.constant(0, I64))))
                    op.regions[1].results.append(ops.Add.of(passed[-1][1][1], ops.constant(1, I64)))
                for number, region in enumerate(op.regions):
                    counters[region] = [(loop, parameters[number]) for loop, parameters in passed]
    return counters


def host_call(handler: str, operands: Sequence[Value], types: Sequence[tuple[DType, Shape]] = ()) -> Op:
    attributes = {"call_target_name": handler, "backend_config": {}, "has_side_effect": True}
    return Op("custom_call", operands, types, attributes)


def host_call_if(condition: Value, handler: str, operands: Sequence[Value]) -> Op:
    branches = [Graph([Value(*x.type) for x in operands]) for _ in range(2)]
    branches[1].ops.append(host_call(handler, branches[1].parameters))
    return Op("case", (ops.convert(condition, I32), *operands), (), {"has_side_effect": True}, branches)


def settle(graph: Graph) -> None:
    """Lists each free-standing op before its first user, and marks the control flow that now holds effects."""
    for body in reversed(graph.bodies()):
        known, ordered = {PARAMETER}, []
        for op in body.ops:
            # An earlier op may already have needed it.
            if op in known:
                continue
            for created in new_ops(op.operands, known):
                created.source = created.source or op.source
                ordered.append(created)
            known.add(op)
            ordered.append(op)
        for op in body.ops:
            if any(inner.has_effect for region in op.regions for inner in region.ops):
                op.has_effect = True
        body.ops = ordered + new_ops(body.results, known)
