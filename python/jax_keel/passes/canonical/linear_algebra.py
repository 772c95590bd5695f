"""StableHLO's own Cholesky and triangular solve become the LAPACK calls that JAX uses for them elsewhere."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from jax_keel.ir import dtypes, ops
from jax_keel.ir.axes import Shape
from jax_keel.ir.dtypes import DType
from jax_keel.ir.graph import Op, Value
from jax_keel.ir.rewrite import rule, rules_in

_PREFIXES = {dtypes.F32: "s", dtypes.F64: "d", dtypes.C64: "c", dtypes.C128: "z"}
_TRANSPOSES = {"NO_TRANSPOSE": "N", "TRANSPOSE": "T", "ADJOINT": "C"}


def _lapack(routine: str, matrices: Sequence[Value], more: Sequence[tuple[DType, Shape]], **flags: str) -> list[Value]:
    """Overwrites the last matrix. Narrow floats are computed in float32."""
    dtype = matrices[0].dtype if matrices[0].dtype in _PREFIXES else dtypes.F32
    rank = matrices[0].rank
    by_columns = (rank - 2, rank - 1, *reversed(range(rank - 2)))
    attributes = {
        "call_target_name": f"lapack_{_PREFIXES[dtype]}{routine}_ffi",
        "backend_config": {name: np.uint8(ord(letter)) for name, letter in flags.items()},
        "updates": ((0, len(matrices) - 1),),
        "operand_layouts": [by_columns] * len(matrices),
        "result_layouts": [by_columns, *(tuple(reversed(range(len(shape)))) for _, shape in more)],
    }
    operands = [ops.convert(matrix, dtype) for matrix in matrices]
    return Op("custom_call", operands, [operands[-1].type, *more], attributes).results


@rule(ops.Cholesky)
def factor_by_lapack(op: ops.Cholesky) -> Value:
    """The other triangle is zero, and a matrix that is not positive definite gives NaN."""
    shape = op.result.shape
    factor, status = _lapack("potrf", op.operands, [(dtypes.I32, shape[:-2])], uplo="L" if op.lower else "U")
    failed = ops.broadcast_in_dim(ops.compare("NE", status, ops.splat_like(0, status)), shape, range(status.rank))
    rows, columns = (ops.iota(dtypes.I32, shape, axis) for axis in (len(shape) - 2, len(shape) - 1))
    triangle = ops.select(ops.compare("GE" if op.lower else "LE", rows, columns), factor, ops.splat_like(0, factor))
    return ops.convert(ops.select(failed, ops.splat_like(np.nan, factor), triangle), op.result.dtype)


@rule(ops.TriangularSolve)
def solve_by_lapack(op: ops.TriangularSolve) -> Value:
    flags = {
        "diag": "U" if op.unit_diagonal else "N",
        "side": "L" if op.left_side else "R",
        "trans_x": _TRANSPOSES[op.transpose_a],
        "uplo": "L" if op.lower else "U",
    }
    return ops.convert(_lapack("trsm", op.operands, [], **flags)[0], op.result.dtype)


RULES = rules_in(globals())
