"""Transposes a tall, narrow matrix once, ahead of a loop that multiplies vectors by it.

A table of observations by features is the usual one, in a sampler or an optimiser. Its rows are too short to fill
vectors, while its columns serve both `x @ w` and `r @ x` at full width.
"""

from __future__ import annotations

from jax_keel.ir import ops
from jax_keel.ir.graph import Graph, Op, Value

MOST_COLUMNS = 48
LEAST_ROWS = 32
# The copy takes memory, and past the caches the layout makes little difference.
MOST_BYTES = 8 << 20
LEAST_TRIPS = 8
# How many vectors a dot may multiply at once. Beyond, it vectorises along them.
MOST_VECTORS = 4


def transpose_tall_matrices(graph: Graph) -> Graph:
    # For a parameter that stays the same while its region runs: the op that passes it in, that op's graph and slot.
    passed: dict[Value, tuple[Op, Graph, int]] = {}
    transposes: dict[Value, Value] = {}
    dots = []
    for body in graph.bodies():
        for op in body.ops:
            if isinstance(op, ops.Product):
                dots.append(op)
            for region in op.regions if isinstance(op, ops.Control) else ():
                first, shift = (len(op.results), 0) if isinstance(op, ops.While) else (0, 1)
                passed |= {x: (op, body, k + shift) for k, x in enumerate(region.parameters) if k >= first}

    def is_repeated(matrix: Value) -> bool:
        while matrix in passed:
            op, _, slot = passed[matrix]
            if isinstance(op, ops.While) and op.attributes.get("trip_count", LEAST_TRIPS) >= LEAST_TRIPS:
                return True
            matrix = op.operands[slot]
        return False

    def transposed(matrix: Value) -> Value:
        if matrix not in transposes:
            op, body, slot = passed[matrix]
            outer = op.operands[slot]
            if is_repeated(outer):
                op.operands.append(transposed(outer))
            else:
                op.operands.append(ops.transpose(outer, (1, 0)))
                op.operands[-1].producer.source = op.source
                body.ops.insert(body.ops.index(op), op.operands[-1].producer)
            for region in op.regions:
                region.parameters.append(Value(*op.operands[-1].type))
                transposes[region.parameters[slot - (isinstance(op, ops.Case))]] = region.parameters[-1]
        return transposes[matrix]

    for dot in dots:
        for slot, side in enumerate(("lhs", "rhs")):
            matrix, contracted = dot.operands[slot], dot.attributes[f"{side}_contracting_dimensions"]
            if _is_tall(matrix) and len(contracted) == 1 and not dot.lhs.batch and is_repeated(matrix):
                if dot.operands[1 - slot].size <= MOST_VECTORS * matrix.shape[contracted[0]]:
                    dot.operands[slot] = transposed(matrix)
                    dot.attributes[f"{side}_contracting_dimensions"] = (1 - contracted[0],)
    return graph


def _is_tall(matrix: Value) -> bool:
    if matrix.rank != 2 or matrix.nbytes > MOST_BYTES:
        return False
    rows, columns = matrix.shape
    return 1 < columns <= MOST_COLUMNS and rows >= max(LEAST_ROWS, 4 * columns)
