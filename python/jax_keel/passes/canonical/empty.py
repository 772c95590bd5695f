"""Arrays without elements, tokens among them, become constants. No kernel ever sees one."""

from __future__ import annotations

from jax_keel.ir import ops
from jax_keel.ir.graph import Op
from jax_keel.ir.rewrite import Replacement, rule, rules_in


@rule(Op)
def fold_empty(op: Op) -> Replacement:
    """Effects keep their order in a graph, so the tokens that ordered them can go."""
    for result in op.results:
        if result.size:
            break
    else:
        if op.results and not isinstance(op, ops.Constant) and not op.has_effect:
            return [ops.nothing(result) for result in op.results]
    for operand in op.operands:
        if not operand.size:
            return _without_empty_operands(op)
    return None


def _without_empty_operands(op: Op) -> Replacement:
    operands, count = op.operands, len(op.results)
    match op:
        case ops.Concatenate():
            return ops.concatenate(operands, op.dimension)
        case ops.Gather() | ops.Scatter() if operands[0].size and (isinstance(op, ops.Gather) or operands[-1].size):
            # Only the index vectors are empty, so every window starts at the origin.
            return None
        case ops.DynamicUpdateSlice() | ops.Scatter():
            return operands[:count]
        case ops.Pad() | ops.Reduce() | ops.ReduceWindow() | ops.SelectAndScatter():
            return [ops.broadcast_in_dim(fill, op.result.shape, ()) for fill in operands[-count:]]
        case ops.Dot() | ops.Convolution() | ops.Gather() | ops.Fft():
            return ops.splat_like(0, op.result)
    return None


RULES = rules_in(globals())
