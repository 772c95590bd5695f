"""Cuts long reductions and thin dots into blocks, for threads and for accuracy."""

from __future__ import annotations

import math

from jax_keel.analysis.numerics import accumulator, arithmetic_type
from jax_keel.ir import ops
from jax_keel.ir.rewrite import Replacement, rule, rules_in
from jax_keel.machine.splitting import FOLD_BLOCKS

# A fold of fewer elements than this is over before a second thread would help.
PARALLEL_FOLD = 1 << 15
# The most steps in one block, along rows (where many lanes share them) and down columns. This bounds a dot's
# rounding error, and keeps the rows that a column sweep revisits in cache.
ROW_STEPS = 1 << 16
COLUMN_STEPS = 1 << 11
WIDE_COLUMN_STEPS = 1 << 7
# The columns that one sweep carries in registers.
COLUMNS = 64


def _block_count(op: ops.Fold) -> int:
    """Follows from the shape alone, so that the order of a sum never depends on the machine's cores."""
    shape, reduced = op.iteration_space()
    steps, rows = math.prod([shape[axis] for axis in reduced]), op.result.size
    if steps * rows < PARALLEL_FOLD or steps < 64:
        return 1
    columns = math.prod(shape[max(axis for axis in reduced if shape[axis] > 1) + 1 :])
    if isinstance(op, ops.Product):
        # Which way its operands run is not known here.
        pieces, longest = -(-rows // COLUMNS), COLUMN_STEPS if rows >= 8 else ROW_STEPS
        if steps < 1024:
            return 1
    elif columns < 8:
        pieces, longest = rows // columns, ROW_STEPS // 4 if columns > 1 else ROW_STEPS
    else:
        pieces = rows // columns * -(-columns // COLUMNS)
        is_wide = columns > COLUMNS and steps * columns > 1 << 16
        longest = WIDE_COLUMN_STEPS if is_wide else COLUMN_STEPS
    blocks = -(-steps // longest)
    if pieces < FOLD_BLOCKS // 4:
        blocks = max(blocks, min(FOLD_BLOCKS // pieces, steps * rows // (PARALLEL_FOLD // 4), steps // 32))
    return blocks


@rule(ops.Fold)
def split_long_fold(op: ops.Fold) -> Replacement:
    """fold(x) = fold(the folds of blocks of x), where a combiner says that the operands commute.

    The initial value counts once, but for an argmax's or argmin's, which may be applied again without effect.
    """
    is_tiled = isinstance(op, ops.Contraction) and op.family == "contraction"
    if op.blocks or is_tiled or (isinstance(op, ops.Reduce) and op.is_final):
        return None
    combiner = "or" if isinstance(op, ops.Product) and op.result.dtype.bits == 1 else op.combiner
    if not combiner or accumulator(op).is_ordered or (blocks := _block_count(op)) < 2:
        return None
    if isinstance(op, ops.Reduce) and combiner == "multiply" and accumulator(op).dtype is not op.result.dtype:
        # A block's product may leave the range of the result's type, though the whole does not.
        wide = [ops.convert(x, accumulator(op).dtype) for x in op.operands]
        return ops.convert(ops.reduce(wide[0], op.dimensions, combiner, wide[1]), op.result.dtype)
    count = len(op.results)
    types = [arithmetic_type(x.dtype) if combiner == "add" else x.dtype for x in op.results]
    operands, initials = op.operands, op.operands[count:] if isinstance(op, ops.Reduce) else []
    if isinstance(op, ops.Reduce) and count == 1:
        operands = [ops.convert(operands[0], types[0]), ops.constant(ops.neutral(combiner, types[0]), types[0])]
        initials = [ops.convert(initials[0], types[0])]
    regions = op.regions if count > 1 else [ops.combiner_region(combiner, types[0])]
    shapes = [(dtype, (blocks, *op.result.shape)) for dtype in types]
    partial = op.like(operands, shapes, blocks=blocks)
    partial.regions = regions if op.regions else []
    whole = ops.reduce_with(partial.results, initials or [ops.constant(0, types[0])], (0,), regions[0].copy(), combiner)
    whole.is_final = blocks <= COLUMN_STEPS
    return [ops.convert(value, result.dtype) for value, result in zip(whole.results, op.results, strict=True)]


RULES = rules_in(globals())
