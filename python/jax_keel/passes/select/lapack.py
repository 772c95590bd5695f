"""Linear algebra as calls of jaxlib's LAPACK handlers, whose matrices lie by columns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_keel.ir import ops
from jax_keel.ir.graph import Value, types_of

_LETTERS = {transposition: letter for letter, transposition in ops.TRANSPOSITIONS.items()}


def call(op: ops.LinearAlgebra, *, wants_vectors: bool) -> Sequence[Value]:
    """Without `wants_vectors`, eigenvectors and singular vectors are left unwritten."""
    routine, config = _routine(op, wants_vectors)
    rank = op.operand.rank
    overwritten = max(slot for slot, x in enumerate(op.operands) if x.rank == rank)
    results = ops.CustomCall(
        op.operands,
        types_of(op.results),
        call_target_name=f"lapack_{ops.LAPACK_TYPES[op.operand.dtype]}{routine}_ffi",
        backend_config={name: np.uint8(ord(x)) if isinstance(x, str) else np.bool_(x) for name, x in config.items()},
        updates=((0, overwritten),),
        operand_layouts=ops.lapack_layouts(rank, op.operands),
        result_layouts=ops.lapack_layouts(rank, op.results),
    ).results
    if not isinstance(op, ops.FactorCholesky):
        return results
    factor, status = results
    failed = ops.broadcast_in_dim(ops.compare("NE", status, ops.splat_like(0, status)), factor.shape, range(rank - 2))
    nan = ops.splat_like(complex(np.nan, np.nan) if factor.dtype.is_complex else np.nan, factor)
    inside = ops.triangle(factor.shape, op.lower)
    return [ops.select(inside, ops.select(failed, nan, factor), ops.splat_like(0, factor)), status]


def _routine(op: ops.LinearAlgebra, wants_vectors: bool) -> tuple[str, dict[str, Any]]:
    is_complex = op.operand.dtype.is_complex
    match op:
        case ops.FactorCholesky():
            return "potrf", {"uplo": "UL"[op.lower]}
        case ops.TriangularSolve():
            sides = {"uplo": "UL"[op.lower], "side": "RL"[op.left_side]}
            return "trsm", {**sides, "diag": "NU"[op.unit_diagonal], "trans_x": _LETTERS[op.transpose_a]}
        case ops.FactorQR():
            return "geqrf", {}
        case ops.MultiplyByQ() if len(op.operands) == 2:
            return "ungqr" if is_complex else "orgqr", {}
        case ops.MultiplyByQ():
            return "unmqr" if is_complex else "ormqr", {"left": op.left_side, "transpose": op.adjoint}
        case ops.Eigensystem():
            return "heevd" if is_complex else "syevd", {"mode": "NV"[wants_vectors], "uplo": "UL"[op.lower]}
        case ops.FactorSVD():
            return op.routine, {"mode": op.vectors if wants_vectors else "N"}
    return "getrf", {}
