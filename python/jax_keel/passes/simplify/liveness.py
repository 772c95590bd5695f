"""Dead code across control flow: carries, invariants, results and barriers' operands that nothing needs."""

from __future__ import annotations

from jax_keel.ir import ops
from jax_keel.ir.editing import LoopEditor, set_results
from jax_keel.ir.graph import PARAMETER, Graph, Op, Value


def remove_dead_values(graph: Graph) -> None:
    bodies = graph.bodies()
    if len(bodies) == 1 and not any(isinstance(op, ops.Barrier) for op in graph.ops):
        return
    live, needed = _find_live(graph, bodies)
    for body in bodies:
        body.ops = [op for op in body.ops if op in needed]
        for op in body.ops:
            if isinstance(op, (ops.Control, ops.Barrier)):
                _trim(op, live)


def _find_live(graph: Graph, bodies: list[Graph]) -> tuple[set[Value], set[Op]]:
    # What else is live once a parameter or a result of control flow is.
    implied: dict[Value, list[Value]] = {}
    for body in bodies:
        for op in body.ops:
            if isinstance(op, ops.Control):
                _link(op, implied)
            elif isinstance(op, ops.Barrier):
                implied |= {result: [operand] for result, operand in zip(op.results, op.operands, strict=True)}
    live: set[Value] = set()
    needed = {op for body in bodies for op in body.ops if op.has_effect}
    pending = [*graph.results, *(x for op in needed for x in _always_read(op))]
    while pending:
        value = pending.pop()
        if value not in live:
            live.add(value)
            pending += implied.get(value, ())
            if value.producer not in needed and value.producer is not PARAMETER:
                needed.add(value.producer)
                pending += _always_read(value.producer)
    return live, needed


def _always_read(op: Op) -> list[Value]:
    if isinstance(op, (ops.Barrier, ops.Parallel)):
        return []
    if isinstance(op, ops.While):
        return op.condition.results
    return op.operands[:1] if isinstance(op, ops.Case) else op.operands


def _link(op: Op, implied: dict[Value, list[Value]]) -> None:
    if isinstance(op, ops.Parallel):
        implied |= {inner: [outer] for inner, outer in op.inputs(op.body).items()}
        implied |= {whole: [part] for whole, part in zip(op.results, op.body.results, strict=True)}
        return
    is_loop = isinstance(op, ops.While)
    for position, operand in enumerate(op.operands[not is_loop :]):
        carried = op.results[position : position + 1] if is_loop else []
        for region in op.regions:
            implied[region.parameters[position]] = [operand, *carried]
    for position, result in enumerate(op.results):
        if is_loop:
            implied[result] = [op.operands[position], op.regions[1].results[position]]
        else:
            implied[result] = [region.results[position] for region in op.regions]


def _trim(op: Op, live: set[Value]) -> None:
    if isinstance(op, ops.While):
        editor = LoopEditor(op)
        editor.carries = [carry for carry in editor.carries if carry.final in live]
        editor.invariants = [x for x in editor.invariants if not live.isdisjoint(x.parameters)]
        return editor.apply()
    kept = [result.index for result in op.results if result in live]
    if isinstance(op, ops.Barrier):
        op.operands = [op.operands[position] for position in kept]
    elif isinstance(op, ops.Parallel):
        body, inputs = op.body, {inner: outer for inner, outer in op.inputs(op.body).items() if inner in live}
        op.operands, op.axes = list(inputs.values()), tuple([op.axes[n] for n in kept])
        body.parameters, body.results = [body.parameters[0], *inputs], [body.results[n] for n in kept]
    else:
        read = sorted({n for branch in op.regions for n, x in enumerate(branch.parameters) if x in live})
        op.operands = [op.operand, *[op.operands[1 + position] for position in read]]
        for branch in op.regions:
            branch.parameters, branch.results = [branch.parameters[n] for n in read], [branch.results[n] for n in kept]
    set_results(op, [op.results[position] for position in kept])
