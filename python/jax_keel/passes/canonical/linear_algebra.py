"""Linear algebra becomes typed ops, whether JAX wrote it as LAPACK calls or as StableHLO.

JAX follows a factorisation with passes over the whole matrix, which mask it and look for failure. Those go where the
typed op leaves them nothing to do.
"""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from jax_keel.analysis.numerics import arithmetic_type
from jax_keel.ir import ops
from jax_keel.ir.graph import Op, Value, types_of
from jax_keel.ir.rewrite import Replacement, rule, rules_in

_ROUTINE = re.compile(r"lapack_[sdcz](?:or|un|sy|he)?(getrf|potrf|trsm|geqrf|gqr|mqr|evd|gesdd|gesvd)_ffi")
# Where it is not one.
_OPERANDS = {"trsm": 2, "gqr": 2, "mqr": 3}


@rule(ops.CustomCall)
def recognise_lapack(op: ops.CustomCall) -> Replacement:
    """Only a call whose arrays lie as LAPACK wants them, and which has the routine's own signature."""
    if not (match := _ROUTINE.fullmatch(op.call_target_name)) or op.has_effect or not all(x.size for x in op.operands):
        return None
    if len(op.operands) != _OPERANDS.get(match[1], 1) or op.operand.dtype not in ops.LAPACK_TYPES:
        return None
    layouts = (*(op.operand_layouts or ()), *(op.result_layouts or ()))
    if op.operand.rank < 2 or layouts != ops.lapack_layouts(op.operand.rank, [*op.operands, *op.results]):
        return None
    typed = _typed(match[1], op, op.backend_config)
    if typed is None or not typed.is_valid() or typed.infer() != types_of(op.results):
        return None
    if isinstance(typed, ops.FactorCholesky):
        # LAPACK leaves the other triangle as it was.
        return [ops.select(ops.triangle(op.operand.shape, typed.lower), typed.result, op.operand), typed.results[1]]
    return typed.results


def _typed(routine: str, call: Op, config: dict[str, Any]) -> Op | None:
    flags: dict[str, Any] = {name: chr(int(letter)) for name, letter in config.items()}
    operands, is_lower = call.operands, flags.get("uplo") == "L"
    match routine:
        case "getrf":
            return ops.FactorLU(operands)
        case "potrf":
            return ops.FactorCholesky(operands, lower=is_lower)
        case "trsm":
            return ops.TriangularSolve(
                operands,
                left_side=flags["side"] == "L",
                lower=is_lower,
                unit_diagonal=flags["diag"] == "U",
                transpose_a=ops.TRANSPOSITIONS[flags["trans_x"]],
            )
        case "geqrf":
            return ops.FactorQR(operands)
        case "gqr":
            return ops.MultiplyByQ(operands)
        case "mqr":
            return ops.MultiplyByQ(operands, left_side=bool(config["left"]), adjoint=bool(config["transpose"]))
        case "evd" if flags["mode"] == "V":
            return ops.Eigensystem(operands, lower=is_lower)
        case "gesdd" | "gesvd" if flags["mode"] in "ASN" and len(call.results) == 5:
            return ops.FactorSVD(operands, types_of(call.results), routine=routine, vectors=flags["mode"])
    return None


@rule(ops.CustomCall)
def recognise_permutation(op: ops.CustomCall) -> Replacement:
    if op.call_target_name != "keel.pivots_to_permutation":
        return None
    return ops.PivotsToPermutation(op.operands, types_of(op.results)).results


@rule(ops.Compare)
def lu_never_fails(op: ops.Compare) -> Value | None:
    """status >= 0, since only a malformed call has a negative one."""
    status, bound = op.operands
    is_status = isinstance(status.producer, ops.FactorLU) and status.index == 2
    return (
        ops.splat_like(True, op.result) if is_status and op.comparison_direction == "GE" and _is_zero(bound) else None
    )


@rule(ops.Select)
def drop_masks_of_cholesky(op: ops.Select) -> Value | None:
    """tril(where(status == 0, where(lower triangle, L, anything), NaN)) = L, and likewise without either `where`."""
    mask, x, fill = op.operands
    status = None
    if isinstance(check := x.producer, ops.Select) and (status := _succeeded(check.operand)):
        nan = ops.splat_value(check.operands[2])
        if nan is None or not np.isnan(nan.real) or (x.dtype.is_complex and not np.isnan(nan.imag)):
            return None
        x = check.operands[1]
    if isinstance(rest := x.producer, ops.Select) and _is_lower_triangle(rest.operand):
        x = rest.operands[1]
    factor = x.producer
    if not isinstance(factor, ops.FactorCholesky) or x.index or status not in (None, factor.results[1]):
        return None
    return x if factor.lower and _is_lower_triangle(mask) and _is_zero(fill) else None


def _is_zero(x: Value) -> bool:
    """Whether all bits of every element are."""
    while isinstance(x.producer, ops.BroadcastInDim) or (isinstance(x.producer, ops.Convert) and x.dtype.is_integer):
        x = x.producer.operand
    return (value := ops.splat_value(x)) is not None and not any(value.tobytes())


def _succeeded(flag: Value) -> Value | None:
    """The status, if the flag is `status == 0` along the leading axes."""
    while isinstance(op := flag.producer, ops.BroadcastInDim):
        if op.broadcast_dimensions != tuple(range(op.operand.rank)):
            return None
        flag = op.operand
    is_test = isinstance(op, ops.Compare) and op.comparison_direction == "EQ" and _is_zero(op.operands[1])
    return op.operand if is_test and isinstance(op.operand.producer, ops.FactorCholesky) else None


def _is_lower_triangle(mask: Value) -> bool:
    """Whether it is `row >= column`."""
    while isinstance(op := mask.producer, ops.BroadcastInDim):
        if op.broadcast_dimensions[-2:] != (mask.rank - 2, mask.rank - 1) or op.operand.shape[-2:] != mask.shape[-2:]:
            return False
        mask = op.operand
    if not isinstance(op, ops.Compare) or op.comparison_direction != "GE" or op.operand.dtype.bits < 32:
        return False
    rows, columns = (x.producer for x in op.operands)
    if isinstance(rows, ops.Add) and _is_zero(rows.operands[1]):
        rows = rows.operand.producer
    return [isinstance(x, ops.Iota) and x.iota_dimension - mask.rank for x in (rows, columns)] == [-2, -1]


@rule(ops.Cholesky)
def finish_cholesky(op: ops.Cholesky) -> Value:
    """A matrix that is not positive definite gives NaN in both triangles."""
    dtype, shape = op.result.type
    factor, status = ops.FactorCholesky([ops.convert(op.operand, arithmetic_type(dtype))], lower=op.lower).results
    failed = ops.broadcast_in_dim(ops.compare("NE", status, ops.splat_like(0, status)), shape, range(status.rank))
    return ops.convert(ops.select(failed, ops.splat_like(np.nan, factor), factor), dtype)


@rule(ops.TriangularSolve)
def solve_narrow_floats_in_float32(op: ops.TriangularSolve) -> Value | None:
    dtype, shape = op.result.type
    if (wide := arithmetic_type(dtype)) is dtype:
        return None
    return ops.convert(op.like([ops.convert(x, wide) for x in op.operands], [(wide, shape)]).result, dtype)


RULES = rules_in(globals())
