"""Where an op can read another value that stays in memory anyway, it does, so that its own operand can be freed.

Between a forward pass and its backward pass, that spares an array for each layer.
"""

from __future__ import annotations

from jax_keel.ir import ops
from jax_keel.ir.editing import list_new_ops
from jax_keel.ir.graph import Graph, Value

# An array of this size is worth some work not to keep it from a forward pass to the backward one.
KEPT_BYTES = 1 << 18


def read_stand_ins(graph: Graph) -> None:
    """x = slice(pad(x)) for any reader, if overlapping windows keep the pad; and (x > c) = (maximum(x, c) > c).

    The pad must neither crop x nor put gaps into it. The comparison holds for NaN, where both are false, but neither
    for >= nor in the total order, where the sign of a NaN counts.
    """
    windowed = {op.operand for op in graph.ops if isinstance(op, ops.Windows) and op.result.size > op.operand.size}
    copies: dict[Value, Value] = {}
    clipped: dict[tuple[Value, ...], Value] = {}
    for op in graph.ops:
        if isinstance(op, ops.Compare) and op.comparison_direction == "GT" and not op.compare_type:
            op.operands[0] = clipped.get(tuple(op.operands), op.operand)
        elif isinstance(op, ops.Maximum) and ops.splat_value(op.operands[1]) is not None:
            clipped[tuple(op.operands)] = op.result
        if copies and isinstance(op, (ops.Map, ops.View, ops.Product)):
            op.operands = [copies.get(operand, operand) for operand in op.operands]
        if isinstance(op, ops.Pad) and op.result in windowed and _holds_a_kept_array(op):
            limits = [low + extent for low, extent in zip(op.edge_padding_low, op.operand.shape, strict=True)]
            copies[op.operand] = ops.slice(op.result, op.edge_padding_low, limits)
    if copies:
        list_new_ops(graph)


def _holds_a_kept_array(pad: ops.Pad) -> bool:
    is_whole = all(low >= 0 and high >= 0 and not gap for low, high, gap in pad.paddings)
    is_computed = not isinstance(pad.operand.producer, (ops.Parameter, ops.Slice))
    return is_whole and is_computed and pad.result.nbytes >= KEPT_BYTES
