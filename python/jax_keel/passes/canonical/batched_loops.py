"""The loop that `vmap` makes of a `while_loop`: it runs until no member is active, and freezes those that are done.

JAX computes who is active twice a trip, in the condition and again in the body. Here that becomes a carry. It halves
the work, and the two can no longer round differently and disagree for ever.
"""

from __future__ import annotations

from collections.abc import Hashable

from jax_keel.analysis.hashing import number_values
from jax_keel.ir import ops
from jax_keel.ir.editing import remove_dead
from jax_keel.ir.graph import Graph, Value
from jax_keel.ir.rewrite import Replacement, rule, rules_in


def _mask(result: Value, carry: Value) -> Value | None:
    """What decides whether a carry changes, if it lines up with the carry's leading axes."""
    op = result.producer
    if not isinstance(op, ops.Select) or op.operands[2] is not carry:
        return None
    spread = op.operands[0].producer
    if isinstance(spread, ops.BroadcastInDim) and spread.broadcast_dimensions == tuple(range(spread.operands[0].rank)):
        return spread.operands[0]
    return op.operands[0]


@rule(ops.While)
def carry_the_active_mask(op: ops.While) -> Replacement:
    """while any(m(x)): x = where(m(x), f(x), x)   =   a = m(x); while any(a): x = where(a, f(x), x); a = m(x)

    Nothing here shows that the elements are independent, so one that has stopped may start again.
    """
    (condition, body), count = op.regions, len(op.results)
    test = condition.results[0].producer
    if not isinstance(test, ops.Reduce) or test.combiner != "or" or op.has_effect or op.is_lane_wise:
        return None
    changing = [
        (result, carry) for result, carry in zip(body.results, body.parameters, strict=False) if result is not carry
    ]
    masks = [_mask(*pair) for pair in changing]
    initial = ops.splat_value(test.operands[1])
    if not masks or None in masks or initial is None or initial:
        return None
    table: dict[Hashable, int] = {}
    wanted, numbers = number_values(condition, table)[test.operands[0]], number_values(body, table)
    if any(mask is None or numbers[mask] != wanted for mask in masks):
        return None

    is_active = Graph(condition.parameters, condition.ops, [test.operands[0]])
    remove_dead(is_active)
    active = Value(*test.operands[0].type)
    for inner in body.ops:
        inner.operands = [active if numbers[x] == wanted else x for x in inner.operands]
    (still,) = is_active.copy_into(body.ops, [*body.results, *body.parameters[count:]])
    regions = [
        ops.build([x.type for x in (active, *op.operands)], lambda x, *_: ops.reduce(x, range(x.rank), "or")),
        Graph([active, *body.parameters], body.ops, [still, *body.results]),
    ]
    operands = [*is_active.copy_into([], op.operands), *op.operands]
    return ops.While(operands, None, regions, is_lane_wise=True).results[1:]


RULES = rules_in(globals())
