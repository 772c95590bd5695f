"""Cuts long running folds into blocks, so that threads can share them."""

from __future__ import annotations

import math

from jax_keel.analysis.numerics import accumulator
from jax_keel.ir import ops
from jax_keel.ir.graph import Value
from jax_keel.ir.rewrite import rule, rules_in
from jax_keel.machine.splitting import FOLD_BLOCKS, round_up

# The elements of a block, and the fewest blocks that repay reading the operand twice.
BLOCK_ELEMENTS, LEAST_BLOCKS = 1 << 15, 8
# A block's steps are a multiple of the lanes of any vector.
STEP_MULTIPLE = 64
# A fold is shared out by its rows, and by strips of this many columns, where that gives enough pieces.
STRIP_COLUMNS, ENOUGH_PIECES = 256, 16


@rule(ops.Cumulative)
def split_running_fold(op: ops.Cumulative) -> Value | None:
    """cumulative(x) = that of each block of x, starting from the fold of the blocks before it.

    The totals of the blocks are held as wide as the running value. That of a product could leave the range.
    """
    x, axis, combiner = op.operand, op.dimension, op.combiner
    if op.block_steps or combiner not in ("add", "maximum", "minimum") or x.size < LEAST_BLOCKS * BLOCK_ELEMENTS:
        return None
    before, extent, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    rows, columns = math.prod(before), math.prod(after)
    if rows * -(-columns // STRIP_COLUMNS) >= ENOUGH_PIECES or (x.dtype.is_complex and combiner != "add"):
        return None
    steps = round_up(max(BLOCK_ELEMENTS // columns, -(-extent * rows // (4 * FOLD_BLOCKS))), STEP_MULTIPLE)
    if (earlier := (extent - 1) // steps) < 2:
        return None
    wide = accumulator(op).dtype
    terms = ops.slice_axis(ops.reverse(x, [axis] * op.reverse), axis, 0, earlier * steps)
    neutral = ops.constant(ops.neutral(combiner, wide), wide)
    blocks = ops.convert(ops.reshape(terms, (*before, earlier, steps, *after)), wide)
    totals = ops.reduce(blocks, [axis + 1], combiner, neutral)
    padded = ops.pad(totals, neutral, [int(k == axis) for k in range(x.rank)], [0] * x.rank)
    starts = ops.Cumulative([padded], None, [ops.combiner_region(combiner, wide)], dimension=axis, combiner=combiner)
    return op.like([x, starts.result], block_steps=steps).result


RULES = rules_in(globals())
