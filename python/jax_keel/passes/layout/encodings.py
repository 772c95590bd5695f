"""Gives a dot's operand the encoding in which the dot runs best, where the copy can be made once.

That is before a loop in which the operand does not change or, for a constant, in the program's initialiser.
"""

from __future__ import annotations

from typing import Any

from jax_keel.analysis.hashing import find_twin
from jax_keel.analysis.tiles import WEIGHT_ROWS, choose_stream, decline_tiles, usual_vectors
from jax_keel.ir import ops
from jax_keel.ir.decisions import Declined
from jax_keel.ir.dtypes import F32, F64
from jax_keel.ir.editing import list_new_ops
from jax_keel.ir.graph import Control, Graph, Op, Value
from jax_keel.ir.rewrite import Replacement, rewrite, rule
from jax_keel.machine.target import Target
from jax_keel.passes.layout import initialiser
from jax_keel.passes.loops.hoisting import hoist
from jax_keel.passes.simplify.liveness import remove_dead_values

# So many trips repay a copy.
LEAST_TRIPS = 4
# A tall matrix. Its copy takes memory, and past the caches the layout makes little difference.
MOST_COLUMNS, LEAST_ROWS, MOST_TALL_BYTES = 128, 32, 8 << 20
# How many vectors it may multiply at once. Beyond, the dot vectorises along them.
MOST_VECTORS = 4
# With more rows, or a larger matrix, transposing is a small part of a tiled dot, or the copy a large part of memory.
MOST_ROWS, MOST_TILED_BYTES = 64, 1 << 18
# A smaller dot belongs in a loop's one kernel.
LEAST_PRODUCTS = 1 << 13
# Tiles read a smaller matrix in place as fast as in panels. Panels that are made for loops take scratch, and at most so
# much of it in all.
LEAST_PANELLED_BYTES, MOST_LOOP_PANEL_BYTES = 1 << 16, 8 << 20

COLUMN_MAJOR = ops.Encoding((1, 0))
# What these make of a settled array is settled too.
_PARTS = (ops.Reshape, ops.Slice)


def encode(graph: Graph, target: Target) -> Graph:
    dots = [op for body in graph.bodies() for op in body.ops if isinstance(op, ops.Dot)]
    settled = _settled(graph) if dots else {}
    panelled, is_packed = _choose_panels(graph, dots, settled, target), False
    for dot in dots:
        for slot in () if dot in panelled else (0, 1):
            if not (encoding := _wanted(dot, slot, target)):
                continue
            if dot.operands[slot].behind(*_PARTS) in settled:
                dot.operands[slot], is_packed = ops.pack(dot.operands[slot], encoding), True
                side = ops.Side(*map(encoding.places, dot.sides[slot]))
                dot.lhs, dot.rhs = (dot.lhs, side) if slot else (side, dot.rhs)
            else:
                Declined("a packed operand", "it is no constant, and no loop keeps it for long enough").note(dot)
    if not is_packed and not panelled:
        return graph

    @rule(ops.Dot)
    def read_panels(dot: ops.Dot) -> Value | None:
        """x @ w = (x @ w in panels), with the panels side by side"""
        if not (encoding := panelled.get(dot)):
            return None
        summed = dot.lhs.contracting, encoding.places(dot.rhs.contracting)
        return ops.reshape(ops.dot_general(dot.operand, ops.pack(dot.operands[1], encoding), summed), dot.result.shape)

    @rule(Control)
    def hoist_packs(op: Control) -> Replacement:
        return hoist(op, lambda inner, _: isinstance(inner, ops.Pack) and inner.operand.behind(*_PARTS) in settled)

    for body in graph.bodies():
        list_new_ops(body)
    remove_dead_values(rewrite(graph, read_panels, hoist_packs, initialiser.RULES, merge=_share_packs))
    return graph


def _wanted(dot: ops.Dot, slot: int, target: Target) -> ops.Encoding | None:
    matrix, side = dot.operands[slot], dot.sides[slot]
    if matrix.rank != 2 or side.batch or len(side.contracting) != 1:
        return None
    (rows, columns), size = matrix.shape, dot.sizes
    # The rows of a table of observations are too short to fill vectors, but its columns serve `x @ w` and `r @ x`.
    if 1 < columns <= MOST_COLUMNS and rows >= max(LEAST_ROWS, 4 * columns) and matrix.nbytes <= MOST_TALL_BYTES:
        if dot.operands[1 - slot].size <= MOST_VECTORS * size.depth:
            return COLUMN_MAJOR
    # For `x @ w.T`, tiles would transpose `w` at each call.
    if slot and side.contracting == (1,) and matrix.nbytes <= MOST_TILED_BYTES:
        if size.lhs <= MOST_ROWS and size.products >= LEAST_PRODUCTS and not decline_tiles(dot, target):
            return COLUMN_MAJOR
    return None


def _choose_panels(
    graph: Graph, dots: list[ops.Dot], settled: dict[Value, bool], target: Target
) -> dict[ops.Dot, ops.Encoding]:
    """The weights that tiles would pack at each call. Those that are streamed are read fastest as they are."""
    chosen, in_scratch, room = {}, set(), MOST_LOOP_PANEL_BYTES
    for dot in dots:
        weights, whole = dot.operands[1], dot.operands[1].behind(*_PARTS)
        if whole not in settled or weights.nbytes < LEAST_PANELLED_BYTES or dot.sizes.lhs > WEIGHT_ROWS:
            continue
        if weights.dtype not in (F32, F64) or dot.result.dtype is not weights.dtype or dot.allows_winograd:
            continue
        free, width = dot.rhs.free(weights), usual_vectors(target) * target.lanes(weights.dtype.size)
        if dot.rhs.batch or len(free) != 1 or dot.sizes.rhs % width or dot.sizes.rhs < 2 * width:
            continue
        if choose_stream(dot, target) or decline_tiles(dot, target):
            continue
        encoding = ops.Encoding((*dot.rhs.contracting, *free), width)
        if not settled[whole] and (weights, encoding) not in in_scratch:
            if weights.nbytes > room:
                continue
            in_scratch.add((weights, encoding))
            room -= weights.nbytes
        chosen[dot] = encoding
    # A transpose becomes part of the dot, which a reshape between them would prevent.
    transposed = {op.operand.producer for op in graph.walk() if isinstance(op, ops.Transpose)} if chosen else ()
    return {dot: encoding for dot, encoding in chosen.items() if dot not in transposed}


def _settled(graph: Graph) -> dict[Value, bool]:
    """Constants and the parameters that stand for one, with True, and the invariants of long loops, with False."""
    found: dict[Value, bool] = {}
    for body in graph.bodies():
        for op in body.ops:
            if isinstance(op, ops.Constant):
                found[op.result] = True
            elif isinstance(op, Control):
                is_long = isinstance(op, ops.While) and op.trips_or(LEAST_TRIPS) >= LEAST_TRIPS
                is_long |= isinstance(op, ops.Parallel) and op.count >= LEAST_TRIPS
                for region in op.regions:
                    pairs = op.inputs(region).items()
                    found |= {inner: found.get(outer, False) for inner, outer in pairs if is_long or outer in found}
    return found


def _share_packs(op: Op, seen: dict[Any, Op]) -> Op:
    return find_twin(op, seen) if isinstance(op, (ops.Pack, *_PARTS)) else op
