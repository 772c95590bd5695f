"""Stores a small table with its indexed axes first, where each index serves several elements that lie apart.

    table[:, group]    becomes    pack(table.T)[group].T

That is what `vmap` makes of a lookup at shared indices, and of its gradient. One index then moves one vector.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from jax_keel.ir import ops
from jax_keel.ir.graph import Value
from jax_keel.ir.rewrite import rule, rules_in

# The copy stays in the second cache, and each of its rows is used this many times on average.
MOST_BYTES, LEAST_USES = 1 << 18, 2
# Fewer lookups than this are over before a further kernel has started.
LEAST_INDICES = 128
# So many elements at most share an index. The other arrays of the kernel are read across them, each as a stream.
MOST_SHARED = 16


def _order(table: Value, indexed: Sequence[int], window: Sequence[int], elements: int) -> list[int] | None:
    """The order of axes in which a window is one run of memory. None if it is so already, or that does not pay."""
    shared = math.prod(window)
    if not indexed or table.nbytes > MOST_BYTES or not 1 < shared <= MOST_SHARED:
        return None
    others = [axis for axis in range(table.rank) if axis not in indexed]
    if any(window[axis] != 1 for axis in indexed) or any(window[axis] != table.shape[axis] for axis in others):
        return None
    if elements < max(LEAST_USES * table.size, LEAST_INDICES * shared) or math.prod(window[max(indexed) :]) > 1:
        return None
    return None if all(table.shape[axis] == 1 for axis in indexed) else [*sorted(indexed), *others]


def _packed(table: Value, order: list[int]) -> Value:
    if isinstance(table.producer, ops.BroadcastInDim) and not table.producer.operand.shape:
        return ops.broadcast_in_dim(table.producer.operand, [table.shape[axis] for axis in order], ())
    return ops.pack(table, ops.Encoding(tuple(order)))


@rule(ops.Gather)
def gather_whole_rows(op: ops.Gather) -> Value | None:
    (table, indices), indexed = op.operands, op.start_index_map
    if op.operand_batching_dims or sorted(op.collapsed_slice_dims) != sorted(indexed):
        return None
    if not (order := _order(table, indexed, op.slice_sizes, op.result.size)):
        return None
    leading, named = tuple(range(len(indexed))), tuple(map(order.index, indexed))
    return op.like([_packed(table, order), indices], collapsed_slice_dims=leading, start_index_map=named).result


@rule(ops.Scatter)
def scatter_whole_rows(op: ops.Scatter) -> Value | None:
    table, indexed = op.operand, op.scatter_dims_to_operand_dims
    if len(op.results) > 1 or op.input_batching_dims or sorted(op.inserted_window_dims) != sorted(indexed):
        return None
    if not (order := _order(table, indexed, op.window, op.operands[2].size)):
        return None
    packed = _packed(table, order)
    leading, named = tuple(range(len(indexed))), tuple(map(order.index, indexed))
    by_rows = op.like(
        [packed, *op.operands[1:]], [packed.type], inserted_window_dims=leading, scatter_dims_to_operand_dims=named
    )
    return ops.transpose(by_rows.result, [order.index(axis) for axis in range(table.rank)])


RULES = rules_in(globals())
