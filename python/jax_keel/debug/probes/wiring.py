"""Threads extra values through control flow, in place. Edits may use free-standing ops until `settle` lists them."""

from __future__ import annotations

from collections.abc import Sequence

from jax_keel.ir import ops
from jax_keel.ir.dtypes import I32, I64
from jax_keel.ir.editing import Carry, LoopEditor, add_input, list_new_ops, set_results
from jax_keel.ir.graph import Graph, Op, Type, Value

# For each loop round a region, outermost first: the loop, and the index of its current trip.
Counters = list[tuple[Op, Value]]


def add_result(op: Op, like: Value) -> Value:
    set_results(op, [*op.results, Value(*like.type)])
    return op.results[-1]


def add_counter(loop: ops.While) -> Carry:
    """The index of the current trip."""
    editor = LoopEditor(loop)
    counter = editor.add_carry(ops.constant(0, I64))
    counter.following = ops.Add.of(counter.current, ops.constant(1, I64))
    editor.apply()
    return counter


def count_trips(graph: Graph) -> dict[Graph, Counters]:
    """Gives every loop a counter, and every region the counters of the loops round it."""
    counters: dict[Graph, Counters] = {graph: []}
    for body in graph.bodies():
        for op in body.ops:
            if isinstance(op, ops.Control):
                passed = [(loop, add_input(op, counter)) for loop, counter in counters[body]]
                if isinstance(op, ops.While):
                    passed.append((op, list(add_counter(op).parameters)))
                for number, region in enumerate(op.regions):
                    counters[region] = [(loop, parameters[number]) for loop, parameters in passed]
    return counters


def host_call(probe: int, operands: Sequence[Value], types: Sequence[Type] = ()) -> Op:
    return ops.Probe(list(operands), types, has_effect=True, number=probe)


def host_call_if(condition: Value, probe: int, operands: Sequence[Value]) -> Op:
    branches = [Graph([Value(*x.type) for x in operands]) for _ in range(2)]
    branches[1].ops.append(host_call(probe, branches[1].parameters))
    return ops.Case([ops.convert(condition, I32), *operands], (), branches)


def settle(graph: Graph) -> None:
    """Lists each free-standing op before its first user, and marks the control flow that now holds effects."""
    for body in reversed(graph.bodies()):
        for op in body.ops:
            op.has_effect = op.has_effect or any(region.has_effect for region in op.regions)
        list_new_ops(body)
