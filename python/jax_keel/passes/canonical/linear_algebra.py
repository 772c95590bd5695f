"""LU, Cholesky and triangular solves become typed ops, whether JAX wrote them as LAPACK calls or as StableHLO."""

from __future__ import annotations

import re

import numpy as np

from jax_keel.analysis.numerics import arithmetic_type
from jax_keel.ir import dtypes, ops
from jax_keel.ir.graph import Op, Value, types_of
from jax_keel.ir.rewrite import Replacement, rule, rules_in

_ROUTINE = re.compile(r"lapack_[sdcz](getrf|potrf|trsm)_ffi")


@rule(ops.CustomCall)
def recognise_lapack(op: ops.CustomCall) -> Replacement:
    """Only a call whose matrices lie as LAPACK wants them, and which has the routine's own signature."""
    if not (match := _ROUTINE.fullmatch(op.call_target_name)) or op.has_effect or not all(x.size for x in op.operands):
        return None
    layouts = (*(op.operand_layouts or ()), *(op.result_layouts or ())[:1])
    if len(op.operands) != 1 + (match[1] == "trsm") or set(layouts) != {ops.by_columns(op.operand.rank)}:
        return None
    flags = {name: chr(letter) for name, letter in op.backend_config.items()}
    typed: Op
    if match[1] == "trsm":
        typed = ops.TriangularSolve(
            op.operands,
            left_side=flags["side"] == "L",
            lower=flags["uplo"] == "L",
            unit_diagonal=flags["diag"] == "U",
            transpose_a=ops.TRANSPOSITIONS[flags["trans_x"]],
        )
    elif match[1] == "potrf":
        typed = ops.FactorCholesky(op.operands, lower=flags["uplo"] == "L")
    else:
        typed = ops.FactorLU(op.operands)
    return typed.results if types_of(typed.results) == types_of(op.results) and typed.is_valid() else None


@rule(ops.Cholesky)
def finish_cholesky(op: ops.Cholesky) -> Value:
    """The other triangle is zero, and a matrix that is not positive definite gives NaN."""
    dtype, shape = op.result.type
    factor, status = ops.FactorCholesky([ops.convert(op.operand, arithmetic_type(dtype))], lower=op.lower).results
    failed = ops.broadcast_in_dim(ops.compare("NE", status, ops.splat_like(0, status)), shape, range(status.rank))
    rows, columns = (ops.iota(dtypes.I32, shape, axis) for axis in (len(shape) - 2, len(shape) - 1))
    triangle = ops.select(ops.compare("GE" if op.lower else "LE", rows, columns), factor, ops.splat_like(0, factor))
    return ops.convert(ops.select(failed, ops.splat_like(np.nan, factor), triangle), dtype)


@rule(ops.TriangularSolve)
def solve_narrow_floats_in_float32(op: ops.TriangularSolve) -> Value | None:
    dtype, shape = op.result.type
    if (wide := arithmetic_type(dtype)) is dtype:
        return None
    return ops.convert(op.like([ops.convert(x, wide) for x in op.operands], [(wide, shape)]).result, dtype)


RULES = rules_in(globals())
