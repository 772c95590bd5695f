"""Gradient descent on an embedding table touches only the rows that were looked up.

The gradient of a lookup is `g = scatter_add(zeros, rows, updates)`, as large as the table. In `table - rate * g` every
other row stays as it is, so the step is done on those rows alone, with the same arithmetic:

    slots = scatter(blank, rows, iota)[rows]
    sums = scatter_add(zeros, slots, updates)
    scatter(table, rows, table[rows] - rate * sums[slots])

The updates of one row all get the same slot. The blank holds one integer for each row, and the sums are as large as the
updates.

It fires when nothing else reads g or its multiples, the factors are constants, the table is much larger than the
updates, and a gradient of zero gives the zero that leaves every element alone: -0 in a sum, and +0 in a difference.
"""

from __future__ import annotations

import math
from typing import cast

from jax_keel.ir import dtypes, ops
from jax_keel.ir.editing import list_new_ops, remove_dead, substitute
from jax_keel.ir.graph import Graph, Op, Uses, Value, collect
from jax_keel.ir.ops.indexing import index_component

# The sparse step makes several passes over the rows, at random places. The dense step streams the table as often.
LEAST_RATIO = 8

_SCALINGS = (ops.Multiply, ops.Divide, ops.Negate)


def update_sparsely(graph: Graph) -> Graph:
    for body in graph.bodies():
        if gradients := [op for op in body.ops if isinstance(op, ops.Scatter) and _is_sparse_sum(op)]:
            uses = body.uses()
            replaced: dict[Value, Value] = {}
            for gradient in gradients:
                # Two gradients may meet in one sum.
                if (chain := _descent(gradient, uses)) and chain[-1].result not in replaced:
                    replaced[chain[-1].result] = _on_rows(gradient, chain)
            if replaced:
                _replace(body, replaced)
    return graph


def _is_sparse_sum(op: ops.Scatter) -> bool:
    count = op.operands[-1].size
    if op.combiner != "add" or len(op.results) > 1 or not count or count * LEAST_RATIO > op.result.size:
        return False
    # A window that is partly outside the table is no set of whole rows.
    are_rows = all(op.window[axis] == 1 for axis in op.scatter_dims_to_operand_dims)
    return are_rows and op.result.dtype.is_float and ops.number(op.operand) == 0


def _descent(gradient: ops.Scatter, uses: Uses) -> list[Op]:
    """The maps from the gradient to the new table, or none."""
    chain: list[Op] = []
    x, zero = gradient.result, ops.number(gradient.operand)
    while uses.is_read_once(x):
        chain.append(op := uses[x][0])
        place = op.operands.index(x)
        if isinstance(op, ops.Negate):
            zero = -zero
        elif isinstance(op, ops.Multiply) or (isinstance(op, ops.Divide | ops.Fma) and place < len(op.operands) - 1):
            if not (factor := _constant(op.operands[1 - place])) or not math.isfinite(factor):
                break
            zero *= math.copysign(1, factor)
        elif not (isinstance(op, ops.Add) or (isinstance(op, ops.Subtract) and place == 1)):
            break
        if not isinstance(op, _SCALINGS):
            return chain if (math.copysign(1, zero) > 0) == isinstance(op, ops.Subtract) else []
        x = op.result
    return []


def _constant(x: Value) -> float | None:
    """An FMA's factor may have been negated after constants were folded."""
    if isinstance(x.producer, ops.Negate) and (number := ops.number(x.producer.operand)):
        return -number
    return ops.number(x)


def _gather_as(scatter: ops.Scatter, x: Value) -> Value:
    """Reads from x where the scatter writes. An index outside x reads another place."""
    return ops.gather(
        x,
        scatter.operands[1],
        slice_sizes=scatter.window,
        index_vector_dim=scatter.index_vector_dim,
        offset_dims=scatter.update_window_dims,
        collapsed_slice_dims=scatter.inserted_window_dims,
        start_index_map=scatter.scatter_dims_to_operand_dims,
        operand_batching_dims=scatter.input_batching_dims,
        start_indices_batching_dims=scatter.scatter_indices_batching_dims,
    )


def _slots(gradient: ops.Scatter) -> Value:
    """For each index, the position of one that is equal to it, the same for all those. Outside the table it is -1."""
    table, indices, _ = gradient.operands
    shape = [extent for axis, extent in enumerate(indices.shape) if axis != gradient.index_vector_dim]
    keys = sorted([*gradient.scatter_dims_to_operand_dims, *gradient.input_batching_dims])
    indexed = [keys.index(axis) for axis in gradient.scatter_dims_to_operand_dims]
    zeros = ops.splat(0, dtypes.I32, [table.shape[axis] for axis in keys])
    marks = ops.scatter(
        ops.Fusion([], [zeros.type], [collect([], [zeros])], family="blank").result,
        indices,
        ops.reshape(ops.iota(dtypes.I32, [math.prod(shape)], 0), shape),
        "assign",
        update_window_dims=(),
        inserted_window_dims=sorted(indexed),
        scatter_dims_to_operand_dims=indexed,
        index_vector_dim=gradient.index_vector_dim,
        input_batching_dims=[keys.index(axis) for axis in gradient.input_batching_dims],
        scatter_indices_batching_dims=gradient.scatter_indices_batching_dims,
    )
    slots = _gather_as(cast(ops.Scatter, marks.producer), marks)
    for position, axis in enumerate(gradient.scatter_dims_to_operand_dims):
        index = ops.convert(index_component(indices, gradient.index_vector_dim, position), dtypes.I64)
        is_inside = ops.And.of(
            ops.compare("GE", index, ops.splat_like(0, index)),
            ops.compare("LT", index, ops.splat_like(table.shape[axis], index)),
        )
        slots = ops.select(is_inside, slots, ops.splat_like(-1, slots))
    return slots


def _gradient_rows(gradient: ops.Scatter) -> Value:
    """The gradient's row for each index, in the shape of the updates."""
    zeros, _, updates = gradient.operands
    slots, window = _slots(gradient), [updates.shape[axis] for axis in gradient.update_window_dims]
    sums = ops.scatter(
        ops.splat(ops.number(zeros), zeros.dtype, [slots.size, *window]),
        slots,
        updates,
        "add",
        update_window_dims=gradient.update_window_dims,
        inserted_window_dims=(0,),
        scatter_dims_to_operand_dims=(0,),
        index_vector_dim=slots.rank,
    )
    return _gather_as(cast(ops.Scatter, sums.producer), sums)


def _on_rows(gradient: ops.Scatter, chain: list[Op]) -> Value:
    """What is computed for an index outside the table is dropped when it is written."""
    _, indices, updates = gradient.operands

    def read(x: Value) -> Value:
        return _gather_as(gradient, x) if (number := _constant(x)) is None else ops.splat_like(number, updates)

    whole, rows = gradient.result, _gradient_rows(gradient)
    for op in chain:
        others = [x for x in op.operands if x is not whole]
        rows = op.like([rows if x is whole else read(x) for x in op.operands], [updates.type]).result
        whole = op.result
    return ops.scatter(others[-1], indices, rows, "assign", **vars(gradient))


def _replace(graph: Graph, replaced: dict[Value, Value]) -> None:
    """Each new last op takes the old one's place, so that all it reads comes before it."""
    for old, new in replaced.items():
        new.producer.source = old.producer.source
    graph.ops = [replaced[op.result].producer if op.results and op.result in replaced else op for op in graph.ops]
    list_new_ops(graph)
    substitute(graph, replaced)
    remove_dead(graph)
