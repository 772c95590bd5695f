"""Chooses each op's kernel family, and gives it the form in which that family runs it well."""

from __future__ import annotations

import math
from collections.abc import Sequence

from jax_keel.codegen.lowering import accumulator_type
from jax_keel.graph import ops
from jax_keel.graph.ir import Graph, Op, Value
from jax_keel.graph.rewrite import Replacement, rewrite, rule, rules_in
from jax_keel.graph.vocabulary import CONTROL, MAPS, VIEWS
from jax_keel.target import Target

# A fold of fewer elements than this is over before a second thread would help.
PARALLEL_FOLD = 1 << 15
# Independent pieces that a large fold should have: enough for many threads, whatever this machine has.
WANTED_PIECES = 64
# The most steps in one block, along rows (where many lanes share them) and down columns. This bounds rounding
# error, and keeps the rows that a column sweep revisits in cache.
ROW_STEPS = 1 << 16
COLUMN_STEPS = 1 << 11
WIDE_COLUMN_STEPS = 1 << 7
# The columns that one sweep carries in registers.
COLUMNS = 64
# A kernel picks among the pieces of a concatenation by branches, each of which is code.
MAX_PIECES = 16
# An array of this size is worth some work not to keep it from a forward pass to the backward one.
KEPT_BYTES = 1 << 18
# A program within both is compiled for any shape, since it would wait for LLVM far longer than it runs.
SMALL_OPS = 48
SMALL_ELEMENTS = 1 << 16


def is_small(graph: Graph) -> bool:
    return len(graph.ops) <= SMALL_OPS and all(
        op.name not in CONTROL and all(value.size <= SMALL_ELEMENTS for value in (*op.operands, *op.results))
        for op in graph.ops
    )


def select(graph: Graph, target: Target) -> Graph:
    if any(op.name == "dot_general" for body in graph.bodies() for op in body.ops):
        from jax_keel.passes.contractions import arrange_dots

        arrange_dots(graph, target)
    for body in graph.bodies():
        _test_the_clipped_value(body)
        _read_from_the_padded_copy(body)
    return rewrite(graph, _RULES)


def _test_the_clipped_value(graph: Graph) -> None:
    """x > c = maximum(x, c) > c, so that a ReLU's gradient needs its output, which is kept anyway, and not x."""
    clipped: dict[tuple[Value, ...], Value] = {}
    for op in graph.ops:
        if op.name == "maximum" and ops.splat_value(op.operands[1]) is not None:
            clipped[tuple(op.operands)] = op.result
        elif op.name == "compare" and op.comparison_direction == "GT" and op.compare_type != "TOTALORDER":
            op.operands[0] = clipped.get(tuple(op.operands), op.operands[0])


def _read_from_the_padded_copy(graph: Graph) -> None:
    """x = slice(pad(x)). A convolution keeps its padded input for the gradient, and then x need not be kept too."""
    pads = [
        op.operands[0].producer for op in graph.ops if op.name == "windows" and op.result.size > op.operands[0].size
    ]
    pads = [op for op in pads if op.name == "pad" and op.result.nbytes >= KEPT_BYTES and not any(op.interior_padding)]
    if not pads:
        return
    wanted = {op for op in pads if min(*op.edge_padding_low, *op.edge_padding_high) >= 0}
    ordered, graph.ops = graph.ops, []
    inner: dict[Value, Value] = {}
    for op in ordered:
        if op.name in MAPS or op.name in VIEWS or op.name == "dot_general":
            op.operands = [inner.get(operand, operand) for operand in op.operands]
        graph.ops.append(op)
        if op in wanted and op.operands[0].producer.name not in ("parameter", "slice"):
            array = op.operands[0]
            limits = [low + extent for low, extent in zip(op.edge_padding_low, array.shape, strict=True)]
            inner[array] = ops.slice(op.result, op.edge_padding_low, limits)
            graph.ops.append(inner[array].producer)


def _block_count(op: Op) -> int:
    """Follows from the shape alone, so that the order of a sum never depends on the machine's cores."""
    shape, reduced = ops.iteration_space(op)
    steps, rows = math.prod([shape[axis] for axis in reduced]), op.result.size
    if steps * rows < PARALLEL_FOLD or steps < 64:
        return 1
    columns = math.prod(shape[max(axis for axis in reduced if shape[axis] > 1) + 1 :])
    if op.name == "dot_general":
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
    if pieces < WANTED_PIECES // 4:
        blocks = max(blocks, min(WANTED_PIECES // pieces, steps * rows // (PARALLEL_FOLD // 4), steps // 32))
    return blocks


@rule("reduce", "dot_general")
def split_long_fold(op: Op) -> Replacement:
    """fold(x) = fold(the folds of blocks of x), where the order is free"""
    attributes = op.attributes
    if "blocks" in attributes or attributes.get("family") == "contraction" or attributes.get("is_final"):
        return None
    combiner = attributes.get("combiner") if op.name == "reduce" else "or" if op.result.dtype.bits == 1 else "add"
    if not combiner or (blocks := _block_count(op)) < 2:
        return None
    count = len(op.results)
    types = [accumulator_type(x.dtype) if combiner == "add" else x.dtype for x in op.results]
    operands, initials = op.operands, op.operands[count:] if op.name == "reduce" else []
    if op.name == "reduce" and count == 1:
        operands = [ops.convert(operands[0], types[0]), ops.constant(ops.identity(combiner, types[0]), types[0])]
        initials = [ops.convert(initials[0], types[0])]
    regions = op.regions if count > 1 else [ops.combiner_region(combiner, types[0])]
    shapes = [(dtype, (blocks, *op.result.shape)) for dtype in types]
    partial = Op(op.name, operands, shapes, {**attributes, "blocks": blocks}, regions if op.regions else ())
    initials = initials or [ops.constant(0, types[0])]
    whole = ops.reduce_with(partial.results, initials, (0,), regions[0].copy(), combiner)
    if blocks <= COLUMN_STEPS:
        whole[0].producer.attributes["is_final"] = True
    return [ops.convert(value, result.dtype) for value, result in zip(whole, op.results, strict=True)]


@rule("dynamic_update_slice")
def rebuild_mostly_updated(op: Op) -> Value | None:
    """An update of nearly all of x, computed from x's neighbours, is the update inside what is left of x.

    In place it would take two passes: one to a temporary, and one back.
    """
    array, update, *starts = op.operands
    corner = [ops.splat_value(start) for start in starts]
    if None in corner or 4 * update.size < 3 * array.size or not _reads(update, array):
        return None
    low = [min(max(int(at), 0), n - size) for at, n, size in zip(corner, array.shape, update.shape, strict=True)]
    high = [at + size for at, size in zip(low, update.shape, strict=True)]
    for axis in reversed(range(array.rank)):
        frame = ops.slice(array, [*low[:axis], *[0] * (array.rank - axis)], [*high[:axis], *array.shape[axis:]])
        sides = [ops.slice_axis(frame, axis, *span) for span in ((0, low[axis]), (high[axis], array.shape[axis]))]
        update = ops.concatenate([sides[0], update, sides[1]], axis)
    return update


def _reads(value: Value, array: Value) -> bool:
    """Whether one of the nearest maps and views behind `value` reads `array`."""
    found, seen = [value], {value}
    for value in found:
        if len(found) < 64 and (value.producer.name in MAPS or value.producer.name in VIEWS):
            found += [operand for operand in value.producer.operands if operand not in seen]
            seen.update(value.producer.operands)
    return array in seen


@rule("concatenate")
def narrow_concatenation(op: Op) -> Value | None:
    """concatenate(many) = concatenate(concatenate(some), concatenate(some), ...)"""
    parts: Sequence[Value] = op.operands
    if len(parts) <= MAX_PIECES:
        return None
    while len(parts) > MAX_PIECES:
        parts = [ops.concatenate(parts[at : at + MAX_PIECES], op.dimension) for at in range(0, len(parts), MAX_PIECES)]
    return ops.concatenate(parts, op.dimension)


_RULES = rules_in(globals())
