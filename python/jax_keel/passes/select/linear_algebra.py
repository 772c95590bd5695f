"""Linear algebra that is not in registers becomes calls of Keel's handlers, or of LAPACK where that is better.

The choice follows the shapes and the target alone. xla_ffi/handlers/linalg/ describes the calls.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from jax_keel.ir import ops
from jax_keel.ir.decisions import Declined
from jax_keel.ir.editing import set_results
from jax_keel.ir.graph import Graph, Op, Type, Uses, Value, types_of
from jax_keel.ir.rewrite import rewrite, rule
from jax_keel.machine import costs
from jax_keel.machine.target import Target
from jax_keel.passes.select import lapack
from jax_keel.passes.simplify import views

# For a matrix of more bytes than these, LAPACK's deeper blocking and its threads win. A solve splits well, and
# LAPACK's QR has nothing to block in a thin matrix.
MOST_FACTOR_BYTES = 3 << 19
MOST_SOLVE_BYTES = 8 << 20
MOST_THIN_QR_BYTES, THIN_QR_ORDER = 8 << 20, 128
# A batch that fills all lanes runs in them if its matrices have at most so many elements.
CHOLESKY_LANE_ELEMENTS = 2700
LU_LANE_ELEMENTS = 600
QR_LANE_ELEMENTS = 1024
# These run only in lanes, and beat LAPACK up to so many elements for each lane that is filled.
EIGENVALUE_LANE_ELEMENTS = 3000
SINGULAR_VALUE_LANE_ELEMENTS = 48
# A solve with a triangle and a right-hand side of this order reads the triangle so often that it should lie by rows.
LEAST_TRANSPOSED_ORDER = 128
# Rows of fewer elements make poor vectors, so a tall matrix that is computed for a QR is written by columns.
SHORT_ROW = 16
# How far from a QR a product with its Q is looked for.
MOST_OPS_BETWEEN = 256


class _Flag(enum.IntFlag):
    LANES = 1
    OPERAND_BY_COLUMNS = 2
    RESULT_BY_COLUMNS = 4
    LOWER = 8
    RIGHT = 16
    CONJUGATE = 32
    TRANSPOSE = 64
    UNIT = 128


def call_handlers(graph: Graph, target: Target) -> None:
    bodies = [body for body in graph.bodies() if any(isinstance(op, ops.LinearAlgebra) for op in body.ops)]
    for body in bodies if target.has_fma else ():
        _join_least_squares(body)
    homes = {op: uses for body in bodies for uses in [body.uses()] for op in body.ops}
    rewrite(graph, rule(ops.LinearAlgebra)(lambda op: _choose(op, homes[op], target)), views.RULES)


def _join_least_squares(body: Graph) -> None:
    """When Q's adjoint is applied to a thin matrix that does not depend on the QR, the QR does that as it goes.

    The reflectors then need not be stored and read back.
    """
    for product in [op for op in body.ops if isinstance(op, ops.MultiplyByQ) and op.adjoint and op.left_side]:
        qr, c = product.operand.producer, product.operands[2]
        if not isinstance(qr, ops.FactorQR) or qr.results != product.operands[:2]:
            continue
        start = body.ops.index(qr)
        between = body.ops[start + 1 : start + MOST_OPS_BETWEEN]
        if product not in between or c.shape[-1] > qr.operand.shape[-1] or not _suits_qr(qr.operand):
            continue
        between = between[: between.index(product)]
        later: dict[Op, None] = {qr: None}
        for op in between:
            if any(x.producer in later for x in op.operands):
                later[op] = None
        if c.producer in later or any(op.has_effect or isinstance(op, ops.Barrier) for op in between):
            continue
        qr.operands.append(c)
        set_results(qr, [*qr.results, product.result])
        body.ops[start : start + len(between) + 2] = [*[op for op in between if op not in later], *later]


def _choose(op: ops.LinearAlgebra, uses: Uses, target: Target) -> Sequence[Value]:
    if isinstance(op, ops.PivotsToPermutation):
        seconds = costs.seconds(costs.TASK_CYCLES + 4 * op.result.size)
        return ops.CustomCall(op.operands, op.infer(), call_target_name="keel_permutation", seconds=seconds).results
    wants_vectors = any(uses[x] or uses.is_returned(x) for x in op.results if x.rank == op.operand.rank)
    if not target.has_fma:
        reason = "this CPU has no fused multiply-add"
    elif isinstance(op, (ops.Eigensystem, ops.FactorSVD)) and wants_vectors:
        reason = "the signs of the vectors must be LAPACK's"
    elif results := _Calls(op, uses, target).own():
        return results
    else:
        reason = "LAPACK is faster at this size"
    Declined("Keel's own linear algebra", reason).note(op)
    return lapack.call(op, wants_vectors=wants_vectors)


def _swap(x: Value) -> Value:
    return ops.transpose(x, (*range(x.rank - 2), x.rank - 1, x.rank - 2))


def _lies_by_columns(x: Value) -> bool:
    return isinstance(x.producer, ops.Transpose) and x.producer.permutation[-2] == x.rank - 1


def _suits_qr(a: Value) -> bool:
    most = MOST_THIN_QR_BYTES if min(a.shape[-2:]) <= THIN_QR_ORDER else MOST_FACTOR_BYTES
    return math.prod(a.shape[-2:]) * a.dtype.size <= most


class _Calls:
    def __init__(self, op: ops.LinearAlgebra, uses: Uses, target: Target) -> None:
        self.op, self.uses, a = op, uses, op.operand
        self.rows, self.columns = a.shape[-2:]
        self.steps, self.count = min(a.shape[-2:]), math.prod(op.batch)
        self.bytes = self.rows * self.columns * a.dtype.size
        # The handlers' vectors are at most AVX2's.
        self.lanes = min(target.vector_bytes, 32) * (1 + a.dtype.is_complex) // a.dtype.size
        self.filled = self.count / math.ceil(self.count / self.lanes)
        self.flags = _Flag.OPERAND_BY_COLUMNS * _lies_by_columns(a) | _Flag.LOWER * getattr(op, "lower", False)

    def own(self) -> Sequence[Value] | None:
        op, rows, columns, steps = self.op, self.rows, self.columns, self.steps
        match op:
            case ops.FactorCholesky() if self.bytes <= MOST_FACTOR_BYTES:
                self.flags |= _Flag.RESULT_BY_COLUMNS * _lies_by_columns(op.operand)
                self._try_lanes(rows * columns, CHOLESKY_LANE_ELEMENTS)
                return self._call("keel_cholesky", rows**3 / 6, 50 * steps)
            case ops.FactorLU() if self.bytes <= MOST_FACTOR_BYTES:
                self._try_lanes(rows * columns, LU_LANE_ELEMENTS)
                return self._call("keel_lu", rows * columns * steps / 3, 150 * steps)
            case ops.TriangularSolve():
                return self._solve(op)
            case ops.FactorQR() if _suits_qr(op.operand):
                return self._factor_qr()
            case ops.MultiplyByQ() if _suits_qr(op.operand) and op.result.nbytes <= self.count * MOST_THIN_QR_BYTES:
                sides = op.result.size // (self.count * rows)
                self.flags |= _Flag.RIGHT * (not op.left_side) | _Flag.TRANSPOSE * op.adjoint
                self._try_lanes(rows * max(columns, sides), QR_LANE_ELEMENTS)
                products, reused = 4 * rows * steps * sides, 2 if len(op.operands) > 2 else 0
                return self._call("keel_multiply_by_q", products, 15 * steps * (sides + 3), reused)
            case ops.Eigensystem() if 1 < rows * rows <= EIGENVALUE_LANE_ELEMENTS * self.filled:
                return self._values("keel_eigenvalues", 2 * rows**3, 50 * rows * (rows + 4))
            case ops.FactorSVD() if steps * steps <= SINGULAR_VALUE_LANE_ELEMENTS * self.filled:
                # Empty lanes make the QR of a long matrix slow.
                if rows * columns <= QR_LANE_ELEMENTS * self.filled**2 / self.lanes:
                    products = 4 * rows * columns * steps + 30 * steps**3
                    return self._values("keel_singular_values", products, 300 * steps**2)
        return None

    def _try_lanes(self, elements: int, most: int) -> None:
        """What lanes gain falls slowly with the size, so a few empty ones lower the limit a lot."""
        self.flags |= _Flag.LANES * (self.count > 1 and elements <= most * (self.filled / self.lanes) ** 4)

    def _solve(self, op: ops.TriangularSolve) -> Sequence[Value] | None:
        order, sides = self.rows, op.result.size // (self.count * self.rows)
        if sides > 1 and self.bytes > MOST_SOLVE_BYTES:
            return None
        a, is_transposed = op.operand, op.transpose_a != "NO_TRANSPOSE"
        by_columns = _lies_by_columns(a) != is_transposed
        if min(order, sides) >= LEAST_TRANSPOSED_ORDER:
            by_columns = not op.left_side
        self.flags = _Flag.OPERAND_BY_COLUMNS * by_columns | _Flag.LOWER * (op.lower != is_transposed)
        self.flags |= _Flag.RIGHT * (not op.left_side) | _Flag.UNIT * op.unit_diagonal
        self.flags |= _Flag.CONJUGATE * (op.transpose_a == "ADJOINT")
        first = _swap(a) if is_transposed else a
        return self._call("keel_triangular_solve", order * order * (sides + 1) / 2, 10 * order, 1, first=first)

    def _factor_qr(self) -> Sequence[Value]:
        op, factors, rows = self.op, self.op.result, self.rows
        readers: list[Op] = [] if self.uses.is_returned(factors) else self.uses[factors]
        if self.columns < SHORT_ROW <= rows and isinstance(op.operand.producer, (ops.Map, ops.Concatenate, ops.Pad)):
            self.flags |= _Flag.OPERAND_BY_COLUMNS
        columns = sum(x.shape[-1] for x in op.operands)
        self._try_lanes(rows * columns, QR_LANE_ELEMENTS)
        call = partial(self._call, "keel_qr", 2 * rows * columns * self.steps, 20 * self.steps * (columns + 6))
        # R alone is the top of a tall matrix.
        kept = max([x.limit_indices[-2] if isinstance(x, ops.Slice) else rows for x in readers], default=rows)
        if kept < rows:
            top, *rest = call(None, [(factors.dtype, (*op.batch, kept, self.columns)), *types_of(op.results[1:])])
            none = [0] * factors.rank
            return [ops.pad(top, ops.constant(0, top.dtype), none, [*none[2:], rows - kept, 0]), *rest]
        if readers and all(isinstance(reader, (ops.Slice, ops.MultiplyByQ)) for reader in readers):
            self.flags |= _Flag.RESULT_BY_COLUMNS
        return call()

    def _values(self, name: str, products: float, waits: float) -> Sequence[Value]:
        """Nothing reads the vectors."""
        results, self.flags = self.op.results, self.flags | _Flag.LANES
        values, status = self._call(name, products, waits, None, types_of([results[1], results[-1]]))
        return [{1: values, len(results) - 1: status}.get(x.index) or ops.splat_like(0, x) for x in results]

    def _call(
        self,
        name: str,
        products: float,
        waits: float,
        reused: int | None = 0,
        types: list[Type] | None = None,
        first: Value | None = None,
    ) -> list[Value]:
        """One matrix takes so many multiply-adds, and waits so many cycles. The first result may reuse an operand."""
        op, flags, first = self.op, self.flags, first or self.op.operand
        dtype, (kind, *others) = first.dtype, types or types_of(op.results)
        if flags & _Flag.RESULT_BY_COLUMNS:
            kind = _swap(Value(*kind)).type
        cycles = products * (4 if dtype.is_complex else 1) / self.lanes + self.bytes / costs.ROUND_TRIP_BANDWIDTH
        cycles += (waits + costs.TASK_CYCLES) / (self.lanes if flags & _Flag.LANES else 1)
        result, *rest = ops.CustomCall(
            [_swap(first) if flags & _Flag.OPERAND_BY_COLUMNS else first, *op.operands[1:]],
            [kind, *others],
            call_target_name=name,
            backend_config={"cycles": np.int64(cycles), "flags": np.uint32(flags)},
            reuses=() if reused is None else ((0, reused),),
            seconds=costs.seconds(costs.TASK_CYCLES + self.count * cycles),
        ).results
        return [_swap(result) if flags & _Flag.RESULT_BY_COLUMNS else result, *rest]
