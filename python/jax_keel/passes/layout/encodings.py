"""Gives a dot's operand the encoding in which the dot runs best, where the copy can be made once.

That is before a loop in which the operand does not change or, for a constant, in the program's initialiser.
"""

from __future__ import annotations

from typing import Any

from jax_keel.analysis.hashing import find_twin
from jax_keel.analysis.tiles import decline_tiles
from jax_keel.ir import ops
from jax_keel.ir.decisions import Declined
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
MOST_COLUMNS, LEAST_ROWS, MOST_TALL_BYTES = 48, 32, 8 << 20
# How many vectors it may multiply at once. Beyond, the dot vectorises along them.
MOST_VECTORS = 4
# With more rows, or a larger matrix, transposing is a small part of a tiled dot, or the copy a large part of memory.
MOST_ROWS, MOST_TILED_BYTES = 64, 1 << 18
# A smaller dot belongs in a loop's one kernel.
LEAST_PRODUCTS = 1 << 13

COLUMN_MAJOR = ops.Encoding((1, 0))


def encode(graph: Graph, target: Target) -> Graph:
    wishes = [
        (op, slot, encoding)
        for body in graph.bodies()
        for op in body.ops
        if isinstance(op, ops.Dot)
        for slot in (0, 1)
        if (encoding := _wanted(op, slot, target))
    ]
    settled, is_packed = _settled(graph) if wishes else set(), False
    for dot, slot, encoding in wishes:
        if _whole(dot.operands[slot]) in settled:
            dot.operands[slot], is_packed = ops.pack(dot.operands[slot], encoding), True
            side = ops.Side(*map(encoding.places, dot.sides[slot]))
            dot.lhs, dot.rhs = (dot.lhs, side) if slot else (side, dot.rhs)
        else:
            Declined("a packed operand", "it is no constant, and no loop keeps it for long enough").note(dot)
    if not is_packed:
        return graph

    @rule(Control)
    def hoist_packs(op: Control) -> Replacement:
        return hoist(op, lambda inner, _: isinstance(inner, ops.Pack) and _whole(inner.operand) in settled)

    for body in graph.bodies():
        list_new_ops(body)
    remove_dead_values(rewrite(graph, hoist_packs, initialiser.RULES, merge=_share_packs))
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


def _settled(graph: Graph) -> set[Value]:
    """Constants, and the parameters that stand for one or for the invariant of a long loop."""
    found: set[Value] = set()
    for body in graph.bodies():
        for op in body.ops:
            if isinstance(op, ops.Constant):
                found.add(op.result)
            elif isinstance(op, Control):
                is_long = isinstance(op, ops.While) and op.trips_or(LEAST_TRIPS) >= LEAST_TRIPS
                for region in op.regions:
                    found.update(inner for inner, outer in op.inputs(region).items() if is_long or outer in found)
    return found


def _whole(x: Value) -> Value:
    return x.producer.operand if isinstance(x.producer, ops.Slice) else x


def _share_packs(op: Op, seen: dict[Any, Op]) -> Op:
    return find_twin(op, seen) if isinstance(op, (ops.Pack, ops.Slice)) else op
