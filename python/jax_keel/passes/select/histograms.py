"""A scatter of many updates into a small array, such as a histogram or a segment sum, as one that threads can share."""

from __future__ import annotations

import math

from jax_keel.ir import ops
from jax_keel.ir.graph import Value, clone
from jax_keel.ir.rewrite import rule, rules_in
from jax_keel.machine import costs, splitting

# With fewer elements than this, a scatter is over before the further kernels have paid for themselves.
_LEAST_UPDATES = 1 << 18
# Further blocks of single elements are each worth a thread.
_BLOCK_UPDATES = 1 << 15
# The blocks' own arrays, together, are at most this share of the updates.
_SHARE = 1 / 8
# Two blocks' arrays lie this far apart, so that their threads never write one pair of cache lines.
_GAP_BYTES = 2 * costs.LINE_BYTES


def _block_count(op: ops.Scatter) -> int:
    """Threads share longer windows well by the rows that they go to, so those get a fixed number of blocks or none."""
    x, _, updates = op.operands
    if updates.size < _LEAST_UPDATES:
        return 1
    most = min(int(_SHARE * updates.size / x.size), math.isqrt(updates.shape[0]))
    if math.prod(op.window) > 1:
        return splitting.SCATTER_BLOCKS if most >= splitting.SCATTER_BLOCKS else 1
    wanted = max(splitting.SCATTER_BLOCKS, min(updates.size // _BLOCK_UPDATES, splitting.FOLD_BLOCKS))
    return 1 << max(min(wanted, most), 1).bit_length() - 1


@rule(ops.Scatter)
def scatter_in_blocks(op: ops.Scatter) -> Value | None:
    """Each block of updates goes into an array of its own, and these are then combined. The shapes alone decide.

    The combiner must commute, and have an identity that leaves an element without updates exactly as it is.
    """
    is_by_rows = not op.input_batching_dims and 0 not in (*op.update_window_dims, op.index_vector_dim)
    if op.combiner is None or op.combiner == "assign" or not is_by_rows:
        return None
    x, indices, updates = op.operands
    # Complex products and extremes have no such identity, and some 8-bit floats lack a zero or an infinity.
    if (x.dtype.is_complex and op.combiner != "add") or (x.dtype.is_float and x.dtype.bits < 16):
        return None
    if (blocks := _block_count(op)) < 2:
        return None
    length, rest = divmod(updates.shape[0], blocks)

    def in_blocks(array: Value) -> Value:
        return ops.reshape(ops.slice_axis(array, 0, 0, blocks * length), (blocks, length, *array.shape[1:]))

    # Only the first copy in each block is used. Next to a large array, the gap does not matter.
    copies = 1 if x.nbytes > 32 * _GAP_BYTES else 1 + -(-_GAP_BYTES // x.nbytes)
    identity = ops.constant(ops.neutral(op.combiner, x.dtype), x.dtype)
    parts = ops.scatter(
        ops.broadcast_in_dim(identity, (blocks, copies, *x.shape), ()),
        in_blocks(indices),
        in_blocks(updates),
        op.combiner,
        update_window_dims=[axis + 1 for axis in op.update_window_dims],
        inserted_window_dims=[1, *[axis + 2 for axis in op.inserted_window_dims]],
        scatter_dims_to_operand_dims=[axis + 2 for axis in op.scatter_dims_to_operand_dims],
        index_vector_dim=op.index_vector_dim + 1,
        input_batching_dims=(0,),
        scatter_indices_batching_dims=(0,),
    )
    total = ops.combine(op.combiner, x, ops.reduce(ops.slice_axis(parts, 1, 0, 1), (0, 1), op.combiner, identity))
    if not rest:
        return total
    last = [ops.slice_axis(array, 0, blocks * length, array.shape[0]) for array in (indices, updates)]
    return clone(op, [total, *last]).result


RULES = rules_in(globals())
