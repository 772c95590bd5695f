"""Moves what need not happen on every trip out of the dots of a loop.

A loop that only adds products to a carry leaves them to one dot after it, as in the weight gradient of a scan:

    for t: total += x[t].T @ y[t]        ->        total += x.reshape(-1, m).T @ y.reshape(-1, n)

Each trip would otherwise read and write all of `total` for a few steps of a sum. The price is a stack of the operands.
And a small invariant matrix that tiles would transpose on each trip is transposed before the loop.
"""

from __future__ import annotations

from dataclasses import dataclass

from jax_keel.analysis.induction import progression
from jax_keel.codegen.families import contraction
from jax_keel.ir import dtypes, ops
from jax_keel.ir.editing import remove_dead
from jax_keel.ir.graph import PARAMETER, Graph, Op, Value, clone, new_ops
from jax_keel.ir.rewrite import Replacement, rewrite, rule
from jax_keel.machine.target import Target

# A deeper sum hides its accumulator's trip through memory, and a smaller one belongs in a loop's one kernel.
MOST_DEPTH = 64
LEAST_PRODUCTS = 1 << 13
LEAST_TRIPS = 4
# The new stacks may add this part to the memory that the loop holds anyway.
MEMORY_SHARE = 0.5
# With more rows, or a larger matrix, transposing is a small part of a dot, or the copy a large part of memory.
MOST_ROWS = 64
MOST_TRANSPOSED_BYTES = 1 << 18


@dataclass(frozen=True)
class _Term:
    """Carry number `slot` gains the dot, seen through the views."""

    slot: int
    dot: Op
    views: list[Op]


def defer_loop_dots(graph: Graph, target: Target) -> Graph:
    @rule(ops.While)
    def defer(loop: ops.While) -> Replacement:
        if loop.attributes.get("trip_count", 0) < LEAST_TRIPS or loop.has_effect:
            return None
        terms = _find_terms(loop, target)
        return _defer(loop, terms) if terms else None

    @rule(ops.While)
    def transpose_first(loop: ops.While) -> Replacement:
        is_long = loop.attributes.get("trip_count", LEAST_TRIPS) >= LEAST_TRIPS
        return _hoist_transposes(loop, target) if is_long and not loop.has_effect else None

    has_dots = any(isinstance(op, ops.Product) for body in graph.bodies()[1:] for op in body.ops)
    return rewrite(graph, defer + transpose_first) if has_dots else graph


def _hoist_transposes(loop: Op, target: Target) -> Replacement:
    """x @ w.T reads a copy of w.T, if w is an invariant or a slice of one."""
    (condition, body), copies = loop.regions, {}
    invariants = _invariants(loop)
    for dot in body.ops:
        if not isinstance(dot, ops.Product) or dot.rhs.contracting != (1,) or dot.rhs.batch:
            continue
        matrix, size = dot.operands[1], dot.sizes
        whole = matrix.producer.operands[0] if isinstance(matrix.producer, ops.Slice) else matrix
        if whole not in invariants or matrix.rank != 2 or matrix.nbytes > MOST_TRANSPOSED_BYTES:
            continue
        if size.lhs <= MOST_ROWS and size.products >= LEAST_PRODUCTS and contraction.accepts(dot, target):
            if matrix not in copies:
                outside = invariants[whole] if whole is matrix else clone(matrix.producer, [invariants[whole]]).result
                copies[matrix] = ops.transpose(outside, (1, 0)), Value(matrix.dtype, matrix.shape[::-1])
            dot.operands[1], dot.rhs.contracting = copies[matrix][1], (0,)
    if not copies:
        return None
    body.parameters += [parameter for _, parameter in copies.values()]
    condition.parameters += [Value(*parameter.type) for _, parameter in copies.values()]
    remove_dead(body)
    return ops.control("while", loop.operands + [copy for copy, _ in copies.values()], loop.regions, **loop.attributes)


def _invariants(loop: Op) -> dict[Value, Value]:
    """What each of the body's invariant parameters is outside."""
    return dict(list(zip(loop.regions[1].parameters, loop.operands, strict=True))[len(loop.results) :])


def _find_terms(loop: Op, target: Target) -> list[_Term]:
    (condition, body), terms = loop.regions, []
    users, tested = body.uses(), condition.uses()

    def is_private(value: Value) -> bool:
        return len(users[value]) + body.results.count(value) == 1

    for slot, (carry, total) in enumerate(zip(body.parameters, body.results, strict=False)):
        add = total.producer
        if not isinstance(add, ops.Add) or carry not in add.operands or tested[condition.parameters[slot]]:
            continue
        value, views = add.operands[add.operands[0] is carry], []
        while isinstance(value.producer, (ops.Transpose, ops.Reshape)) and is_private(value):
            views.append(value.producer)
            value = value.producer.operands[0]
        dot = value.producer
        # Narrow floats are rounded after every trip, which one long sum would not do.
        if isinstance(dot, ops.Product) and total.dtype in (dtypes.F32, dtypes.F64):
            size = dot.sizes
            is_worthwhile = size.depth <= MOST_DEPTH and size.products >= LEAST_PRODUCTS
            if is_worthwhile and all(map(is_private, (carry, total, value))):
                if contraction.accepts(_over_trips(dot, [_blank(loop, x) for x in dot.operands]).producer, target):
                    terms.append(_Term(slot, dot, views[::-1]))
    return terms


def _blank(loop: Op, row: Value) -> Value:
    return ops.splat(0, row.dtype, (loop.trip_count, *row.shape))


def _over_trips(dot: Op, stacks: list[Value]) -> Value:
    """The sum of the dots of the stacks' rows."""
    attributes = dict(dot.attributes)
    for side in ("lhs", "rhs"):
        for key, first in ((f"{side}_batching_dimensions", ()), (f"{side}_contracting_dimensions", (0,))):
            attributes[key] = (*first, *(axis + 1 for axis in attributes[key]))
    return ops.make(dot.name, stacks, *dot.result.type, **attributes)


def _row_of_stack(loop: Op, value: Value) -> tuple[Value, Value] | None:
    """The invariant that a value is a row of, and the row's number, if the loop visits each row once."""
    op = value.producer.operands[0].producer if isinstance(value.producer, ops.Reshape) else value.producer
    invariants = _invariants(loop)
    if not isinstance(op, ops.DynamicSlice) or op.operands[0] not in invariants:
        return None
    (stack, row, *_), trips = op.operands, loop.trip_count
    if stack.shape != (trips, *op.result.shape[1:]) or op.result.shape[0] != 1:
        return None
    return (invariants[stack], row) if progression(loop, row) in ((0, 1), (trips - 1, -1)) else None


def _defer(loop: Op, terms: list[_Term]) -> Replacement:
    (condition, body), count, trips = loop.regions, len(loop.results), loop.trip_count
    operands = dict.fromkeys(operand for term in terms for operand in term.dot.operands)
    rows = {operand: found for operand in operands if (found := _row_of_stack(loop, operand))}
    counters = [x for x in body.parameters[:count] if progression(loop, x) == (0, 1)]
    row = next(iter([number for _, number in rows.values()] + counters), None)
    if row is None:
        return None
    stacks = {
        operand: ops.reshape(stack, (trips, *operand.shape))
        for operand, (stack, number) in rows.items()
        if progression(loop, number) == progression(loop, row)
    }
    room, saved, chosen = MEMORY_SHARE * sum(operand.nbytes for operand in loop.operands), [], []
    for term in terms:
        missing = [x for x in dict.fromkeys(term.dot.operands) if x not in stacks and x not in saved]
        if (cost := trips * sum(x.nbytes for x in missing)) <= room:
            room -= cost
            saved += missing
            chosen.append(term)
    if not chosen:
        return None

    kept = sorted(set(range(count)) - {term.slot for term in chosen})
    blanks = [_blank(loop, value) for value in saved]
    regions = []
    for region in (condition, body):
        added = [Value(*blank.type) for blank in blanks]
        parameters = [*(region.parameters[slot] for slot in kept), *added, *region.parameters[count:]]
        regions.append(Graph(parameters, list(region.ops), region.results))
    updates = [
        ops.dynamic_update_slice(stack, ops.reshape(x, (1, *x.shape)), [row, *[ops.constant(0, row.dtype)] * x.rank])
        for stack, x in zip(added, saved, strict=True)
    ]
    regions[1].ops += new_ops(updates, {PARAMETER, *body.ops})
    regions[1].results = [body.results[slot] for slot in kept] + updates
    remove_dead(regions[1])
    firsts = [*(loop.operands[slot] for slot in kept), *blanks, *loop.operands[count:]]
    finals = ops.control("while", firsts, regions, **loop.attributes)
    stacks |= zip(saved, finals[len(kept) :], strict=True)
    results = dict(zip(kept, finals, strict=False))
    for term in chosen:
        total = _over_trips(term.dot, [stacks[operand] for operand in term.dot.operands])
        total.producer.source = term.dot.source
        for view in term.views:
            total = clone(view, [total]).result
        first = loop.operands[term.slot]
        results[term.slot] = total if _is_positive_zero(first) else ops.Add.of(first, total)
    return [results[slot] for slot in range(count)]


def _is_positive_zero(value: Value) -> bool:
    """A dot's sum starts there too."""
    known = ops.splat_value(value)
    return known is not None and not any(known.tobytes())
