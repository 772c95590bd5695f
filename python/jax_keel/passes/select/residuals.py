"""Lets a backward pass read what is kept for it anyway, so that a second array need not be."""

from __future__ import annotations

from jax_keel.ir import ops
from jax_keel.ir.graph import Graph, Value

# An array of this size is worth some work not to keep it from a forward pass to the backward one.
KEPT_BYTES = 1 << 18


def compare_the_clipped_value(graph: Graph) -> None:
    """x > c = maximum(x, c) > c, so that a ReLU's gradient needs its output, which is kept anyway, and not x.

    It holds for NaN, where both are false, but neither for >= nor in the total order, where the sign of a NaN counts.
    """
    clipped: dict[tuple[Value, ...], Value] = {}
    for op in graph.ops:
        if isinstance(op, ops.Maximum) and ops.splat_value(op.operands[1]) is not None:
            clipped[tuple(op.operands)] = op.result
        elif isinstance(op, ops.Compare) and op.comparison_direction == "GT" and op.compare_type != "TOTALORDER":
            op.operands[0] = clipped.get(tuple(op.operands), op.operands[0])


def read_from_the_padded_copy(graph: Graph) -> None:
    """x = slice(pad(x)). A convolution keeps its padded input for the gradient, and then x need not be kept too.

    The pad must neither crop x nor put gaps into it.
    """
    pads = [
        op.operands[0].producer
        for op in graph.ops
        if isinstance(op, ops.Windows) and op.result.size > op.operands[0].size
    ]
    pads = [
        op for op in pads if isinstance(op, ops.Pad) and op.result.nbytes >= KEPT_BYTES and not any(op.interior_padding)
    ]
    if not pads:
        return
    wanted = {op for op in pads if min(*op.edge_padding_low, *op.edge_padding_high) >= 0}
    ordered, graph.ops = graph.ops, []
    inner: dict[Value, Value] = {}
    for op in ordered:
        if isinstance(op, ops.Map) or isinstance(op, ops.View) or isinstance(op, ops.Product):
            op.operands = [inner.get(operand, operand) for operand in op.operands]
        graph.ops.append(op)
        if op in wanted and not isinstance(op.operands[0].producer, (ops.Parameter, ops.Slice)):
            array = op.operands[0]
            limits = [low + extent for low, extent in zip(op.edge_padding_low, array.shape, strict=True)]
            inner[array] = ops.slice(op.result, op.edge_padding_low, limits)
            graph.ops.append(inner[array].producer)
